"""Sparse encoding on a GPU. A tile of pre-activations is selected from while it is in registers.

A tile's columns fall into groups of GROUP latents. For top-k, `_shortlist` keeps each group's two
largest values and notes its third. The k largest of the shortlist are the answer unless some
group's third value beats one of them, and `_mend` recomputes those groups. For a threshold,
`_above` appends every active latent to one list.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
import triton
import triton.language as tl
from torch import Tensor

from tailrace.kernels.encoder_reference import Active, Encoder
from tailrace.kernels.readback import read_later

GROUP = tl.constexpr(32)
NONE = tl.constexpr(float("-inf"))
# Rows are taken in chunks, so that a chunk's shortlist (14 bytes a group) stays near 100 MiB.
CHUNK_ELEMENTS = 1 << 28
FIRST_ROOM_PER_ROW = 256  # in the list of active latents; an encoder that needs more then keeps it
_room_per_row: WeakKeyDictionary[Encoder, int] = WeakKeyDictionary()


class Tile(NamedTuple):
    """The part of the product that one program computes, and how Triton compiles it."""

    BLOCK_ROWS: int
    BLOCK_LATENTS: int
    BLOCK_D: int
    num_warps: int
    num_stages: int

    def n_tiles(self, rows: int, n_latents: int) -> int:
        """How many tiles cover the product."""
        return int(triton.cdiv(rows, self.BLOCK_ROWS) * triton.cdiv(n_latents, self.BLOCK_LATENTS))


def choose_tile(x: Tensor, weight: Tensor) -> Tile:
    """Few rows are bound by reading the weights, and many by the tensor cores."""
    # A width that is no multiple of 16 is loaded an element at a time, and large tiles then spill.
    narrow = x.dtype == weight.dtype and x.dtype.itemsize == 2 and x.shape[1] % 16 == 0
    if len(x) <= 32:
        return Tile(16, 64, 128 if narrow else 32, 4, 4)
    return Tile(128, 256, 64, 8, 3) if narrow else Tile(128, 64, 32, 8, 3)


def top_k(
    x: Tensor, encoder: Encoder, values: Tensor, latents: Tensor, tile: Tile | None = None
) -> None:
    """Fill `values` and `latents` [rows, k]."""
    (n_latents, d_model), k = encoder.weight.shape, values.shape[1]
    operands = encoder.weight, encoder.gain, encoder.bias
    tile = tile or choose_tile(x, encoder.weight)
    n_groups = triton.cdiv(n_latents, tile.BLOCK_LATENTS) * tile.BLOCK_LATENTS // GROUP.value
    for start, chunk in _chunks(x, n_latents):
        rows = len(chunk)
        listed = values.new_empty(rows, 2 * n_groups)
        members = torch.empty_like(listed, dtype=torch.int8)
        thirds = values.new_empty(rows, n_groups)
        groups = members, thirds, n_groups, n_latents, d_model
        with torch.cuda.device_of(x):
            _shortlist[(tile.n_tiles(rows, n_latents),)](
                chunk, *operands, listed, *groups, rows, **tile._asdict()
            )
            best, slots = listed.topk(min(k, 2 * n_groups), sorted=False)
            _mend[(rows,)](
                *(chunk, *operands, *groups),
                *(best, slots, best.shape[1], values[start:], latents[start:], k),
                BLOCK_LATENTS=tile.BLOCK_LATENTS,
                BLOCK_K=max(256, triton.next_power_of_2(k)),
            )


class _List(NamedTuple):
    """A chunk's active latents, in no order. It is whole only if `needed` is within its length."""

    places: Tensor  # int32: row × n_latents + latent, with rows counted from the chunk's first
    values: Tensor
    needed: Tensor  # int32 [1]: how many are active


def above_threshold(x: Tensor, encoder: Encoder) -> Callable[[], Active]:
    """Queue the kernels. The function waits for their counts, and reruns any that lacked room."""
    n_latents, tile = len(encoder.weight), choose_tile(x, encoder.weight)
    room, chunks = _room_per_row.get(encoder, FIRST_ROOM_PER_ROW), list(_chunks(x, n_latents))
    lists = [_list_active(chunk, encoder, tile, len(chunk) * room) for _, chunk in chunks]
    read_counts = read_later(torch.cat([found.needed for found in lists])) if lists else list

    def finish() -> Active:
        parts = []
        for (start, chunk), found, count in zip(chunks, lists, read_counts(), strict=True):
            if count > len(found.places):
                _room_per_row[encoder] = triton.cdiv(5 * count, 4 * len(chunk))
                found = _list_active(chunk, encoder, tile, count)
            places, order = found.places[:count].sort()
            parts.append(Active(places.long() + start * n_latents, found.values[order]))
        return Active.join(parts, like=x)

    return finish


