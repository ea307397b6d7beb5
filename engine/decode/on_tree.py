"""Generation on the token tree: prompts go through it into a KV pool, which steps then extend.

A pipeline's stages each run this on the same input. Rows go down their link, and the last stage's
tokens come back up it, so no step waits for a driver.
"""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from tailrace.engine.decode.capacity import Capacity, DeviceBudget
from tailrace.engine.decode.cpu_weights import cpu_weights
from tailrace.engine.decode.generation import Completion, Continuation, Decoding
from tailrace.engine.decode.loop import decode
from tailrace.engine.decode.rows import Row, StepOutput
from tailrace.engine.decode.slots import HeldSlots
from tailrace.engine.decode.stage import HIDDEN, DecodeStage, draws_of, result_name
from tailrace.engine.decode.step_graphs import DRAWS
from tailrace.engine.request import Ints, Output, Request
from tailrace.engine.resolved import resolve
from tailrace.engine.sites import Site
from tailrace.engine.tree.forks import Forest
from tailrace.engine.tree.plan import Plan, Planner
from tailrace.engine.tree.stage import Stage
from tailrace.kernels.tree_attention import to_device

_FIRST_WEIGHED = 16  # prompts, when not all fit. Weighing one takes as long as planning it


class StageLink(Protocol):
    """The way to the stage after (`step` 1) and the stage before (-1)."""

    def send(self, x: Tensor, step: int) -> None: ...

    def receive(self, rows: int, width: int, dtype: torch.dtype, step: int) -> Tensor: ...


def complete_on(
    stage: Stage,
    budget: DeviceBudget,
    continuations: Iterable[Continuation],
    decoding: Decoding,
    *,
    first_index: int = 0,
    turns: Callable[[], Iterable[Stage]] | None = None,
    link: StageLink | None = None,
) -> Generator[Completion, None, None]:
    """Each sequence's completion, with the sites that lie in `stage`. Only its weights are used.

    Args:
        stage: The layers that this process makes.
        budget: How its device's memory is spent. Every stage of a pipeline has the same.
        continuations: What to write.
        decoding: How.
        first_index: The place of the first continuation in a longer input.
        turns: If the weights are streamed, gives `stage` as each of its turns, for one pass.
        link: The way to the other stages, if there are any.
    """
    decoding = replace(decoding, sites=stage.checkpoint.sites.expand(decoding.sites))
    decoder = TreeDecoder(stage, budget, decoding, turns, link or _NextTurn())
    yield from decode(decoder, stage.checkpoint, stage.dtype, continuations, decoding, first_index)


class _NextTurn:
    """The link between the turns of one stage."""

    def __init__(self) -> None:
        self._waiting: deque[Tensor] = deque()

    def send(self, x: Tensor, step: int) -> None:
        self._waiting.append(x)

    def receive(self, rows: int, width: int, dtype: torch.dtype, step: int) -> Tensor:
        return self._waiting.popleft()


class _Held(NamedTuple):
    """What a running row has."""

    prompt_slots: Ints
    new_slots: Ints
    condition: int


