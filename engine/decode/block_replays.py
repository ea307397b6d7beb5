"""A step's blocks on a CPU: with few rows, each is recorded once and then replayed."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tailrace.engine.attention import attend_over
from tailrace.engine.mixing import Mixer, Survey, current_mixer, mixing
from tailrace.engine.models.shell import BlockCall, BlockInputs, map_tensors
from tailrace.engine.models.weights import Weights
from tailrace.kernels import checks
from tailrace.kernels.attention_call import AttentionCall
from tailrace.kernels.recurrence import RecurrenceRule, Update
from tailrace.kernels.replay import NotReplayable, Recorder

# With more rows, or with buffers that need more memory, the products take nearly all the time.
_MOST_ROWS, _MEMORY_BYTES = 64, 16 << 20
# Recording takes as long as about this many replays save. A lone row is sure to come up again.
_STEPS_BEFORE_RECORDING = 4


class _Replay(NamedTuple):
    inputs: list[Tensor]  # the buffers of the residual, and of each tensor among the arguments
    steps: Sequence[Callable[[], object]]
    output: Tensor

    def __call__(self, layer: int, x: Tensor, inputs: BlockInputs, mixer: Mixer) -> Tensor:
        given = [x]
        map_tensors(given.append, inputs.of(layer))
        with mixing(mixer), torch.inference_mode():  # in which each operation costs less
            torch._foreach_copy_(self.inputs, given)
            for step in self.steps:
                step()
        return self.output.clone()  # the next block uses the same memory


class BlockReplays:
    """The replays of one stage's blocks, by number of rows. They serve every generation."""

    def __init__(self) -> None:
        self._memory = torch.empty(_MEMORY_BYTES, dtype=torch.uint8, device="cpu")
        self._replays: dict[tuple[int, int], _Replay] = {}  # by layer and rows
        self._seen: Counter[tuple[int, int]] = Counter()
        self._refused: set[int] = set()  # layers, such as those whose experts are chosen by value

    def run_block(
        self, weights: Weights, layer: int, x: Tensor, inputs: BlockInputs, mixer: Mixer
    ) -> Tensor:
        """As `weights.run_block`. Hooks inside the block would not be called."""
        block, rows = weights.blocks[layer], x.shape[0]
        if rows > _MOST_ROWS or block._forward_pre_hooks or block._forward_hooks:
            return weights.run_block(layer, x, inputs, mixer)
        if (layer, rows) not in self._replays and layer not in self._refused:
            self._seen[layer, rows] += 1
            if rows == 1 or self._seen[layer, rows] > _STEPS_BEFORE_RECORDING:
                self._make(weights, layer, x, inputs)
        return self._replays.get((layer, rows), weights.run_block)(layer, x, inputs, mixer)

    def _make(self, weights: Weights, layer: int, x: Tensor, inputs: BlockInputs) -> None:
        """Record a block, and keep that if it equals the block itself on other rows."""
        try:
            replay = _record(weights, layer, x, inputs, Recorder(self._memory))
        except NotReplayable:
            self._refused.add(layer)
            return

        def trial() -> checks.Comparison:
            # Each row is a sequence of its own, so this mixer leaves nothing behind.
            alone = attend_over(np.arange(len(x)) + 1, np.zeros(len(x), np.int64), x.device)
            arguments = layer, checks.noise(*x.shape, like=x), inputs, alone
            return checks.Comparison(replay(*arguments), weights.run_block(*arguments))

        variant = weights.checkpoint.config.model_type, weights.checkpoint.mixings[layer]
        if checks.passes("replay of a block", x.device, trial, variant=variant):
            self._replays[layer, len(x)] = replay
        else:
            self._refused.add(layer)


def _record(
    weights: Weights, layer: int, x: Tensor, inputs: BlockInputs, recorder: Recorder
) -> _Replay:
    buffers: list[Tensor] = []

    def buffered(tensor: Tensor) -> Tensor:
        buffers.append(recorder.buffer(tensor))
        return buffers[-1]

    hidden, (arguments, keywords) = map_tensors(buffered, (x, inputs.of(layer)))
    calls = [BlockCall(layer - 1, hidden, arguments, keywords)] * layer
    with recorder:
        mixer = _RecordedMixer(recorder)
        output = weights.run_block(layer, hidden, BlockInputs(hidden, calls, len(x)), mixer)
    return _Replay(buffers, recorder.steps, output)


class _RecordedMixer(Mixer):
    """Leaves each call to the mixer of the replay. While it is recorded, the call gives zeros."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder

    def attend(self, query: Tensor, key: Tensor, value: Tensor, call: AttentionCall) -> Tensor:
        return self._leave(lambda: current_mixer().attend(query, key, value, call))

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self._leave(lambda: current_mixer().convolve(x, weight, bias))

    def recur(self, query: Tensor, update: Update, rule: RecurrenceRule) -> Tensor:
        return self._leave(lambda: current_mixer().recur(query, update, rule))

    def _leave(self, call: Callable[[], Tensor]) -> Tensor:
        with mixing(Survey()):
            return self.recorder.call(call)
