"""A model's config, as transformers reads it."""

import copy
from typing import Any

from tailrace.engine.errors import ModelError
from tailrace.engine.models.hub import ModelFiles
from tailrace.engine.models.skeleton import auto_class

NO_LIMIT = 2**31 - 1  # the context of a model that states none, such as a state-space model
_CONFIG = "config.json"
_CONTEXT_SETTINGS = ("max_position_embeddings", "max_seq_len", "max_target_positions")


def read_config(files: ModelFiles) -> Any:
    """transformers' own reading of the config, which may differ from what the file says."""
    from transformers import CONFIG_MAPPING, AutoConfig

    stated = files.json(_CONFIG)
    if (kind := str(stated.get("model_type", "nameless"))) not in CONFIG_MAPPING:
        raise ModelError(
            f"{files.name} is a {kind} model, which is not supported: the installed transformers "
            "does not have it, and a model's own code is never run.\nUpgrade transformers, or "
            "load the model yourself and pass it to tailrace.load."
        )
    # With this, transformers takes some settings from another file, which no fingerprint covers.
    if stated.get("configuration_files"):
        raise ModelError(f"{files.name} sets configuration_files, which is not supported.")
    with files.unchanged(_CONFIG) as path:
        try:
            config = AutoConfig.from_pretrained(path.parent, trust_remote_code=False)
        except Exception as error:  # its validators' errors share no other class
            reason = " ".join(str(error).split())
            message = f"transformers cannot read {_CONFIG} of {files.name}: {reason}"
            raise ModelError(message) from error
    auto_class(config)
    _check_quantization(quantization_of(config), files.name)
    return config


def text_config(whole: Any, name: str) -> Any:
    """The language model's config, with what a multimodal model decides for it."""
    config = copy.deepcopy(whole.get_text_config(decoder=True))
    config.dtype = config.dtype or whole.dtype
    config.quantization_config = quantization_of(whole)
    if not getattr(config, "is_causal", True):
        raise ModelError(f"{name} sets is_causal to false. Only causal models are supported.")
    return config


def quantization_of(whole: Any) -> dict[str, Any] | None:
    """A config's `quantization_config`, or its text model's."""
    parts = whole, whole.get_text_config(decoder=True)
    found: Any = next(
        filter(None, (getattr(part, "quantization_config", None) for part in parts)), None
    )
    settings: dict[str, Any] | None = found.to_dict() if hasattr(found, "to_dict") else found
    return settings


def context_of(config: Any) -> int:
    """The most tokens that a sequence may have."""
    limit = next(filter(None, (getattr(config, name, None) for name in _CONTEXT_SETTINGS)), -1)
    if limit < 0:
        return NO_LIMIT
    rotary = getattr(config, "rope_parameters", None) or {}
    # Dynamic scaling begins at the stated limit, and is meant to stretch it by its factor.
    factors = [
        parameters.get("factor") or 1
        for parameters in (rotary, *rotary.values())
        if isinstance(parameters, dict) and parameters.get("rope_type") == "dynamic"
    ]
    return int(limit * max([1, *factors]))


def _check_quantization(quantization: Any, name: str) -> None:
    """transformers only warns of a method that it lacks, and then reads the weights as plain."""
    if not quantization:
        return
    from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING

    settings = quantization if isinstance(quantization, dict) else {}
    is_bitsandbytes = settings.get("load_in_8bit") or settings.get("load_in_4bit")
    method = settings.get("quant_method")
    if not is_bitsandbytes and str(method) not in AUTO_QUANTIZATION_CONFIG_MAPPING:
        raise ModelError(
            f"{name} is quantised by {method}, which transformers cannot load. "
            "Use a checkpoint that is not quantised, or is by another method."
        )
