"""Attention over a token tree, where each row attends to itself and its ancestors.

Rows are in depth-first order, so a run of queries needs only the first one's ancestors and the rows
up to the last. Each such tile gathers those keys, and the cost is rows × depth, not rows squared.
On a CPU, a long run with no branch needs no mask, and goes through plain causal attention.

Keys and values come as one tensor, `kv` [rows, 2, kv_heads, d_head].
"""

import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from tailrace.kernels import checks

GPU_TILE = 64
CHAIN_QUERIES, CHAIN_DEPTH = 128, 1024  # a run that is shorter or shallower is quicker in tiles
_NO_WINDOW = 2**31 - 1
# With a mask, cuDNN gives NaN gradients at key lengths of 64 mod 128 (PyTorch issue 196678), and
# plans again for each shape. On an H100 torch would pick it first.
_MASKED_BACKENDS = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_backend_lock = threading.Lock()  # the choice is the whole process's, and replicas run on threads


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """An array as a tensor, without waiting for a GPU to finish what it has queued."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def _all_to_device(arrays: Sequence[np.ndarray], dtype: type, device: torch.device) -> list[Tensor]:
    """Arrays as flat tensors, in one copy. Each is aligned, or Triton would compile again."""
    starts = np.cumsum([0, *(-(-array.size // 16) * 16 for array in arrays)]).tolist()
    spans = [slice(start, start + a.size) for start, a in zip(starts, arrays, strict=False)]
    joined: np.ndarray = np.zeros(starts[-1], dtype)
    for span, array in zip(spans, arrays, strict=True):
        joined[span] = array.ravel()
    tensor = to_device(joined, device)
    return [tensor[span] for span in spans]


@dataclass(frozen=True)
class _Tiling:
    """The PyTorch path's indices. Tiles with about as many keys are padded into one call.

    The query heads that share a key head become more queries of one head: larger products.
    """

    gather: Tensor  # from [queries * heads] to [tiles, kv_heads, group * tile]
    scatter: Tensor  # and back
    keys: list[Tensor]  # for each call, [tiles * width] rows of `kv`
    biases: list[Tensor]  # [tiles, 1, group * tile, width]: 0 where a key is visible, else -inf


class _Chain(NamedTuple):
    """A long run of queries, each the parent of the next."""

    queries: slice
    ancestors: Tensor  # the rows of `kv` that the first one sees, besides itself


@dataclass(frozen=True, kw_only=True)
class TreeLayout:
    """Who attends to whom, among the rows of `kv`. It is made once and used by many blocks."""

    ends: np.ndarray  # [rows]: row i's subtree is the rows from i to ends[i]
    positions: np.ndarray  # [rows]
    live: np.ndarray  # ascending rows that hold a key; every query's ancestors are among them
    queries: np.ndarray  # ascending rows
    window: int | None  # a query sees this many positions, its own included
    device: torch.device
    _tilings: dict[tuple[int, int, torch.dtype], _Tiling] = field(default_factory=dict, init=False)

    def visible(self, queries: np.ndarray, keys: np.ndarray) -> np.ndarray:
        """The mask [..., queries, keys] for rows given as [..., queries] and [..., keys]."""
        query, key = queries[..., :, None], keys[..., None, :]
        visible: np.ndarray = (key <= query) & (query < self.ends[key])
        if self.window:
            visible &= self.positions[query] - self.positions[key] < self.window
        return visible

    def bias(self, dtype: torch.dtype) -> Tensor:
        """The mask [queries, rows] for `dense_attention`: 0 where a key is visible, else -inf."""
        visible = self.visible(self.queries, np.arange(len(self.ends)))
        return _as_bias(visible, dtype, self.device)

    def tile_keys(self, tile: int) -> list[np.ndarray]:
        """For each run of `tile` queries, the rows that any of them may see."""
        live_ends, tiles = self.ends[self.live], []
        for start in range(0, len(self.queries), tile):
            queries = self.queries[start : start + tile]
            stop = np.searchsorted(self.live, queries[-1], side="right")
            keys = self.live[:stop][live_ends[:stop] > queries[0]]
            if self.window:
                keys = keys[self.positions[keys] > self.positions[queries].min() - self.window]
            tiles.append(keys)
        return tiles

    @cached_property
    def packed(self) -> list[Tensor]:
        """The Triton kernel's view: queries, every tile's keys, their offsets, ends, positions."""
        keys = self.tile_keys(GPU_TILE)
        offsets = np.cumsum([0, *map(len, keys)])
        arrays = self.queries, np.concatenate(keys), offsets, self.ends, self.positions
        return _all_to_device(arrays, np.int32, self.device)

    @cached_property
    def chains(self) -> list[_Chain]:
        queries, positions = self.queries, self.positions[self.queries]
        breaks = np.flatnonzero((np.diff(queries) != 1) | (np.diff(positions) != 1)) + 1
        chains = []
        for start, stop in pairwise([0, *breaks.tolist(), len(queries)]):
            deep = CHAIN_DEPTH <= positions[stop - 1] < (self.window or _NO_WINDOW)
            if deep and stop - start >= CHAIN_QUERIES:
                earlier = self.live[self.live < queries[start]]
                ancestors = earlier[self.ends[earlier] > queries[start]]
                chains.append(_Chain(slice(start, stop), torch.from_numpy(ancestors)))
        return chains

    @cached_property
    def unchained(self) -> tuple[Tensor, "TreeLayout"]:
        """Which queries are in no chain, and the layout of those alone."""
        others = np.ones(len(self.queries), bool)
        for chain in self.chains:
            others[chain.queries] = False
        return torch.from_numpy(np.flatnonzero(others)), replace(self, queries=self.queries[others])

    def tiling(self, heads: int, kv_heads: int, dtype: torch.dtype) -> _Tiling:
        if (heads, kv_heads, dtype) not in self._tilings:
            self._tilings[heads, kv_heads, dtype] = self._tile(heads, kv_heads, dtype)
        return self._tilings[heads, kv_heads, dtype]

    def _tile(self, heads: int, kv_heads: int, dtype: torch.dtype) -> _Tiling:
        count, group = len(self.queries), heads // kv_heads
        # Gathering a tile's keys costs the same for few queries as for many, so deep trees take
        # larger tiles; but a tile also wastes about half its own square.
        depth = min(self.positions[self.queries].mean(), self.window or _NO_WINDOW)
        tile = min(count, 32 if depth < 192 else 64 if depth < 1024 else 128)
        keys = self.tile_keys(tile)
        padded = np.minimum(np.arange(len(keys) * tile), count - 1).reshape(-1, tile)
        widths = [_round_up(len(rows)) for rows in keys]
        order = sorted(range(len(keys)), key=widths.__getitem__)
        key_rows, biases = [], []
        for width, alike in groupby(order, key=widths.__getitem__):
            tiles = list(alike)
            real = np.arange(width) < np.array([len(keys[i]) for i in tiles])[:, None]
            rows = np.full(real.shape, self.live[0])
            rows[real] = np.concatenate([keys[i] for i in tiles])
            visible = self.visible(self.queries[padded[tiles]], rows) & real[:, None, :]
            biases.append(_as_bias(visible, dtype, self.device).repeat(1, group, 1)[:, None])
            key_rows.append(rows)
        gather = (padded[order, None, :] * heads + np.arange(heads)[:, None]).ravel()
        scatter = np.empty(count * heads, np.int64)
        scatter[gather] = np.arange(len(gather))
        there, back, *calls = _all_to_device([gather, scatter, *key_rows], np.int64, self.device)
        return _Tiling(there, back, calls, biases)


def _as_bias(visible: np.ndarray, dtype: torch.dtype, device: torch.device) -> Tensor:
    return to_device(np.where(visible, np.float32(0), np.float32(-np.inf)), device).to(dtype)


def _round_up(keys: int) -> int:
    step = max(16, 2 ** (math.ceil(math.log2(keys)) - 4))
    return -(-keys // step) * step


def tree_attention(
    query: Tensor, kv: Tensor, layout: TreeLayout, *, scale: float, softcap: float | None = None
) -> Tensor:
    """Attention's output [queries, heads, d_head], for `query` of that shape."""
    if query.requires_grad or kv.requires_grad:
        return _in_tiles(query, kv, layout, scale, softcap)
    if query.is_cuda and _kernel_passes(query, kv, softcap):
        return by_triton(query, kv, layout, scale, softcap)
    if query.is_cuda or softcap is not None or not layout.chains:
        return _in_tiles(query, kv, layout, scale, softcap)
    out = query.new_empty(query.shape)
    for run, ancestors in layout.chains:
        own = kv[layout.queries[run.start] :][: run.stop - run.start]
        out[run] = _along_chain(query[run], own, kv.index_select(0, ancestors), scale)
    which, others = layout.unchained
    if len(which):
        out[which] = _in_tiles(query[which], kv, others, scale, None)
    return out