def _list_active(x: Tensor, encoder: Encoder, tile: Tile, room: int) -> _List:
    n_latents, d_model = encoder.weight.shape
    operands = encoder.weight, encoder.gain, encoder.bias, encoder.threshold
    count = x.new_zeros(1, dtype=torch.int32)
    found = _List(count.new_empty(room), count.new_empty(room, dtype=torch.float32), count)
    with torch.cuda.device_of(x):
        _above[(tile.n_tiles(len(x), n_latents),)](
            x, *operands, *found, room, n_latents, d_model, len(x), **tile._asdict()
        )
    return found


def _chunks(x: Tensor, n_latents: int) -> Iterator[tuple[int, Tensor]]:
    """The first row and the rows of runs within which every offset but a weight's fits 32 bits."""
    rows = max(1, CHUNK_ELEMENTS // max(n_latents, x.shape[1], 4096))
    rows = rows // 128 * 128 or rows
    for start in range(0, len(x), rows):
        chunk = x[start : start + rows].contiguous()
        yield start, chunk.clone() if chunk.data_ptr() % 16 else chunk


@triton.jit
def _place(n_rows, n_latents, BLOCK_ROWS: tl.constexpr, BLOCK_LATENTS: tl.constexpr):
    """This program's rows and tile of latents. Neighbours share both, and so the L2 cache."""
    band = 16 * tl.cdiv(n_latents, BLOCK_LATENTS)
    first, within = tl.program_id(0) // band * 16, tl.program_id(0) % band
    height = tl.minimum(tl.cdiv(n_rows, BLOCK_ROWS) - first, 16)
    return (first + within % height) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS), within // height


@triton.jit
def _multiply(x, weight, rows, latents, D: tl.constexpr, BLOCK_D: tl.constexpr):
    """The float32 sums [rows, latents]."""
    dims = tl.arange(0, BLOCK_D)
    x += rows[:, None] * D + dims[None, :]
    weight += latents[None, :].to(tl.int64) * D + dims[:, None]  # 1M × 4,096 passes 2**31
    sums = tl.zeros((rows.shape[0], latents.shape[0]), tl.float32)
    for first in range(0, D, BLOCK_D):
        if D % BLOCK_D == 0:
            a, b = tl.load(x), tl.load(weight)
        else:
            a = tl.load(x, mask=dims[None, :] < D - first, other=0)
            b = tl.load(weight, mask=dims[:, None] < D - first, other=0)
        if a.dtype == b.dtype and a.dtype != tl.float32:
            sums = tl.dot(a, b, sums)
        else:
            # Triton's default, one TF32 product, is only good to three digits.
            sums = tl.dot(a.to(tl.float32), b.to(tl.float32), sums, input_precision="tf32x3")
        x += BLOCK_D
        weight += BLOCK_D
    return sums


@triton.jit
def _affine(sums, gain, bias, latents, n_latents):
    """Values from sums [rows, latents]; NONE past the last latent."""
    real = latents < n_latents
    if gain is not None:
        sums *= tl.load(gain + latents, mask=real, other=0)[None, :]
    return sums + tl.load(bias + latents, mask=real, other=NONE)[None, :]


