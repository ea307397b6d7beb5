"""`load_sae` and `open_saes`: autoencoders by layer, each loaded when it is needed."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, Self

import torch

from tailrace.engine.parallel.devices import free_bytes, pick_device
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.settings import public
from tailrace.jobs.sae.autoencoder import SAE
from tailrace.jobs.sae.find import StoredSAE, at_layer, find_saes, torch_dtype
from tailrace.jobs.sae.settings import LoadSAESettings, OpeningSettings, OpenSAEsSettings
from tailrace.kernels.hashing import digest

_KEPT_SHARE = 0.75  # of the memory that is free when the first one loads


class SAEs(Mapping[int, SAE]):
    """{layer: autoencoder}. Each loads on first use, and stays loaded if there is room.

    Jobs go through the layers in order, again and again, so those that came first stay and the
    rest take turns in one place. On a GPU the rest wait in the host's memory, not on disk.
    """

    def __init__(
        self,
        entries: Mapping[int, SAE | StoredSAE],
        *,
        device: torch.device | None = None,
        cache_bytes: int | None = None,
    ) -> None:
        self.entries = dict(sorted(entries.items()))  # each has d_model, n_latents and nbytes
        self.device, self.cache_bytes = device, cache_bytes
        self._kept: dict[int, SAE] = {}
        self._passing: dict[int, SAE] = {}  # at most one
        self._on_host: SAEs | None = None

    def __getitem__(self, layer: int) -> SAE:
        if sae := self._kept.get(layer) or self._passing.get(layer):
            return sae
        entry, device = self.entries[layer], self.device or torch.device("cpu")
        if self.cache_bytes is None:
            self.cache_bytes = int(_KEPT_SHARE * free_bytes(device))
        self._passing = {}
        fits = sum(sae.nbytes for sae in self._kept.values()) + entry.nbytes <= self.cache_bytes
        if fits or device.type == "cpu":
            sae = self.read(layer)
        else:
            self._on_host = self._on_host or SAEs(self.entries)
            sae = self._on_host[layer].to(device)
        (self._kept if fits else self._passing)[layer] = sae
        return sae

    def read(self, layer: int) -> SAE:
        """One autoencoder, without keeping it: for a job that is done with each in turn."""
        entry = self._kept.get(layer) or self.entries[layer]
        return (entry.load() if isinstance(entry, StoredSAE) else entry).to(self.device)

    def __contains__(self, layer: object) -> bool:
        return layer in self.entries

    def __iter__(self) -> Iterator[int]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    def __getstate__(self) -> dict[str, Any]:
        return vars(SAEs(self.entries, device=self.device))

    def __repr__(self) -> str:
        return f"SAEs(layers={list(self)})"

    @property
    def fingerprint(self) -> str:
        """A digest of them all, with their layers. None is loaded or fetched for it."""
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


@public(LoadSAESettings)
def load_sae(settings: LoadSAESettings) -> SAE:
    """Load one sparse autoencoder, as SAELens, sparsify, Gemma Scope or Llama Scope saved it."""
    path, device = settings.path, pick_device(settings.device)
    first, *others = found = find_saes(path, settings.layer, settings)
    if others:
        layers = sorted({entry.layer for entry in found if entry.layer is not None})
        hint = f"give one of the layers {layers}, or " if len(layers) > 1 else ""
        example = first.description.folder
        raise InputError(f"{path} holds {len(found)} autoencoders: {hint}name one, like {example}")
    return first.load().to(device)


@public(OpenSAEsSettings)
def open_saes(settings: OpenSAEsSettings) -> SAEs:
    """Open autoencoders as {layer: autoencoder}. Each is loaded when it is first used."""
    given, layer = settings.saes, settings.layer
    if isinstance(given, SAEs) and not settings.given(OpeningSettings):
        return given
    sources: Mapping[Any, Any]
    if isinstance(given, SAEs):
        sources = given.entries  # so that none is loaded
    elif isinstance(given, Mapping):
        sources = given
    else:
        sources = {layer: given}
    entries: dict[int, SAE | StoredSAE] = {}
    for key, source in sources.items():
        for entry in _entries(source, key, settings) if layer in (None, key) else ():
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


def _entries(source: Any, layer: int | None, settings: OpeningSettings) -> list[SAE | StoredSAE]:
    if not isinstance(source, SAE | StoredSAE):
        return [*find_saes(source, layer, settings)]
    if too_late := {"revision", "input_scale", "center"} & {*settings.given(OpeningSettings)}:
        raise InputError(
            f"these autoencoders are open already. Give {min(too_late)} with their path."
        )
    dtype, check_fit = torch_dtype(settings), source.check_fit and settings.check_fit
    if isinstance(source, StoredSAE):
        return [replace(source, dtype=dtype or source.dtype, check_fit=check_fit)]
    sae = at_layer(source, layer, "this autoencoder").to(dtype=dtype)
    return [sae if check_fit == sae.check_fit else replace(sae, check_fit=check_fit)]
