"""What one batch hands to the next about their common ancestors.

Those are one path from the start of a sequence, so the one at position p is row p of the next
batch's tables. Attention needs them all. A convolution or a recurrence needs only enough to go on
from the joints, which are the ancestors that have a child in a later batch.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tailrace.engine.mixing import Mixing
from tailrace.engine.request import Ints
from tailrace.engine.tree.batch import Batch
from tailrace.engine.tree.token_tree import runs
from tailrace.engine.tree_mixer import MixerTable, Queries
from tailrace.kernels.tree_attention import to_device


class Carried(NamedTuple):
    """Part of one table, for the next batch."""

    table: MixerTable
    places: Tensor | None  # the positions of its rows, unless it has them all

    def put_into(self, rows: Tensor) -> MixerTable:
        if self.places is None:
            rows[: len(self.table.rows)] = self.table.rows
        else:
            rows.index_copy_(0, self.places, self.table.rows)
        return self.table._replace(rows=rows)


class _Choice(NamedTuple):
    """What is kept of the path."""

    rows: Tensor  # of this batch's table
    places: Tensor  # their positions
    joints: tuple[int, ...]  # the positions after which a state is kept
    states: Queries  # those, as rows of this batch's table


class Carrier:
    """Takes what is to be carried from the tables of one batch."""

    def __init__(self, batch: Batch, device: torch.device) -> None:
        self.batch, self.device = batch, device
        ends = batch.plan.ends[batch.kv_nodes]
        self._path = np.flatnonzero(ends > batch.nodes.stop)
        self._joints = np.flatnonzero(np.diff(ends[self._path], append=0))
        self._choices: dict[tuple[int, Mixing], _Choice] = {}

    def take(self, layer: int, mixing: Mixing, table: MixerTable) -> Carried:
        batch = self.batch
        if mixing.kind == "attention":
            assert batch.onward is not None
            return Carried(
                MixerTable(table.rows.index_select(0, batch.indices[batch.onward])), None
            )
        # A fork that starts at a later layer has left nothing here, and nor has its subtree.
        live = batch.live(layer)
        key = int(live[self._path].sum()), mixing
        if key not in self._choices:
            self._choices[key] = self._choose(*key, live)
        choice, states = self._choices[key], None
        if mixing.rule is not None and choice.joints:
            states = choice.states.states(table, mixing.rule)
        kept = MixerTable(table.rows.index_select(0, choice.rows), choice.joints, states)
        return Carried(kept, choice.places)

    def _choose(self, length: int, mixing: Mixing, live: np.ndarray) -> _Choice:
        """For the first `length` rows of the path."""
        batch, joints = self.batch, self._joints[self._joints < length]
        gaps = np.diff(joints, prepend=-1)
        if mixing.rule is None:
            with_state, n_rows = joints[:0], np.minimum(gaps, mixing.state[0])
        else:
            # A state is kept only where it is smaller than the rows since the joint before.
            state_bytes = math.prod(mixing.state) * torch.float32.itemsize
            pays = gaps * mixing.size * batch.plan.dtype.itemsize >= state_bytes
            with_state, n_rows = joints[pays], np.where(pays, 0, gaps)
        places: Ints = runs(joints + 1 - n_rows, n_rows)
        positions, rows = batch.plan.positions[batch.kv_nodes], self._path[with_state]
        return _Choice(
            rows=to_device(self._path[places], self.device),
            places=to_device(places, self.device),
            joints=tuple(with_state.tolist()),
            states=Queries(batch.kv_ends, positions, live, rows, self.device),
        )
