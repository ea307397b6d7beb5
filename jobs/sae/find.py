"""Finding autoencoders in a folder or on the hub, without reading their weights."""

import os
import re
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch
from safetensors import SafetensorError

from tailrace.engine.errors import ModelError
from tailrace.engine.models import hub
from tailrace.engine.sites import Site, canonical, in_order
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.sae.autoencoder import SAE
from tailrace.jobs.sae.formats import MARKERS, SAECheckpoint, describe
from tailrace.jobs.sae.settings import OpeningSettings
from tailrace.kernels.hashing import digest, file_sha256
from tailrace.store.errors import StoreError
from tailrace.store.io.location import Location
from tailrace.store.segment import site_words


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
    site: Site | None
    dtype: torch.dtype | None
    input_scale: float | None
    center: bool
    check_fit: bool

    @property
    def d_model(self) -> int:
        return self.description.d_model

    @property
    def layer(self) -> int | None:
        """Its site, if it is an autoencoder of the residual stream."""
        is_transcoder = self.description.output_site is not None
        return self.site if isinstance(self.site, int) and not is_transcoder else None

    @property
    def head(self) -> int | None:
        return self.description.head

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
            sae = described.read(site=self.site, input_scale=self.input_scale, center=center)
        return replace(sae, check_fit=self.check_fit).to(dtype=self.dtype)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        with _reading(self.description.folder):
            yield
            if not self.unchanged:
                raise InputError("its files have changed since they were opened. Open it again")


Entry = TypeVar("Entry", SAE, StoredSAE)


def at_site(entry: Entry, site: Site | None, name: object) -> Entry:
    """`entry`, told its site if it does not know it. One of another site is refused."""
    if site is None or (site := canonical(site)) == entry.site:
        return entry
    if entry.site is not None:
        raise InputError(f"{name} reads {site_words(entry.site)}, not {site_words(site)}")
    return replace(entry, site=site)


def list_sites(sites: Iterable[Site | None]) -> str:
    """Such as "layers [3, 7]", for a message."""
    known = in_order(site for site in sites if site is not None)
    return f"{'sites' if any(isinstance(site, str) for site in known) else 'layers'} {known}"


def torch_dtype(settings: OpeningSettings) -> torch.dtype | None:
    return getattr(torch, settings.dtype) if isinstance(settings.dtype, str) else settings.dtype


def find_saes(path: Location, site: Site | None, settings: OpeningSettings) -> list[StoredSAE]:
    """The autoencoders under `path`; with `site`, those that read it."""
    if torch_dtype(settings) not in (None, torch.float32, torch.bfloat16, torch.float16):
        raise InputError(f"dtype is {settings.dtype}; use float32, bfloat16 or float16.")
    markers, snapshot = _markers(path, settings.revision)
    if settings.revision and not snapshot:
        raise InputError(f"{path} is a folder, and only a hub name has a revision. Leave it out.")
    found = []
    for marker in markers:
        with _reading(marker.parent):
            described = describe(marker)
        found.append(
            StoredSAE(
                description=described,
                snapshot=snapshot,
                site=described.site,
                stamp=_stamp(described),
                dtype=torch_dtype(settings),
                input_scale=settings.input_scale,
                center=settings.center,
                check_fit=settings.check_fit,
            )
        )
    if site is None or len(found) == 1:
        return [at_site(entry, site, path) for entry in found]
    if matching := [entry for entry in found if entry.site == canonical(site)]:
        return matching
    known = list_sites(entry.site for entry in found)
    raise InputError(f"{path} has no autoencoder for {site_words(site)}; it has {known}")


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
        repo, inside = name[1], re.sub(r"/params\.(npz|safetensors)$", "", name[2]).lstrip("/")
        # Gemma Scope's marker is its weights, and a repository has terabytes of them.
        if "gemma-scope" in repo and not re.search(r"average_l0|_l0_", inside):
            example = "layer_12/width_16k/average_l0_82"
            if "gemma-scope-2-" in repo:
                example = "resid_post/layer_12_width_16k_l0_medium"
            raise InputError(f"name one autoencoder, like {repo}/{example}")
        names = (*MARKERS, "config.json") if "gemma-scope" in repo else MARKERS
        root = _download(repo, [f"{inside}/*{name}".lstrip("/") for name in names], revision)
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
    damage = (
        SafetensorError,
        ValueError,
        TypeError,
        AttributeError,
        ArithmeticError,
        RuntimeError,
        EOFError,
    )
    try:
        yield
    except KeyError as error:
        raise InputError(f"cannot load the autoencoder in {folder}: it lacks {error}") from error
    except (*damage, OSError, StoreError, zipfile.BadZipFile) as error:
        reason = " ".join(str(error).splitlines())
        raise InputError(f"cannot load the autoencoder in {folder}: {reason}") from error
