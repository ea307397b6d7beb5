"""LoRA adapters. PEFT says which modules one adapts, at which rank and at which scale."""

import re
import warnings
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from tailrace.engine.errors import ModelError
from tailrace.engine.models.hub import ModelFiles
from tailrace.engine.models.mapped_tensors import open_tensors
from tailrace.engine.models.skeleton import is_within, skeleton
from tailrace.engine.models.structure import Structure
from tailrace.engine.models.weight_files import bare_name
from tailrace.kernels.hashing import short_digest

ADAPTER_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
# Any other setting must be at PEFT's default, so a variant that PEFT gains later is refused too.
_PLAIN_SETTINGS = {
    # These choose modules, ranks and scales, which are read back from the model that PEFT builds.
    *("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "fan_in_fan_out"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("bias", "modules_to_save", "ensure_weight_tying", "init_lora_weights", "task_type"),
    # These do not change what a trained adapter computes.
    *("base_model_name_or_path", "revision", "auto_mapping", "peft_version", "inference_mode"),
    *("lora_dropout", "eva_config", "megatron_core", "qalora_group_size"),
}
# PEFT's other initialisations (PiSSA, OLoRA, LoftQ, ...) also change the base weights.
_PLAIN_INITIALISATIONS = (True, False, "gaussian", "eva", "orthogonal")


class LoraUpdate(NamedTuple):
    """What an adapter adds to one linear map: `scale * lora_B @ lora_A`."""

    key: str  # the module's name in the adapter's file
    scale: float


class LowRank(NamedTuple):
    """A LoRA update, which adds `x @ down.T @ up.T`. Its scale is folded into `up`."""

    down: Tensor  # [rank, d_in]
    up: Tensor  # [d_out, rank]


class LowRankUpdates(Protocol):
    """An adapter, in files or in memory."""

    def factors(self, path: str) -> LowRank | None:
        """The update to the linear map at `path`, if it has one."""


def is_linear_map(module: Any) -> bool:
    """A subclass is not one: it may compute anything, as some routers do."""
    from transformers.pytorch_utils import Conv1D

    return type(module) in (torch.nn.Linear, Conv1D)


class Adapter:
    """Low-rank updates to the linear maps inside blocks. Any other kind of update is refused."""

    def __init__(self, name: str | Path) -> None:
        self.files = ModelFiles(name, None, marker=ADAPTER_CONFIG)
        self.name = self.files.name
        self.config = self.files.json(ADAPTER_CONFIG)
        self.modules: dict[str, LoraUpdate] = {}  # by the module's bare name, once it is attached

    def attach(self, model_name: str, config: Any, structure: Structure) -> None:
        """Find what it does to a model, and refuse it unless its file is what PEFT would load."""
        import peft

        settings = self._peft_config()
        with open_tensors(self.files, _WEIGHTS) as file:
            shapes = {key: tuple(entry.shape) for key, entry in file.entries.items()}
        # An adapter that was trained with no head has shorter names, which its patterns match.
        in_whole = f"base_model.model.{structure.paths.blocks}"
        headless = all(
            key == f"base_model.model.{bare_name(key)}" and not is_within(key, in_whole)
            for key in shapes
        )
        model = skeleton(config, causal_lm=not headless)
        maps = {bare_name(path) for path, m in model.named_modules() if is_linear_map(m)}
        try:
            with torch.device("meta"), warnings.catch_warnings(action="ignore"):
                adapted = peft.get_peft_model(model, settings, low_cpu_mem_usage=True)
                expected = peft.get_peft_model_state_dict(adapted, save_embedding_layers=False)
        except (ArithmeticError, AttributeError, TypeError, ValueError, re.error) as error:
            raise ModelError(
                f"{self.name} adapts modules that {model_name} does not have, or PEFT cannot read "
                f"its config: {_first_line(error)}\nLoad it on the model that it was trained on."
            ) from error
        # Text never passes through a multimodal model's other parts.
        idle = [bare_name(path) for path in structure.idle]
        keys, wanted = (
            {bare_name(k): k for k in some if not any(is_within(bare_name(k), p) for p in idle)}
            for some in (shapes, expected)
        )
        blocks = re.escape(bare_name(structure.paths.blocks))
        for name in (*keys, *wanted):
            factor = re.fullmatch(rf"({blocks}\.\d+\..+)\.lora_[AB]\.weight", name)
            if factor is None or (name in wanted and factor[1] not in maps):
                raise self._unsupported(name)
        ours = {name: shapes[key] for name, key in keys.items()}
        self._check_file(ours, {n: tuple(expected[k].shape) for n, k in wanted.items()}, model_name)
        for name, module in adapted.named_modules():
            if key := keys.get(f"{bare_name(name)}.lora_A.weight"):
                scale = module.scaling[adapted.active_adapter]
                self.modules[bare_name(name)] = LoraUpdate(
                    key.removesuffix(".lora_A.weight"), scale
                )

    def factors(self, path: str) -> LowRank | None:
        """The update to the linear map at `path` in float32, if it has one."""
        if bare_name(path) not in self.modules:
            return None
        key, scale = self.modules[bare_name(path)]
        with open_tensors(self.files, _WEIGHTS) as file:
            stored = [file.view(f"{key}.lora_{side}.weight") for side in "AB"]
            down, up = (x.to(torch.float32, copy=True) for x in stored)
        up *= scale
        if not all(x.is_floating_point() and x.itemsize > 1 for x in stored):
            raise self._unsupported("quantised factors")
        if not (down.isfinite().all() and up.isfinite().all()):
            raise ModelError(f"The adapter {self.name} is damaged: {key} is not finite.")
        return LowRank(down, up)

    @cached_property
    def fingerprint(self) -> str:
        return self._fingerprint(self.files.sha256(_WEIGHTS))

    def xet_fingerprints(self) -> Iterator[str]:
        """The fingerprint that Tailrace 0.2 gave this adapter if it came from the hub."""
        if hashed := self.files.xet_hash(_WEIGHTS):
            yield self._fingerprint(hashed)

    def _fingerprint(self, file_hash: str) -> str:
        """The file fixes the modules and ranks, so only the scales are added."""
        scaling = [self.config.get(key) for key in ("lora_alpha", "alpha_pattern", "use_rslora")]
        # Tailrace 0.2 never matched such a pattern, so its stores hold another model's values.
        if any("^" in pattern for pattern in self.config.get("alpha_pattern") or ()):
            scaling.append("anchored")
        return short_digest([file_hash, scaling])

    def _peft_config(self) -> Any:
        import peft

        stated = dict(self.config)
        if (kind := stated.pop("peft_type", None)) != "LORA":
            raise self._unsupported(f"peft_type {kind}")
        if stated.get("init_lora_weights", True) not in _PLAIN_INITIALISATIONS:
            raise self._unsupported(f"init_lora_weights {stated['init_lora_weights']}")
        defaults = vars(peft.LoraConfig())
        for name in sorted(stated.keys() - _PLAIN_SETTINGS):
            if name in defaults:
                is_set = (stated[name] or None) != (defaults[name] or None)
            else:  # from a newer PEFT: a number or a name may be its default, but a switch is on
                is_set = bool(stated[name]) and isinstance(stated[name], bool | dict | list)
            if is_set:
                raise self._unsupported(name)
        chosen = {name: stated[name] for name in stated.keys() & defaults.keys() & _PLAIN_SETTINGS}
        # Nothing is drawn or trained here, and a task's own head is found among the file's keys.
        chosen |= {"init_lora_weights": False, "eva_config": None, "task_type": None}
        try:
            return peft.LoraConfig(**chosen)
        except (TypeError, ValueError) as error:
            message = f"PEFT cannot read {ADAPTER_CONFIG} of {self.name}: {_first_line(error)}"
            raise ModelError(message) from error

    def _check_file(
        self, ours: dict[str, tuple[int, ...]], theirs: dict[str, tuple[int, ...]], model: str
    ) -> None:
        """Both give each tensor's shape. PEFT itself only warns of a missing or a stray one."""
        if not ours:
            raise ModelError(
                f"The adapter {self.name} is empty: {_WEIGHTS} has no weight of the language "
                "model. Save it again; a sharded trainer must first gather its weights."
            )
        if stray := sorted(ours.keys() - theirs.keys()):
            raise ModelError(
                f"{self.name} adapts {stray[0]}, which {model} does not have, or which its "
                f"{ADAPTER_CONFIG} does not target.\nLoad it on the model that it was trained on, "
                "with the config that it was saved with."
            )
        if missing := sorted(theirs.keys() - ours.keys()):
            raise ModelError(
                f"The adapter {self.name} lacks {missing[0]}, which its {ADAPTER_CONFIG} targets "
                f"in {model}.\nIt is damaged, or was trained on another model."
            )
        for name, shape in ours.items():
            if shape != theirs[name]:
                raise ModelError(
                    f"{name} of {self.name} has shape {shape}, but its config gives {theirs[name]}"
                    f" on {model}.\nIt is damaged, or is an adapter for another size of model."
                )

    def _unsupported(self, what: str) -> ModelError:
        return ModelError(
            f"The adapter {self.name} has {what}, but only plain LoRA on the blocks is "
            "supported. Merge it with PEFT's merge_and_unload, and load the saved model."
        )


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
