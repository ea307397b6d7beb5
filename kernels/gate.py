"""The middle of a gated MLP, SiLU(gate) × up (SwiGLU): on a GPU, one launch of Liger's kernel."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tailrace.kernels import checks


def reference(gate_and_up: Tensor) -> Tensor:
    """`swiglu` as it is defined."""
    gate, up = gate_and_up.chunk(2, -1)
    return F.silu(gate) * up


def swiglu(gate_and_up: Tensor) -> Tensor:
    """[..., d_mlp] from the gate and up projections side by side, [..., 2 * d_mlp]."""
    backward = gate_and_up.requires_grad and torch.is_grad_enabled()
    if gate_and_up.is_cpu and backward:
        return reference(gate_and_up)
    kernel = with_liger if gate_and_up.is_cuda else _in_place
    width = gate_and_up.shape[-1]

    def trial() -> checks.Comparison:
        rows = checks.noise(1, 3, width, like=gate_and_up)
        rows[0, 0, :2] = -100  # whose exponential overflows float32
        return checks.against_float64(kernel, reference, rows, backward=backward)

    variant = gate_and_up.dtype, width, backward
    if checks.passes("SwiGLU gate", gate_and_up.device, trial, variant=variant):
        return kernel(gate_and_up)
    return reference(gate_and_up)


def with_liger(gate_and_up: Tensor) -> Tensor:
    """The route of a GPU, with a fused backward pass too."""
    from liger_kernel.ops.swiglu import LigerFusedGateUpSiLUMulFunction

    overwrite_input = False
    rows = gate_and_up.flatten(0, -2)  # its backward pass takes no other shape
    with torch.cuda.device_of(rows):  # Triton launches on the current device
        neurons: Tensor = LigerFusedGateUpSiLUMulFunction.apply(rows, overwrite_input)
    return torch.unflatten(neurons, 0, gate_and_up.shape[:-1])


def _in_place(gate_and_up: Tensor) -> Tensor:
    """For a CPU: the output is the only tensor that is made."""
    gate, up = gate_and_up.chunk(2, -1)
    return F.silu(gate).mul_(up)
