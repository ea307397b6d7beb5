"""How each of a config's settings is shrunk for its twin. Settings are known by their names."""

import re
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

D_MODEL, HEADS, WINDOW = 64, 4, 6
# Rotary scaling changes its ways past this position, so that short prompts reach it.
TRAINED_CONTEXT = 16
_ROTATED, _UNROTATED = 8, 16  # the two parts of a key, in latent attention

Settings: TypeAlias = dict[str, Any]

_D_MODEL = "hidden_size|d_model|n_embd|emb_dim"
_HEADS = r"(.*_)?attention_heads|num_heads|n_heads?"
_VOCABULARY = "(unpadded_|decoder_)?vocab_size(_per_layer_input)?"
_CONTEXT = (
    "max_position_embeddings|n_positions|n_ctx|max_seq_len|context_length|model_max_length"
    "|max_target_positions|max_inference_chunksize"
)
_TOKEN = ".*token_(id|index)s?|(bos|eos|pad|unk|mask)_index"
_LENGTH = (
    "(.*_)?(window|chunk|block)(_size|_len|_length)?|local_attention|floor_scale"
    "|log_scaling_n_floor|rel_extent|mem_len|index_topk|indexer_budget|prompt_length"
)
_CAP = ".*softcap.*|.*soft_cap|clip_qkv|swiglu_limit"
# The first pattern that matches a name gives its size.
_SIZES = {
    "query_pre_attn_scalar": 9,
    "n_group|topk_group|num_expert_group|n_groups|mamba_n_?groups|o_groups": 2,
    "index(er)?_n_heads": 24,  # with few, many keys tie at zero, and which are chosen is chance
    "linear_num_key_heads|index_topk_blocks|heads_per_ngram": 2,
    "num_experts_per_tok(en)?|moe_k|moe_top_?k|top_k_experts|zero_expert_num": 2,
    "(moe_)?num_(local_)?experts|n_routed_experts": 8,
    "qk_rope_head_dim": _ROTATED,
    "qk_nope_head_dim": _UNROTATED,
    "rotary_dim|d_rel|.*state_size|mamba_d_state|split_ngram_parts": 8,
    ".*_rank|.*lowrank|.*_per_layer_input|router_hidden_size": 16,
    "v_head_dim|linear_value_head_dim": 12,
    "qk_head_dim": _ROTATED + _UNROTATED,
    "indexer_head_dim": 32,
    ".*head_dim|d_head|dim_head|kv_channels|attention_head_size": D_MODEL // HEADS,
    "mamba_d_ssm": 2 * D_MODEL,
    "(moe|shared|expert)_.*size|prompt_mid_dim": 32,
    "(.*_)?intermediate_size(_mlp)?|.*ffn_dim|ffn_hidden_size|[nd]_inner|dff|dim_ff": 96,
    "feed_forward_size|.*_vocab(_size)?(_base)?": 96,
    ".*multiple_of|.*divisible_by": 8,
}
_LIKE_D_MODEL = (
    f"{_D_MODEL}|.*embed(ding)?_(proj_)?(dim|size)|(cross_)?attention_hidden_size|lru_width"
    "|adapter_(in|out)(_dim|put_size)"
)
_KV_HEADS = "(.*_)?num_(key_value|kv)_heads|kv_n_heads"
# These are only factors, seeds or names, so the code does the same whatever their size.
_HARMLESS = (
    ".*_theta|rope_theta|seed|dim_model_base|scale_emb|.*_multiplier|.*_scal(e|ing)(_factor)?"
    "|.*layers?(_.*)?|n_layer|num_blocks|first_k_dense_replace|hc_sinkhorn_iters|max_source_positions"
    "|num_mel_bins|classifier_proj_size"
)


def shrink(settings: Settings, *, vocab_size: int, context: int) -> Settings:
    """A config's settings with every width, count and length made tiny, and its depth kept."""
    tiny = {}
    for name, value in settings.items():
        rule = _rule(name, settings, vocab_size, context)
        tiny[name] = _apply(rule, value) if rule else value
    if overrides := settings.get("per_layer_config"):
        tiny["per_layer_config"] = {
            block: {name: _beside(name, value, settings, tiny) for name, value in some.items()}
            for block, some in overrides.items()
        }
    if heads := settings.get("num_attention_heads_per_layer"):
        tiny["num_attention_heads_per_layer"] = [
            _beside("num_attention_heads", count, settings, tiny) for count in heads
        ]
    d_head = tiny.get("head_dim") or tiny.get("qk_rope_head_dim") or D_MODEL // HEADS
    return _shrink_rotary(tiny, d_head)


