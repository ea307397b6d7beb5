"""The KV cache: what rows leave for later tokens, from earlier plans and batches and on to later.

A block has a table [rows, ...] for each of its calls to the mixer, and may have none. Attention's
holds keys and values, a convolution's its inputs, and a recurrence's its updates.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import count
from typing import Protocol, TypeAlias

import torch
from torch import Tensor

from tailrace.engine.mixing import Mixer, Mixing
from tailrace.engine.tree.batch import Batch, Step
from tailrace.engine.tree.carrying import Carried, Carrier
from tailrace.engine.tree.plan import Plan
from tailrace.engine.tree_mixer import DenseQueries, DenseTree, MixerTable, Queries, TreeMixer

_FIRST_SLOTS = 1024

# Each block's calls to its mixer, by the layer that it makes.
Mixings: TypeAlias = Mapping[int, Sequence[Mixing]]


class AtLayer(Protocol):
    """A block, of which the KV cache needs only its place."""

    @property
    def layer(self) -> int: ...


class KVWritten(Exception):
    """Leaves a block early, for rows of which only the keys and values are needed."""


class PrefixPool:
    """The tensors behind the planner's prefix cache: a table for each call of each block.

    Slot i is row i + 1. A recurrence keeps its tokens' updates and no states: a later prompt may
    branch off at any token, and a state is as large as some 50 tokens' updates.
    """

    def __init__(self, mixings: Mixings, like: Tensor) -> None:
        self.mixings, self.like = mixings, like
        self.layers: dict[int, list[Tensor]] = {}
        self._slots = 0
        self._reserved: set[tuple[int, range]] = set()  # so that a small pass looks at no table

    def reserve(self, plan: Plan, layers: range) -> bool:
        """Make room for the plan's slots. Returns whether any keys moved to another address."""
        needed = 1 + max(plan.load_slots.max().item(), plan.save_slots.max().item())
        if not needed:
            return False
        if needed > self._slots:  # by doubling, since each move costs a copy and every graph
            self._slots = min(max(needed, 2 * self._slots, _FIRST_SLOTS), plan.limits.cache_rows)
        wanted = self._slots, range(layers.start, min(layers.stop, plan.depth + 1))
        moved = wanted not in self._reserved and self.grow(*wanted)
        self._reserved.add(wanted)
        return moved

    def grow(self, slots: int, layers: range, *, only_attention: bool = False) -> bool:
        """Give the tables of `layers` at least this many slots. Returns whether any moved."""
        moved = False
        for layer in range(max(1, layers.start), layers.stop):
            calls = self.mixings[layer]
            if layer not in self.layers:
                self.layers[layer] = [self.like.new_empty(0, *call.shape) for call in calls]
            tables = self.layers[layer]
            for index, (call, old) in enumerate(zip(calls, tables, strict=True)):
                if len(old) <= slots and (call.kind == "attention" or not only_attention):
                    tables[index] = self.like.new_empty(1 + slots, *call.shape)
                    tables[index][: len(old)] = old
                    moved |= bool(len(old))
        return moved


