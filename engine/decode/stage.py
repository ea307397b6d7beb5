"""A stage that writes: the tree's own passes for prompts, and then one token a row at each step.

Each running sequence has a seat, which is its row of a step, of the slot tables and of any
recurrent states. Seats are kept consecutive, so a step reads and writes all of those in place.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from itertools import count
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tailrace.engine.decode.cpu_weights import CpuWeights
from tailrace.engine.decode.generation import Decoding
from tailrace.engine.decode.slots import HeldSlots, Placed, shared_runs
from tailrace.engine.decode.steering import Steering
from tailrace.engine.decode.step_graphs import DRAWS, StepGraphs, padded_size
from tailrace.engine.mixing import Mixer
from tailrace.engine.request import Ints
from tailrace.engine.sites import Site
from tailrace.engine.tree.graphs import Results
from tailrace.engine.tree.kv_cache import PrefixPool
from tailrace.engine.tree.outer_sites import outer_sites, visited_head, visited_inputs
from tailrace.engine.tree.row_states import RowStates
from tailrace.engine.tree.stage import Stage
from tailrace.kernels.attention_call import AttentionCall, Reach
from tailrace.kernels.decode_attention import DecodeLayout, SharedKeys, decode_attention
from tailrace.kernels.log_probs import vocabulary_logits
from tailrace.kernels.recurrence import RecurrenceRule, Update
from tailrace.kernels.sampling import Sampling, draw
from tailrace.kernels.tree_attention import to_device

HIDDEN = "hidden"  # the result that holds the rows at the stage's last layer


class StepInputs(NamedTuple):
    """A step's integers, each [rows]. They travel as the rows of one array."""

    tokens: Tensor
    positions: Tensor
    conditions: Tensor
    seeds: Tensor
    counts: Tensor  # of the tokens that each row has drawn


def draws_of(logits: Tensor, seeds: Tensor, counts: Tensor, sampling: Sampling) -> Tensor:
    """Float32 [rows, 2]: each row's token, which that holds exactly, and its log-probability."""
    tokens, log_probs = draw(logits, seeds, counts, sampling)
    return torch.stack([tokens.float(), log_probs], 1)


def result_name(site: Site) -> str:
    return f"site {site}"


