"""Attention over a token tree, where each row attends to itself and its ancestors.

Rows are in depth-first order, so a run of queries needs only the first one's ancestors and the rows
up to the last. Each such tile gathers those keys, and the cost is rows × depth, not rows squared.
On a CPU, a long run with no branch needs no mask, and goes through plain causal attention.

Keys and values come as one tensor, `kv` [rows, kv_heads, d_key + d_value].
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
from tailrace.kernels.attention_call import UNLIMITED, AttentionCall, Reach

GPU_TILE = 64
CHAIN_QUERIES, CHAIN_DEPTH = 128, 1024  # a run that is shorter or shallower is quicker in tiles
# With a mask, cuDNN gives NaN gradients at key lengths of 64 mod 128 (PyTorch issue 196678), and
# plans again for each shape. On an H100 torch would pick it first.
_MASKED_BACKENDS = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_backend_lock = threading.Lock()  # the choice is the whole process's, and replicas run on threads


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """An array as a tensor, without waiting for a GPU to finish what it has queued."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def all_to_device(arrays: Sequence[np.ndarray], dtype: type, device: torch.device) -> list[Tensor]:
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


class _TileKeys(NamedTuple):
    """The rows of `kv` that each tile of queries needs."""

    rows: np.ndarray
    spans: np.ndarray  # [tiles, 2]: where each tile's start and stop in `rows`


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
    reach: Reach
    device: torch.device
    _tilings: dict[tuple[int, int, torch.dtype], _Tiling] = field(default_factory=dict, init=False)

    def visible(self, queries: np.ndarray, keys: np.ndarray) -> np.ndarray:
        """The mask [..., queries, keys] for rows given as [..., queries] and [..., keys]."""
        query, key = queries[..., :, None], keys[..., None, :]
        visible: np.ndarray = (key <= query) & (query < self.ends[key])
        if self.reach.most < UNLIMITED:
            visible &= self.positions[key] >= self.reach.first(self.positions[query])
        return visible

    def bias(self, dtype: torch.dtype) -> Tensor:
        """The mask [queries, rows] for `dense_attention`: 0 where a key is visible, else -inf."""
        visible = self.visible(self.queries, np.arange(len(self.ends)))
        return _as_bias(visible, dtype, self.device)

    def tile_keys(self, tile: int) -> _TileKeys:
        """For each run of `tile` queries, the rows that any of them may see.

        Until some row's subtree ends, each tile sees what the one before it does and more. Such
        tiles share one list, so a long prompt's lists are as long as itself, and not its square.
        """
        starts, live_ends = np.arange(0, len(self.queries), tile), self.ends[self.live]
        firsts, lasts = self.queries[starts], np.maximum.reduceat(self.queries, starts)
        lowest = np.minimum.reduceat(self.reach.first(self.positions[self.queries]), starts)
        ended = np.bincount(live_ends).cumsum()[firsts]
        lists, spans, size = [], np.zeros((len(starts), 2), np.int64), 0
        for a, b in pairwise([0, *(np.flatnonzero(np.diff(ended)) + 1).tolist(), len(starts)]):
            stop = self.live.searchsorted(lasts[b - 1], side="right")
            keys = self.live[:stop][live_ends[:stop] > firsts[a]]
            if self.reach.most < UNLIMITED:
                keys = keys[self.positions[keys] >= lowest[a:b].min()]
                spans[a:b, 0] = np.maximum.accumulate(self.positions[keys]).searchsorted(
                    lowest[a:b]
                )
            spans[a:b, 1] = keys.searchsorted(lasts[a:b], side="right")
            spans[a:b] += size
            lists.append(keys)
            size += len(keys)
        return _TileKeys(np.concatenate(lists), spans)

    @cached_property
    def packed(self) -> list[Tensor]:
        """The Triton kernel's view: queries, each one's first visible position, the tiles' keys
        and spans, and every row's end and position.
        """
        firsts = self.reach.first(self.positions[self.queries])
        arrays = self.queries, firsts, *self.tile_keys(GPU_TILE), self.ends, self.positions
        return all_to_device(arrays, np.int32, self.device)

    @cached_property
    def chains(self) -> list[_Chain]:
        queries, positions = self.queries, self.positions[self.queries]
        breaks = np.flatnonzero((np.diff(queries) != 1) | (np.diff(positions) != 1)) + 1
        chains = []
        for start, stop in pairwise([0, *breaks.tolist(), len(queries)]):
            deep = CHAIN_DEPTH <= positions[stop - 1] < self.reach.most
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
        depth = min(self.positions[self.queries].mean(), self.reach.most)
        tile = min(count, 32 if depth < 192 else 64 if depth < 1024 else 128)
        listed, spans = self.tile_keys(tile)
        keys = [listed[start:stop] for start, stop in spans.tolist()]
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
        there, back, *calls = all_to_device([gather, scatter, *key_rows], np.int64, self.device)
        return _Tiling(there, back, calls, biases)


