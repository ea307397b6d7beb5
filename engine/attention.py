"""How transformers' attention reaches the mixer, with all that decides its output.

A model makes its masks with a function of ours, which gives each block a `Reach` in place of a
tensor. As in eager attention, it is the mask that says how far back a query sees.
"""

from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tailrace.engine.errors import ModelError
from tailrace.engine.mixing import Mixer, current_mixer, refuse_dropped
from tailrace.engine.request import Ints
from tailrace.engine.tree_mixer import Queries, TreeMixer
from tailrace.kernels.attention_call import AttentionCall, Reach

_NAME = "tailrace_tree"


def attend_over(ends: Ints, positions: Ints, device: torch.device) -> Mixer:
    """The mixer of a whole token tree, with no KV cache. It is differentiable."""
    rows = np.arange(len(ends))
    return TreeMixer(Queries(ends, positions, np.ones(len(ends), bool), rows, device))


@cache
def attention_name() -> str:
    """The `attn_implementation` under which a block hands its attention to the current mixer."""
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(_NAME, _hand_over)
    AttentionMaskInterface.register(_NAME, _reach)
    return _NAME


def _reach(
    *,
    config: Any,
    local_size: int | None = None,
    use_vmap: bool = False,
    allow_is_bidirectional_skip: bool | None = None,
    **_: Any,
) -> Reach:
    """What transformers calls to make a mask. `use_vmap` means that the model adds its own rule."""
    if use_vmap or allow_is_bidirectional_skip is not None:
        raise ModelError(
            f"{config.model_type} makes a mask that is not causal, windowed or chunked, which the "
            "token tree does not compute."
        )
    chunked = local_size == getattr(config, "attention_chunk_size", None)
    return Reach(chunk=local_size) if chunked else Reach(window=local_size)


def _hand_over(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Reach | Tensor | None,
    *,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sliding_window: int | None = None,
    query_scales: Tensor | None = None,  # [rows]; see `route_mixers`
    dropout: float = 0.0,
    is_causal: bool | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """What transformers calls to attend. Anything that it asks for and would be lost is refused."""
    others.update(dropout=dropout or None, is_causal=False if is_causal is False else None)
    if isinstance(attention_mask, Reach):
        reach = attention_mask
    else:
        reach, others["attention_mask"] = Reach(window=sliding_window), attention_mask
    if len(query) != 1 or query.shape[2] != key.shape[2]:
        others["keys that are not its own tokens'"] = key
    refuse_dropped(type(module).__name__, others)
    q, k, v = (x[0].transpose(0, 1) for x in (query, key, value))
    if query_scales is not None:
        q = (q * query_scales[:, None, None]).to(q.dtype)
    scale = q.shape[-1] ** -0.5 if scaling is None else scaling
    call = AttentionCall(scale, softcap, s_aux, reach)
    return current_mixer().attend(q, k, v, call)[None], None