class TreeDecoder:
    """A row holds slots for all that it may write, so none is ever evicted or computed again."""

    def __init__(
        self,
        resident: Stage,
        budget: DeviceBudget,
        decoding: Decoding,
        turns: Callable[[], Iterable[Stage]] | None,
        link: StageLink,
    ) -> None:
        self.checkpoint = checkpoint = resident.checkpoint
        self.decoding, self.link = decoding, link
        self.turns = turns or (lambda: [resident])
        self.layers = resident.layers if turns is None else range(checkpoint.depth + 1)
        self.dtype = torch.float32 if decoding.float32 else resident.dtype
        on_cpu = cpu_weights(resident, self.dtype, budget)
        self.stage = DecodeStage(resident, self.layers, decoding, on_cpu)
        self.max_rows, n_slots, n_new_slots = Capacity.of(resident, budget, decoding)
        self.slots = HeldSlots(n_slots)
        self.new_slots = self.slots if n_new_slots is None else HeldSlots(n_new_slots)
        self._new_planner = partial(Planner, checkpoint, self.dtype, batch_rows=budget.batch_rows)
        self._planner = self._new_planner(cache_rows=0)
        self._planner.cache = self.slots
        self._held: dict[Row, _Held] = {}
        self._seated: list[Row] = []

    def admits(self, waiting: Sequence[Row]) -> int:
        if count := self._count_fitting(waiting):
            return count
        self.slots.release_last_plan()
        # With nothing to wait for, the pool grows to hold one sequence.
        return self._count_fitting(waiting) or int(not self._seated)

    def start(self, rows: Sequence[Row]) -> StepOutput:
        plan, stage = self._planner.plan(_prompts_request(rows)), self.stage
        placed = self.slots.placed
        prompt_slots = [placed.slots[path] for path in placed.forest.tree.paths[: len(rows)]]
        for slots in prompt_slots:
            self.slots.hold(slots)
        ends = np.cumsum([row.limit for row in rows])
        new_slots = np.split(self.new_slots.take(int(ends[-1])), ends[:-1])
        with self.stage.computing():
            stage.grow(self.slots, self.new_slots)
            draws = None
            if (logits := self._run(plan).logits) is not None:
                numbers = np.array([[row.seed for row in rows], [0] * len(rows)])
                seeds, counts = to_device(numbers, logits.device)
                draws = draws_of(logits, seeds, counts, self.decoding.sampling).to(stage.device)
            output = self._on_host(len(rows), draws, {})
            stage.fill_forks(placed)
            stage.seat(prompt_slots, new_slots)
            stage.steering.forget_all_but({held.condition for held in self._held.values()})
            conditions = list(map(stage.steering.condition, rows, self._donors(rows)))
        self._held.update(zip(rows, map(_Held, prompt_slots, new_slots, conditions), strict=True))
        self._seated += rows
        return output

    def step(self, rows: Sequence[Row]) -> StepOutput:
        by_seat = [
            (row.ids[-1], row.position, self._held[row].condition, row.seed, len(row.ids))
            for row in self._seated
        ]
        integers = np.array(by_seat, np.int64).T.copy()
        activations: dict[Site, Tensor] = {}
        with self.stage.computing():
            for stage in self._each_turn():
                hidden = self._receive(len(rows)) if stage.layers.start else None
                results = stage.step(integers, hidden)
                if self.checkpoint.depth not in stage.layers:
                    self.link.send(results[HIDDEN].clone(), 1)  # a graph will overwrite its own
                named = ((site, results.get(result_name(site))) for site in self.decoding.sites)
                activations |= {site: x for site, x in named if x is not None}
            output = self._on_host(len(rows), results.get(DRAWS), activations)
        if self._seated == rows:
            return output
        seats = {row: seat for seat, row in enumerate(self._seated)}
        return output.take([seats[row] for row in rows])

    def release(self, rows: Sequence[Row]) -> None:
        for row in rows:
            held = self._held.pop(row)
            self.slots.release(held.prompt_slots)
            self.new_slots.release(held.new_slots)
        seated, count = self._seated, len(self._held)
        holes = [seat for seat in range(count) if seated[seat] not in self._held]
        movers = [seat for seat in range(count, len(seated)) if seated[seat] in self._held]
        for hole, mover in zip(holes, movers, strict=True):
            seated[hole] = seated[mover]
        del seated[count:]
        with self.stage.computing():
            self.stage.move(movers, holes, count)

    def _count_fitting(self, waiting: Sequence[Row]) -> int:
        limits = np.array([row.limit for row in waiting])
        waiting = waiting[: int((limits.cumsum() <= self.new_slots.n_free).sum())]
        beside_prompts = (limits[: len(waiting)] * (self.new_slots is self.slots)).tolist()
        # At worst a row shares nothing, and every token of its prompt has a base beside it.
        worst = sum(len(row.prompt) * (2 if row.edits else 1) for row in waiting)
        if not waiting or worst + sum(beside_prompts) <= self.slots.n_free:
            return len(waiting)
        weighed = _FIRST_WEIGHED
        while True:
            rows = waiting[:weighed]
            asked = resolve(_prompts_request(rows), self.checkpoint)
            forest = Forest.of(asked.sequences, asked.sizes, asked.edits, self.checkpoint.sites)
            count = self.slots.count_fitting(forest, beside_prompts[:weighed])
            if count < weighed or count == len(waiting):
                return count
            weighed *= 4

    def _donors(self, rows: Sequence[Row]) -> list[dict[tuple[Site, int], Tensor]]:
        """For each row, the unedited rows of its prompt that edits will give to its new tokens."""
        wanted = [
            (number, one.site, one.edit.donor)
            for number, row in enumerate(rows)
            for one in self.checkpoint.sites.bind(e for e in row.edits if e.donor is not None)
            if one.edit.reaches_new_tokens and one.edit.donor is not None
        ]
        donors: list[dict[tuple[Site, int], Tensor]] = [{} for _ in rows]
        if wanted:
            request = Request(
                sequences=[row.prompt for row in rows],
                sites=list(dict.fromkeys(site for _, site, _ in wanted)),
                taps=[(number, position) for number, _, position in wanted],
            )
            read = self._run(self._new_planner(cache_rows=0).plan(request)).activations
            for tap, (number, site, position) in enumerate(wanted):
                if site in read:
                    donors[number][site, position] = read[site][tap, None].to(self.stage.device)
        return donors

    def _run(self, plan: Plan) -> Output:
        """This process's part of a plan's output, on its device."""
        parts = []
        for stage in self._each_turn():
            if plan.reaches(stage.layers):
                inputs = map(self._receive, plan.batch_rows) if stage.layers.start else None
                parts.append(stage.run(plan, inputs, lambda x: self.link.send(x, 1)).output)
        return Output.merge(parts)

    def _each_turn(self) -> Iterator[DecodeStage]:
        for turn in self.turns():
            self.stage.layers = turn.layers
            yield self.stage

    def _receive(self, rows: int) -> Tensor:
        return self.link.receive(rows, self.checkpoint.d_model, self.dtype, -1)

    def _on_host(
        self, rows: int, draws: Tensor | None, activations: dict[Site, Tensor]
    ) -> StepOutput:
        """Hand the last stage's `draws` to every stage. It is a step's one wait for the device."""
        if draws is None:
            draws = self.link.receive(rows, 2, torch.float32, 1)
        if self.layers.start:
            self.link.send(draws.clone(), -1)
        output = Output(activations=activations, scores=draws).cpu()
        assert output.scores is not None
        tokens, log_probs = output.scores.T
        return StepOutput(tokens.long(), log_probs, output.activations)


def _prompts_request(rows: Sequence[Row]) -> Request:
    """The pass that leaves every prompt in the pool, and gives the logits after each."""
    return Request(
        sequences=[row.prompt for row in rows],
        taps=[(number, -1) for number in range(len(rows))],
        edits={number: row.edits for number, row in enumerate(rows) if row.edits},
        logits=True,
        keep=[len(row.prompt) for row in rows],
    )
