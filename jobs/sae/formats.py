"""What SAELens, sparsify, Gemma Scope and Llama Scope checkpoints hold, and writing SAELens's."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor

from tailrace.engine.sites import Hook, Site, hook_of
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.sae import conversions
from tailrace.jobs.sae.autoencoder import SAE
from tailrace.jobs.sae.site_names import input_of, our_site
from tailrace.store.io.files import write_whole
from tailrace.store.tensors import load_tensors, save_tensors

# The file that marks a folder as a checkpoint. SAELens and sparsify share the first.
MARKERS = ("cfg.json", "hyperparams.json", "params.npz", "params.safetensors")
_GEMMA_SCOPE_HOOKS = {
    "res": "hook_resid_post",
    "resid_post": "hook_resid_post",
    "mlp": "hook_mlp_out",
    "mlp_out": "hook_mlp_out",
    "att": "attn.hook_z",
    "attn_out": "attn.hook_z",
    "transcoders": "ln2.hook_normalized",
    "transcoder": "mlp.hook_in",
}
# TransformerLens centres what is written to the residual stream, and so the stream.
_CENTERED_HOOKS = ("hook_attn_out", "hook_resid_mid", "hook_mlp_out")
# The weights that we save hold a copy of these keys of cfg.json, under their checksum.
_SAVED_CONFIG = "tailrace_config"
_DECIDING_KEYS = ("architecture", "k", "apply_b_dec_to_input", "normalize_activations", "hook_name")


@dataclass(frozen=True, kw_only=True)
class SAECheckpoint:
    """What a checkpoint says of itself before its weights are read."""

    folder: Path
    marker: str  # the name of the file that says this
    weights: str  # the name of the file of tensors
    site: Site | None  # None if it does not say
    output_site: Site | None = None  # of a transcoder
    head: int | None = None
    d_model: int
    n_latents: int
    config: dict[str, Any]
    convert: Callable[[dict[str, Any], dict[str, Tensor]], dict[str, Any]]  # to SAE's keywords

    def read(self, *, site: Site | None, input_scale: float | None, center: bool) -> SAE:
        path = self.folder / self.weights
        if path.suffix == ".npz":
            with np.load(path, allow_pickle=False) as file:
                tensors = {key: torch.from_numpy(file[key]) for key in file}
        else:
            tensors, metadata = load_tensors(path)
            for key, value in json.loads(metadata.get(_SAVED_CONFIG, "{}")).items():
                if self.config.get(key) != value:
                    raise InputError(f"cfg.json has changed: it was saved with {key} = {value}")
        tensors = {re.sub("^w_", "W_", name): tensor for name, tensor in tensors.items()}
        for name, tensor in tensors.items():
            if not torch.stack(tensor.aminmax()).isfinite().all():
                raise InputError(f"{name} holds NaN or infinity")
        for name in ("scaling_factor", "finetuning_scaling_factor"):
            if name in tensors and not bool((tensors.pop(name) == 1).all()):
                raise InputError(f"a {name} other than 1 is not supported")
        keywords = self.convert({**self.config, "input_scale": input_scale}, tensors)
        if tensors:
            raise InputError(f"it has tensors that Tailrace cannot apply: {', '.join(tensors)}")
        if self.output_site is not None and (input_scale is not None or center):
            raise InputError("a transcoder takes neither input_scale nor center")
        if input_scale is not None:
            if keywords.get("normalize", "none") != "none":
                raise InputError("it normalises each row itself, so leave out input_scale")
            conversions.fold_scale(keywords, input_scale)
        if center and keywords.get("normalize", "none") != "standardize":
            if keywords.get("normalize") == "length":
                raise InputError("centring together with constant_norm_rescale is not supported")
            keywords["normalize"] = "center"
        sae = SAE(site=site, head=self.head, output_site=self.output_site, **keywords)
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
        hook = hook_of(self.site) if isinstance(self.site, str) else None
        is_residual = hook.name in _CENTERED_HOOKS if hook else not isinstance(self.site, str)
        is_residual &= self.output_site is None
        return is_residual and bool(keywords.get("center_writing_weights"))


def describe(marker: Path) -> SAECheckpoint:
    """The checkpoint that `marker`, a file named in MARKERS, belongs to."""
    if marker.suffix != ".json":
        return _describe_gemma_scope(marker)
    config, folder = json.loads(marker.read_bytes()), marker.parent
    if marker.name == "hyperparams.json":
        reads, writes = config["hook_point_in"], config.get("hook_point_out")
        d_model, weights = config["d_model"], "checkpoints/final.safetensors"
        n_latents = config.get("d_sae") or d_model * config["expansion_factor"]
        convert = conversions.from_llama_scope
    elif "num_latents" in config or "d_sae" not in config:
        reads, writes = _sparsify_sites(folder, config)
        d_model, weights, convert = config["d_in"], "sae.safetensors", conversions.from_sparsify
        n_latents = config.get("num_latents") or d_model * config["expansion_factor"]
    else:
        config = {**config, **(config.get("metadata") or {})}
        reads = config.get("hook_name") or config.get("hook_point")
        writes = config.get("hook_name_out")
        if "transcoder" in config.get("architecture", ""):
            writes = writes or _mlp_output(reads)
        d_model, n_latents = config["d_in"], config["d_sae"]
        weights, convert = "sae_weights.safetensors", conversions.from_saelens
    site, output_site = our_site(reads), our_site(writes)
    return SAECheckpoint(
        folder=folder,
        marker=marker.name,
        weights=weights,
        site=site,
        output_site=None if output_site == site else output_site,
        head=config.get("hook_head_index"),
        d_model=int(d_model),
        n_latents=int(n_latents),
        config=config,
        convert=convert,
    )


def _sparsify_sites(folder: Path, config: dict[str, Any]) -> tuple[str | None, str | None]:
    """What it reads, and what it writes if it is a transcoder. The folder names a module."""
    module = folder.parent.name if re.fullmatch(r"seed\d+", folder.name) else folder.name
    if not re.search(r"(^|\.)(layers|h)\.\d|^(embed_\w+|wte)$", module):
        if config.get("transcode"):
            raise InputError("a transcoder's folder must name its module, such as layers.3.mlp")
        return None, None
    return (input_of(module), module) if config.get("transcode") else (module, None)


def _mlp_output(reads: str | None) -> str:
    """The site that a transcoder predicts, unless it says otherwise."""
    if not (block := re.match(r"blocks\.\d+\.", reads or "")):
        raise InputError("it is a transcoder, and its metadata has no hook_name and hook_name_out")
    return f"{block[0]}hook_mlp_out"


def _describe_gemma_scope(file: Path) -> SAECheckpoint:
    """Its path gives the site and the block, unless it has Gemma Scope 2's config.json."""
    beside = file.with_name("config.json")
    config = json.loads(beside.read_bytes()) if file.suffix != ".npz" and beside.exists() else {}
    if config.get("type") not in (None, "sae", "transcoder"):
        raise InputError(f"it is a {config['type']}, which spans several layers and is not read")
    if config:
        reads, writes = config["hf_hook_point_in"], config.get("hf_hook_point_out")
    else:
        reads, writes = _gemma_scope_sites(file)
    site, output_site = our_site(reads), our_site(writes)
    d_model, n_latents = _encoder_shape(file)
    return SAECheckpoint(
        folder=file.parent,
        marker=file.name,
        weights=file.name,
        site=site,
        output_site=None if output_site == site else output_site,
        d_model=d_model,
        n_latents=n_latents,
        config=config or {"embedding": site == 0},
        convert=conversions.from_gemma_scope,
    )


