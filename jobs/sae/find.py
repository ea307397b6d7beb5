"""Finding autoencoders in a folder or on the hub, without reading their weights."""

import os
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch

from tailrace.engine.errors import ModelError
from tailrace.engine.models import hub
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.sae.autoencoder import SAE
from tailrace.jobs.sae.formats import MARKERS, SAECheckpoint, describe
from tailrace.jobs.sae.settings import OpeningSettings
from tailrace.kernels.hashing import digest, file_sha256
from tailrace.store.errors import StoreError
from tailrace.store.io.location import Location


class Snapshot(NamedTuple):
    """A hub repository, and the cache's folder for one commit of it."""

    repository: str
    folder: Path


@dataclass(frozen=True, kw_only=True)
class StoredSAE:
    """An autoencoder whose weights have not been read, and on the hub not yet fetched."""

    description: SAECheckpoint
    snapshot: Snapshot | None
    stamp: list[tuple[int, int]]  # the size and time of each local file, when it was found
    layer: int | None
    dtype: torch.dtype | None
    input_scale: float | None
    center: bool
    check_fit: bool

    @property
    def d_model(self) -> int:
        return self.description.d_model

    @property
    def n_latents(self) -> int:
        return self.description.n_latents

    @property
    def nbytes(self) -> int:
        """The most memory that it takes once it is loaded."""
        return self.n_latents * (2 * self.d_model * (self.dtype or torch.float32).itemsize + 16)

    @property
    def unchanged(self) -> bool:
        """Whether its files are as they were found. A commit on the hub never changes."""
        return self.snapshot is not None or _stamp(self.description) == self.stamp

    @cached_property
    def fingerprint(self) -> str:
        """A digest of its files and options. It differs from that of the loaded autoencoder."""
        described = self.description
        weights = described.folder / described.weights
        if self.snapshot:
            content = str(weights.relative_to(self.snapshot.folder.parent))  # it names the commit
        else:
            with self._reading():
                content = file_sha256(weights)
        return digest([content, described.config, self.dtype, self.input_scale, self.center])

    def load(self) -> SAE:
        described = self.description
        weights = described.folder / described.weights
        if self.snapshot and not weights.exists():
            repository, root = self.snapshot
            _download(repository, [weights.relative_to(root).as_posix()], revision=root.name)
        with self._reading():
            center = self.center or described.centered
            sae = described.read(layer=self.layer, input_scale=self.input_scale, center=center)
        return replace(sae, check_fit=self.check_fit).to(dtype=self.dtype)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        with _reading(self.description.folder):
            yield
            if not self.unchanged:
                raise InputError("its files have changed since they were opened. Open it again")


Entry = TypeVar("Entry", SAE, StoredSAE)


def at_layer(entry: Entry, layer: int | None, name: object) -> Entry:
    """`entry`, told its layer if it does not know it. One of another layer is refused."""
    if layer is None or layer == entry.layer:
        return entry
    if entry.layer is not None:
        raise InputError(f"{name} reads layer {entry.layer}, not layer {layer}")
    return replace(entry, layer=layer)


def torch_dtype(settings: OpeningSettings) -> torch.dtype | None:
    return getattr(torch, settings.dtype) if isinstance(settings.dtype, str) else settings.dtype


def find_saes(path: Location, layer: int | None, settings: OpeningSettings) -> list[StoredSAE]:
    """The autoencoders of the residual stream under `path`; with `layer`, those of that layer."""
    if torch_dtype(settings) not in (None, torch.float32, torch.bfloat16, torch.float16):
        raise InputError(f"dtype is {settings.dtype}; use float32, bfloat16 or float16.")
    markers, snapshot = _markers(path, settings.revision)
    if settings.revision and not snapshot:
        raise InputError(f"{path} is a folder, and only a hub name has a revision. Leave it out.")
    found, elsewhere = [], None
    for marker in markers:
        with _reading(marker.parent):
            described = describe(marker)
        if described.site is not None and described.layer is None:
            elsewhere = described.site
            continue
        found.append(
            StoredSAE(
                description=described,
                snapshot=snapshot,
                layer=described.layer,
                stamp=_stamp(described),
                dtype=torch_dtype(settings),
                input_scale=settings.input_scale,
                center=settings.center,
                check_fit=settings.check_fit,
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


def _stamp(described: SAECheckpoint) -> list[tuple[int, int]]:
    stamp = []
    for name in (described.weights, described.marker):
        with suppress(FileNotFoundError):
            status = (described.folder / name).stat()
            stamp.append((status.st_size, status.st_mtime_ns))
    return stamp


def _markers(path: Location, revision: str | None) -> tuple[list[Path], Snapshot | None]:
    """The file that marks each checkpoint under `path`. From the hub, only those are fetched."""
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
        place, snapshot = root / inside, Snapshot(repo, root)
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
        return hub.snapshot(repo, patterns, revision)
    except ModelError as error:
        raise InputError(str(error)) from error


@contextmanager
def _reading(folder: Path) -> Iterator[None]:
    """Turn whatever a damaged or foreign checkpoint raises into one line that names it."""
    damage = (ValueError, TypeError, AttributeError, ArithmeticError, RuntimeError, EOFError)
    try:
        yield
    except KeyError as error:
        raise InputError(f"cannot load the autoencoder in {folder}: it lacks {error}") from error
    except (*damage, OSError, StoreError, zipfile.BadZipFile) as error:
        reason = " ".join(str(error).splitlines())
        raise InputError(f"cannot load the autoencoder in {folder}: {reason}") from error
