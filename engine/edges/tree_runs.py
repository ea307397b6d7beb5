"""Altered copies of some prompts on the tree's blocks, as branches from their shared tokens."""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, NoReturn, TypeAlias

import numpy as np
import torch
from torch import Tensor

from tailrace.engine.anatomy.places import Visit
from tailrace.engine.attention import attend_over
from tailrace.engine.edges.runs import ContrastLine, Runs, Stopped, unchanged
from tailrace.engine.errors import ModelError
from tailrace.engine.mixing import Mixer
from tailrace.engine.models.shell import BlockInputs
from tailrace.engine.models.weights import Weights
from tailrace.engine.request import Ints
from tailrace.engine.sites import Site
from tailrace.kernels.attention_call import AttentionCall
from tailrace.kernels.copy_attention import CopyLayout, KeysAndValues, copy_attention
from tailrace.kernels.tree_attention import to_device

# Attention's output, from the queries, the same rows' keys and values, and what the block asks.
_Attention: TypeAlias = Callable[[Tensor, KeysAndValues, AttentionCall], Tensor]


class _AttentionOnly(Mixer):
    """The mixer of a block whose tokens reach each other only by its heads."""

    def __init__(self, attention: _Attention) -> None:
        self._attention = attention

    def attend(self, query: Tensor, key: Tensor, value: Tensor, call: AttentionCall) -> Tensor:
        own = KeysAndValues(key.to(value.dtype), value)
        return self._attention(query.to(value.dtype), own, call)

    def convolve(self, *_: Any, **__: Any) -> NoReturn:
        raise ModelError(
            "This model has no graph of edges between heads and MLPs: a block also mixes its "
            "tokens by a convolution or a recurrence.\n`patch` works on whichever sites it has."
        )

    recur = convolve


class _Step(NamedTuple):
    """The same rows of every copy, going through a block together."""

    rows: Tensor  # among all the copies' rows
    inputs: BlockInputs
    layout: CopyLayout


