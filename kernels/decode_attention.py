"""Attention for one new token of each sequence, over a pool of keys and values read in place.

A sequence's slot table gives the pool's slot for each of its positions, so sequences that share a
prefix share its slots. On a GPU a Triton kernel follows the tables. On a CPU they become a sparse
pattern, and keys that many rows share are multiplied with all those rows at once.
"""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from tailrace.kernels import checks
from tailrace.kernels.attention_call import AttentionCall


class SharedKeys(NamedTuple):
    """A run of positions at which several rows have the same slots."""

    rows: Tensor  # int64 [n]
    slots: slice | Tensor  # a slice if they are consecutive, and then they are not copied
    stop: int  # the position after it. It begins where these rows' run before it stopped, or at 0
    level: int  # how many runs these rows have before it


@dataclass(frozen=True, kw_only=True)
class DecodeLayout:
    """Which slots each row attends to. It is made once a step, and used by many blocks."""

    tables: Tensor  # int32 [rows, positions]
    firsts: Tensor  # int64 [rows]: the first position that it sees
    lasts: Tensor  # int64 [rows]: its own position
    shared: Sequence[SharedKeys] = ()  # a hint, with each row's runs in order
    patterns: dict[tuple[int | bool, ...], "_Pattern"] = field(default_factory=dict, init=False)

    @cached_property
    def only_run(self) -> slice | None:
        """On a CPU, the slots that a lone row sees, if they are consecutive."""
        if len(self.lasts) > 1 or self.lasts.is_cuda:
            return None
        slots = self.tables[0, int(self.firsts) : int(self.lasts) + 1]
        return slice(int(slots[0]), int(slots[-1]) + 1) if (slots.diff() == 1).all() else None


_Route: TypeAlias = Callable[[Tensor, Tensor, Tensor, DecodeLayout, AttentionCall], Tensor]


def reference(
    query: Tensor, keys: Tensor, values: Tensor, layout: DecodeLayout, call: AttentionCall
) -> Tensor:
    """`decode_attention` as it is defined, on a copy of each row's keys and values."""
    firsts, lasts = layout.firsts[:, None], layout.lasts[:, None]
    # A CUDA graph's shapes cannot depend on the lengths.
    width = layout.tables.shape[1] if query.is_cuda else int((lasts - firsts).max()) + 1
    positions = firsts + torch.arange(width, device=query.device)
    # Padding repeats the row's own slot, since an unused one may hold a NaN.
    slots = layout.tables.gather(1, positions.minimum(lasts))
    k, v = (x[slots].transpose(1, 2).float() for x in (keys, values))
    bias = torch.where(positions > lasts, -torch.inf, 0.0)[:, None, None]
    weights = call.weights(query[:, :, None].float(), k, bias)
    return (weights.view(*v.shape[:2], -1, width) @ v).flatten(1, 2).to(query.dtype)


def decode_attention(
    query: Tensor, keys: Tensor, values: Tensor, layout: DecodeLayout, call: AttentionCall
) -> Tensor:
    """Attention's output [rows, heads, d_value], for `query` [rows, heads, d_key].

    `keys` and `values` are [slots, kv_heads, their width], and may be views of one tensor.
    The layout already holds the call's reach.
    """
    if layout.only_run is not None and call.softcap is None and call.sinks is None:
        return _over_one_run(query, keys[layout.only_run], values[layout.only_run], call)
    kernel: _Route = by_triton if query.is_cuda else in_place
    suits = query.is_cuda or _suits_sparse(keys, values)
    chosen = kernel if suits and _passes(kernel, query, values, call) else reference
    return chosen(query, keys, values, layout, call)


def _over_one_run(query: Tensor, keys: Tensor, values: Tensor, call: AttentionCall) -> Tensor:
    """PyTorch's own attention, in which a key head's group of heads stand as its queries."""
    q = query.reshape(1, keys.shape[1], -1, keys.shape[2])
    k, v = keys.transpose(0, 1)[None], values.transpose(0, 1)[None]
    return F.scaled_dot_product_attention(q, k, v, scale=call.scale).reshape(1, query.shape[1], -1)