class DecodeStage(Stage):
    """It shares the weights of `resident`, and nothing else: that one can still run requests."""

    def __init__(
        self, resident: Stage, layers: range, decoding: Decoding, on_cpu: CpuWeights | None
    ) -> None:
        checkpoint, device = resident.checkpoint, resident.device
        super().__init__(checkpoint, layers, device, resident.dtype, streamed=resident.weights)
        self.own_layers, self.decoding = layers, decoding  # `layers` is a turn's, if it streams
        self.on_cpu = on_cpu
        dtype = torch.float32 if decoding.float32 else self.dtype
        self.pool = PrefixPool(checkpoint.mixings, torch.empty(0, device=device, dtype=dtype))
        self.states = RowStates(self.pool, layers, 0)
        self.steering = Steering(checkpoint.sites, device)
        # By seat and position, a row of the pool. Row 0 is spare, for a graph's padding.
        self.tables = torch.zeros(0, 1, dtype=torch.int32, device=device)
        has_graphs = device.type == "cuda" and resident.weights_stay and self.weights.suits_graphs
        self.step_graphs = StepGraphs(device, dtype) if has_graphs else None
        self._recorded_with: object = None  # what the graphs hold
        self._prompt_slots: list[Ints] = []  # by seat
        self._shared: list[SharedKeys] | None = None
        self._n_slots = self._n_new_slots = 0

    @contextmanager
    def computing(self) -> Iterator[None]:
        with super().computing(), self.on_cpu.packed.in_use() if self.on_cpu else nullcontext():
            yield

    def grow(self, slots: HeldSlots, new_slots: HeldSlots) -> None:
        """Give the pool room for both. If they are two, new tokens' slots follow the others."""
        n_before, n_new_before = self._n_slots, self._n_new_slots
        self._n_slots = slots.room(n_before)
        self.pool.grow(self._n_slots, self.own_layers)
        if new_slots is slots:
            return
        self._n_new_slots = new_slots.room(n_new_before)
        self.pool.grow(self._n_slots + self._n_new_slots, self.own_layers, only_attention=True)
        if n_new_before and (shift := self._n_slots - n_before):
            self.tables += (self.tables > n_before) * shift
            for layer, tables in self.pool.layers.items():
                for call, table in zip(self.pool.mixings[layer], tables, strict=True):
                    if call.kind == "attention":
                        rows = table[1 + n_before :]
                        rows[shift : shift + n_new_before] = rows[:n_new_before].clone()

    def fill_forks(self, placed: Placed) -> None:
        """Copy to each new fork its base's keys and values, in the blocks that it did not run."""
        forest = placed.forest
        forks = np.flatnonzero(placed.is_new & (forest.fork_layer > 0))
        forks = forks[np.argsort(-forest.fork_layer[forks])]  # so each layer takes the first few
        pairs = placed.slots[np.stack([forest.base_node[forks], forks])] + 1
        sources, targets = to_device(pairs, self.device)
        for layer, tables in self.pool.layers.items():
            if n_forks := int(np.count_nonzero(forest.fork_layer[forks] >= layer)):
                for table in tables:
                    of_bases = table.index_select(0, sources[:n_forks])
                    table.index_copy_(0, targets[:n_forks], of_bases)

    def seat(self, prompt_slots: Sequence[Ints], new_slots: Sequence[Ints]) -> None:
        """Give the next seats to sequences whose prompts are in the pool."""
        first_new = self._n_slots if self._n_new_slots else 0
        slots = [
            np.concatenate([prompt, first_new + new]) + 1
            for prompt, new in zip(prompt_slots, new_slots, strict=True)
        ]
        width = max(map(len, slots))
        self._make_seats(len(self._prompt_slots) + len(slots), width)
        tables = np.zeros((len(slots), width), np.int32)
        for table, own in zip(tables, slots, strict=True):
            table[: len(own)] = own
        seats = len(self._prompt_slots) + np.arange(len(slots))
        self.tables[seats[0] : seats[-1] + 1, :width] = to_device(tables, self.device)
        self.states.start(seats, list(prompt_slots))
        self._prompt_slots += prompt_slots
        self._shared = None

    def move(self, sources: Sequence[int], targets: Sequence[int], n_seated: int) -> None:
        """Move sequences to the seats of those that have finished, which leaves `n_seated`."""
        if sources:
            origins, places = to_device(np.array([sources, targets]), self.device)
            self.tables.index_copy_(0, places, self.tables.index_select(0, origins))
            self.states.move(origins, places)
        for source, target in zip(sources, targets, strict=True):
            self._prompt_slots[target] = self._prompt_slots[source]
        self.tables[n_seated:, 0].zero_()  # or padding would write to a slot that is another's
        del self._prompt_slots[n_seated:]
        self._shared = None

    def step(self, integers: Ints, hidden: Tensor | None) -> Results:
        """Run every seat's token through `layers`, without waiting for the device.

        `integers` holds `StepInputs`, and `hidden` [rows, d_model] is from the stage before. The
        results may be overwritten by the next step.
        """
        graphs = self.step_graphs
        if graphs is not None and not self.steering.calls_functions:
            tensors = [self.tables, *(x for tables in self.pool.layers.values() for x in tables)]
            held = self.steering.version, [(x.data_ptr(), len(x), x.shape[1]) for x in tensors]
            if held != self._recorded_with:
                graphs.clear()
                self._recorded_with = held
            states = list(self.states.states.values())
            if replayed := graphs.run(self._compute, integers, hidden, states):
                return replayed
        conditions = integers[StepInputs._fields.index("conditions")]
        members = {
            number: to_device(np.flatnonzero(conditions == number), self.device)
            for number in set(conditions.tolist())
        }
        return self._compute(to_device(integers, self.device), hidden, members)

    def _make_seats(self, count: int, positions: int) -> None:
        """Have at least this many seats, each with a table for this many positions."""
        seats, width = self.tables.shape
        if count <= seats and positions <= width:
            return
        more_seats = max(0, padded_size(count) - seats)
        # By doubling, since it costs every graph.
        more_positions = max(0, (1 << (positions - 1).bit_length()) - width)
        self.tables = torch.nn.functional.pad(self.tables, (0, more_positions, 0, more_seats))
        if more_seats:
            old, self.states = self.states, RowStates(self.pool, self.own_layers, len(self.tables))
            for call, states in old.states.items():
                self.states.states[call][:seats] = states

    def _compute(
        self, integers: Tensor, hidden: Tensor | None, members: Mapping[int, Tensor] | None = None
    ) -> Results:
        """One step. With no `members`, the rows of each condition, it can be recorded."""
        step, weights, results = StepInputs(*integers), self.weights, {}
        rows = _Rows(self.tables[: len(step.tokens)], step.positions, self._shared_keys())

        def visit(site: Site, x: Tensor) -> Tensor:
            if members is None:
                x = self.steering.apply_by_mask(site, x, step.conditions)
            else:
                x = self.steering.apply_by_index(site, x, members)
            if site in self.decoding.sites:
                results[result_name(site)] = x.to(self.pool.like.dtype, copy=True)
            return x

        visited = {*self.decoding.sites, *self.steering.at}
        outer, dtype = outer_sites(self.checkpoint, visited), self.pool.like.dtype
        inputs = visited_inputs(
            weights, *step[:2], dtype, embed=hidden is None, outer=outer, visit=visit
        )
        hidden = visit(0, inputs.hidden) if hidden is None else hidden.clone()
        model, inside = self.checkpoint.sites, defaultdict(list)
        for site in filter(model.is_in_block, visited):
            inside[model.layer(site)].append(site)
        for layer in range(max(1, self.layers.start), self.layers.stop):
            arguments = layer, hidden, inputs, _StepMixer(self, rows, layer)
            if layer in inside:
                with model.visiting(weights.blocks[layer], inside[layer], visit, block=layer - 1):
                    hidden = weights.run_block(*arguments)
            elif self.on_cpu:
                hidden = self.on_cpu.replays.run_block(weights, *arguments)
            else:
                hidden = weights.run_block(*arguments)
            hidden = visit(layer, hidden)
        if self.checkpoint.depth in self.layers:
            last, head = visited_head(weights, hidden, outer, visit)
            logits = vocabulary_logits(head.normalize(last).to(dtype), head)
            results[DRAWS] = draws_of(logits, step.seeds, step.counts, self.decoding.sampling)
        return results | {HIDDEN: hidden}

    def _shared_keys(self) -> list[SharedKeys]:
        """Only a CPU uses them. On a GPU, rows that share slots find them in its cache."""
        if self._shared is None:
            runs = shared_runs(self._prompt_slots) if self.device.type == "cpu" else ()
            self._shared = [
                SharedKeys(
                    torch.from_numpy(np.array(rows)),
                    _as_index(self._prompt_slots[rows[0]][positions] + 1),
                    positions.stop,
                    level,
                )
                for rows, positions, level in runs
            ]
        return self._shared


