"""Device tensors. Each operation is checked as CUDA would check it, and then runs on the host."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._mode_utils import no_dispatch

from tests.pretend_gpu.counts import source_line
from tests.pretend_gpu.shim import shim
from tests.pretend_gpu.streams import (
    Allocation,
    Copy,
    DeviceLike,
    Stream,
    Tick,
    current_stream,
    launch,
    machine,
)

# The host needs a value, or a result's size, from the device.
_WAITING = {
    *("_local_scalar_dense", "is_nonzero", "equal", "_linalg_check_errors"),
    *("nonzero", "masked_select", "bincount", "isin", "_coalesce", "_to_sparse"),
    *("_unique2", "unique_dim", "unique_consecutive"),
}
_UNINITIALISED = {"empty", "empty_strided", "empty_like", "new_empty", "new_empty_strided"}
_NO_KERNEL = _UNINITIALISED | {
    *("_unsafe_view", "is_same_size", "_has_compatible_shallow_copy_type"),
    *("is_coalesced", "_coalesced_", "_nnz", "sparse_dim", "dense_dim"),
    "_sparse_coo_tensor_with_dims_and_tensors",
}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_FILLING = {"fill_", "masked_fill", "masked_fill_", "index_fill", "index_fill_", "where"}


class DeviceTensor(Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    host: Tensor
    allocation: Allocation

    @staticmethod
    def __new__(
        cls: Any, host: Tensor, stream: Stream, allocation: Allocation | None = None
    ) -> "DeviceTensor":
        layout: dict[str, Any] = {"layout": host.layout}
        if host.layout == torch.strided:
            layout["strides"], layout["storage_offset"] = host.stride(), host.storage_offset()
            layout["storage_size"] = host.untyped_storage().nbytes()
        self: DeviceTensor = Tensor._make_wrapper_subclass(
            cls, host.shape, dtype=host.dtype, device=stream.device, **layout
        )
        self.host = host
        self.allocation = allocation or Allocation(stream, layout.get("storage_size", 0))
        if allocation is None and stream.graph:
            stream.graph.private.add(self.allocation)
        return self

    def numpy(self, *, force: bool = False) -> Any:
        if not force:
            raise TypeError(f"can't convert {self.device} device type tensor to numpy.")
        return self.detach().cpu().numpy()

    def tolist(self) -> Any:
        return self.detach().cpu().tolist()

    def data_ptr(self) -> int:
        return self.host.data_ptr()

    def untyped_storage(self) -> Any:
        return self.host.untyped_storage()

    def record_stream(self, stream: Any) -> None:
        self.allocation.lent_to.add(stream)

    def __repr__(self, **_: object) -> str:
        return f"{self.host!r} on {self.device}"

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise RuntimeError("a device tensor was pickled")

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        # In inference mode `to` arrives whole, and only its own code knows whether it copies.
        if function.overloadpacket is torch.ops.aten.to:
            return function.decompose(*args, **kwargs or {})
        return Operation(function, args, kwargs or {}).run()


class Generator(torch.Generator):
    """A device's generator gives other numbers than the host's, from the same seed."""

    on_device: dict[int, "Generator"] = {}  # noqa: RUF012  # operations get only its address

    def __new__(cls, device: DeviceLike = "cpu") -> "Generator":
        self = super().__new__(cls)
        if torch.device(device or "cpu").type == "cuda":
            cls.on_device[self._cdata] = self  # type: ignore[attr-defined]
        return self

    def __init__(self, device: DeviceLike = "cpu") -> None:
        pass

    def manual_seed(self, seed: int) -> "Generator":
        super().manual_seed(seed ^ 0x5EED if self in self.on_device.values() else seed)
        return self


def is_pinned(tensor: Tensor) -> bool:
    dense = tensor.layout == torch.strided
    return tensor.is_cpu and dense and bool(shim.is_pinned(tensor.data_ptr()))


def tensors_in(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


def on_host(value: Any) -> Any:
    """`value` with each device tensor replaced by the host tensor that holds its values."""
    if isinstance(value, list | tuple):
        return [on_host(each) for each in value]
    return value.host if isinstance(value, DeviceTensor) else value


def bits(tensor: Tensor) -> Tensor:
    """A copy that compares equal only where nothing was changed, NaNs included."""
    return tensor.detach().clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)


@dataclass
class Operation:
    """One call of an ATen operator that has a device tensor, or makes one."""

    function: Any
    args: Any
    kwargs: dict[str, Any]

    def __post_init__(self) -> None:
        self.name: str = self.function._schema.name.partition("::")[2]
        self.given = list(tensors_in([*self.args, *self.kwargs.values()]))
        self.inputs = [tensor for tensor in self.given if isinstance(tensor, DeviceTensor)]
        target = self.kwargs.get("device")
        self.leaves_device = target is not None and target.type != "cuda"
        self.stream = current_stream(
            self.inputs[0].device if target is None or self.leaves_device else target
        )
        self.written = [
            tensor
            for place, argument in enumerate(self.function._schema.arguments)
            if argument.alias_info and argument.alias_info.is_write
            for tensor in tensors_in(
                [*self.args[place : place + 1], self.kwargs.get(argument.name)]
            )
        ]
        self.is_view = self.function.is_view or self.name == "_unsafe_view"
        self.has_kernel = not (
            self.is_view
            or self.name in _NO_KERNEL
            or torch.Tag.inplace_view in self.function.tags
            or (self.leaves_device and target.type == "meta")
        )
        self.results: list[Tensor] = []  # the host tensors that a graph's replay fills again

    def run(self) -> Any:
        is_copy = self.name in ("copy_", "_to_copy")
        if not is_copy:
            self._check_devices()
        if (wait := self._reason_to_wait()) and self.stream.graph:
            self.stream.synchronize(wait)
        compute = self._host_function()
        if self.has_kernel:
            writes = [tensor for tensor in self.written if isinstance(tensor, DeviceTensor)]
            launch(self.name, self.stream, _repeat(compute, self.results), self.inputs, writes)
        if is_copy and not all(isinstance(tensor, DeviceTensor) for tensor in self.given):
            machine.deliver_copies(self.stream.clock, list(filter(is_pinned, self.given)))
        result = compute()
        if is_copy and self.has_kernel:
            result = self._cross(result)
        if wait:
            self.stream.synchronize(wait)
        if self.leaves_device:
            return result
        if self.name in _UNINITIALISED and result.layout == torch.strided:
            _poison(result)
        self._follow_resizing()
        return self._wrap(result)

    def _check_devices(self) -> None:
        generator = self.kwargs.get("generator")
        if generator is not None and generator._cdata not in Generator.on_device:
            raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
        if self.name.endswith("_like") or self.name.startswith(("new_", "_has_compatible")):
            return
        given = self.given
        if self.name in _INDEXING:
            if not isinstance(self.args[0], DeviceTensor):
                raise RuntimeError("indices should be on the same device as the indexed tensor")
            host_indices = {id(index) for index in tensors_in(self.args[1]) if index.is_cpu}
            given = [tensor for tensor in given if id(tensor) not in host_indices]
        takes_host_scalars = (
            self.name in _INDEXING | _FILLING
            or self.name.startswith("_foreach")
            or torch.Tag.pointwise in self.function.tags
        )
        for tensor in given:
            is_scalar = takes_host_scalars and tensor.is_cpu and not tensor.ndim
            if tensor.device != self.stream.device and not is_scalar:
                raise RuntimeError(
                    "Expected all tensors to be on the same device, but found "
                    f"{self.stream.device} and {tensor.device} ({self.function})"
                )

    def _reason_to_wait(self) -> str | None:
        if self.name in _INDEXING:
            indices = list(tensors_in(self.args[1]))
            fills = len(self.args) > 2 and self.args[2].numel() == 1
            if any(index.dtype == torch.bool for index in indices) and not fills:
                return "a mask as an index"
            return "an index on the host" if any(index.is_cpu for index in indices) else None
        if self.name == "repeat_interleave" and self.kwargs.get("output_size") is None:
            return self.name
        return self.name if self.name in _WAITING else None

    def _host_function(self) -> Any:
        """It holds host tensors only, so that a graph does not keep device memory alive."""
        function, args = self.function, on_host(self.args)
        kwargs = {name: on_host(value) for name, value in self.kwargs.items()}
        kwargs.pop("pin_memory", None)
        if "device" in kwargs and not self.leaves_device:
            kwargs["device"] = torch.device("cpu")
        if function in (torch.ops.aten.mm.dtype, torch.ops.aten.bmm.dtype):  # only CUDA has these
            function = _widened_product
        if function is torch.ops.aten.histc.default:  # only CUDA's takes integers
            function = _histogram

        def compute() -> Any:
            with torch._C._DisableAutocast(), torch.no_grad():
                return function(*args, **kwargs)

        return compute

    def _cross(self, result: Tensor) -> Tensor:
        """Account for a copy between the host and the device, if this is one."""
        in_place = self.name == "copy_"
        source = self.args[1] if in_place else self.args[0]
        to_device = isinstance(self.args[0], DeviceTensor) if in_place else not self.leaves_device
        if isinstance(source, DeviceTensor) == to_device or not source.numel():
            return result
        non_blocking = self.kwargs.get("non_blocking") or (in_place and any(self.args[2:]))
        if non_blocking and not to_device and not in_place:
            result = result.pin_memory()  # as torch does
        pinned = is_pinned(source if to_device else result)
        direction = "to the device" if to_device else "to the host"
        if self.stream.graph and not pinned:
            raise RuntimeError(
                "Cannot copy to or from the host in a CUDA graph unless it is pinned"
            )
        self.stream.note("pinned copy" if pinned else "pageable copy", direction)
        if not non_blocking or not (pinned or to_device):
            self.stream.synchronize(f"a copy {direction}")
        elif pinned and not self.stream.graph:
            finish = _watch(source) if to_device else _withhold(result)
            with machine.lock:
                machine.copies.append(Copy(self._tick(), None if to_device else result, finish))
        return result

    def _tick(self) -> Tick:
        return Tick(self.stream, self.stream.clock[self.stream])

    def _follow_resizing(self) -> None:
        for tensor in self.written:
            if isinstance(tensor, DeviceTensor) and tensor.layout == torch.strided:
                host = tensor.host
                if (tensor.shape, tensor.stride()) != (host.shape, host.stride()):
                    with no_dispatch():
                        tensor.data = DeviceTensor(host, self.stream, tensor.allocation)

    def _wrap(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return (list if isinstance(value, list) else tuple)(map(self._wrap, value))
        if not isinstance(value, Tensor):
            return value
        for tensor in self.written:
            if on_host(tensor) is value:
                return tensor
        if self.is_view:
            return DeviceTensor(value, self.stream, self.inputs[0].allocation)
        made = DeviceTensor(value, self.stream)
        self.results.append(value)
        if self.has_kernel and not self.stream.graph:
            made.allocation.write(self._tick())
        return made


def _repeat(compute: Any, results: list[Tensor]) -> Any:
    def step() -> None:
        for result, again in zip(results, tensors_in([compute()]), strict=False):
            result.copy_(again)

    return step


def _histogram(x: Tensor, *arguments: Any, **options: Any) -> Tensor:
    return torch.histc(x.double(), *arguments, **options).to(x.dtype)


def _widened_product(left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
    return left.to(dtype) @ right.to(dtype)


def _poison(tensor: Tensor) -> None:
    """Fill it with what reused memory may hold: NaN, True or a huge number."""
    if tensor.is_floating_point():
        tensor.fill_(torch.nan)
    else:
        tensor.fill_(True if tensor.dtype == torch.bool else torch.iinfo(tensor.dtype).max)


def _withhold(destination: Tensor) -> Any:
    """A copy to the host arrives only when the host has waited for it."""
    values = destination.clone()
    _poison(destination)

    def deliver() -> None:
        with torch.inference_mode():
            destination.copy_(values)

    return deliver


def _watch(source: Tensor) -> Any:
    """The source of a copy to the device must stay as it is until the host has waited for it."""
    before, line = bits(source), source_line()

    def check() -> None:
        if not torch.equal(bits(source), before):
            machine.faults.append(f"a pinned buffer changed before its copy at {line} was done")

    return check
