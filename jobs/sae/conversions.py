"""Each format's tensors and formulas, as the keywords of one `SAE`.

Every function takes the tensors that it knows out of `tensors`, so that any others can be refused.
"""

import re
from typing import Any

import torch
from torch import Tensor

from tailrace.jobs.core.errors import InputError
from tailrace.jobs.sae.autoencoder import Normalize

_NORMALIZE: dict[Any, Normalize] = {
    None: "none",
    False: "none",
    "none": "none",
    "constant_norm_rescale": "length",
    "layer_norm": "standardize",
}


def from_saelens(config: dict[str, Any], tensors: dict[str, Tensor]) -> dict[str, Any]:
    sae: dict[str, Any] = {name: tensors.pop(name) for name in ("W_enc", "W_dec", "b_dec")}
    sae["subtract_b_dec"] = config.get("apply_b_dec_to_input", True)
    kind, k = config.get("architecture", "standard"), config.get("k")
    if kind.endswith("transcoder"):  # such as jumprelu_skip_transcoder
        kind = re.sub(r"_?(skip_)?transcoder", "", kind) or "standard"
        sae["W_skip"] = tensors.pop("W_skip", None)
    # Before version 6, top-k was an activation function of the standard architecture.
    activation = config.get("activation_fn_str") or config.get("activation_fn") or "relu"
    if activation == "topk":
        keywords = config["activation_fn_kwargs"]
        kind, k = "abstopk" if keywords.get("signed") else "topk", keywords["k"]
    elif activation != "relu":
        kind = activation
    if kind not in ("standard", "topk", "jumprelu", "gated"):
        raise InputError(f"it is a {kind} autoencoder; standard, topk, jumprelu and gated are read")
    sae["b_enc"] = tensors.pop("b_mag" if kind == "gated" else "b_enc").float()
    if kind == "gated":
        # Gate and magnitude share their weights, so the gate is a threshold on the magnitude.
        sae["gain"] = tensors.pop("r_mag").float().exp()
        sae["threshold"] = sae["b_enc"] - tensors.pop("b_gate") * sae["gain"]
    elif kind == "jumprelu":
        sae["threshold"] = tensors.pop("threshold")
    elif kind == "topk":
        sae["k"] = int(k)  # type: ignore[arg-type]  # a missing k is reported as a damaged config
        if config.get("rescale_acts_by_decoder_norm"):
            _fold_decoder_norms(sae)
    normalize, scale = config.get("normalize_activations"), config["input_scale"]
    if normalize in (True, "expected_average_only_in"):
        if scale is None:
            raise InputError(
                "it was trained on inputs times a constant that the checkpoint does not hold. "
                "Give it as input_scale (--input-scale); SAELens lists it as norm_scaling_factor."
            )
    elif normalize in _NORMALIZE:
        sae["normalize"] = _NORMALIZE[normalize]
    else:
        raise InputError(f"its normalisation, {normalize}, is not supported")
    return sae


def from_sparsify(config: dict[str, Any], tensors: dict[str, Tensor]) -> dict[str, Any]:
    activation = "signed" if config.get("signed") else config.get("activation", "topk")
    if activation not in ("topk", "groupmax"):
        raise InputError(f"its activation is {activation}; topk and groupmax are read")
    return {
        "W_enc": tensors.pop("encoder.weight").T,
        "b_enc": tensors.pop("encoder.bias"),
        "W_dec": tensors.pop("W_dec"),
        "b_dec": tensors.pop("b_dec"),
        "W_skip": tensors.pop("W_skip", None),
        "subtract_b_dec": not config.get("transcode"),
        "k": int(config["k"]),
        "grouped": activation == "groupmax",
    }


def from_gemma_scope(config: dict[str, Any], tensors: dict[str, Tensor]) -> dict[str, Any]:
    names = ("W_enc", "b_enc", "W_dec", "b_dec", "threshold")
    sae: dict[str, Any] = {name: tensors.pop(name) for name in names} | {"subtract_b_dec": False}
    if "affine_skip_connection" in tensors:
        sae["W_skip"] = tensors.pop("affine_skip_connection").T
    if config.get("architecture", "jump_relu") != "jump_relu":
        raise InputError(f"it is a {config['architecture']} autoencoder, and jump_relu is read")
    if config.get("embedding"):
        # Trained on the embeddings before Gemma multiplies them by √d_model.
        fold_scale(sae, len(sae["b_dec"]) ** -0.5)
    return sae


def from_llama_scope(config: dict[str, Any], tensors: dict[str, Tensor]) -> dict[str, Any]:
    norm, activation = config.get("norm_activation"), config["act_fn"].lower()
    if norm not in ("dataset-wise", "inference", None) or config.get("use_glu_encoder"):
        raise InputError("only dataset-wise normalisation, with no GLU encoder, is supported")
    if activation not in ("relu", "jumprelu", "topk"):
        raise InputError(f"its activation is {activation}; relu, jumprelu and topk are read")
    into = out = 1.0
    if norm == "dataset-wise":
        lengths = config["dataset_average_activation_norm"]
        into, out = (config["d_model"] ** 0.5 / lengths[side] for side in ("in", "out"))
    sae: dict[str, Any] = {
        "W_enc": tensors.pop("encoder.weight").T,
        "b_enc": tensors.pop("encoder.bias").float() / into,
        "W_dec": tensors.pop("decoder.weight").T,
        "b_dec": tensors.pop("decoder.bias").float() / out,
        "subtract_b_dec": bool(config.get("apply_decoder_bias_to_pre_encoder")),
    }
    if config.get("sparsity_include_decoder_norm"):
        _fold_decoder_norms(sae)
    if into != out:
        sae["W_dec"] = sae["W_dec"].float() * (into / out)
    threshold = config.get("jump_relu_threshold") or 0
    if activation == "topk" and threshold <= 0:
        sae["k"] = int(config["top_k"])
    elif activation != "relu":
        sae["threshold"] = torch.full_like(sae["b_enc"], threshold)
    return sae


def _fold_decoder_norms(sae: dict[str, Any]) -> None:
    """Unit decoder rows, with their norms moved into the latents' values."""
    norms = sae["W_dec"].float().norm(dim=1)
    sae["gain"], sae["b_enc"] = norms, sae["b_enc"] * norms
    sae["W_dec"] = sae["W_dec"] / norms.masked_fill(norms == 0, 1)[:, None]


def fold_scale(sae: dict[str, Any], scale: float) -> None:
    """Make an autoencoder of x × scale into one of x."""
    sae["gain"] = sae.get("gain", torch.ones(len(sae["b_enc"]))) * scale
    sae["W_dec"], sae["b_dec"] = sae["W_dec"].float() / scale, sae["b_dec"].float() / scale
