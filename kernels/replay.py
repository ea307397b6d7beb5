"""A CPU's counterpart of a CUDA graph: a function's arithmetic, replayed on fixed buffers.

With a few rows, a block spends longer in Python, in making views and in allocating than in its
products. A replay has none of those. Only operations whose shapes never depend on their values can
be recorded, and any other use of a tensor ends the recording.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_ALIGNMENT = 64


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These tell of a tensor, and nothing of its values. `get` is any attribute, such as its shape.
_FACTS = _names("get len size dim numel stride data_ptr is_contiguous is_floating_point")
# These give views, which last as long as their buffers. A few copy if they must.
_VIEWS = _names(
    """get getitem view view_as reshape flatten unflatten transpose permute squeeze unsqueeze expand
    expand_as split chunk unbind unsafe_split_with_sizes contiguous to float type_as detach"""
)
_BINARY = _names("add sub mul div")
_TAKE_OUT = _BINARY | _names("addcmul cat linalg_vector_norm")
_ARITHMETIC = _TAKE_OUT | _names(
    """iadd imul radd rmul rsub neg pow square sqrt rsqrt exp tanh sigmoid softplus relu silu gelu
    clamp mean sum clone copy pad stack repeat dropout layer_norm rms_norm linear addmm
    linear_pointwise linear_dynamic_fp16"""
)


class NotReplayable(Exception):
    """A function did something that a replay could get wrong, or its buffers did not fit."""


class Recorder(TorchFunctionMode):
    """Inside, each operation is noted in `steps`, and what it makes is put in `memory`.

    `memory` is bytes. Recordings that never run at the same time may share it.
    """

    def __init__(self, memory: Tensor) -> None:
        super().__init__()
        self.memory = memory
        self.steps: list[Callable[[], object]] = []
        self._used, self._is_paused = 0, False

    def buffer(self, like: Tensor) -> Tensor:
        """A copy in `memory`, with the same strides, since those decide what is a view."""
        template = torch.empty_like(like, device="meta")
        start = self._used
        self._used += like.nbytes + -like.nbytes % _ALIGNMENT
        if self._used > len(self.memory):
            raise NotReplayable("its buffers are too large")
        flat = self.memory[start : self._used].view(like.dtype)
        return flat.as_strided(like.shape, template.stride()).copy_(like)

    def call(self, function: Callable[[], Tensor]) -> Tensor:
        """Note `function` as one step, whatever it does. It is called now, and at every replay."""
        self._is_paused = True
        try:
            return self._noted(function, function())
        finally:
            self._is_paused = False

    def __torch_function__(
        self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if self._is_paused:
            return function(*args, **kwargs or {})
        name = function.__name__.partition(".")[0].strip("_")
        if name not in _FACTS and name not in _VIEWS and name not in _ARITHMETIC:
            raise NotReplayable(name)
        match args:
            # torch would make a tensor of the number at every call, and then convert it.
            case Tensor(dtype=torch.float32) as x, int() | float() as number if name in _BINARY:
                args = x, x.new_tensor(number)
        step = partial(function, *args, **kwargs or {})
        result = step()
        first = result[0] if isinstance(result, tuple | list) and result else result
        if not isinstance(first, Tensor):
            return result
        given = _tensors([args, list(step.keywords.values())])
        if name == "getitem" and len(given) > 1:
            raise NotReplayable("an index that is a tensor")
        if _address(first) in map(_address, given):
            if name not in _VIEWS:  # it works in place
                self.steps.append(step)
            return result
        if name in _TAKE_OUT:
            result, writing = self.buffer(result), getattr(torch, name, function)  # no method does
            self.steps.append(partial(writing, *args, **step.keywords, out=result))
            return result
        return self._noted(step, result)

    def _noted(self, step: Callable[[], Tensor], result: Tensor) -> Tensor:
        buffer = self.buffer(result)
        self.steps.append(lambda: buffer.copy_(step()))
        return buffer


def _tensors(value: Any) -> list[Tensor]:
    if isinstance(value, slice):
        value = value.start, value.stop, value.step
    if isinstance(value, tuple | list):
        return [tensor for each in value for tensor in _tensors(each)]
    return [value] if isinstance(value, Tensor) else []


def _address(tensor: Tensor) -> int:
    """That of its storage. A weight that oneDNN has packed shows none."""
    return id(tensor) if tensor.is_mkldnn else tensor.untyped_storage().data_ptr()
