"""Launches of kernels that are not torch's. Triton's run in its interpreter."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from triton.runtime.jit import JITFunction

from tests.kernels.compiling import interpreting
from tests.pretend_gpu.shim import shim
from tests.pretend_gpu.streams import Step, current_stream, launch, machine
from tests.pretend_gpu.tensors import DeviceTensor, bits, on_host, tensors_in

# By a Triton kernel's name, a quicker function of the same arguments, as host tensors.
STAND_INS: dict[str, Callable[..., None]] = {}


def run_kernel(name: str, step: Step, arguments: Sequence[Any]) -> None:
    """Run `step` as one kernel. The tensors among `arguments` that it changes are its outputs."""
    given: list[Any] = list(tensors_in(arguments))
    for tensor in given:
        if not isinstance(tensor, DeviceTensor) or tensor.device != given[0].device:
            raise ValueError(f"{name} was given tensors on {given[0].device} and {tensor.device}")
    before = [tensor.host.clone() for tensor in given]
    with torch.inference_mode():  # in which any tensor can be written
        step()
        changed = [
            (tensor, old)
            for tensor, old in zip(given, before, strict=True)
            if not torch.equal(bits(tensor.host), bits(old))
        ]
        for tensor, old in changed:  # a graph that is being captured notes the old values
            _swap(tensor.host, old)
        launch(name, current_stream(given[0].device), step, given, [t for t, _ in changed])
        for tensor, new in reversed(changed):
            _swap(tensor.host, new)


def _swap(one: Tensor, other: Tensor) -> None:
    spare = one.clone()
    one.copy_(other)
    other.copy_(spare)


def intercept_triton() -> None:
    real_run = JITFunction.run

    def run(kernel: Any, *args: Any, grid: Any, warmup: bool, **options: Any) -> Any:
        arguments = [*args, *options.values()]
        devices = [tensor.device for tensor in tensors_in(arguments) if tensor.is_cuda]
        if not devices:
            return real_run(kernel, *args, grid=grid, warmup=warmup, **options)
        if devices[0].index != shim.get_device():
            raise ValueError(f"Triton launches on the current device, which is not {devices[0]}")
        name, host_args = kernel.fn.__name__, on_host(args)
        host_options = {key: on_host(value) for key, value in options.items()}

        def step() -> None:
            if name in STAND_INS:
                STAND_INS[name](*host_args, **host_options)
                return
            with machine.lock, interpreting():
                kernel[grid](*host_args, **host_options)

        return run_kernel(name, step, arguments)

    JITFunction.run = run
