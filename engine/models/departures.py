"""How a model in memory differs from the one that its config builds."""

import re
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from tailrace.engine.models.lora import LowRank, is_linear_map
from tailrace.engine.models.skeleton import is_within, skeleton, tensors_of

# These change as a model is used or trained, and not what it computes for inference.
_PASSING_ATTRIBUTES = {"training", "gradient_checkpointing", "max_seq_len_cached"}


def plain_name(name: str) -> str:
    """A tensor's name as it was before PEFT wrapped its module."""
    return re.sub(r"\.base_layer(?=\.)", "", name)


def foreign_hooks(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """The forward hooks that transformers did not put there itself, with their modules' paths."""
    for path, module in model.named_modules():
        for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values()):
            if not str(getattr(hook, "__module__", "")).startswith("transformers."):
                yield path, hook


def use_trained_copies(model: nn.Module) -> None:
    """Put in each place of PEFT's `modules_to_save` the module that it runs there."""
    for path, wrapper in list[tuple[str, Any]](model.named_modules()):
        if type(wrapper).__name__ == "ModulesToSaveWrapper":
            active = [name for name in wrapper.active_adapters if name in wrapper.modules_to_save]
            is_on = active and not wrapper.disable_adapters
            used = wrapper.modules_to_save[active[0]] if is_on else wrapper.original_module
            model.set_submodule(path, used)


class LiveLora:
    """The updates of a PEFT model's active adapters."""

    def __init__(self, model: nn.Module) -> None:
        # A model with PEFT's modules has imported it, and any other is spared the wait.
        kind = getattr(sys.modules.get("peft.tuners.tuners_utils"), "BaseTunerLayer", ())
        self.wrappers: dict[str, Any] = {
            path: module for path, module in model.named_modules() if isinstance(module, kind)
        }

    def is_plain(self, path: str) -> bool:
        """Whether the module at `path` is a linear map to which low-rank terms are only added."""
        if (module := self.wrappers.get(path)) is None:
            return False
        from peft.tuners.lora import Linear

        if type(module) is not Linear or not is_linear_map(module.base_layer):
            return False
        # PEFT takes a merged adapter out of the weights when it runs a disabled one.
        if module.merged and module.disable_adapters:
            return False
        return not (module.lora_variant or any(module.lora_bias.values()))

    def factors(self, path: str) -> LowRank | None:
        module = self.wrappers.get(path)
        if module is None or module.merged or module.disable_adapters:
            return None
        names = [name for name in module.active_adapters if name in module.lora_A]
        if not names:
            return None
        downs = [module.lora_A[name].weight.detach() for name in names]
        ups = [module.lora_B[name].weight.detach().float() * module.scaling[name] for name in names]
        return LowRank(torch.cat(downs), torch.cat(ups, 1))

    def settings(self) -> list[Any]:
        """What decides the updates, apart from their tensors."""
        return [
            [path, m.merged, m.disable_adapters, [*m.active_adapters], str(vars(m).get("scaling"))]
            for path, m in self.wrappers.items()
        ]


def departure(model: Any, config: Any, lora: LiveLora) -> str | None:
    """The first way in which `model` is not what `config` builds, with plain LoRA on its blocks."""
    if not type(model).__module__.startswith("transformers."):
        return f"{type(model).__name__} is not transformers' own class"
    if getattr(model, "is_quantized", False):
        return "its weights are held in a quantiser's own form"
    if len({x.device for x in model.parameters()}) > 1:
        return "its weights lie on several devices"
    for path, _ in foreign_hooks(model):
        return f"it has a hook of its own on {path or 'the whole model'}"
    built = skeleton(config, model_class=type(model))
    lists = [path for path, m in built.named_modules() if isinstance(m, nn.ModuleList)]
    ours = dict(model.named_modules(remove_duplicate=False))
    for path, expected in built.named_modules():
        actual = ours.get(path)
        if lora.is_plain(path) and any(is_within(path, each) for each in lists):
            actual = lora.wrappers[path].base_layer
        if not _is_as_built(actual, expected):
            return f"its {path or 'outermost module'} is not what its config builds"
    return None


def _is_as_built(actual: nn.Module | None, expected: nn.Module) -> bool:
    from transformers import PreTrainedModel

    if actual is None or type(actual) is not type(expected) or "forward" in vars(actual):
        return False
    if actual._modules.keys() != expected._modules.keys():
        return False
    ours, theirs = ({n: x.shape for n, x in tensors_of(m, own=True)} for m in (actual, expected))
    if any(ours.get(name) != shape for name, shape in theirs.items()):
        return False
    if (getattr(actual, "bias", None) is None) != (getattr(expected, "bias", None) is None):
        return False
    return isinstance(expected, PreTrainedModel) or all(
        vars(actual).get(name) == value
        for name, value in vars(expected).items()
        if isinstance(value, bool | int | float | str)
        and not (name.startswith("_") or name in _PASSING_ATTRIBUTES)
    )
