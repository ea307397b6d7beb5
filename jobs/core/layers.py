"""What every readout does with layers: choose them, compute each once, and summarise them."""

import operator
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.keywords import whole_number
from tailrace.jobs.core.option_types import Layers
from tailrace.jobs.core.progress import waiting
from tailrace.jobs.core.runner import fan_out, map_units
from tailrace.jobs.core.store import Store
from tailrace.jobs.core.summary import Row
from tailrace.store.errors import StoreError
from tailrace.store.results import Results

WEIGHTS = ("weights", "config", "adapter")  # the fingerprints that name a model


@dataclass(frozen=True, kw_only=True)
class Workers:
    """Where a readout runs: as Ray tasks if either is given, and otherwise on threads here."""

    workers: int | None = None
    address: str | None = None

    def __post_init__(self) -> None:
        if self.workers is not None:
            whole_number("workers", self.workers, 1)

    @property
    def on_ray(self) -> bool:
        return self.workers is not None or self.address is not None

    def compute(
        self,
        results: Results,
        layers: Sequence[int],
        fn: Callable[[int], pa.Table],
        label: str,
        threads: int | None = None,
    ) -> None:
        """A unit is a layer, so layers that a store gains later cost only themselves."""
        threads = threads or torch.get_num_threads()
        map_units(results, layers, fn, label=label, unit="layers", threads=threads, **vars(self))

    def summarise(self, layers: Sequence[int], fn: Callable[[list[int]], list[Row]]) -> pa.Table:
        """`fn` takes several layers, since drawing the resamples is most of its cost."""
        n_parts = min(len(layers), self.workers or 8) if self.on_ray else 1
        parts = [part.tolist() for part in np.array_split(layers, n_parts)]
        with waiting("resampling"):
            rows = [row for part in fan_out(fn, parts, **vars(self)) for row in part]
        return pa.Table.from_pylist(
            [{"layer": layer, **row} for layer, row in zip(layers, rows, strict=True)]
        )


def choose_layers(store: Store, layers: Layers | None = None) -> list[int]:
    """The layers that were asked for, or all that are stored. Each must be there, and whole."""
    if layers is None or (isinstance(layers, str) and layers == "all"):
        chosen = store.layers
    elif isinstance(layers, str):
        chosen = list(parse_layers(layers, store.provenance["depth"]))
    else:
        listed = layers if isinstance(layers, Iterable) else [layers]
        chosen = sorted({operator.index(layer) for layer in listed})
    if not chosen:
        raise InputError(f"there are no layers to read; {store.path} has {store.layers}.")
    for layer in chosen:
        store.array(layer)  # refuses one that is absent
    if pending := store.pending(chosen):
        unfinished = min(min(layers) for layers in pending.values())
        raise StoreError(
            f"{store.path} is not complete at layer {unfinished}.\n"
            "Run the same capture again to finish it."
        )
    return chosen


def require_weights(
    origin: Mapping[str, Any], other: Mapping[str, Any], what: str, remedy: str
) -> None:
    """Refuse unless two stores' identities, or models' fingerprints, name the same model."""
    if differ := [key for key in WEIGHTS if other.get(key) != origin.get(key)]:
        raise StoreError(
            f"{what} was fitted on another model: the two differ in {' and '.join(differ)}.\n"
            + remedy
        )


def parse_layers(layers: Layers, depth: int) -> list[int]:
    """The layers that `all`, `even:10`, `3,7,11`, `4-8`, a number or a list of numbers names."""
    if isinstance(layers, str):
        parts = layers.replace(" ", "").split(",")
        chosen: list[Any] = [layer for part in parts for layer in _parse_part(part, depth)]
    else:
        chosen = list(layers) if isinstance(layers, Iterable) else [layers]
    for layer in chosen or [None]:
        if not (isinstance(layer, Integral) and 0 <= int(layer) <= depth):
            raise InputError(f"there is no layer {layer}: this model has layers 0 to {depth}.")
    return sorted(set(map(int, chosen)))


def _parse_part(part: str, depth: int) -> Iterable[int]:
    if part == "all":
        return range(1, depth + 1)
    if match := re.fullmatch(r"even:([1-9]\d{0,3})", part):
        count = int(match[1])
        return [max(1, round(i * depth / count)) for i in range(1, count + 1)]
    if match := re.fullmatch(r"(\d{1,4})(?:-(\d{1,4}))?", part):
        first, last = int(match[1]), int(match[2] or match[1])
        if first <= last:
            return range(first, last + 1)
    raise InputError(f"layers {part!r} is not understood. Use all, even:10, 3,7,11 or 4-8.")
