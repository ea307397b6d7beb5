"""A stage's blocks as one batch meets them: each runs only the rows that the plan sends it."""

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from typing import TypeAlias

from torch import Tensor

from tailrace.engine.models.weights import Rotary, Weights
from tailrace.engine.tree.backward import Tape
from tailrace.engine.tree.batch import Batch, Step
from tailrace.engine.tree.kv_cache import BlockKV, KVWritten

# It is given (layer, the batch's residuals [rows, d_model]), to read or to change in place.
Hook: TypeAlias = Callable[[int, Tensor], None]


class _Steps:
    """Runs steps of one batch through any block."""

    def __init__(self, weights: Weights, batch: Batch) -> None:
        self.weights, self.batch = weights, batch
        self._angles: dict[Step, Rotary] = {}

    def run(self, layer: int, step: Step, x: Tensor, block_kv: BlockKV) -> Tensor:
        if step not in self._angles:
            self._angles[step] = self._angles_of(step)
        return self.weights.run_block(layer, x, self._angles[step], block_kv(step))

    def _angles_of(self, step: Step) -> Rotary:
        if step.whole:
            return self._rotary
        return {
            kind: (cos.index_select(1, step.sources), sin.index_select(1, step.sources))
            for kind, (cos, sin) in self._rotary.items()
        }

    @cached_property
    def _rotary(self) -> Rotary:
        batch = self.batch
        return self.weights.rotary(batch.indices[batch.positions], batch.plan.dtype)


class Block:
    """What makes one layer from the one before. Layer 0's is the embedding."""

    def __init__(self, layer: int, steps: _Steps, tape: Tape) -> None:
        self.layer, self._steps, self._tape = layer, steps, tape
        self.output_hooks: list[Hook] = []

    def __call__(self, hidden: Tensor, *, attend: BlockKV) -> Tensor:
        """Every row's residual at this layer. Rows that nothing reads later keep their last one."""
        hidden = self._forward(hidden, attend) if self.layer else self._embed()
        for hook in self.output_hooks:
            hook(self.layer, hidden)
        return hidden

    def _embed(self) -> Tensor:
        batch = self._steps.batch
        tokens, positions = batch.indices[batch.tokens], batch.indices[batch.positions]
        return self._steps.weights.embed(tokens, positions, batch.plan.dtype)

    def _forward(self, hidden: Tensor, block_kv: BlockKV) -> Tensor:
        run = partial(self._steps.run, self.layer)
        for step in self._steps.batch.steps(self.layer):
            x = step.take(hidden)
            if step.kind == "taped":
                hidden = step.put(hidden, self._tape.record(self.layer, run, step, x, block_kv))
            elif step.kind == "forward":
                hidden = step.put(hidden, run(step, x, block_kv))
            else:
                with suppress(KVWritten):
                    run(step, x, block_kv)
        return hidden


def blocks_for(weights: Weights, batch: Batch, tape: Tape) -> list[Block]:
    """The blocks of one run of a batch. Those of forks with gradients go on the `tape`."""
    steps = _Steps(weights, batch)
    return [Block(layer, steps, tape) for layer in batch.layers]
