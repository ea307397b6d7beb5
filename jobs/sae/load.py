"""`load_sae` and `open_saes`: autoencoders by layer, each loaded when it is needed."""

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any, Self, TypeAlias

import torch

from tailrace.jobs.core.errors import InputError
from tailrace.jobs.sae.autoencoder import SAE
from tailrace.jobs.sae.find import Stored, at_layer, find_saes
from tailrace.kernels.hashing import digest
from tailrace.store.io.location import Location

SAESource: TypeAlias = "Location | SAE | Mapping[int, SAE | Location]"
CACHE_BYTES = 4 << 30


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
    found = find_saes(path, layer, dtype, revision, input_scale, center)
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
            found += [at_layer(source, key, "this autoencoder")]
        else:
            found += find_saes(source, key, dtype, revision, input_scale, center)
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
