"""Finding autoencoders in a folder or on the hub, without reading their weights."""

import hashlib
import os
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
from safetensors import SafetensorError

from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.keywords import positive_number
from tailrace.jobs.sae.autoencoder import SAE
from tailrace.jobs.sae.formats import MARKERS, Description, describe
from tailrace.kernels.hashing import digest
from tailrace.store.io.location import Location

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


@dataclass(frozen=True, kw_only=True)
class Stored:
    """An autoencoder whose weights have not been read, and on the hub not yet fetched."""

    description: Description
    snapshot: tuple[str, Path] | None  # the hub repository, and its folder in the cache
    layer: int | None
    dtype: torch.dtype | None = None
    input_scale: float | None = None
    center: bool = False

    @property
    def d_model(self) -> int:
        return self.description.d_model

    @property
    def n_latents(self) -> int:
        return self.description.n_latents

    @property
    def nbytes(self) -> int:
        """At most this once loaded."""
        return self.n_latents * (2 * self.d_model * (self.dtype or torch.float32).itemsize + 16)

    @cached_property
    def fingerprint(self) -> str:
        """Of its files and options, so not the one that it has once loaded."""
        described = self.description
        weights = described.folder / described.weights
        if self.snapshot:
            content = str(weights.relative_to(self.snapshot[1].parent))  # it names the commit
        else:
            with _reading(described.folder), weights.open("rb") as file:
                content = hashlib.file_digest(file, "sha256").hexdigest()
        return digest([content, described.config, self.dtype, self.input_scale, self.center])

    def load(self) -> SAE:
        described = self.description
        weights = described.folder / described.weights
        if self.snapshot and not weights.exists():
            repo, root = self.snapshot
            _download(repo, [weights.relative_to(root).as_posix()], revision=root.name)
        with _reading(described.folder):
            center = self.center or described.centered
            sae = described.read(layer=self.layer, input_scale=self.input_scale, center=center)
        return sae.to(dtype=self.dtype)


def at_layer(entry: SAE | Stored, layer: int | None, name: object) -> Any:
    if layer is None or layer == entry.layer:
        return entry
    if entry.layer is not None:
        raise InputError(f"{name} reads layer {entry.layer}, not layer {layer}")
    return replace(entry, layer=layer)


def find_saes(
    path: Location,
    layer: int | None,
    dtype: torch.dtype | str | None,
    revision: str | None,
    input_scale: float | None,
    center: bool,
) -> list[Stored]:
    """The autoencoders of the residual stream under `path`; with `layer`, those of that layer."""
    if dtype is not None and dtype not in (*_DTYPES, *_DTYPES.values()):
        raise InputError(f"dtype must be one of {', '.join(_DTYPES)}, not {dtype}")
    if input_scale is not None:
        positive_number("input_scale", input_scale)
    markers, snapshot = _markers(path, revision)
    found, elsewhere = [], None
    for marker in markers:
        with _reading(marker.parent):
            described = describe(marker)
        if described.site is not None and described.layer is None:
            elsewhere = described.site
            continue
        found.append(
            Stored(
                description=described,
                snapshot=snapshot,
                layer=described.layer,
                dtype=_DTYPES[dtype] if isinstance(dtype, str) else dtype,
                input_scale=input_scale,
                center=center,
            )
        )
    if not found:
        raise InputError(
            f"{path} reads the site {elsewhere}, and Tailrace has the residual stream between "
            "blocks. Use an autoencoder trained on that."
        )
    if layer is None or len(found) == 1:
        return [at_layer(entry, layer, path) for entry in found]
    if matching := [entry for entry in found if entry.layer == layer]:
        return matching
    layers = sorted({entry.layer for entry in found if entry.layer is not None})
    raise InputError(f"{path} has no autoencoder for layer {layer}; it has layers {layers}")


def _markers(path: Location, revision: str | None) -> tuple[list[Path], tuple[str, Path] | None]:
    # Links stay as they are: in the hub's cache they lead to blobs, whose names say nothing.
    place, snapshot = Path(os.path.abspath(Path(path).expanduser())), None  # noqa: PTH100
    if not place.exists():
        name = re.fullmatch(r"(\w[\w.-]*/\w[\w.-]*)((?:/\w[\w.-]*)*)/?", str(path))
        if not isinstance(path, str) or not name or Path(path.split("/")[0]).exists():
            raise InputError(f"there is no file or folder at {path}")
        repo, inside = name[1], name[2].removesuffix("/params.npz").lstrip("/")
        # Gemma Scope's marker is its weights, and a repository has terabytes of them.
        if "gemma-scope" in repo and "average_l0" not in inside:
            raise InputError(f"name one autoencoder, like {repo}/layer_12/width_16k/average_l0_82")
        root = _download(repo, [f"{inside}/*{m}".lstrip("/") for m in MARKERS], revision)
        place, snapshot = root / inside, (repo, root)
    if place.is_file():
        if place.suffix == ".npz":
            return [place], None
        if place.suffix not in (".json", ".safetensors"):
            raise InputError(f"{path} is not safetensors or npz, and pickled files are never read")
        place = place.parent.parent if place.parent.name == "checkpoints" else place.parent
    markers = []
    for folder, folders, files in os.walk(place, followlinks=True):
        here = [Path(folder, name) for name in MARKERS if name in files]
        markers += here[:1]
        folders[:] = [] if here else sorted(name for name in folders if not name.startswith("."))
    if not markers:
        raise InputError(
            f"{path} holds no SAELens, sparsify, Gemma Scope or Llama Scope checkpoint "
            f"(no {', '.join(MARKERS)}). `tailrace sae train` makes one."
        )
    return markers, snapshot


def _download(repo: str, patterns: list[str], revision: str | None) -> Path:
    try:
        folder = huggingface_hub.snapshot_download(repo, revision=revision, allow_patterns=patterns)
    except (OSError, ValueError) as error:
        reason = str(error).strip().splitlines()[0]
        raise InputError(f"{repo} is no folder, and the hub did not give it: {reason}") from error
    return Path(folder)


@contextmanager
def _reading(folder: Path) -> Iterator[None]:
    """Turn whatever a damaged or foreign checkpoint raises into one line that names it."""
    damage = (ValueError, TypeError, AttributeError, ArithmeticError, RuntimeError, EOFError)
    try:
        yield
    except KeyError as error:
        raise InputError(f"cannot load the autoencoder in {folder}: it lacks {error}") from error
    except (*damage, OSError, SafetensorError, zipfile.BadZipFile) as error:
        raise InputError(f"cannot load the autoencoder in {folder}: {error}") from error
