"""A stage's blocks as one batch meets them: each runs only the rows that the plan sends it."""

from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import TypeAlias

from torch import Tensor, nn

from tailrace.engine.models.shell import BlockInputs
from tailrace.engine.models.weights import Weights
from tailrace.engine.tree.backward import Tape
from tailrace.engine.tree.batch import Batch, Step
from tailrace.engine.tree.kv_cache import BlockKV, KVWritten

# It is given (layer, the batch's residuals [rows, d_model]), to read or to change in place.
OutputHook: TypeAlias = Callable[[int, Tensor], None]
# While its context lasts, the sites in transformers' block are hooked for the rows of a step.
InnerHooks: TypeAlias = Callable[[nn.Module, Step], AbstractContextManager[None]]


class _Steps:
    """Runs steps of one batch through any block."""

    def __init__(self, weights: Weights, batch: Batch, inputs: BlockInputs) -> None:
        self.weights, self.batch, self.inputs = weights, batch, inputs
        self._step_inputs: dict[Step, BlockInputs] = {}

    def run(
        self, layer: int, hooks: InnerHooks | None, step: Step, x: Tensor, block_kv: BlockKV
    ) -> Tensor:
        if step not in self._step_inputs:
            self._step_inputs[step] = self.inputs if step.whole else self.inputs.take(step.sources)
        arguments = layer, x, self._step_inputs[step], block_kv(step)
        if hooks is None:
            return self.weights.run_block(*arguments)
        with hooks(self.weights.blocks[layer], step):
            return self.weights.run_block(*arguments)


class Block:
    """What makes one layer from the one before. Layer 0's is the embedding."""

    def __init__(self, layer: int, steps: _Steps, tape: Tape) -> None:
        self.layer, self._steps, self._tape = layer, steps, tape
        self.output_hook: OutputHook | None = None
        self.inner_hooks: InnerHooks | None = None

    def __call__(self, hidden: Tensor, *, attend: BlockKV) -> Tensor:
        """Every row's residual at this layer. Rows that nothing reads later keep their last one."""
        hidden = self._forward(hidden, attend) if self.layer else self._steps.inputs.hidden
        if self.output_hook is not None:
            self.output_hook(self.layer, hidden)
        return hidden

    def _forward(self, hidden: Tensor, block_kv: BlockKV) -> Tensor:
        run = partial(self._steps.run, self.layer, self.inner_hooks)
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


def blocks_for(weights: Weights, batch: Batch, inputs: BlockInputs, tape: Tape) -> list[Block]:
    """The blocks of one run of a batch. Those of forks with gradients go on the `tape`."""
    steps = _Steps(weights, batch, inputs)
    return [Block(layer, steps, tape) for layer in batch.layers]