class KVCache:
    """The tables of one run of one batch, a block at a time.

    `ancestors` holds, by layer and call, what the batch before this one left in its `carried`.
    """

    def __init__(self, pool: PrefixPool, ancestors: Mapping[tuple[int, int], Carried]) -> None:
        self.pool, self.ancestors, self.device = pool, ancestors, pool.like.device
        self.carried: dict[tuple[int, int], Carried] = {}
        self._carrier: Carrier | None = None
        self._dense_tree: DenseTree | None = None
        self._places: dict[Step, Tensor] = {}
        self._queries: dict[Step, Queries | DenseQueries] = {}

    def attend(self, block: AtLayer, batch: Batch) -> "BlockKV":
        """What gives each step of the block its mixer."""
        layer = block.layer
        if layer and batch.onward and not batch.steps(layer):
            for call in range(len(self.pool.mixings[layer])):
                self.hand_on(layer, call, batch, self.fetch(layer, call, batch))
        return BlockKV(self, layer, batch)

    def fetch(self, layer: int, call: int, batch: Batch) -> MixerTable:
        """One call's table, with the rows from earlier batches and plans filled in."""
        # Under a dense mask every row is multiplied, so none may hold a stale NaN.
        make = torch.zeros if batch.padded else torch.empty
        shape = batch.n_kv_rows, *self.pool.mixings[layer][call].shape
        rows = make(shape, dtype=batch.plan.dtype, device=self.device)
        carried = self.ancestors.get((layer, call))
        table = MixerTable(rows) if carried is None else carried.put_into(rows)
        if loads := batch.loads.at(layer):
            loads.copy(self.pool.layers[layer][call], rows)
        return table

    def hand_on(self, layer: int, call: int, batch: Batch, table: MixerTable) -> None:
        """Keep what the next batch and later plans need."""
        if batch.onward:
            self._carrier = self._carrier or Carrier(batch, self.device)
            mixing = self.pool.mixings[layer][call]
            self.carried[layer, call] = self._carrier.take(layer, mixing, table)
        if saves := batch.saves.at(layer):
            saves.copy(table.rows, self.pool.layers[layer][call])

    def places(self, batch: Batch, step: Step) -> Tensor:
        """The step's rows of a table."""
        if step not in self._places:
            self._places[step] = batch.indices[batch.places].index_select(0, step.targets)
        return self._places[step]

    def queries(self, batch: Batch, step: Step) -> Queries | DenseQueries:
        if step not in self._queries:
            make = self._dense_queries if batch.padded else self._host_queries
            self._queries[step] = make(batch, step)
        return self._queries[step]

    def _host_queries(self, batch: Batch, step: Step) -> Queries:
        positions, rows = batch.plan.positions[batch.kv_nodes], batch.row_places[step.rows]
        return Queries(batch.kv_ends, positions, step.live, rows, self.device)

    def _dense_queries(self, batch: Batch, step: Step) -> DenseQueries:
        if self._dense_tree is None:
            ends, positions = batch.indices[batch.mask_ends], batch.indices[batch.mask_positions]
            self._dense_tree = DenseTree(ends, positions, batch.plan.dtype)
        seen_as = batch.indices[batch.places].index_select(0, step.sources)
        return DenseQueries(self._dense_tree, self.places(batch, step), seen_as)


class BlockKV:
    """One block's tables. Calling it gives a step's mixer, which adds the step's rows to them."""

    def __init__(self, cache: KVCache, layer: int, batch: Batch) -> None:
        self.cache, self.layer, self.batch = cache, layer, batch
        self.tables: dict[int, MixerTable] = {}  # by the number of the call
        self._handed_on: set[int] = set()

    def __call__(self, step: Step) -> Mixer:
        leave, calls = partial(self._add, step), count()
        return TreeMixer(self.cache.queries(self.batch, step), lambda new: leave(next(calls), new))

    @property
    def nbytes(self) -> int:
        held = (x for table in self.tables.values() for x in (table.rows, table.states))
        return sum(x.nbytes for x in held if x is not None)

    def move_to(self, device: torch.device) -> None:
        for call, (rows, given, states) in self.tables.items():
            states = None if states is None else states.to(device)
            self.tables[call] = MixerTable(rows.to(device), given, states)

    def _add(self, step: Step, call: int, new: Tensor) -> MixerTable:
        cache, layer, batch = self.cache, self.layer, self.batch
        new = new.to(batch.plan.dtype)
        if step.whole and batch.n_rows == batch.n_kv_rows:
            self.tables[call] = table = MixerTable(new)
        else:
            if call not in self.tables:
                self.tables[call] = cache.fetch(layer, call, batch)
            # Detached, so that the table that is kept gains the values and no gradient's history.
            kept = self.tables[call]
            table = kept._replace(
                rows=kept.rows.detach().index_copy_(0, cache.places(batch, step), new)
            )
        if call not in self._handed_on and step is batch.steps(layer)[-1]:
            cache.hand_on(layer, call, batch, self.tables[call])
            self._handed_on.add(call)
        if step.kind == "kv_only":
            raise KVWritten
        return table