def by_triton(
    query: Tensor, kv: Tensor, layout: TreeLayout, scale: float, softcap: float | None
) -> Tensor:
    from tailrace.kernels.tree_attention_triton import launch

    window = layout.window or _NO_WINDOW
    return launch(query, kv, layout.packed, GPU_TILE, window, scale, softcap)


def _kernel_passes(query: Tensor, kv: Tensor, softcap: float | None) -> bool:
    """Whether the Triton kernel for these heads and this precision equals PyTorch on the device."""

    def trial() -> checks.Comparison:
        # A stem of 37 rows with branches of 50 and 3. That is two tiles, and no block is whole.
        ends = np.repeat([90, 87, 90], [37, 50, 3])
        positions = np.concatenate([np.arange(87), np.arange(37, 40)])
        rows = np.arange(90)
        layout = TreeLayout(
            ends=ends, positions=positions, live=rows, queries=rows[7:], window=41, device=kv.device
        )
        q = checks.noise(83, *query.shape[1:], like=query)
        keys_and_values = checks.noise(90, *kv.shape[1:], like=kv, seed=1)
        scale, cap = q.shape[-1] ** -0.5, None if softcap is None else 2.0  # low enough to bite
        return checks.Comparison(
            by_triton(q, keys_and_values, layout, scale, cap),
            _in_tiles(q.float(), keys_and_values.float(), layout, scale, cap),
        )

    variant = query.dtype, *query.shape[1:], kv.shape[2], softcap is not None
    return checks.passes("tree attention", query.device, trial, variant=variant)


