"""A head that is more than a norm, such as BERT's, run by the model's own code."""

from typing import Any, Protocol

import torch
from torch import Tensor

from tailrace.engine.errors import ModelError
from tailrace.engine.models.shell import Shell, block_output
from tailrace.engine.models.skeleton import is_within
from tailrace.engine.models.structure import Structure, stand_in
from tailrace.kernels.precision import full_float32


class HasWeights(Protocol):
    """A checkpoint, of which this needs only its skeleton and the tensors to fill it with."""

    name: str

    @property
    def skeleton(self) -> Any: ...

    @property
    def structure(self) -> Structure: ...

    def filled(self, name: str, like: Tensor) -> Tensor: ...


class _Unembedded(Exception):
    """Carries the unembedding's input out of the model."""


class OwnHead:
    """Takes residuals [rows, d_model] to the unembedding's input, times the logits' scale.

    It is differentiable, and computes in float32 on the device of its input.
    """

    def __init__(self, checkpoint: HasWeights) -> None:
        self.checkpoint = checkpoint
        self._shells: dict[torch.device, Shell] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_shells": {}}

    @full_float32()
    def __call__(self, x: Tensor) -> Tensor:
        structure = self.checkpoint.structure
        if structure.head.fault:
            raise ModelError(
                f"The logits of {self.checkpoint.name} cannot be read from a residual, because "
                f"{structure.head.fault}.\nIt has no lens, but can be scored, probed and edited."
            )
        if x.device not in self._shells:
            self._shells[x.device] = self._shell(x.device)
        if not len(x):  # a model may not take an empty batch
            return self(x.new_zeros(1, x.shape[1]))[:0]
        hidden = structure.residual.from_rows(x.float()[:, None])  # each row is a prompt of its own
        tokens = x.new_zeros(len(x), 1, dtype=torch.int64)
        try:
            self._shells[x.device].run(tokens, lambda _: block_output(hidden, structure.n_outputs))
        except _Unembedded as reached:
            unembedded: Tensor = reached.args[0]
        return (unembedded.reshape(len(x), -1) * structure.head.scale).to(x.dtype)

    def _shell(self, device: torch.device) -> Shell:
        """Only what follows the blocks has its real weights."""
        checkpoint, like = self.checkpoint, torch.empty(0, dtype=torch.float32, device=device)
        structure, paths = checkpoint.structure, checkpoint.structure.paths

        def tensor_for(name: str, empty: Tensor) -> Tensor:
            owner = name.rpartition(".")[0]
            holds_blocks = is_within(paths.blocks, owner)
            if holds_blocks or owner in structure.after_blocks:
                return checkpoint.filled(name, like)
            return stand_in(empty, device=device)

        shell = Shell(checkpoint.skeleton, paths, tensor_for, towers=structure.towers)
        shell.model.get_submodule(paths.unembedding).forward = _leave
        return shell


def _leave(x: Tensor) -> None:
    raise _Unembedded(x)