@triton.jit
def _in_groups(values):
    """[rows, GROUP, groups]. A group is every nth column, which one thread holds after a dot."""
    return tl.reshape(values, (values.shape[0], GROUP, values.shape[1] // GROUP))


@triton.jit
def _pop(groups):
    """Each group's largest value and which member that is, and the groups without it."""
    members = tl.arange(0, GROUP)[None, :, None]
    best = tl.max(groups, 1)
    member = tl.min(tl.where(groups == best[:, None, :], members, GROUP - 1), 1)
    return best, member, tl.where(members == member[:, None, :], NONE, groups)


@triton.jit
def _latent(group, member, BLOCK_LATENTS: tl.constexpr):
    """The latent that is this member of this group, as `_in_groups` arranges them."""
    across: tl.constexpr = BLOCK_LATENTS // GROUP
    return group // across * BLOCK_LATENTS + member * across + group % across


@triton.jit(do_not_specialize=["n_rows"])
def _shortlist(
    x, weight, gain, bias, listed, members, thirds, n_groups, n_latents, D: tl.constexpr, n_rows,
    BLOCK_ROWS: tl.constexpr, BLOCK_LATENTS: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    """Each group's two largest values and which members those are, and its third value."""
    rows, tile = _place(n_rows, n_latents, BLOCK_ROWS, BLOCK_LATENTS)
    latents = tile * BLOCK_LATENTS + tl.arange(0, BLOCK_LATENTS)
    # Past the edge a tile wraps round, so that the inner loop needs no mask.
    sums = _multiply(x, weight, rows % n_rows, latents % n_latents, D, BLOCK_D)
    groups = _in_groups(_affine(sums, gain, bias, latents, n_latents))
    group = (tile * groups.shape[2] + tl.arange(0, groups.shape[2]))[None, :]
    rows, real = rows[:, None], rows[:, None] < n_rows
    for rank in tl.static_range(2):
        best, member, groups = _pop(groups)
        slots = (2 * rows + rank) * n_groups + group
        tl.store(listed + slots, best, mask=real)
        tl.store(members + slots, member.to(tl.int8), mask=real)
    tl.store(thirds + rows * n_groups + group, tl.max(groups, 1), mask=real)


@triton.jit(do_not_specialize=["n_best", "k"])
def _mend(
    x, weight, gain, bias, members, thirds, n_groups, n_latents, D: tl.constexpr,
    best, best_slots, n_best, out_values, out_latents, k,
    BLOCK_LATENTS: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """One row's exact top k, from the top of its shortlist and the groups that hide winners."""
    row, ranks = tl.program_id(0), tl.arange(0, BLOCK_K)
    members += row * 2 * n_groups
    values = tl.load(best + row * n_best + ranks, mask=ranks < n_best, other=0)
    slots = tl.load(best_slots + row * n_best + ranks, mask=ranks < n_best, other=0).to(tl.int32)
    winners = _latent(slots % n_groups, tl.load(members + slots).to(tl.int32), BLOCK_LATENTS)
    # An empty place holds 0, which any active latent beats; a place past k holds what none does.
    values = tl.where(ranks < k, tl.maximum(values, 0.0), -NONE)
    bound = tl.min(values)
    for first in range(0, n_groups, 1024):
        groups = first + tl.arange(0, 1024)
        hidden = tl.load(thirds + row * n_groups + groups, mask=groups < n_groups, other=0)
        group = tl.min(tl.where(hidden > bound, groups, n_groups))
        while group < n_groups:
            member = tl.arange(0, GROUP)
            latents = _latent(group, member, BLOCK_LATENTS)
            sums = _row_sums(x + row * D, weight, latents % n_latents, D)
            rest = tl.reshape(_affine(sums[None, :], gain, bias, latents, n_latents), (GROUP,))
            listed = member == tl.load(members + group)
            listed |= member == tl.load(members + n_groups + group)
            rest = tl.where(listed, NONE, rest)
            challenger = tl.max(rest)
            while challenger > bound:
                latent = tl.min(tl.where(rest == challenger, latents, n_latents))
                loser = ranks == tl.min(tl.where(values == bound, ranks, BLOCK_K))
                values = tl.where(loser, challenger, values)
                winners = tl.where(loser, latent, winners)
                rest = tl.where(latents == latent, NONE, rest)
                bound, challenger = tl.min(values), tl.max(rest)
            group = tl.min(tl.where((hidden > bound) & (groups > group), groups, n_groups))
    places = row.to(tl.int64) * k + ranks
    tl.store(out_values + places, values, mask=ranks < k)
    tl.store(out_latents + places, tl.where(values > 0, winners, 0), mask=ranks < k)


@triton.jit
def _row_sums(x, weight, latents, D: tl.constexpr):
    """The float32 sums of one row with one group's latents, [GROUP]."""
    sums = tl.zeros((GROUP, 128), tl.float32)
    for first in range(0, D, 128):
        dims = first + tl.arange(0, 128)[None, :]
        a = tl.load(x + dims, mask=dims < D, other=0)
        b = tl.load(weight + latents[:, None].to(tl.int64) * D + dims, mask=dims < D, other=0)
        sums += a.to(tl.float32) * b.to(tl.float32)
    return tl.sum(sums, 1)


@triton.jit(do_not_specialize=["room", "n_rows"])
def _above(
    x, weight, gain, bias, threshold, places, kept, count, room, n_latents, D: tl.constexpr,
    n_rows, BLOCK_ROWS: tl.constexpr, BLOCK_LATENTS: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    """Append the active latents to `places` and `kept` while there is room. `count` counts all."""
    rows, tile = _place(n_rows, n_latents, BLOCK_ROWS, BLOCK_LATENTS)
    latents = tile * BLOCK_LATENTS + tl.arange(0, BLOCK_LATENTS)
    sums = _multiply(x, weight, rows % n_rows, latents % n_latents, D, BLOCK_D)
    values = _affine(sums, gain, bias, latents, n_latents)
    bound = tl.load(threshold + latents, mask=latents < n_latents, other=0)
    groups = _in_groups(tl.where(values > bound[None, :], values, NONE))
    group = (tile * groups.shape[2] + tl.arange(0, groups.shape[2]))[None, :]
    rows = rows[:, None]
    sizes = tl.where(rows < n_rows, tl.sum((groups > 0).to(tl.int32), 1), 0)
    row_sizes = tl.sum(sizes, 1)
    starts = tl.atomic_add(count, tl.sum(row_sizes), sem="relaxed")
    starts += (tl.cumsum(row_sizes, 0) - row_sizes)[:, None] + tl.cumsum(sizes, 1) - sizes
    for rank in range(tl.max(sizes)):
        best, member, groups = _pop(groups)
        slots = starts + rank
        fits = (rank < sizes) & (slots < room)
        place = rows * n_latents + _latent(group, member, BLOCK_LATENTS)
        tl.store(places + slots, place, mask=fits)
        tl.store(kept + slots, best, mask=fits)
