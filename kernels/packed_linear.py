"""Products of a few float32 rows on a CPU, with copies of the weights that are laid out for them.

With few rows, a product waits for its weights to come from memory, and BLAS also rearranges them
at every call. A packed copy is rearranged once. Most checkpoints are saved in 16 bits, so float16
holds their weights as well as float32 does: FBGEMM then reads half the bytes, and still multiplies
and sums in float32. Other weights are packed by oneDNN, in float32.
"""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from tailrace.kernels import checks

_Product: TypeAlias = Callable[[Tensor], Tensor]
# Float16 holds a bfloat16 weight exactly unless it is under 2**-17. What a row may lose by those,
# as a share of its norm, is float32's own rounding.
_MOST_LOST = 2.0**-23
_ROWS_COMPARED = 4096  # at a time, so that the comparison needs little memory
# Outside these numbers of rows, the plain product is as fast.
_FLOAT16_ROWS, _FLOAT32_ROWS = range(1, 161), range(4, 513)


class LinearMap(NamedTuple):
    weight: Tensor  # [d_out, d_in]
    bias: Tensor | None = None


class _PackedWeight(NamedTuple):
    product: _Product
    rows: range  # for how many it is used
    source: LinearMap  # held, so that no other tensor takes its address


_in_use: ContextVar["PackedWeights | None"] = ContextVar("packed weights", default=None)


class PackedWeights:
    """Packed copies of as many of `maps` as fit in `most_bytes`. The weights must never change."""

    def __init__(self, maps: Iterable[LinearMap], most_bytes: float) -> None:
        self.nbytes = 0
        chosen: list[tuple[Callable[[LinearMap], _PackedWeight], LinearMap]] = []
        for each in maps:
            pack, width = (_in_float16, 2) if _fits_float16(each.weight) else (_in_float32, 4)
            if self.nbytes + width * each.weight.numel() <= most_bytes and _passes(pack):
                self.nbytes += width * each.weight.numel()
                chosen.append((pack, each))
        with ThreadPoolExecutor(torch.get_num_threads()) as threads:  # packing uses one core
            # The largest first, or one thread would be left with it at the end.
            chosen.sort(key=lambda pair: -pair[1].weight.numel())
            packing = [threads.submit(pack, each) for pack, each in chosen]
        self._packed = {_key(*done.result().source): done.result() for done in packing}

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Inside, on this thread, `linear` uses these copies. They have no gradient."""
        token = _in_use.set(self)
        try:
            yield
        finally:
            _in_use.reset(token)

    def product(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
        """As `F.linear`. None if the map was not packed, or its copy does not suit `x`."""
        packed = self._packed.get(_key(weight, bias))
        if packed is None or x.dtype != torch.float32:
            return None
        return packed.product(x) if x.numel() // x.shape[-1] in packed.rows else None


def packed_product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    """The product by the packed weights that are in use, if there are any and they have one."""
    weights = _in_use.get()
    return None if weights is None else weights.product(x, weight, bias)


def _key(weight: Tensor, bias: Tensor | None) -> tuple[int, torch.Size, int]:
    """Not by identity, since the unembedding comes as a new view each time."""
    return weight.data_ptr(), weight.shape, id(bias)


def _fits_float16(weight: Tensor) -> bool:
    for rows in weight.split(_ROWS_COMPARED):
        rows = rows.float()
        lost = rows.half().float().sub_(rows).norm(dim=1)
        if not (lost <= _MOST_LOST * rows.norm(dim=1)).all():
            return False
    return True


def _in_float16(source: LinearMap) -> _PackedWeight:
    operations = torch.ops.quantized
    bias = None if source.bias is None else source.bias.float()
    # Packing clamps its input in place, which leaves weights that fit float16 as they are.
    packed = operations.linear_prepack_fp16(source.weight.float().contiguous(), bias)
    multiply = operations.linear_dynamic_fp16.default
    return _PackedWeight(lambda x: multiply(x, packed), _FLOAT16_ROWS, source)


def _in_float32(source: LinearMap) -> _PackedWeight:
    operations, usual_rows = torch.ops.mkldnn, 32
    bias = None if source.bias is None else source.bias.float()
    packed = operations._reorder_linear_weight(source.weight.float().contiguous(), usual_rows)
    multiply = operations._linear_pointwise.default
    return _PackedWeight(lambda x: multiply(x, packed, bias, "none", [], ""), _FLOAT32_ROWS, source)


def _passes(pack: Callable[[LinearMap], _PackedWeight]) -> bool:
    """Whether this build of torch has the route, and it equals the plain product."""
    like = torch.empty(0, dtype=torch.float32, device="cpu")
    if pack is _in_float16:
        is_built = "fbgemm" in torch.backends.quantized.supported_engines
    else:
        is_built = torch.backends.mkldnn.is_available()

    def kernel(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return pack(LinearMap(weight, bias)).product(x)

    def trial() -> checks.Comparison:
        x, weight = checks.noise(1, 19, 17, like=like), checks.noise(33, 17, like=like, seed=1)
        return checks.against_float64(kernel, F.linear, x, weight.half().float(), weight[:, 0] / 3)

    return is_built and checks.passes("packed product", like.device, trial, variant=pack.__name__)
