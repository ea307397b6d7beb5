"""transformers' own model for a config, with no memory behind its weights.

transformers takes seconds to import, so that waits until a model is built: readouts need none.
"""

import copy
import itertools
import threading
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from tailrace.engine.errors import ModelError

_building = threading.Lock()  # transformers sets torch's default precision while it builds


def auto_class(config: Any) -> Any:
    """The transformers class that loads this config as a model which predicts the next token."""
    import transformers

    reads_text = not config.is_encoder_decoder
    for auto, suits in (
        (transformers.AutoModelForCausalLM, True),
        (transformers.AutoModelForImageTextToText, reads_text),
        (transformers.AutoModelForMultimodalLM, reads_text),
    ):
        if suits and type(config) in auto._model_mapping:
            return auto
    # A multimodal model's text half, saved alone, may have a class that no mapping lists.
    for name in config.architectures or ():
        named = getattr(transformers, name, None) if str(name).endswith("ForCausalLM") else None
        if named is not None and named.config_class is type(config):
            return named
    raise ModelError(
        f"A {config.model_type} model is not supported, since transformers has no causal language "
        "model of that type."
    )


def skeleton(
    config: Any,
    attention: str | None = None,
    *,
    causal_lm: bool = True,
    model_class: Any = None,
) -> Any:
    """A new float32 model on the meta device, with its head unless `causal_lm` is false.

    `attention` is an `attn_implementation` of transformers, and by default eager. The model's
    `always_float32` names the tensors that its own code keeps in float32 at any precision.
    """
    from transformers import AutoModel

    auto: Any = model_class or (auto_class(config) if causal_lm else AutoModel)
    options = {"attn_implementation": attention or "eager", "dtype": torch.bfloat16}
    try:
        with _building, torch.device("meta"):
            if issubclass(auto, nn.Module):
                model = auto._from_config(copy.deepcopy(config), **options)
            else:
                model = auto.from_config(copy.deepcopy(config), trust_remote_code=False, **options)
    except Exception as error:  # a model's constructor may raise anything
        reason = " ".join(repr(error).split())
        raise ModelError(
            f"transformers cannot build a {config.model_type} model from this config.json: {reason}"
        ) from error
    for module in model.modules():  # some ways to make a tensor ignore the meta device
        for name, made in list(tensors_of(module, own=True)):
            if not made.is_meta:
                empty = made.detach().to("meta")
                setattr(module, name, nn.Parameter(empty) if name in module._parameters else empty)
    model.always_float32 = {name for name, x in tensors_of(model) if x.dtype == torch.float32}
    for each in configs_of(model):
        each.dtype = torch.float32
    return model.float().eval().requires_grad_(False)


def tensors_of(
    module: nn.Module, path: str = "", own: bool = False
) -> Iterator[tuple[str, Tensor]]:
    """Parameters and buffers by name, a tied one under each. With `own`, not its children's."""
    return itertools.chain(
        module.named_parameters(path, recurse=not own, remove_duplicate=False),
        module.named_buffers(path, recurse=not own, remove_duplicate=False),
    )


def configs_of(module: nn.Module) -> list[Any]:
    """The distinct configs that a module and those inside it hold."""
    held = (vars(each).get("config") for each in module.modules())
    return list({id(x): x for x in held if hasattr(x, "_attn_implementation")}.values())


@torch.no_grad()
def computed_buffers(model: Any, towers: Collection[str]) -> dict[str, Tensor]:
    """A skeleton's buffers that no file holds, such as rotary frequencies, by name.

    They are made as transformers' loader makes them: by `_init_weights`, from the inside out.
    """
    found: dict[str, Tensor] = {}

    def with_buffers(module: Any, path: str) -> Any:
        """A copy of `module` that has them, or itself if there are none in it."""
        if module is None or path in towers:
            return module
        prefix, before = f"{path}." if path else "", len(found)
        children = {name: with_buffers(x, prefix + name) for name, x in module._modules.items()}
        own = {
            # One that is left unset then spoils what it touches, and cannot pass for right.
            name: torch.full_like(x, torch.nan if x.is_floating_point() else 0, device="cpu")
            for name, x in module._buffers.items()
            if x is not None and name in module._non_persistent_buffers_set
        }
        found.update({prefix + name: x for name, x in own.items()})
        if len(found) == before:
            return module
        clone = copy.copy(module)
        vars(clone).update(_modules=children, _buffers=module._buffers | own)
        model.get_submodule(enclosing_model(model, path))._init_weights(clone)
        return clone

    whole = with_buffers(model, "")
    return {name: whole.get_buffer(name) for name in found}


def enclosing_model(model: Any, path: str) -> str:
    """The path of the innermost transformers model that is, or holds, the module at `path`."""
    from transformers import PreTrainedModel

    while path and not isinstance(model.get_submodule(path), PreTrainedModel):
        path = path.rpartition(".")[0]
    return path


def is_within(name: str, path: str) -> bool:
    """Whether `name` is the module at `path`, or something inside it."""
    return not path or name == path or name.startswith(f"{path}.")
