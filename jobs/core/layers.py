"""Which layers a job works on."""

import operator
import re
from collections.abc import Iterable
from numbers import Integral
from typing import Any

from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.option_types import Layers
from tailrace.jobs.core.store import Store
from tailrace.store.errors import StoreError


def choose_layers(store: Store, layers: Layers | None = None) -> list[int]:
    """The layers that were asked for, or all that are stored. Each must be there, and whole."""
    if layers is None or (isinstance(layers, str) and layers == "all"):
        chosen = store.layers
    elif isinstance(layers, str):
        chosen = list(parse_layers(layers, store.provenance["depth"]))
    else:
        listed = list(layers) if isinstance(layers, Iterable) else [layers]
        try:
            chosen = sorted(set(map(operator.index, listed)))
        except TypeError:
            raise InputError(f"layers is {listed}; use whole numbers, such as [3, 7].") from None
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
