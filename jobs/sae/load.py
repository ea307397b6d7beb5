"""Finding autoencoders in a folder or on the hub, and loading them when they are needed."""

import hashlib
import os
import re
import zipfile
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self, TypeAlias

import huggingface_hub
import torch
from safetensors import SafetensorError

from tailrace.jobs.errors import InputError
from tailrace.jobs.sae.autoencoder import SAE
from tailrace.jobs.sae.formats import MARKERS, Description, describe
from tailrace.store.manifest import digest

Location: TypeAlias = str | os.PathLike[str]
SAESource: TypeAlias = "Location | SAE | Mapping[int, SAE | Location]"
CACHE_BYTES = 4 << 30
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


class SAEs(Mapping[int, SAE]):
    """{layer: autoencoder}. Each loads on first use, and the least recently used make room."""

    def __init__(
        self,
        entries: Mapping[int, SAE | Stored],
        *,
        device: torch.device | str | None = None,
        cache_bytes: int = CACHE_BYTES,
    ) -> None:
        self.entries = dict(sorted(entries.items()))  # each has d_model, n_latents and nbytes
        self.device, self.cache_bytes = device, cache_bytes
        self._loaded: OrderedDict[int, SAE] = OrderedDict()

    def __getitem__(self, layer: int) -> SAE:
        if layer not in self._loaded:
            entry = self.entries[layer]
            room = self.cache_bytes - entry.nbytes
            while self._loaded and sum(sae.nbytes for sae in self._loaded.values()) > room:
                self._loaded.popitem(last=False)
            sae = entry.load() if isinstance(entry, Stored) else entry
            self._loaded[layer] = sae.to(self.device)
        self._loaded.move_to_end(layer)
        return self._loaded[layer]

    def __contains__(self, layer: object) -> bool:
        return layer in self.entries

    def __iter__(self) -> Iterator[int]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_loaded": OrderedDict()}

    def __repr__(self) -> str:
        return f"SAEs(layers={list(self)})"

    @property
    def fingerprint(self) -> str:
        """Of all of them and their layers. None is loaded or fetched for it."""
        return digest([[layer, entry.fingerprint] for layer, entry in self.entries.items()])

    @property
    def nbytes(self) -> int:
        """Of all of them together."""
        return sum(entry.nbytes for entry in self.entries.values())

    @property
    def resident_bytes(self) -> int:
        """The most that is loaded at one time."""
        largest = max(entry.nbytes for entry in self.entries.values())
        return min(self.nbytes, max(self.cache_bytes, largest))

    def to(self, device: torch.device | str) -> Self:
        if device == self.device:
            return self
        return type(self)(self.entries, device=device, cache_bytes=self.cache_bytes)

    def check(self, *, d_model: int, depth: int | None = None) -> None:
        """Refuse autoencoders of a model with another width, or with more layers."""
        for layer, entry in self.entries.items():
            if entry.d_model != d_model:
                raise InputError(
                    f"the autoencoder for layer {layer} reads vectors of width {entry.d_model}, "
                    f"and this model's have {d_model}. Use autoencoders trained on this model."
                )
            if layer < 0 or (depth is not None and layer > depth):
                raise InputError(
                    f"there is an autoencoder for layer {layer}, and this model has layers 0 to "
                    f"{depth}. Use autoencoders trained on this model."
                )


def load_sae(
    path: Location,
    *,
    layer: int | None = None,
    device: torch.device | str = "cpu",
    dtype: torch.dtype | str | None = None,
    revision: str | None = None,
    input_scale: float | None = None,
    center: bool = False,
) -> SAE:
    """Load one autoencoder from a folder, a file in it, or `owner/repository[/folder]` on the hub.

    `layer` picks among several, and names the layer of a checkpoint that does not say. `dtype`
    is that of the two weight matrices (default: the checkpoint's). `input_scale` and `center` are
    for SAELens checkpoints that leave out how their inputs were scaled or centred.
    """
    found = _find(path, layer, dtype, revision, input_scale, center)
    if len(found) > 1:
        layers = sorted({entry.layer for entry in found if entry.layer is not None})
        hint = f"give one of the layers {layers}, or " if len(layers) > 1 else ""
        example = found[0].description.folder
        raise InputError(f"{path} holds {len(found)} autoencoders: {hint}name one, like {example}")
    return found[0].load().to(device)


def open_saes(
    saes: SAESource,
    *,
    layer: int | None = None,
    dtype: torch.dtype | str | None = None,
    revision: str | None = None,
    input_scale: float | None = None,
    center: bool = False,
) -> SAEs:
    """{layer: autoencoder} from a folder or hub name, one autoencoder, or {layer: either}."""
    if isinstance(saes, SAEs) and layer is None:
        return saes
    entries: dict[int, SAE | Stored] = {}
    for key, source in saes.items() if isinstance(saes, Mapping) else [(layer, saes)]:
        if layer not in (None, key):
            continue
        found: list[SAE | Stored] = []
        if isinstance(source, SAE):
            found += [_at_layer(source, key, "this autoencoder")]
        else:
            found += _find(source, key, dtype, revision, input_scale, center)
        for entry in found:
            if entry.layer is None:
                raise InputError(
                    f"{source} does not say which layer it reads. Give it with --layer, or as "
                    "{layer: autoencoder}; the output of block i, counted from 0, is layer i + 1."
                )
            if entry.layer in entries:
                raise InputError(
                    f"{source} holds several autoencoders for layer {entry.layer}. Name the "
                    "folder of one."
                )
            entries[entry.layer] = entry
    if not entries:
        raise InputError("no autoencoders were given" + (f" for layer {layer}" if layer else ""))
    return SAEs(entries)


def _at_layer(entry: SAE | Stored, layer: int | None, name: object) -> Any:
    if layer is None or layer == entry.layer:
        return entry
    if entry.layer is not None:
        raise InputError(f"{name} reads layer {entry.layer}, not layer {layer}")
    return replace(entry, layer=layer)


def _find(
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
    if input_scale is not None and not 0 < input_scale < float("inf"):
        raise InputError(f"input_scale must be a positive number, not {input_scale}")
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
        return [_at_layer(entry, layer, path) for entry in found]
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