class TreeRuns(Runs):
    """The shared tokens are run once, when this is made, and only their keys and values stay."""

    def __init__(self, weights: Weights, lines: Sequence[ContrastLine]) -> None:
        super().__init__(lines, weights.checkpoint.depth, weights.like)
        self._weights, self._starts = weights, np.array([line.start for line in lines])
        self._inputs = self._own_inputs(corrupted=False)
        positions = np.arange(self._starts.max())
        self._shared_positions = np.where(positions < self._starts[:, None], positions, -1)
        self._shared = self._run_shared()
        self._steps: dict[tuple[int, str], _Step] = {}

    @property
    def rows_per_copy(self) -> int:
        return len(self.lines) * self.n_rows

    def embed(self, *, corrupted: bool) -> Tensor:
        inputs = self._own_inputs(corrupted=True) if corrupted else self._inputs
        return inputs.hidden.view(len(self.lines), 1, self.n_rows, -1)

    def run(
        self, layer: int, x: Tensor, sites: Collection[Site] = (), visit: Visit = unchanged
    ) -> Tensor:
        return self.through(range(layer, self.depth), x, sites, visit)

    def finish(self, layer: int, x: Tensor) -> Tensor:
        """In the last block, the rows that are not scored stop at their keys and values."""
        last, copies, kept = self.depth - 1, x.shape[1], list[KeysAndValues]()
        if layer > last or self.n_rows == self.scored_rows.shape[1]:
            return super().finish(layer, x)
        hidden = self.through(range(layer, last), x).flatten(0, 2)
        unscored, scored = (self._step(copies, name) for name in ("unscored", "scored"))
        with suppress(Stopped):
            mixer = _AttentionOnly(partial(_keep_and_stop, kept))
            self._weights.run_block(last + 1, hidden[unscored.rows], unscored.inputs, mixer)
        output = self._block(last, hidden[scored.rows], scored, kept)
        return torch.unflatten(output, 0, (len(x), copies, -1))

    def through(
        self, blocks: range, x: Tensor, sites: Collection[Site] = (), visit: Visit = unchanged
    ) -> Tensor:
        def visit_rows(site: Site, rows: Tensor) -> Tensor:
            if site not in sites:
                return rows
            own = rows.unflatten(0, x.shape[:3])
            return rows if (new := visit(site, own)) is own else new.flatten(0, 2)

        all_sites, step = self._weights.checkpoint.sites, self._step(x.shape[1], "all")
        hidden = visit_rows(blocks.start, x.to(self.dtype).flatten(0, 2))
        for block in blocks:
            module = self._weights.blocks[block + 1]
            inner = [s for s in sites if isinstance(s, str) and all_sites.layer(s) == block + 1]
            with all_sites.visiting(module, inner, visit_rows, block=block):
                hidden = self._block(block, hidden, step)
            hidden = visit_rows(block + 1, hidden)
        return torch.unflatten(hidden, 0, x.shape[:3])

    def _block(
        self, block: int, x: Tensor, step: _Step, earlier: Sequence[KeysAndValues] = ()
    ) -> Tensor:
        def attention(query: Tensor, own: KeysAndValues, call: AttentionCall) -> Tensor:
            if self._shared:
                shared = self._shared[block]
            else:
                shared = KeysAndValues(
                    *(each[:0].expand(len(self.lines), -1, -1, -1) for each in own)
                )
            return copy_attention(query, shared, [*earlier, own], step.layout, call)

        return self._weights.run_block(block + 1, x, step.inputs, _AttentionOnly(attention))

    def _step(self, copies: int, name: str) -> _Step:
        """That of "all" the rows, of the "unscored" ones, or of the "scored" after those."""
        if (copies, name) not in self._steps:
            every = np.arange(self.n_rows)
            unscored = np.array([np.delete(every, scored) for scored in self.scored_rows])
            parts = {
                "all": [np.tile(every, (len(self.lines), 1))],
                "unscored": [unscored],
                "scored": [unscored, self.scored_rows],
            }[name]
            line, copy, row = np.broadcast_arrays(
                np.arange(len(self.lines))[:, None, None],
                np.arange(copies)[:, None],
                parts[-1][:, None],
            )
            positions = [part + self._starts[:, None] for part in parts]
            self._steps[copies, name] = _Step(
                to_device(((line * copies + copy) * self.n_rows + row).ravel(), self.device),
                self._inputs.take(to_device((line * self.n_rows + row).ravel(), self.device)),
                CopyLayout(self._shared_positions, positions, copies),
            )
        return self._steps[copies, name]

    def _own_inputs(self, *, corrupted: bool) -> BlockInputs:
        # Padding repeats the last token at its position, since the next may be past the context.
        positions = [
            np.minimum(np.arange(self.n_rows) + line.start, len(line.clean) - 1)
            for line in self.lines
        ]
        return self._inputs_at(positions, corrupted=corrupted)

    def _inputs_at(self, positions: list[Ints], *, corrupted: bool = False) -> BlockInputs:
        ids = [line.corrupted if corrupted else line.clean for line in self.lines]
        tokens = [own[places] for own, places in zip(ids, positions, strict=True)]
        both = to_device(np.array([np.concatenate(tokens), np.concatenate(positions)]), self.device)
        return self._weights.inputs(both[0], both[1], self.dtype)

    def _run_shared(self) -> list[KeysAndValues]:
        """Each block's, [lines, shared tokens, ...]. The list is empty if no line shares any."""
        starts, kept = self._starts, list[KeysAndValues]()
        if not starts.any():
            return kept
        positions, ends = [np.arange(start) for start in starts], starts.cumsum()
        inputs = self._inputs_at(positions)
        tree = attend_over(ends.repeat(starts), np.concatenate(positions), self.device)

        def attention(query: Tensor, own: KeysAndValues, call: AttentionCall) -> Tensor:
            kept.append(own)
            if len(kept) == self.depth:
                raise Stopped
            return tree.attend(query, *own, call)

        hidden = inputs.hidden
        with suppress(Stopped):
            for layer in range(1, self.depth + 1):
                hidden = self._weights.run_block(layer, hidden, inputs, _AttentionOnly(attention))
        rows = to_device((ends - starts)[:, None] + self._shared_positions, self.device)
        return [KeysAndValues(keys[rows], values[rows]) for keys, values in kept]


def _keep_and_stop(
    kept: list[KeysAndValues], _: Tensor, own: KeysAndValues, __: object
) -> NoReturn:
    kept.append(own)
    raise Stopped
