"""The model families whose numbers are shown to equal transformers', and how they differ."""

from dataclasses import dataclass
from typing import Any, Literal

from tailrace.engine.errors import ModelError


@dataclass(frozen=True, kw_only=True)
class Family:
    """Where a family keeps its parts, by their names inside transformers' base model."""

    blocks: str = "layers"
    embedding: str = "embed_tokens"
    position_embedding: str | None = None
    scales_embedding: bool = False  # by the square root of d_model
    final_norm: str = "norm"
    norm: Literal["rms", "layer"] = "rms"
    norm_offset: float = 0.0  # added to the norm's stored weight
    eps: str = "rms_norm_eps"  # the config's name for the norm's epsilon
    caps_logits: bool = False  # whether transformers reads the config's final_logit_softcapping


_GEMMA = Family(scales_embedding=True, norm_offset=1.0, caps_logits=True)
FAMILIES = {
    "llama": Family(),
    "mistral": Family(),
    "ministral": Family(),  # what transformers makes of a Mistral whose config has layer_types
    "qwen2": Family(),
    "qwen3": Family(),
    "gemma2": _GEMMA,
    "gemma3_text": _GEMMA,
    "gpt_neox": Family(
        embedding="embed_in", final_norm="final_layer_norm", norm="layer", eps="layer_norm_eps"
    ),
    "gpt2": Family(
        blocks="h",
        embedding="wte",
        position_embedding="wpe",
        final_norm="ln_f",
        norm="layer",
        eps="layer_norm_epsilon",
    ),
}
# Mixtures of experts, which only the vLLM back end runs.
VLLM_FAMILIES = dict.fromkeys(("mixtral", "qwen2_moe", "qwen3_moe", "olmoe", "gpt_oss"), Family())
BACKENDS = {"native": FAMILIES, "vllm": FAMILIES | VLLM_FAMILIES}
# The others ("dynamic", "longrope") change with the longest prompt that happens to be in a batch.
_ROTARY_KINDS = ("default", "linear", "llama3", "yarn")
_REFUSED_SETTINGS = ("use_bidirectional_attention", "add_cross_attention")
_ATTENTION_KINDS = ("full_attention", "sliding_attention")


def check_family(name: str, kind: str | None, backend: str) -> None:
    """Refuse a `model_type` that the back end does not run."""
    if kind in VLLM_FAMILIES and backend == "native":
        raise _needs_vllm(f"{name} is a {kind} model")
    if kind not in BACKENDS[backend]:
        raise ModelError(
            f"{name} is a {kind} model, which is not supported. "
            f"The supported families are {', '.join(BACKENDS[backend])}."
        )


def _needs_vllm(reason: str) -> ModelError:
    return ModelError(
        f"{reason}, which is not supported by the native engine.\n"
        "It can be captured with --backend vllm, but not patched, steered or elicited."
    )


def check_supported(name: str, config: Any, backend: str) -> None:
    """Refuse a model that the back end would only approximate."""
    check_family(name, config.model_type, backend)
    if getattr(config, "quantization_config", None) and backend == "native":
        raise _needs_vllm(f"{name} sets quantization_config")
    for setting in _REFUSED_SETTINGS:
        if getattr(config, setting, None):
            raise ModelError(f"{name} sets {setting}, which is not supported.")
    if not getattr(config, "is_causal", True):
        raise ModelError(f"{name} sets is_causal to false. Only causal models are supported.")
    for kind in getattr(config, "layer_types", None) or ():
        if kind not in _ATTENTION_KINDS:
            raise ModelError(f"{name} has layer_types of {kind}, which is not supported.")
    rotary = getattr(config, "rope_parameters", None) or {}
    for parameters in (rotary, *rotary.values()):
        kind = parameters.get("rope_type") if isinstance(parameters, dict) else None
        if kind and kind not in _ROTARY_KINDS:
            raise ModelError(
                f"{name} uses {kind} rotary scaling, which is not supported. "
                f"The supported kinds are {', '.join(_ROTARY_KINDS)}."
            )