def by_triton(
    query: Tensor, keys: Tensor, values: Tensor, layout: DecodeLayout, call: AttentionCall
) -> Tensor:
    """The route of a GPU."""
    from tailrace.kernels.decode_attention_triton import launch

    indices = layout.tables, layout.firsts, layout.lasts
    return launch(query, keys, values, indices, call.scale, call.softcap, call.sinks)


class _Pattern(NamedTuple):
    """The CPU's indices. A query is one head of one row, and a pair is a query with one key."""

    pairs: Tensor  # sparse [queries, the pool's vectors], without the shared keys
    places: Tensor  # [pairs]: where each goes in `logits`
    logits: Tensor  # [rows, heads, columns]: the sink, each shared run as a whole, and the pairs
    shared: Sequence[SharedKeys]
    shared_rows: Tensor  # those of each run, one run after another
    shared_places: Tensor  # [shared_rows, heads]: where their runs go in `logits`


def in_place(
    query: Tensor, keys: Tensor, values: Tensor, layout: DecodeLayout, call: AttentionCall
) -> Tensor:
    """The route of a CPU. A shared run joins the softmax as one key, with its logsumexp."""
    heads, d_head = query.shape[1:]
    variant = heads, *keys.shape, *keys.stride(), call.softcap is None, call.sinks is None
    if variant not in layout.patterns:
        layout.patterns[variant] = _pattern(layout, heads, keys, call)
    pairs, places, logits, shared, shared_rows, shared_places = layout.patterns[variant]

    queries, key_vectors = query.reshape(-1, d_head), _vectors(keys).T
    torch.sparse.sampled_addmm(pairs, queries, key_vectors, beta=0, alpha=call.scale, out=pairs)
    products = pairs.values()
    if call.softcap is not None:
        products.div_(call.softcap).tanh_().mul_(call.softcap)
    logits.view(-1).scatter_(0, places, products)
    if call.sinks is not None:
        logits[:, :, 0] = call.sinks
    if shared:
        chosen = query.index_select(0, shared_rows)
        from_runs, log_sums = _over_runs(chosen, keys, values, shared, call.scale)
        logits.put_(shared_places, log_sums)

    weights = logits.softmax(-1)
    out = F.embedding_bag(
        pairs.col_indices(),
        _vectors(values),
        pairs.crow_indices(),
        mode="sum",
        per_sample_weights=weights.view(-1).index_select(0, places),
        include_last_offset=True,
    ).view(query.shape)
    if shared:
        out.index_add_(0, shared_rows, from_runs.mul_(weights.take(shared_places)[..., None]))
    return out


