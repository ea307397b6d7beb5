"""`install` puts the pretend device behind `torch.cuda`. Import this module before torch."""

from tests.pretend_gpu.shim import shim

# isort: split
import importlib
import math
import sys
import warnings
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from tests.pretend_gpu import graphs, kernels, streams, tensors
from tests.pretend_gpu.streams import DeviceLike, device_index, machine

NAME = "Pretend H100"
_MOST_ELEMENTS = 1 << 27
# These make a device tensor from none, so no tensor of ours is there to catch them.
_FACTORIES = [
    *("empty", "empty_strided", "zeros", "ones", "full", "eye", "scalar_tensor"),
    *("arange", "linspace", "logspace", "rand", "randn", "randint", "randperm", "_to_copy"),
]
_library = torch.library.Library("aten", "IMPL")  # its registrations last as long as it does


def install(visible: int = 1) -> None:
    """From now on torch sees `machine.visible` devices, and Ray cannot be imported."""
    sys.modules["ray"] = None  # type: ignore[assignment]  # its workers would have no such device
    for name in ("torch._dynamo", "transformers.modeling_utils", "peft"):
        importlib.import_module(name)  # each would look for a real driver
    machine.visible = visible
    _register_factories()
    vars(torch.cuda).update(_streams(), **_devices(), **_memory())
    vars(torch).update(Generator=tensors.Generator)
    Tensor.pin_memory, Tensor.is_pinned = _pin_memory, tensors.is_pinned  # type: ignore[assignment]
    _convert_parameters()
    kernels.intercept_triton()
    importlib.import_module("tests.pretend_gpu.stand_ins").install()


def _convert_parameters() -> None:
    """A host parameter cannot take a device tensor as its data, so `Module.to` makes a new one.

    That would untie shared parameters, which a real device does not.
    """
    torch.__future__.set_overwrite_module_params_on_conversion(True)
    apply = torch.nn.Module._apply

    def keeping_ties(module: torch.nn.Module, *arguments: Any, **options: Any) -> Any:
        first_names: dict[int, str] = {}
        named = module.named_parameters(remove_duplicate=False)
        ties = {name: first_names.setdefault(id(x), name) for name, x in named}
        apply(module, *arguments, **options)  # type: ignore[no-untyped-call]
        for name, first in ties.items():
            if name != first:
                path, _, own_name = name.rpartition(".")
                setattr(module.get_submodule(path), own_name, module.get_parameter(first))
        return module

    torch.nn.Module._apply = keeping_ties  # type: ignore[assignment]


def _register_factories() -> None:
    def run(function: Any, *args: Any, **kwargs: Any) -> Any:
        if args and isinstance(args[0], list) and math.prod(args[0]) > _MOST_ELEMENTS:
            raise RuntimeError(f"{args[0]} is too large for the host. Mark the test real_gpu.")
        return tensors.Operation(function, args, kwargs).run()

    functions = [torch.ops.aten.copy_.default]
    for packet in (getattr(torch.ops.aten, name) for name in _FACTORIES):
        for function in (getattr(packet, overload) for overload in packet.overloads()):
            names = {argument.name for argument in function._schema.arguments}
            if "device" in names and "names" not in names:
                functions.append(function)
    with warnings.catch_warnings(action="ignore"):  # that they replace torch's own
        for function in functions:
            if torch._C._dispatch_has_kernel(function.name()):
                _library.impl(function, partial(run, function), "CUDA")


def _streams() -> dict[str, Any]:
    return {
        "Stream": streams.Stream,
        "Event": streams.Event,
        "stream": streams.on_stream,
        "current_stream": streams.current_stream,
        "default_stream": streams.default_stream,
        "synchronize": streams.synchronize,
        "CUDAGraph": graphs.CUDAGraph,
        "graph": graphs.graph,
        "graph_pool_handle": object,
        "is_current_stream_capturing": lambda: streams.current_stream().graph is not None,
    }


def _devices() -> dict[str, Any]:
    def device_of(tensor: Tensor) -> AbstractContextManager[None]:
        return streams.on_device(tensor.device) if tensor.is_cuda else nullcontext()

    def properties(device: DeviceLike = None) -> SimpleNamespace:
        device_index(device)
        return SimpleNamespace(
            name=NAME, total_memory=machine.capacity, major=9, minor=0, multi_processor_count=132
        )

    return {
        "_lazy_init": lambda: None,
        "is_available": lambda: True,
        "device_count": lambda: machine.visible,
        "current_device": shim.get_device,
        "set_device": lambda device: shim.set_device(device_index(device)),
        "device": streams.on_device,
        "device_of": device_of,
        "get_device_properties": properties,
        "is_bf16_supported": lambda including_emulation=True: True,
        "manual_seed_all": lambda seed: None,
    }


def _memory() -> dict[str, Any]:
    def allocated(device: DeviceLike = None) -> int:
        return machine.allocated[device_index(device)]

    def reset_peak(device: DeviceLike = None) -> None:
        machine.peak[device_index(device)] = allocated(device)

    def register(start: int, size: int, flags: int) -> int:
        shim.pin(start, size)
        return 0

    def unregister(start: int) -> int:
        shim.unpin(start)
        return 0

    runtime = SimpleNamespace(cudaHostRegister=register, cudaHostUnregister=unregister)
    return {
        "mem_get_info": lambda device=None: (
            machine.capacity - allocated(device),
            machine.capacity,
        ),
        "memory_allocated": allocated,
        "memory_reserved": allocated,
        "max_memory_allocated": lambda device=None: machine.peak[device_index(device)],
        "reset_peak_memory_stats": reset_peak,
        "empty_cache": lambda: None,
        "cudart": lambda: runtime,
    }


def _pin_memory(tensor: Tensor) -> Tensor:
    if tensors.is_pinned(tensor):
        return tensor
    return torch.empty_like(tensor, pin_memory=True).copy_(tensor)
