"""Reading SAELens, sparsify, Gemma Scope and Llama Scope checkpoints, and writing SAELens's."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tailrace.jobs.core.errors import InputError
from tailrace.jobs.sae.autoencoder import SAE, Normalize
from tailrace.store.io.files import write_whole
from tailrace.store.tensors import load_tensors, save_tensors

# The file that marks a folder as a checkpoint. SAELens and sparsify share the first.
MARKERS = ("cfg.json", "hyperparams.json", "params.npz")
# The weights that we save hold a copy of these keys of cfg.json, under their checksum.
_SAVED_CONFIG = "tailrace_config"
_DECIDING_KEYS = ("architecture", "k", "apply_b_dec_to_input", "normalize_activations", "hook_name")
_NORMALIZE: dict[Any, Normalize] = {
    None: "none",
    False: "none",
    "none": "none",
    "constant_norm_rescale": "length",
    "layer_norm": "standardize",
}


@dataclass(frozen=True, kw_only=True)
class SAECheckpoint:
    """What a checkpoint says of itself before its weights are read."""

    folder: Path
    marker: str  # the name of the file that says this
    weights: str  # the name of the file of tensors
    site: str | None
    d_model: int
    n_latents: int
    config: dict[str, Any]
    convert: Callable[[dict[str, Any], dict[str, Tensor]], dict[str, Any]]  # to SAE's keywords

    @property
    def layer(self) -> int | None:
        """Our layer. Theirs count blocks from 0, so the output of their block i is layer i + 1."""
        if self.site is None:
            return None
        if match := re.fullmatch(r"blocks\.(\d+)\.hook_(?:resid_pre|in)", self.site):
            return int(match[1])
        hook, module = r"blocks\.(\d+)\.hook_(?:resid_post|out)", r"(?:\w+\.)*(?:layers|h)\.(\d+)"
        if match := re.fullmatch(hook, self.site) or re.fullmatch(module, self.site):
            return int(match[1]) + 1
        return None

    def read(self, *, layer: int | None, input_scale: float | None, center: bool) -> SAE:
        path = self.folder / self.weights
        if path.suffix == ".npz":
            with np.load(path, allow_pickle=False) as file:
                tensors = {re.sub("^w_", "W_", key): torch.from_numpy(file[key]) for key in file}
        else:
            tensors, metadata = load_tensors(path)
            for key, value in json.loads(metadata.get(_SAVED_CONFIG, "{}")).items():
                if self.config.get(key) != value:
                    raise InputError(f"cfg.json has changed: it was saved with {key} = {value}")
        for name, tensor in tensors.items():
            if not torch.stack(tensor.aminmax()).isfinite().all():
                raise InputError(f"{name} holds NaN or infinity")
        for name in ("scaling_factor", "finetuning_scaling_factor"):
            if name in tensors and not bool((tensors.pop(name) == 1).all()):
                raise InputError(f"a {name} other than 1 is not supported")
        keywords = self.convert({**self.config, "input_scale": input_scale}, tensors)
        if tensors:
            raise InputError(f"it has tensors that Tailrace cannot apply: {', '.join(tensors)}")
        if input_scale is not None:
            if keywords.get("normalize", "none") != "none":
                raise InputError("it normalises each row itself, so leave out input_scale")
            _fold_scale(keywords, input_scale)
        if center and keywords.get("normalize", "none") != "standardize":
            if keywords.get("normalize") == "length":
                raise InputError("centring together with constant_norm_rescale is not supported")
            keywords["normalize"] = "center"
        sae = SAE(layer=layer, **keywords)
        if (sae.d_model, sae.n_latents) != (self.d_model, self.n_latents):
            raise InputError(
                f"its weights are {sae.d_model} × {sae.n_latents}, "
                f"but its config says {self.d_model} × {self.n_latents}"
            )
        return sae

    @property
    def centered(self) -> bool:
        """Whether it was trained on TransformerLens's residuals with their mean taken out."""
        keywords = self.config.get("model_from_pretrained_kwargs") or {}
        return bool(keywords.get("center_writing_weights"))


def describe(marker: Path) -> SAECheckpoint:
    """The checkpoint that `marker`, a file named in MARKERS, belongs to."""
    if marker.suffix == ".npz":
        return _describe_gemma_scope(marker)
    config, folder = json.loads(marker.read_bytes()), marker.parent
    if marker.name == "hyperparams.json":
        site, out = config["hook_point_in"], config.get("hook_point_out")
        site = site if out in (None, site) else f"{site} (a transcoder)"
        d_model, weights, convert = config["d_model"], "checkpoints/final.safetensors", _llama_scope
        n_latents = config.get("d_sae") or d_model * config["expansion_factor"]
    elif "num_latents" in config or "d_sae" not in config:
        # sparsify names the folder after the module, with a folder inside it for each seed.
        site = folder.parent.name if re.fullmatch(r"seed\d+", folder.name) else folder.name
        site = site if re.search(r"(^|\.)(layers|h)\.\d|^(embed_\w+|wte)$", site) else None
        site = f"{site or 'a module'} (a transcoder)" if config.get("transcode") else site
        d_model, weights, convert = config["d_in"], "sae.safetensors", _sparsify
        n_latents = config.get("num_latents") or d_model * config["expansion_factor"]
    else:
        config = {**config, **(config.get("metadata") or {})}
        site = config.get("hook_name") or config.get("hook_point")
        d_model, weights, convert = config["d_in"], "sae_weights.safetensors", _saelens
        n_latents = config["d_sae"]
    return SAECheckpoint(
        folder=folder,
        marker=marker.name,
        weights=weights,
        site=site,
        d_model=int(d_model),
        n_latents=int(n_latents),
        config=config,
        convert=convert,
    )