def _along_chain(query: Tensor, own: Tensor, ancestors: Tensor, scale: float) -> Tensor:
    """Causal attention to its `own` keys and full attention to its `ancestors`, as one softmax."""

    def part(kv: Tensor, causal: bool) -> tuple[Tensor, Tensor]:
        # The public function hides the softmax's logsumexp, by which the two parts are weighed.
        k, v = kv.permute(1, 2, 0, 3)[:, None]
        flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        out, log_sum = flash(query.transpose(0, 1)[None], k, v, is_causal=causal, scale=scale)
        return out[0].transpose(0, 1), log_sum[0].T

    near, near_sum = part(own, causal=True)
    if not len(ancestors):
        return near
    far, far_sum = part(ancestors, causal=False)
    return torch.lerp(far.float(), near.float(), (near_sum - far_sum).sigmoid()[..., None])


def _in_tiles(
    query: Tensor, kv: Tensor, layout: TreeLayout, scale: float, softcap: float | None
) -> Tensor:
    (_, heads, d_head), kv_heads = query.shape, kv.shape[2]
    tiling = layout.tiling(heads, kv_heads, query.dtype)
    shape = -1, kv_heads, tiling.biases[0].shape[2], d_head
    tiled = query.reshape(-1, d_head).index_select(0, tiling.gather).view(shape)
    calls = tiled.split([len(bias) for bias in tiling.biases])
    outputs = []
    for q, keys, bias in zip(calls, tiling.keys, tiling.biases, strict=True):
        k, v = kv.index_select(0, keys).unflatten(0, (len(q), -1)).permute(2, 0, 3, 1, 4)
        outputs.append(_masked_attention(q, k, v, bias, scale, softcap))
    return torch.cat(outputs).reshape(-1, d_head).index_select(0, tiling.scatter).view(query.shape)


def tree_bias(ends: Tensor, positions: Tensor, window: int | None, dtype: torch.dtype) -> Tensor:
    """A whole tree's mask [rows, rows], made on its device: 0 where a key is visible, else -inf."""
    key = torch.arange(len(ends), device=ends.device)
    visible = (key <= key[:, None]) & (key[:, None] < ends)
    if window:
        visible &= positions[:, None] - positions < window
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)


def dense_attention(
    query: Tensor, kv: Tensor, bias: Tensor, *, scale: float, softcap: float | None = None
) -> Tensor:
    """As `tree_attention`, from the queries' rows of `tree_bias`. Its shapes suit a CUDA graph.

    Every key is multiplied, so it is for small trees, and all of `kv` must be finite.
    """
    kv_heads, group = kv.shape[2], query.shape[1] // kv.shape[2]
    q = query.unflatten(1, (kv_heads, group)).permute(1, 2, 0, 3)
    k, v = kv.permute(1, 2, 0, 3).unsqueeze(2).expand(-1, -1, group, -1, -1)
    out = _masked_attention(q, k, v, bias[None, None], scale, softcap)
    return out.permute(2, 0, 1, 3).reshape(query.shape)


def _masked_attention(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor, scale: float, softcap: float | None
) -> Tensor:
    if softcap is not None:
        logits = torch.tanh((q @ k.mT).float() * (scale / softcap)) * softcap + bias
        return logits.softmax(-1).to(v.dtype) @ v
    if not q.is_cuda:
        return F.scaled_dot_product_attention(q, k, v, bias, scale=scale)
    with _backend_lock, sdpa_kernel(_MASKED_BACKENDS):
        return F.scaled_dot_product_attention(q, k, v, bias, scale=scale)