def _as_bias(visible: np.ndarray, dtype: torch.dtype, device: torch.device) -> Tensor:
    return to_device(np.where(visible, np.float32(0), np.float32(-np.inf)), device).to(dtype)


def _round_up(keys: int) -> int:
    step = max(16, 2 ** (math.ceil(math.log2(keys)) - 4))
    return -(-keys // step) * step


def tree_attention(query: Tensor, kv: Tensor, layout: TreeLayout, call: AttentionCall) -> Tensor:
    """Attention's output [queries, heads, d_value], for `query` [queries, heads, d_key]."""
    if _needs_gradient(query, kv):
        return _in_tiles(query, kv, layout, call)
    if query.is_cuda and _kernel_passes(query, kv, call):
        return by_triton(query, kv, layout, call)
    if not (_suits_cpu_flash(query, kv, call) and layout.chains):
        return _in_tiles(query, kv, layout, call)
    out = query.new_empty(*query.shape[:2], _d_value(query, kv))
    for run, ancestors in layout.chains:
        own = kv[layout.queries[run.start] :][: run.stop - run.start]
        out[run] = _along_chain(query[run], own, kv.index_select(0, ancestors), call)
    which, others = layout.unchained
    if len(which):
        out[which] = _in_tiles(query[which], kv, others, call)
    return out


def by_triton(query: Tensor, kv: Tensor, layout: TreeLayout, call: AttentionCall) -> Tensor:
    from tailrace.kernels.tree_attention_triton import launch

    return launch(query, kv, layout.packed, GPU_TILE, call)


def _kernel_passes(query: Tensor, kv: Tensor, call: AttentionCall) -> bool:
    """Whether the Triton kernel for these heads and this precision equals PyTorch on the device."""

    def trial() -> checks.Comparison:
        # A stem of 37 rows with branches of 50 and 3. That is two tiles, and no block is whole.
        ends = np.repeat([90, 87, 90], [37, 50, 3])
        positions = np.concatenate([np.arange(87), np.arange(37, 40)])
        rows, reach = np.arange(90), Reach(window=41)
        layout = TreeLayout(
            ends=ends,
            positions=positions,
            live=rows,
            queries=rows[7:],
            reach=reach,
            device=kv.device,
        )
        q = checks.noise(83, *query.shape[1:], like=query)
        keys_and_values = checks.noise(90, *kv.shape[1:], like=kv, seed=1)
        cap = None if call.softcap is None else 2.0  # low enough to bite
        sinks = None if call.sinks is None else checks.noise(q.shape[1], like=q, seed=2) + 3
        alike = AttentionCall(q.shape[-1] ** -0.5, cap, sinks, reach)
        return checks.Comparison(
            by_triton(q, keys_and_values, layout, alike),
            _in_tiles(q.float(), keys_and_values.float(), layout, alike),
        )

    extras = call.softcap is not None, call.sinks is not None
    variant = query.dtype, *query.shape[1:], *kv.shape[1:], *extras
    return checks.passes("tree attention", query.device, trial, variant=variant)


def _along_chain(query: Tensor, own: Tensor, ancestors: Tensor, call: AttentionCall) -> Tensor:
    """Causal attention to its `own` keys and full attention to its `ancestors`, as one softmax."""
    q = query.transpose(0, 1)[None]
    out, log_sum = _cpu_flash(q, own.transpose(0, 1)[None], call.scale, causal=True)
    if len(ancestors):
        far, far_sum = _cpu_flash(q, ancestors.transpose(0, 1)[None], call.scale)
        out = torch.lerp(far.float(), out.float(), (log_sum - far_sum).sigmoid()[..., None])
        log_sum = torch.logaddexp(log_sum, far_sum)
    if call.sinks is not None:
        out = out * call.share(log_sum)[..., None]
    return out[0].transpose(0, 1)


def _in_tiles(query: Tensor, kv: Tensor, layout: TreeLayout, call: AttentionCall) -> Tensor:
    (count, heads, d_key), kv_heads = query.shape, kv.shape[1]
    tiling = layout.tiling(heads, kv_heads, query.dtype)
    shape = -1, kv_heads, tiling.biases[0].shape[2], d_key
    tiled = query.reshape(-1, d_key).index_select(0, tiling.gather).view(shape)
    calls = tiled.split([len(bias) for bias in tiling.biases])
    outputs = []
    for q, keys, bias in zip(calls, tiling.keys, tiling.biases, strict=True):
        gathered = kv.index_select(0, keys).unflatten(0, (len(q), -1)).transpose(1, 2)
        outputs.append(_grouped_attention(q, gathered, bias, heads, call))
    return torch.cat(outputs).flatten(0, 2).index_select(0, tiling.scatter).view(count, heads, -1)


def tree_bias(ends: Tensor, positions: Tensor, reach: Reach, dtype: torch.dtype) -> Tensor:
    """A whole tree's mask [rows, rows], made on its device: 0 where a key is visible, else -inf."""
    key = torch.arange(len(ends), device=ends.device)
    visible = (key <= key[:, None]) & (key[:, None] < ends)
    if reach.most < UNLIMITED:
        visible &= positions >= reach.first(positions)[:, None]
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)


