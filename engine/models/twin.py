"""A model's twin: the same code and kinds of block at a tiny size, with random weights.

Windows and chunks are shrunk too, so that a prompt of twenty tokens passes them.
"""

import copy
import re
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import fields
from typing import Any

import torch
from torch import Tensor, nn

from tailrace.engine.errors import ModelError
from tailrace.engine.models.skeleton import skeleton
from tailrace.engine.models.twin_sizes import Settings, is_known, shrink
from tailrace.engine.quiet import quiet

_MOST_WEIGHTS = 30_000_000
_DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "num_blocks", "decoder_layers")
_STACKS = (*_DEPTHS, "depth", "encoder_layers", "num_layers_per_stack")
_BLOCK_NUMBERS = ".*layer_(ids|indices)|.*_idxs|(moe|mlp_only|cross_attention)_layers"
_OF_DEPTH = "(idx|id|index|number|layers|blocks)$"  # a module's attributes that change with depth
_ROTARY = {"rope_type": "default", "rope_theta": 1e4}
_INDEXER = {
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 256,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 2,
}
# What the published models of a type set, and transformers' default config leaves out.
_COMPLETIONS: dict[str, Settings] = {
    "bamba": {"attn_layer_indices": [1]},
    "bloom": {"n_layer": 24},
    "dots1": {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "deepseek_v2": {"num_experts_per_tok": 2, "first_k_dense_replace": 1},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 16},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 16},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 16},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROTARY}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128, "num_experts": 8},
    "ministral": {"head_dim": 128},
    "nemotron": {"num_key_value_heads": 8},
    "qwen4_exp": {"text_config": _INDEXER},
    "qwen4_exp_text": _INDEXER,
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 3},
    "xlm": {"causal": True},
    "xmod": {"default_language": "en_XX"},
}


def twin_config(config: Any, *, depth: int = 3, vocab_size: int = 384, context: int = 512) -> Any:
    """A tiny config for a transformers config, or for the name of a model type.

    It keeps the first `depth` blocks, or as many more as it takes to have one of every kind. The
    residual is 64 wide, with 4 heads, 8 experts and windows of 6 tokens. It is not quantised.
    """
    config = default_config(config) if isinstance(config, str) else config
    try:
        with quiet():
            settings, part = _shrunk(config, vocab_size, context), _text_part(config)

            def config_with(text: Settings) -> Any:
                return type(config)(**copy.deepcopy(settings | {part: text} if part else text))

            return config_with(
                _fewest_blocks(config_with, settings[part] if part else settings, depth)
            )
    except Exception as error:  # its validators' errors share no other class
        raise ModelError(f"A {config.model_type} config cannot be shrunk: {error!r}") from error


def twin_model(config: Any, *, seed: int = 0) -> Any:
    """transformers' own causal model of a tiny config, frozen, eager and in float32 on the CPU.

    Its weights, norms and saved buffers are random, so that nothing hides behind a one or a zero.
    The caller's random state is left as it was.
    """
    with quiet(), torch.random.fork_rng(devices=[]), torch.device("cpu"), torch.no_grad():
        empty = skeleton(config)
        if sum(x.numel() for x in empty.parameters()) > _MOST_WEIGHTS:
            raise ModelError(f"A {config.model_type} config has a size that cannot be shrunk.")
        torch.default_generator.manual_seed(seed)
        model = type(empty)._from_config(empty.config, attn_implementation="eager")
        model.eval().requires_grad_(False)
        saved = {id(x): x for x in model.state_dict(keep_vars=True).values()}
        for tensor in saved.values():
            if tensor.is_floating_point():
                _randomise(tensor)
        for module in model.modules():
            _soften_attention(module)
    return model


def default_config(model_type: str) -> Any:
    """transformers' full-size config of a type, as a decoder, and with no factor left at one."""
    from transformers import AutoConfig

    with quiet():
        config = AutoConfig.for_model(model_type, **copy.deepcopy(_COMPLETIONS.get(model_type, {})))
    for name, value in list(vars(config).items()):
        if name == "is_decoder":
            config.is_decoder = True
        elif value == 1 and re.fullmatch(".*_multiplier|logits?_scal(e|ing)", name):
            setattr(config, name, 0.75)
    return config


def unshrunk(config: Any, *, above: int) -> dict[str, int]:
    """The config's large whole numbers whose meaning is unknown, and which its twin thus keeps."""
    settings = _own_settings(config)
    declared = {field.name: settings.get(field.name) for field in fields(config)}
    return {
        name: value
        for name, value in declared.items()
        if type(value) is int and value > above and not is_known(name, settings)
    }


def _randomise(tensor: Tensor) -> None:
    is_constant = bool((tensor == tensor.flatten()[:1]).all())
    if not (is_constant or isinstance(tensor, nn.Parameter)):  # its zeros may be a causal mask
        tensor *= torch.empty_like(tensor).uniform_(0.8, 1)
    elif tensor.ndim > 1:
        tensor.normal_(std=tensor.shape[-1] ** -0.5)
    elif is_constant:  # a norm, a bias or a gain
        tensor += torch.empty_like(tensor).uniform_(-0.5, 0.5)
    else:  # a rate of decay: transformers' own would forget a state, and its leak, in one step
        tensor.uniform_(-1.5, 0)