def is_known(name: str, settings: Settings) -> bool:
    """Whether a setting is shrunk, or is one whose size changes nothing of what the code does."""
    return _rule(name, settings, 1, 1) is not None or _is(_HARMLESS, name)


def _rule(
    name: str, settings: Settings, vocab_size: int, context: int
) -> Callable[[Any], Any] | None:
    """The function from a setting's positive value to its twin's, if it has one."""
    d_model = _first(settings, _D_MODEL)
    heads = _first(settings, _HEADS) or HEADS
    expansion = 2 if settings.get("mamba_d_ssm") else settings.get("mamba_expand", 2)
    rules: dict[str, Callable[[Any], Any]] = {
        _VOCABULARY: lambda _: vocab_size,
        _CONTEXT: lambda _: context,
        "original_max_position_embeddings": lambda _: TRAINED_CONTEXT,
        # Ids stay apart, since a model may look for its image token among the others.
        _TOKEN: lambda token: token if token < vocab_size else vocab_size - 1 - token % 32,
        _CAP: lambda cap: min(cap, type(cap)(2)),
        _KV_HEADS: lambda count: HEADS if count == heads else min(count, 2),
        f"{_HEADS}|(?!index).*_(num|n)_(value_)?heads|n_mamba_heads": lambda _: HEADS,
        _LIKE_D_MODEL: lambda width: (
            D_MODEL * width // d_model
            if d_model and width in (d_model, 2 * d_model)
            else D_MODEL // 2
        ),
        "head_dim": lambda width: _d_head(width, settings, share=width * heads / (d_model or 1)),
        "qk_dim_factor": lambda _: 1.0,  # xLSTM rounds its widths up to the twin's whole residual
        "mamba_d_head": lambda _: D_MODEL // HEADS * int(expansion),
        _LENGTH: lambda length: min(length, WINDOW),
    }
    for pattern, rule in rules.items():
        if _is(pattern, name):
            return rule
    for pattern, size in _SIZES.items():
        if _is(pattern, name):
            return lambda value: value if value == 1 else size
    return None


def _d_head(width: int, settings: Settings, *, share: float) -> int:
    """Heads that together are a whole `share` of the residual stay so. Others are twice it."""
    if rotated := settings.get("qk_rope_head_dim"):  # latent attention
        return _ROTATED if width == rotated else _ROTATED + _UNROTATED
    return D_MODEL // HEADS * (int(share) if share in (1, 2, 3, 4) else 2)


def _apply(rule: Callable[[Any], Any], value: Any) -> Any:
    """Zero, None and words turn a feature off or leave a size to be derived, so they stay."""
    if isinstance(value, list):
        return [_apply(rule, one) for one in value]
    return rule(value) if type(value) in (int, float) and value > 0 else value


def _beside(name: str, value: Any, settings: Settings, tiny: Settings) -> Any:
    """One block's own value, which stays larger or smaller than the other blocks'."""
    usual, shrunk = settings.get(name, ""), tiny.get(name, "")
    is_size = type(value) is type(usual) is type(shrunk) is int and shrunk != usual and value > 0
    if not is_size or ("qk_rope_head_dim" in settings and "head_dim" in name):
        rule = _rule(name, settings, 1, 1)
        return _apply(rule, value) if rule else value
    return shrunk if value == usual else 2 * shrunk if value > usual else max(shrunk // 2, 1)


def _shrink_rotary(settings: Settings, d_head: int) -> Settings:
    """Fit the rotary settings, at any level of nesting, to heads that are `d_head` wide."""
    tiny, pairs = dict(settings), d_head // 2
    if share := settings.get("partial_rotary_factor"):
        pairs = max(round(share * pairs), 1)
        tiny["partial_rotary_factor"] = 2 * pairs / d_head
    for name, value in settings.items():
        if isinstance(value, dict) and (name == "rope_parameters" or "rope_type" in value):
            tiny[name] = _shrink_rotary(value, d_head)
        elif name in ("short_factor", "long_factor") and value:
            tiny[name] = [value[round(at)] for at in np.linspace(0, len(value) - 1, pairs)]
        elif name == "mrope_section" and value:
            tiny[name] = [len(part) for part in np.array_split(range(pairs), len(value))]
        elif name == "original_max_position_embeddings" and value:
            tiny[name] = TRAINED_CONTEXT
    return tiny


def _first(settings: Mapping[str, Any], pattern: str) -> int | None:
    sizes = (value for name, value in settings.items() if type(value) is int and _is(pattern, name))
    return next(sizes, None)


def _is(pattern: str, name: str) -> bool:
    return re.fullmatch(pattern, name) is not None