def dense_attention(query: Tensor, kv: Tensor, bias: Tensor, call: AttentionCall) -> Tensor:
    """As `tree_attention`, from the queries' rows of `tree_bias`. Its shapes suit a CUDA graph.

    Every key is multiplied, so it is for small trees, and all of `kv` must be finite.
    """
    (_, heads, d_key), kv_heads = query.shape, kv.shape[1]
    if call.softcap is not None or call.sinks is not None:
        return _written_out(query.transpose(0, 1), kv.transpose(0, 1), bias, call).transpose(0, 1)
    q = query.unflatten(1, (kv_heads, -1)).permute(1, 2, 0, 3)
    repeated = kv.transpose(0, 1).unsqueeze(1).expand(-1, heads // kv_heads, -1, -1)
    out = _fused(q, repeated[..., :d_key], repeated[..., d_key:], bias[None, None], call.scale)
    return out.permute(2, 0, 1, 3).flatten(1, 2)


def _grouped_attention(
    q: Tensor, kv: Tensor, bias: Tensor, heads: int, call: AttentionCall
) -> Tensor:
    """For `q` [tiles, kv_heads, group * tile, d_key], and `kv` [tiles, kv_heads, keys, width]."""
    tiles, kv_heads, _, d_key = q.shape
    plain = call.softcap is None and call.sinks is None
    if _suits_cpu_flash(q, kv, call) and not (plain and _d_value(q, kv) == d_key):
        out, log_sum = _cpu_flash(q, kv, call.scale, bias=bias)
        if call.sinks is None:
            return out
        share = call.share(log_sum.reshape(tiles, heads, -1)).view(tiles, kv_heads, -1, 1)
        return (out * share).to(q.dtype)
    if plain:
        return _fused(q, kv[..., :d_key], kv[..., d_key:], bias, call.scale)
    by_head = q.view(tiles, heads, -1, d_key)
    out = _written_out(by_head, kv, bias[:, :, : by_head.shape[2]], call)
    return out.view(*q.shape[:3], -1)


def _written_out(query: Tensor, kv: Tensor, bias: Tensor, call: AttentionCall) -> Tensor:
    """For what no fused attention computes. Heads come before rows, as in `call.weights`."""
    d_key = query.shape[-1]
    weights = call.weights(query, kv[..., :d_key], bias).to(kv.dtype)
    out = weights.view(*kv.shape[:-2], -1, kv.shape[-2]) @ kv[..., d_key:]
    return out.view(*query.shape[:-1], -1)


def _fused(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, scale: float) -> Tensor:
    if not q.is_cuda:
        return F.scaled_dot_product_attention(q, k, v, bias, scale=scale)
    with _backend_lock, sdpa_kernel(_MASKED_BACKENDS):
        return F.scaled_dot_product_attention(q, k, v, bias, scale=scale)


def _suits_cpu_flash(query: Tensor, kv: Tensor, call: AttentionCall) -> bool:
    if query.is_cuda or call.softcap is not None or _needs_gradient(query, kv):
        return False
    return _d_value(query, kv) <= query.shape[-1]


def _cpu_flash(
    q: Tensor, kv: Tensor, scale: float, *, bias: Tensor | None = None, causal: bool = False
) -> tuple[Tensor, Tensor]:
    """The output, and the softmax's logsumexp, which the public function hides."""
    d_key = q.shape[-1]
    # It takes values as wide as the keys, so narrower ones come with the end of their key.
    flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    k, v = kv[..., :d_key], kv[..., -d_key:]
    out, log_sum = flash(q, k, v, is_causal=causal, attn_mask=bias, scale=scale)
    return out[..., -_d_value(q, kv) :], log_sum


def _d_value(query: Tensor, kv: Tensor) -> int:
    return kv.shape[-1] - query.shape[-1]


def _needs_gradient(query: Tensor, kv: Tensor) -> bool:
    return query.requires_grad or kv.requires_grad
