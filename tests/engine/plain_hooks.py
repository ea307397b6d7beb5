"""Sites and edits as a researcher would write them for one family: hooks on eager transformers."""

from contextlib import ExitStack
from functools import partial

import torch
import torch.nn.functional as F

from tests.models import blocks_of

_LLAMA = {
    "q": "self_attn.q_proj",
    "k": "self_attn.k_proj",
    "v": "self_attn.v_proj",
    "z": "self_attn.o_proj",
    "attn_out": "self_attn.o_proj",
    "ln2": "post_attention_layernorm",
    "post": "mlp.down_proj",
    "mlp_out": "mlp",
}
_POST_NORMS = {"attn_out": "post_attention_layernorm", "mlp_out": "post_feedforward_layernorm"}
_GEMMA = _LLAMA | _POST_NORMS | {"ln2": "pre_feedforward_layernorm"}
_EXPERTS = _LLAMA | {"post": None}
MODULES = {
    "gpt2": dict.fromkeys("qkv", "attn.c_attn")
    | {"z": "attn.c_proj", "attn_out": "attn.c_proj", "ln2": "ln_2"}
    | {"post": "mlp.c_proj", "mlp_out": "mlp"},
    "gpt_neox": dict.fromkeys("qkv", "attention.query_key_value")
    | {"z": "attention.dense", "attn_out": "attention.dense", "ln2": "post_attention_layernorm"}
    | {"post": "mlp.dense_4h_to_h", "mlp_out": "mlp"},
    "gemma2": _GEMMA,
    "gemma3_text": _GEMMA,
    "olmo2": _LLAMA | _POST_NORMS | {"ln2": None},
    "phi3": _LLAMA | dict.fromkeys("qkv", "self_attn.qkv_proj"),
    "mixtral": _EXPERTS,
    "qwen2_moe": _EXPERTS,
    "gpt_oss": _EXPERTS,
}


def hooked_sites(model, ids, edits=(), unedited=None):
    """Every hook's and layer's values [tokens, ...] after its edits, and the logits.

    Each of `edits` is (site, positions, function of the rows there and the unedited values).
    """
    if edits and unedited is None:
        unedited = hooked_sites(model, ids)[0]
    seen = {}

    def visit(site, x):
        for where, positions, change in edits:
            if where == site:
                x = x.clone()
                x[positions] = change(x[positions], unedited[site])
        seen[site] = x if x.requires_grad else x.clone().requires_grad_(torch.is_grad_enabled())
        return seen[site]

    with ExitStack() as hooks:
        blocks = blocks_of(model)
        hooks.enter_context(_on_input(blocks[0], partial(visit, 0)))
        for number, block in enumerate(blocks):
            for hook in _block_hooks(model.config, block, number, visit, seen):
                hooks.enter_context(hook)
        logits = model(torch.as_tensor(ids).long()[None], use_cache=False).logits[0]
    return seen, logits


def _block_hooks(config, block, number, visit, seen):
    family = config.model_type
    names = MODULES.get(family, _LLAMA)
    at = {name: path and block.get_submodule(path) for name, path in names.items()}
    heads = config.num_attention_heads
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    factor = getattr(config, "residual_multiplier", 1.0)

    def site(name, x):
        return visit(f"blocks.{number}.{name}", x)

    def by_head(name, count, x):
        return site(f"attn.hook_{name}", x.unflatten(-1, (count, -1))).flatten(1)

    def fused(x):
        if family == "gpt_neox":
            parts = x.unflatten(-1, (heads, 3, -1)).unbind(2)
            edited = [site(f"attn.hook_{n}", part) for n, part in zip("qkv", parts, strict=True)]
            return torch.stack(edited, 2).flatten(1)
        counts = heads, kv_heads, kv_heads
        parts = x.split([count * x.shape[1] // sum(counts) for count in counts], 1)
        return torch.cat(list(map(by_head, "qkv", counts, parts)), 1)

    def attention_out(x):
        added = site("hook_attn_out", x * factor)
        if family != "gpt_neox":  # whose MLP reads the block's input
            added = site("hook_resid_mid", seen[number] + added) - seen[number]
        return added / factor

    def normed(norm, inputs, _):
        x, has_bias = inputs[0][0], getattr(norm, "bias", None) is not None
        eps = getattr(norm, "variance_epsilon", None) or norm.eps
        x = (F.layer_norm if has_bias else F.rms_norm)(x, x.shape[1:], eps=eps)
        x = site("ln2.hook_normalized", x) * (norm.weight + family.startswith("gemma"))
        return (x + norm.bias if has_bias else x)[None]

    if at["q"] is at["k"]:
        yield _on_output(at["q"], fused)
    else:
        for name, count in zip("qkv", (heads, kv_heads, kv_heads), strict=True):
            yield _on_output(at[name], partial(by_head, name, count))
    yield _on_input(at["z"], partial(by_head, "z", heads))
    yield _on_output(at["attn_out"], attention_out)
    if at["ln2"]:
        yield at["ln2"].register_forward_hook(normed)
    yield _on_input(block.mlp, partial(site, "mlp.hook_in"))
    if at["post"]:
        yield _on_input(at["post"], partial(site, "mlp.hook_post"))
    yield _on_output(at["mlp_out"], lambda x: site("hook_mlp_out", x * factor) / factor)
    yield _on_output(block, partial(visit, number + 1))


def _on_input(module, change):
    return module.register_forward_pre_hook(lambda _, args: (change(args[0][0])[None], *args[1:]))


def _on_output(module, change):
    def hook(_, __, y):
        return (change(y[0][0])[None], *y[1:]) if isinstance(y, tuple) else change(y[0])[None]

    return module.register_forward_hook(hook)


def as_plain(edit, site, length):
    """An edit of a sequence of `length` tokens, as `hooked_sites` takes it."""
    positions = list(range(length) if edit.positions == "all" else edit.positions)
    chosen = list(edit.heads or edit.neurons or ()) or slice(None)

    def change(rows, unedited):
        rows, x = rows.clone(), rows[:, chosen]
        if edit.add is not None:
            x = x + edit.add
        elif edit.replace is not None:
            x = edit.replace.expand_as(x)
        elif edit.scale is not None:
            x = x * edit.scale
        elif edit.project_out is not None:
            span = edit.project_out.reshape(-1, x[0].numel()).T
            x = x - (x.flatten(1) @ span @ span.pinverse()).view_as(x)
        else:
            x = edit.fn(x) if edit.fn else unedited[edit.donor][chosen].detach().expand_as(x)
        rows[:, chosen] = x
        return rows

    return site, positions, change
