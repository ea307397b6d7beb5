"""`load_sae` and `open_saes`: autoencoders by site, each loaded when it is needed."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Self

import torch

from tailrace.engine.errors import ModelError
from tailrace.engine.parallel.devices import free_bytes, pick_device
from tailrace.engine.sites import Site, canonical, in_order
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.settings import public
from tailrace.jobs.sae.autoencoder import SAE
from tailrace.jobs.sae.find import StoredSAE, at_site, find_saes, list_sites, torch_dtype
from tailrace.jobs.sae.settings import LoadSAESettings, OpeningSettings, OpenSAEsSettings
from tailrace.kernels.hashing import digest
from tailrace.store.segment import site_words

_KEPT_SHARE = 0.75  # of the memory that is free when the first one loads


class SAEs(Mapping[Any, SAE]):
    """{site: autoencoder}. Each loads on first use, and stays loaded if there is room.

    Jobs go through the layers in order, again and again, so those that came first stay and the
    rest take turns in one place. On a GPU the rest wait in the host's memory, not on disk.
    """

    def __init__(
        self,
        entries: Mapping[Any, SAE | StoredSAE],
        *,
        device: torch.device | None = None,
        cache_bytes: int | None = None,
    ) -> None:
        # Each has its site, d_model, n_latents and nbytes.
        self.entries: dict[Any, SAE | StoredSAE] = {s: entries[s] for s in in_order(entries)}
        self.device, self.cache_bytes = device, cache_bytes
        self._kept: dict[Site, SAE] = {}
        self._passing: dict[Site, SAE] = {}  # at most one
        self._on_host: SAEs | None = None

    def __getitem__(self, site: Site) -> SAE:
        site = canonical(site)
        if sae := self._kept.get(site) or self._passing.get(site):
            return sae
        entry, device = self.entries[site], self.device or torch.device("cpu")
        if self.cache_bytes is None:
            self.cache_bytes = int(_KEPT_SHARE * free_bytes(device))
        self._passing = {}
        fits = sum(sae.nbytes for sae in self._kept.values()) + entry.nbytes <= self.cache_bytes
        if fits or device.type == "cpu":
            sae = self.read(site)
        else:
            self._on_host = self._on_host or SAEs(self.entries)
            sae = self._on_host[site].to(device)
        (self._kept if fits else self._passing)[site] = sae
        return sae

    def read(self, site: Site) -> SAE:
        """One autoencoder, without keeping it: for a job that is done with each in turn."""
        entry = self._kept.get(site) or self.entries[site]
        return (entry.load() if isinstance(entry, StoredSAE) else entry).to(self.device)

    def __contains__(self, site: object) -> bool:
        with suppress(ModelError):
            return canonical(site) in self.entries
        return False

    def __iter__(self) -> Iterator[Any]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    def __getstate__(self) -> dict[str, Any]:
        return vars(SAEs(self.entries, device=self.device))

    def __repr__(self) -> str:
        return f"SAEs({list_sites(self).replace(' ', '=', 1)})"

    @property
    def fingerprint(self) -> str:
        """A digest of them all, with their sites. None is loaded or fetched for it."""
        return digest([[layer, entry.fingerprint] for layer, entry in self.entries.items()])

    @property
    def nbytes(self) -> int:
        """The most memory that they take when all are loaded."""
        return sum(entry.nbytes for entry in self.entries.values())

    @property
    def resident_bytes(self) -> int:
        """The most that is loaded at one time, on this machine as it is now."""
        room = self.cache_bytes or int(_KEPT_SHARE * free_bytes(pick_device(self.device)))
        return min(self.nbytes, room + max(entry.nbytes for entry in self.entries.values()))

    def to(self, device: torch.device | str) -> Self:
        """The same autoencoders for another device. Each moves there when it is first used."""
        chosen = pick_device(device)
        return self if chosen == self.device else type(self)(self.entries, device=chosen)

    def of_layers(self) -> Self:
        """Those of the residual stream, for a job that takes no others. It needs one or more."""
        entries = {site: entry for site, entry in self.entries.items() if entry.layer is not None}
        if not entries:
            raise InputError(
                "this job needs autoencoders of the residual stream between blocks, and these are "
                f"transcoders or read other sites: {list(self)}."
            )
        return self if len(entries) == len(self) else type(self)(entries, device=self.device)

    def check_shape(self, site: Site, shape: Sequence[int]) -> None:
        """Refuse the autoencoder of `site` unless it reads rows of this shape."""
        entry, width = self.entries[site], math.prod(shape)
        if entry.head is not None:
            if len(shape) != 2 or not 0 <= entry.head < shape[0]:
                raise InputError(f"this model has no head {entry.head} at {site_words(site)}.")
            width = shape[1]
        if entry.d_model != width:
            raise InputError(
                f"the autoencoder for {site_words(site)} reads vectors of width {entry.d_model}, "
                f"and this model's have {width}. Use autoencoders trained on this model."
            )

    def check(self, *, d_model: int, depth: int | None = None) -> None:
        """Refuse those of layers, if they are of a model with another width or more layers."""
        for layer in (site for site in self if isinstance(site, int)):
            self.check_shape(layer, [d_model])
            if layer < 0 or (depth is not None and layer > depth):
                raise InputError(
                    f"there is an autoencoder for layer {layer}, and this model has layers 0 to "
                    f"{depth}. Use autoencoders trained on this model."
                )


@public(LoadSAESettings)
def load_sae(settings: LoadSAESettings) -> SAE:
    """Load an autoencoder or a transcoder of SAELens, sparsify, Gemma Scope or Llama Scope."""
    path, device = settings.path, pick_device(settings.device)
    first, *others = found = find_saes(path, settings.wanted_site, settings)
    if others:
        sites = {entry.site for entry in found} - {None}
        hint = f"give one of the {list_sites(sites)}, or " if len(sites) > 1 else ""
        example = first.description.folder
        raise InputError(f"{path} holds {len(found)} autoencoders: {hint}name one, like {example}")
    return first.load().to(device)


@public(OpenSAEsSettings)
def open_saes(settings: OpenSAEsSettings) -> SAEs:
    """Open autoencoders as {layer or site: autoencoder}. Each is loaded when it is first used."""
    given, site = settings.saes, settings.wanted_site
    if isinstance(given, SAEs) and not settings.given(OpeningSettings):
        return given
    sources: Mapping[Any, Any]
    if isinstance(given, SAEs):
        sources = given.entries  # so that none is loaded
    elif isinstance(given, Mapping):
        sources = {canonical(key): source for key, source in given.items()}
    else:
        sources = {site: given}
    entries: dict[Site, SAE | StoredSAE] = {}
    for key, source in sources.items():
        for entry in _entries(source, key, settings) if site in (None, key) else ():
            if entry.site is None:
                raise InputError(
                    f"{source} does not say which layer it reads. Give it with --layer or --site, "
                    "or as {layer: autoencoder}; the output of block i, from 0, is layer i + 1."
                )
            if entry.site in entries:
                raise InputError(
                    f"{source} holds several autoencoders for {site_words(entry.site)}. Name the "
                    "folder of one."
                )
            entries[entry.site] = entry
    if not entries:
        raise InputError(
            "no autoencoders were given" + (f" for {site_words(site)}" if site else "")
        )
    return SAEs(entries)


def _entries(source: Any, site: Site | None, settings: OpeningSettings) -> list[SAE | StoredSAE]:
    if not isinstance(source, SAE | StoredSAE):
        return [*find_saes(source, site, settings)]
    if too_late := {"revision", "input_scale", "center"} & {*settings.given(OpeningSettings)}:
        raise InputError(
            f"these autoencoders are open already. Give {min(too_late)} with their path."
        )
    dtype, check_fit = torch_dtype(settings), source.check_fit and settings.check_fit
    if isinstance(source, StoredSAE):
        return [replace(source, dtype=dtype or source.dtype, check_fit=check_fit)]
    sae = at_site(source, site, "this autoencoder").to(dtype=dtype)
    return [sae if check_fit == sae.check_fit else replace(sae, check_fit=check_fit)]
