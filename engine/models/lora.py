"""LoRA adapters, as PEFT saves them."""

import re
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

from torch import Tensor

from tailrace.engine.errors import ModelError
from tailrace.engine.models.hub import Files, open_tensors
from tailrace.kernels.hashing import short_digest

_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_BLOCK_FACTOR = re.compile(r"((?:layers|h)\.\d+\..+)\.lora_[AB]\.weight")
_VARIANTS = ("use_dora", "use_qalora", "alora_invocation_tokens", "layer_replication")
# PEFT's other initialisations (PiSSA, OLoRA, LoftQ, ...) also change the base weights.
_PLAIN_INITIALISATIONS = (True, False, "gaussian", "eva", "orthogonal")


class Adapter:
    """Low-rank updates to the linear maps inside blocks. Any other kind of update is refused."""

    def __init__(self, name: str | Path, rename: Callable[[str], str]) -> None:
        self.files = Files(name, None, marker=_CONFIG)
        self.name = self.files.name
        self.config = self.files.json(_CONFIG)
        unsupported = [setting for setting in _VARIANTS if self.config.get(setting)]
        if self.config.get("peft_type") != "LORA":
            unsupported.append(f"peft_type {self.config.get('peft_type')}")
        if self.config.get("init_lora_weights", True) not in _PLAIN_INITIALISATIONS:
            unsupported.append(f"init_lora_weights {self.config['init_lora_weights']}")
        self.modules: dict[str, str] = {}  # a module's name in the base model -> in the file
        with open_tensors(self.files, _WEIGHTS) as file:
            for key in file.keys():  # noqa: SIM118 (the file is not iterable)
                if match := _BLOCK_FACTOR.fullmatch(rename(key)):
                    self.modules[match[1]] = key.rsplit(".", 2)[0]
                elif "vision_tower" not in key:
                    unsupported.append(key)
        if unsupported:
            raise ModelError(
                f"The adapter {name} has {unsupported[0]}, but only plain LoRA on the blocks is "
                "supported. Merge it with PEFT's merge_and_unload, and load the saved model."
            )

    @cached_property
    def fingerprint(self) -> str:
        scaling = [self.config.get(key) for key in ("lora_alpha", "alpha_pattern", "use_rslora")]
        return short_digest([self.files.sha256(_WEIGHTS), scaling])

    def factors(self, module: str) -> tuple[Tensor, Tensor]:
        """`down` [rank, d_in] and `up` [d_out, rank], with the scale folded into `up`."""
        key = self.modules[module]
        with open_tensors(self.files, _WEIGHTS) as file:
            down, up = (file.get_tensor(f"{key}.lora_{side}.weight").float() for side in "AB")
        patterns = self.config.get("alpha_pattern") or {}
        matches = (a for p, a in patterns.items() if re.match(rf"(.*\.)?({p})$", key))
        alpha = next(matches, self.config["lora_alpha"])
        return down, up * alpha / len(down) ** (0.5 if self.config.get("use_rslora") else 1)
