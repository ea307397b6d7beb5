"""A model's tensors by its own names, from files that may name, split and quantise them otherwise.

transformers' loader says how: which keys make which tensor, and by which operations. It loads only
whole models, so its conversions are run here one tensor at a time.
"""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tailrace.engine.errors import ModelError
from tailrace.engine.models.weight_files import WeightFiles

# transformers undoes these with a conversion of each weight, which needs no other package.
_DEQUANTISED_METHODS = ("fp8", "mxfp4")
_FP8_CODES = (torch.float8_e4m3fn, torch.float8_e5m2)


def dequantising(quantization: dict[str, Any] | None) -> dict[str, Any] | None:
    """A `quantization_config` that tells transformers to dequantise, if it can weight by weight."""
    if quantization and quantization.get("quant_method") in _DEQUANTISED_METHODS:
        return quantization | {"dequantize": True}
    return None


@dataclass
class _Recipe:
    """The stored keys that make one of the model's tensors, or a few."""

    target: str  # the first of them
    converter: Any  # transformers' WeightConverter, or None if one key is only renamed
    keys: list[tuple[str, str | None]] = field(default_factory=list)  # with the pattern of each


class StoredWeights:
    """Reads the tensors of the model whose skeleton is `model` from `files`."""

    def __init__(self, files: WeightFiles, model: Any, quantization: dict[str, Any] | None) -> None:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.quantizers.auto import AutoHfQuantizer

        self.files, self._model, self._name = files, model, files.files.name
        self._quantizer: Any = None
        if settings := dequantising(quantization):
            self._quantizer = AutoHfQuantizer.from_config(settings, pre_quantized=True)
        self._recipes = self._match(get_model_conversion_mapping(model, None, self._quantizer))

    def __contains__(self, name: str) -> bool:
        return name in self._recipes

    def first_key(self, name: str) -> str:
        """The key under which a tensor is stored, or its first part."""
        return self._recipes[name].keys[0][0]

    @contextmanager
    def open(self, name: str) -> Iterator[Tensor]:
        """A tensor, which may be a view of its file. Copy what is kept, before the block ends."""
        if name not in self._recipes:
            raise ModelError(f"{self._name} has no weight {name}. Is it a whole language model?")
        recipe = self._recipes[name]
        with self._views(name) as views:
            yield views[0] if recipe.converter is None else self._convert(name, recipe, views)

    def require_scales(self) -> None:
        """Refuse the files if any of their eight-bit floats have no scales. No weight is read."""
        for name in self._recipes:
            with self._views(name):
                pass

    @contextmanager
    def _views(self, name: str) -> Iterator[list[Tensor]]:
        recipe = self._recipes[name]
        with ExitStack() as stack:
            places = self.files.places
            needed = {places[key] for key, _ in recipe.keys}
            opened = {each: stack.enter_context(self.files.open(each)) for each in needed}
            views = [opened[places[key]].view(key) for key, _ in recipe.keys]
            # With no scale, some versions of transformers widen the codes as if they were values.
            if 2 * sum(view.dtype in _FP8_CODES for view in views) > len(views):
                raise ModelError(
                    f"{name} of {self._name} is quantised, and its scales are missing or in a form "
                    "that transformers cannot undo.\nUse a checkpoint in which it is not quantised."
                )
            yield views

    def _convert(self, name: str, recipe: _Recipe, views: list[Tensor]) -> Tensor:
        converter = copy.deepcopy(recipe.converter)  # it gathers its inputs in itself
        for (key, pattern), view in zip(recipe.keys, views, strict=True):
            converter.add_tensor(recipe.target, key, pattern, partial(Tensor.detach, view))
        context = {"model": self._model, "config": self._model.config}
        try:
            made = converter.convert(recipe.target, hf_quantizer=self._quantizer, **context)[name]
        except (IndexError, KeyError, RuntimeError, ValueError) as error:
            raise ModelError(
                f"transformers cannot make {name} from what {self._name} stores: {error}"
            ) from error
        tensor: Tensor = made[0] if isinstance(made, list) else made
        return tensor.detach()

    def _match(self, transforms: list[Any]) -> dict[str, _Recipe]:
        """Each tensor's recipe, by the rules of transformers' loader and in its order."""
        from transformers import core_model_loading as loading

        renamings = [each for each in transforms if isinstance(each, loading.WeightRenaming)]
        converters = [each for each in transforms if isinstance(each, loading.WeightConverter)]
        by_pattern: dict[str | None, Any] = {
            pattern: each for each in converters for pattern in each.source_patterns
        }
        prefix, wanted = self._model.base_model_prefix, self._model.state_dict(keep_vars=True)
        recipes: dict[str, _Recipe] = {}
        for key in sorted(self.files.places, key=loading.dot_natural_key):
            name, pattern = loading.rename_source_key(key, renamings, converters, prefix, wanted)
            if name not in wanted and key in wanted:
                name, pattern = key, None
            if name not in wanted:
                continue
            recipe = recipes.setdefault(name, _Recipe(name, by_pattern.get(pattern)))
            if recipe.keys and None in (recipe.converter, pattern):
                raise ModelError(
                    f"{self._name} has both {recipe.keys[0][0]} and {key}, which name one weight. "
                    "Load it with transformers, and save it again."
                )
            recipe.keys.append((key, pattern))
        for recipe in list(recipes.values()):
            first, *others = recipe.converter.target_patterns if recipe.converter else [""]
            recipes |= {recipe.target.replace(first, other): recipe for other in others}
        return recipes
