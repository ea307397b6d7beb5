"""Attention for equal copies of some lines, where a copy sees its line's shared tokens and itself.

This is a token tree so regular that nothing need be gathered. A few neighbouring copies make a
tile, which is a view of the queries and has the shared keys put before its own.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tailrace.kernels.attention_call import AttentionCall, Reach
from tailrace.kernels.tree_attention import to_device

# A tile's rows waste about their square, and each tile copies the shared keys once.
_TILE_ROWS = range(32, 129)


class KeysAndValues(NamedTuple):
    """Each is [..., kv_heads, d_head]."""

    keys: Tensor
    values: Tensor


class CopyLayout:
    """Who attends to whom. It is made once and used by many blocks.

    `shared` [lines, n] are the positions of the shared tokens, and -1 where a line has fewer.
    A copy's rows come in `parts`, each with its positions [lines, rows]. The last has the queries.
    """

    def __init__(self, shared: np.ndarray, parts: Sequence[np.ndarray], copies: int) -> None:
        wanted = np.clip(shared.shape[1], _TILE_ROWS[0], _TILE_ROWS[-1])
        most = max(1, wanted // sum(part.shape[1] for part in parts))
        size = max(count for count in range(1, most + 1) if copies % count == 0)
        self.n_lines, self.n_tiles = len(shared), copies // size
        self._keys = np.hstack([shared, *(np.tile(part, size) for part in parts)])
        self._queries = np.tile(parts[-1], size)
        owners = [np.arange(size).repeat(part.shape[1]) for part in parts]
        of_keys = np.concatenate([np.full(shared.shape[1], -1), *owners])
        self._related = (of_keys < 0) | (of_keys == owners[-1][:, None])
        self._biases: dict[Reach, Tensor] = {}

    def bias(self, reach: Reach, like: Tensor) -> Tensor:
        """[lines * tiles, 1, queries, keys]: 0 where a key is visible, and otherwise -inf."""
        if reach not in self._biases:
            keys, queries = self._keys[:, None], self._queries[..., None]
            visible = self._related & (reach.first(queries) <= keys) & (keys <= queries)
            bias = np.where(visible, np.float32(0), np.float32(-np.inf))[:, None, None]
            by_line = to_device(bias, like.device).to(like.dtype)
            self._biases[reach] = by_line.expand(-1, self.n_tiles, -1, -1, -1).flatten(0, 1)
        return self._biases[reach]


def copy_attention(
    query: Tensor,
    shared: KeysAndValues,
    parts: Sequence[KeysAndValues],
    layout: CopyLayout,
    call: AttentionCall,
) -> Tensor:
    """Attention's output [rows, heads, d_head], for `query` of that shape.

    The rows of `query` and of each of `parts` are [lines, copies, rows of the part], flattened.
    `shared` has [lines, n] tokens. It is differentiable.
    """

    def in_tiles(x: Tensor) -> Tensor:
        return torch.unflatten(x, 0, (layout.n_lines, layout.n_tiles, -1))

    def joined(before: Tensor, *own: Tensor) -> Tensor:
        repeated = before[:, None].expand(-1, layout.n_tiles, -1, -1, -1)
        return torch.cat([repeated, *map(in_tiles, own)], 2).flatten(0, 1).transpose(1, 2)

    k, v = (joined(*each) for each in zip(shared, *parts, strict=True))
    q, bias = in_tiles(query).flatten(0, 1).transpose(1, 2), layout.bias(call.reach, query)
    if query.is_cpu and call.softcap is None and call.sinks is None:
        out = F.scaled_dot_product_attention(q, k, v, bias, scale=call.scale, enable_gqa=True)
    else:
        weights = call.weights(q, k, bias).to(v.dtype)
        out = (weights.view(*v.shape[:2], -1, v.shape[2]) @ v).view(*q.shape[:3], -1)
    return out.transpose(1, 2).flatten(0, 1)
