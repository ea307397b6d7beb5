"""How transformers' blocks reach Tailrace's attention: each is called with an `attend` keyword."""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from tailrace.engine.errors import ModelError
from tailrace.engine.request import Ints
from tailrace.kernels.tree_attention import TreeLayout, dense_attention, tree_attention

# (query, key, value, scale, softcap, window), each tensor [rows, heads, d_head]
Attend: TypeAlias = Callable[[Tensor, Tensor, Tensor, float, float | None, int | None], Tensor]
# What the queries may see: a layout, or their rows of a dense bias.
Mask: TypeAlias = TreeLayout | Tensor


def make_attend(
    mask: Callable[[int | None], Mask], cache_kv: Callable[[Tensor], Tensor] = lambda kv: kv
) -> Attend:
    """The `attend` of some rows of a token tree.

    `mask` takes the block's sliding window. `cache_kv` takes these rows' keys and values
    [rows, 2, kv_heads, d_head], and returns those of every row that the mask speaks of.
    """

    def attend(
        q: Tensor, k: Tensor, v: Tensor, scale: float, softcap: float | None, window: int | None
    ) -> Tensor:
        kv, visible = cache_kv(torch.stack([k, v], 1)), mask(window)
        if isinstance(visible, Tensor):
            return dense_attention(q, kv, visible, scale=scale, softcap=softcap)
        return tree_attention(q, kv, visible, scale=scale, softcap=softcap)

    return attend


def attend_over(ends: Ints, positions: Ints, device: torch.device) -> Attend:
    """The `attend` of a whole token tree, with no KV cache. It is differentiable."""
    rows = np.arange(len(ends))

    @cache
    def layout(window: int | None) -> TreeLayout:
        return TreeLayout(
            ends=ends, positions=positions, live=rows, queries=rows, window=window, device=device
        )

    return make_attend(layout)


@cache
def attention_name() -> str:
    """The `attn_implementation` under which a block hands its attention to an `attend` keyword."""
    from transformers import AttentionInterface

    AttentionInterface.register("tailrace_tree", _hand_over)
    return "tailrace_tree"


def _hand_over(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    attend: Attend,
    scaling: float,
    softcap: float | None = None,
    sliding_window: int | None = None,
    dropout: float = 0.0,
    position_ids: Tensor | None = None,  # the tree has them already
    use_cache: bool | None = None,  # transformers' own cache is never passed in
    **others: Any,
) -> tuple[Tensor, None]:
    """What transformers calls. Anything that it asks for and `attend` would drop is refused."""
    others.update(attention_mask=attention_mask, dropout=dropout or None)
    if unknown := [name for name, given in others.items() if given is not None]:
        raise ModelError(
            f"{type(module).__name__} asks its attention for {' and '.join(unknown)}, which the "
            "native engine does not compute. It can be captured with --backend vllm."
        )
    q, k, v = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
    return attend(q, k, v, scaling, softcap, sliding_window).unsqueeze(0), None