def _describe_gemma_scope(file: Path) -> SAECheckpoint:
    """It has no config: the repository's name gives the site, and a folder's name the block."""
    kinds = re.findall(r"gemma-scope-[\w-]*?-(res|mlp|att|transcoders)\b", str(file))
    places = [part for part in file.parts if re.fullmatch(r"layer_\d+|embedding", part)]
    place, site = places[-1] if places else None, None
    if kinds and kinds[-1] != "res":
        site = kinds[-1]
    elif place == "embedding":
        site = "blocks.0.hook_resid_pre"
    elif kinds and place:
        site = f"blocks.{place.removeprefix('layer_')}.hook_resid_post"
    with np.load(file, allow_pickle=False) as tensors:
        d_model, n_latents = len(tensors["b_dec"]), len(tensors["b_enc"])
    return SAECheckpoint(
        folder=file.parent,
        marker=file.name,
        weights=file.name,
        site=site,
        d_model=d_model,
        n_latents=n_latents,
        config={"embedding": place == "embedding"},
        convert=_gemma_scope,
    )


def _saelens(config: dict[str, Any], tensors: dict[str, Tensor]) -> dict[str, Any]:
    sae: dict[str, Any] = {name: tensors.pop(name) for name in ("W_enc", "W_dec", "b_dec")}
    sae["subtract_b_dec"] = config.get("apply_b_dec_to_input", True)
    kind, k = config.get("architecture", "standard"), config.get("k")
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


def _sparsify(config: dict[str, Any], tensors: dict[str, Tensor]) -> dict[str, Any]:
    activation = "signed" if config.get("signed") else config.get("activation", "topk")
    if activation not in ("topk", "groupmax"):
        raise InputError(f"its activation is {activation}; topk and groupmax are read")
    return {
        "W_enc": tensors.pop("encoder.weight").T,
        "b_enc": tensors.pop("encoder.bias"),
        "W_dec": tensors.pop("W_dec"),
        "b_dec": tensors.pop("b_dec"),
        "W_skip": tensors.pop("W_skip", None),
        "k": int(config["k"]),
        "grouped": activation == "groupmax",
    }


def _gemma_scope(config: dict[str, Any], tensors: dict[str, Tensor]) -> dict[str, Any]:
    names = ("W_enc", "b_enc", "W_dec", "b_dec", "threshold")
    sae: dict[str, Any] = {name: tensors.pop(name) for name in names} | {"subtract_b_dec": False}
    if config["embedding"]:
        # Trained on the embeddings before Gemma multiplies them by √d_model.
        _fold_scale(sae, len(sae["b_dec"]) ** -0.5)
    return sae


def _llama_scope(config: dict[str, Any], tensors: dict[str, Tensor]) -> dict[str, Any]:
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


def _fold_scale(sae: dict[str, Any], scale: float) -> None:
    """Make an autoencoder of x × scale into one of x."""
    sae["gain"] = sae.get("gain", torch.ones(len(sae["b_enc"]))) * scale
    sae["W_dec"], sae["b_dec"] = sae["W_dec"].float() / scale, sae["b_dec"].float() / scale


def write_saelens(sae: SAE, folder: Path, metadata: dict[str, Any]) -> None:
    """Write a plain top-k or ReLU autoencoder, as training makes them, into a new folder."""
    assert sae.layer is not None and sae.threshold is None and sae.gain is None
    site = f"blocks.{sae.layer - 1}.hook_resid_post" if sae.layer else "blocks.0.hook_resid_pre"
    config: dict[str, Any] = {
        "architecture": "standard" if sae.k is None else "topk",
        **({} if sae.k is None else {"k": sae.k}),
        "d_in": sae.d_model,
        "d_sae": sae.n_latents,
        "dtype": "float32",
        "device": "cpu",
        "apply_b_dec_to_input": sae.subtract_b_dec,
        "normalize_activations": "none",
        "reshape_activations": "none",
        "metadata": {
            "sae_lens_version": "6.0.0",  # the format's: without it SAELens reads an older one
            "sae_lens_training_version": None,
            "hook_name": site,
            **metadata,
        },
    }
    stated = config | {"hook_name": site}
    copy = json.dumps({key: stated.get(key) for key in _DECIDING_KEYS})
    tensors = {name: getattr(sae, name).float() for name in ("W_enc", "b_enc", "W_dec", "b_dec")}
    save_tensors(folder / "sae_weights.safetensors", tensors, {_SAVED_CONFIG: copy})
    write_whole(folder / "cfg.json", json.dumps(config, indent=2).encode())