def _gemma_scope_sites(file: Path) -> tuple[str | None, str | None]:
    """From paths such as gemma-scope-2b-pt-res/layer_12/… and resid_post/layer_12_width_16k/…."""
    places = [part for part in file.parts if re.fullmatch(r"layer_\d+(_width_.*)?|embedding", part)]
    kinds = re.findall(r"gemma-scope-[\w-]*?-(res|mlp|att|transcoders)\b", str(file))
    kinds += re.findall(r"/(resid_post|mlp_out|attn_out|transcoder)(?:_all)?/layer_", str(file))
    if places and places[-1] == "embedding":
        return "blocks.0.hook_resid_pre", None
    if not kinds:
        return None, None
    if not places and kinds[-1] != "res":
        raise InputError("its path must name its block, as layer_12 does")
    if not places:
        return None, None
    reads = str(Hook(int(places[-1].split("_")[1]), _GEMMA_SCOPE_HOOKS[kinds[-1]]))
    return reads, _mlp_output(reads) if kinds[-1].startswith("transcoder") else None


def _encoder_shape(file: Path) -> tuple[int, int]:
    """`d_model` and `n_latents`, without reading the matrices."""
    if file.suffix == ".npz":  # each of its kinds is as wide as what it reads
        with np.load(file, allow_pickle=False) as arrays:
            return len(arrays["b_dec"]), len(arrays["b_enc"])
    with safe_open(file, "pt") as tensors:
        names = {name.lower(): name for name in tensors.keys()}  # noqa: SIM118  # it is no dict
        d_model, n_latents = tensors.get_slice(names["w_enc"]).get_shape()
    return d_model, n_latents


def write_saelens(sae: SAE, folder: Path, metadata: dict[str, Any]) -> None:
    """Write a plain top-k or ReLU autoencoder, as training makes them, into a new folder."""
    assert sae.site is not None and sae.threshold is None and sae.gain is None
    site, hook = sae.site, hook_of(sae.site)
    if isinstance(site, int):
        site = f"blocks.{site - 1}.hook_resid_post" if site else "blocks.0.hook_resid_pre"
    config: dict[str, Any] = {
        "architecture": "standard" if sae.k is None else "topk",
        **({} if sae.k is None else {"k": sae.k}),
        "d_in": sae.d_model,
        "d_sae": sae.n_latents,
        "dtype": "float32",
        "device": "cpu",
        "apply_b_dec_to_input": sae.subtract_b_dec,
        "normalize_activations": "none",
        "reshape_activations": "hook_z" if hook and hook.name == "attn.hook_z" else "none",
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