class _Rows:
    """What every block of one step needs to know of its rows."""

    def __init__(self, tables: Tensor, positions: Tensor, shared: Sequence[SharedKeys]) -> None:
        self.tables, self.positions, self.shared = tables, positions, shared
        self.seats = slice(0, len(positions))
        self.slots = tables.gather(1, positions[:, None])[:, 0].long()  # for their own keys
        self._layouts: dict[Reach, DecodeLayout] = {}

    def layout(self, reach: Reach) -> DecodeLayout:
        if reach not in self._layouts:
            firsts = reach.first(self.positions)
            self._layouts[reach] = DecodeLayout(
                tables=self.tables, firsts=firsts, lasts=self.positions, shared=self.shared
            )
        return self._layouts[reach]


class _StepMixer(Mixer):
    """One block's mixer for one step."""

    def __init__(self, stage: DecodeStage, rows: _Rows, layer: int) -> None:
        self.stage, self.rows, self.layer = stage, rows, layer
        self._calls = count()

    def attend(self, query: Tensor, key: Tensor, value: Tensor, call: AttentionCall) -> Tensor:
        pool = self.stage.pool.layers[self.layer][next(self._calls)]
        pool.index_copy_(0, self.rows.slots, torch.cat([key, value], 2).to(pool.dtype))
        keys, values = pool.split([key.shape[2], value.shape[2]], 2)
        layout = self.rows.layout(call.reach)
        return decode_attention(query.to(pool.dtype), keys, values, layout, call).to(value.dtype)

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        place = self.layer, next(self._calls), self.rows.seats
        return self.stage.states.convolve(*place, x, weight, bias)

    def recur(self, query: Tensor, update: Update, rule: RecurrenceRule) -> Tensor:
        place = self.layer, next(self._calls), self.rows.seats
        return self.stage.states.recur(*place, query, update, rule)


def _as_index(slots: Ints) -> slice | Tensor:
    first = int(slots[0])
    is_run = (np.diff(slots) == 1).all()
    return slice(first, first + len(slots)) if is_run else torch.from_numpy(slots)
