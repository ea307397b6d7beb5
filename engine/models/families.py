"""The model families whose numbers are shown to equal transformers', and how they differ."""

from dataclasses import dataclass
from typing import Any, Literal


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


def check_supported(name: str, config: Any, backend: str) -> None:
    """Refuse a model that the back end would only approximate."""