def _soften_attention(module: Any) -> None:
    """Gemma 4 leaves the scale of its attention to its queries' norm. With a norm near one, the
    softmax is so sharp that a dozen blocks magnify rounding past any tolerance."""
    gain = getattr(getattr(module, "q_norm", None), "weight", None)
    if gain is not None and getattr(module, "scaling", None) == 1:
        gain *= gain.shape[-1] ** -0.5


def _shrunk(config: Any, vocab_size: int, context: int) -> Settings:
    """The settings of a config and of those inside it. A tower keeps one block, as none is run."""
    settings = shrink(_own_settings(config), vocab_size=vocab_size, context=context)
    for name in config.sub_configs:
        if (part := getattr(config, name, None)) is not None:
            own = _shrunk(part, vocab_size, context) | {"model_type": part.model_type}
            settings[name] = own if name == _text_part(config) else _first_blocks(own, 1)
    return settings


def _text_part(config: Any) -> str | None:
    """The name of the config inside this one that is the language model's, if there is one."""
    text = config.get_text_config(decoder=True)
    return next((name for name in config.sub_configs if getattr(config, name, None) is text), None)


def _own_settings(config: Any) -> Settings:
    """What makes this config, without the values that its class derives from others."""
    settings: Settings = config.to_dict()
    for name in ("model_type", "quantization_config", "auto_map", "_name_or_path", "dtype"):
        settings.pop(name, None)
    declared = {field.name for field in fields(config)} | {"per_layer_config"}
    for name, stored_as in config.attribute_map.items():
        if name in declared and stored_as in settings.keys() - declared:
            settings[name] = settings.pop(stored_as)
    with suppress(Exception):  # then it derives none
        given = copy.deepcopy({name: settings[name] for name in declared & settings.keys()})
        derived = type(config)(**given).to_dict()
        for name in (derived.keys() & settings.keys()) - declared:
            if derived[name] == settings[name]:
                del settings[name]
    return settings


def _fewest_blocks(
    config_with: Callable[[Settings], Any], settings: Settings, least: int
) -> Settings:
    """Only the last blocks are dropped, since many settings go by a block's number."""
    whole = _depth(settings)
    kinds = _block_kinds(config_with, settings) if whole > least else None
    if not kinds:
        return settings
    fewest = max(least, *(kinds.index(kind) + 1 for kind in kinds))
    # Some models must end with a certain kind of block, which comes within a few more.
    for depth in range(fewest, min(fewest + 6, whole)):
        fewer = _first_blocks(settings, depth)
        found = _block_kinds(config_with, fewer)
        if found and found == kinds[: len(found)] and set(found) == set(kinds):
            return fewer
    return settings


def _depth(settings: Settings) -> int:
    types = settings.get("layers_block_type") or ()  # Nemotron-H has only these
    depths = (settings.get(name) for name in _STACKS)
    return next((depth for depth in depths if type(depth) is int), len(types))


def _first_blocks(settings: Settings, depth: int) -> Settings:
    whole, fewer = _depth(settings), dict(settings)
    for name, value in settings.items():
        if name in _STACKS and type(value) is int:
            fewer[name] = min(value, depth)
        elif isinstance(value, list) and re.fullmatch(_BLOCK_NUMBERS, name):
            fewer[name] = [block for block in value if block < depth]
        elif isinstance(value, list) and len(value) == whole:
            fewer[name] = value[:depth]
        elif name == "per_layer_config" and value:
            fewer[name] = {block: some for block, some in value.items() if int(block) < depth}
        elif name == "num_kv_shared_layers" and value:  # these are counted from the end
            fewer[name] = max(value - (whole - depth), 0)
        elif name == "attention_types" and value:  # GPT-Neo's patterns, each with its repeats
            types = [kind for pattern, repeats in value for kind in pattern * repeats]
            fewer[name] = [[types[:depth], 1]]
    return fewer


def _block_kinds(
    config_with: Callable[[Settings], Any], settings: Settings
) -> list[Hashable] | None:
    """Something for each block that is equal for blocks of one kind, if a model can be built."""
    try:
        with torch.random.fork_rng(devices=[]):
            model = skeleton(config_with(settings))
    except Exception:  # the settings do not allow this depth
        return None
    depth = _depth(settings)
    stacks = [x for x in model.modules() if isinstance(x, nn.ModuleList) and len(x) == depth]
    if not stacks:
        return None
    blocks = max(stacks, key=lambda stack: sum(x.numel() for x in stack.parameters()))
    listed = [
        value
        for name, value in settings.items()
        if isinstance(value, list) and len(value) == depth and not re.match(_BLOCK_NUMBERS, name)
    ]
    return [
        (repr([values[number] for values in listed]), frozenset(map(_description, block.modules())))
        for number, block in enumerate(blocks)
    ]


def _description(module: nn.Module) -> Hashable:
    """Its class, its shapes and its switches. Floats are left out, as some vary with depth."""
    switches = [
        (name, value)
        for name, value in vars(module).items()
        if isinstance(value, int | str | None) and not re.search(_OF_DEPTH, name)
    ]
    return type(module), *switches, *(x.shape for x in module.parameters(recurse=False))
