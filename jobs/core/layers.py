"""Which layers or other sites a job works on, and how its results name them."""

import operator
import re
from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any, TypeAlias

from tailrace.engine.sites import Site, in_order
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.option_types import Layers
from tailrace.jobs.core.store import Store
from tailrace.kernels.hashing import digest
from tailrace.store.errors import StoreError
from tailrace.store.segment import site_words

if TYPE_CHECKING:
    import pyarrow as pa

    from tailrace.store.results import Results

Sites: TypeAlias = Site | Iterable[Site]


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
        raise InputError(f"there are no layers to read; {store.path} has {store.sites}.")
    _require_whole(store, chosen)
    return chosen


def choose_sites(
    store: Store, sites: Sites | None = None, layers: Layers | None = None
) -> list[Site]:
    """The sites and the layers that were asked for, in the model's order. Each must be whole.

    `sites` are names, patterns or numbers, in a list or with commas between them. With neither,
    they are the stored layers or, if there are none, every site.
    """
    if sites is None:
        if layers is not None or store.layers or not store.sites:
            return list(choose_layers(store, layers))
        sites = store.sites
    spelt = store.spell(sites.replace(" ", "").split(",") if isinstance(sites, str) else sites)
    chosen = spelt if isinstance(spelt, list) else [spelt]
    if not chosen and layers is None:
        raise InputError(f"there are no sites to read; {store.path} has {store.sites}.")
    _require_whole(store, chosen)
    return in_order([*chosen, *(() if layers is None else choose_layers(store, layers))])


def _require_whole(store: Store, sites: Sequence[Site]) -> None:
    store.require_ended()
    for site in sites:
        store.array(site)  # refuses one that is absent
    if pending := store.pending(sites):
        first, *_ = in_order(site for lacking in pending.values() for site in lacking)
        raise StoreError(
            f"{store.path} is not complete at {site_words(first)}.\n"
            "Run the same capture again to finish it."
        )


def site_unit(site: Site) -> int:
    """The number under which a site's results are committed. A layer's is its own."""
    return int(f"1{digest(site)[:14]}", 16) if isinstance(site, str) else site


def read_sites(results: "Results", sites: Sequence[Site]) -> "pa.Table":
    """The tables that were committed for `sites`, in that order."""
    return results.read(map(site_unit, sites), sort=False)


def site_column(sites: Sequence[Site]) -> tuple[str, list[Site]]:
    """A column's name and values: `layer` if all are layers, and otherwise `site`, as text."""
    if any(isinstance(site, str) for site in sites):
        return "site", list(map(str, sites))
    return "layer", list(sites)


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