@torch.inference_mode(False)  # blocks write to it, and only some of them run in that mode
def _pattern(layout: DecodeLayout, heads: int, keys: Tensor, call: AttentionCall) -> _Pattern:
    # A run is multiplied whole and with no cap.
    shares = call.softcap is None and not layout.firsts.any()
    shared, firsts = layout.shared if shares else (), layout.firsts.clone()
    for run in shared:
        firsts[run.rows] = run.stop
    lengths = (layout.lasts + 1 - firsts).repeat_interleave(heads)  # of each query
    starts = F.pad(lengths.cumsum(0), (1, 0))
    query_of = torch.repeat_interleave(lengths)  # for each pair
    numbers, queries = torch.arange(len(query_of)), torch.arange(len(lengths))

    def counting_from(first: Tensor) -> Tensor:
        """For each pair, `first` of its query plus its own number within that query."""
        return (first - starts[:-1]).index_select(0, query_of).add_(numbers)

    in_tables = (torch.arange(len(firsts)) * layout.tables.shape[1] + firsts).repeat_interleave(
        heads
    )
    slots = layout.tables.view(-1).index_select(0, counting_from(in_tables))
    kv_heads, d_head = keys.shape[1:]
    head_offsets = queries % heads // (heads // kv_heads) * (keys.stride(1) // d_head)
    columns = head_offsets.index_select(0, query_of).add_(slots, alpha=keys.stride(0) // d_head)
    shape = len(queries), len(_vectors(keys))
    products = keys.new_zeros(len(columns))
    # The columns are not sorted, which neither of the two operations needs.
    pairs = torch.sparse_csr_tensor(starts, columns, products, shape, check_invariants=False)

    before = 1 + max((run.level + 1 for run in shared), default=0)
    width = before + int(lengths.max())
    logits = keys.new_full((len(firsts), heads, width), -torch.inf)
    rows = torch.cat([numbers[:0], *(run.rows for run in shared)])
    levels = torch.cat([numbers[:0], *(torch.full_like(run.rows, run.level) for run in shared)])
    run_places = queries.view(-1, heads)[rows] * width + 1 + levels[:, None]
    return _Pattern(
        pairs, counting_from(queries * width + before), logits, shared, rows, run_places
    )


def _over_runs(
    query: Tensor, keys: Tensor, values: Tensor, runs: Sequence[SharedKeys], scale: float
) -> tuple[Tensor, Tensor]:
    """The attention of each run's rows of `query` to all of its keys, and their logsumexp."""
    # The query heads that share a key head become more queries of one head: larger products.
    group = query.shape[1] // keys.shape[1]
    q = query.unflatten(1, (-1, group)).transpose(0, 1).flatten(1, 2)[None]
    k, v = keys.transpose(0, 1)[None], values.transpose(0, 1)[None]
    flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
    parts = [
        flash(own, k[:, :, run.slots], v[:, :, run.slots], scale=scale)
        for run, own in zip(runs, q.split([group * len(x.rows) for x in runs], 2), strict=True)
    ]
    out, log_sums = (
        torch.cat(each, 2)[0].unflatten(1, (-1, group)).transpose(0, 1).flatten(1, 2)
        for each in zip(*parts, strict=True)
    )
    return out, log_sums


def _vectors(pool: Tensor) -> Tensor:
    """The memory of [slots, kv_heads, d_head] as one matrix, with whatever lies between."""
    (slots, kv_heads, d_head), strides = pool.shape, pool.stride()
    count = ((slots - 1) * strides[0] + (kv_heads - 1) * strides[1]) // d_head + 1
    return pool.as_strided((count, d_head), (d_head, 1))


def _suits_sparse(keys: Tensor, values: Tensor) -> bool:
    alike = keys.shape == values.shape and keys.stride() == values.stride()
    in_vectors = not (keys.stride(0) % keys.shape[2] or keys.stride(1) % keys.shape[2])
    return keys.dtype == torch.float32 and alike and in_vectors


def _passes(kernel: _Route, query: Tensor, values: Tensor, call: AttentionCall) -> bool:
    """Whether the kernel for these heads and this precision equals the reference on the device."""
    (heads, d_key), (kv_heads, d_value) = query.shape[1:], values.shape[1:]
    is_capped, has_sinks = call.softcap is not None, call.sinks is not None

    def trial() -> checks.Comparison:
        # Scattered slots, of which two rows share 37. No length is a whole number of blocks.
        tables = torch.arange(3 * 150, device="cpu").view(3, 150) * 7 % 451
        tables[2, :37] = tables[0, :37]
        lasts, firsts = torch.tensor([[149, 0, 70], [0, 0, 41]], device="cpu")
        pool = checks.noise(451, kv_heads, d_key + d_value, like=query, seed=1)
        q, k, v = checks.noise(3, heads, d_key, like=query), pool[..., :d_key], pool[..., d_key:]
        sinks = None if call.sinks is None else checks.noise(heads, like=call.sinks, seed=2)
        tried = AttentionCall(d_key**-0.5, 2.0 if is_capped else None, sinks)  # low enough to bite
        run = SharedKeys(torch.tensor([0, 2], device="cpu"), tables[0, :37], 37, 0)
        layouts = [
            DecodeLayout(
                tables=tables.int().to(query.device),
                firsts=(firsts * windowed).to(query.device),
                lasts=lasts.to(query.device),
                shared=[run],
            )
            for windowed in (0, 1)
        ]
        with warnings.catch_warnings():  # torch gives it once, for a process's first such tensor
            warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
            actual = [kernel(q, k, v, layout, tried) for layout in layouts]
        return checks.Comparison(actual, [reference(q.float(), k, v, x, tried) for x in layouts])

    variant = query.dtype, heads, kv_heads, d_key, d_value, is_capped, has_sinks
    return checks.passes("decode attention", query.device, trial, variant=variant)
