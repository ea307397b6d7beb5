"""A picture of one site: each item along the directions in which the items vary most."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.sparse.linalg import LinearOperator, eigsh

from tailrace.engine.sites import Site
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.items import as_numbers, column, column_name
from tailrace.jobs.core.layers import choose_sites
from tailrace.jobs.core.progress import waiting
from tailrace.jobs.core.result import Result
from tailrace.jobs.core.settings import public
from tailrace.jobs.core.spans import Spans
from tailrace.jobs.core.stats import Array
from tailrace.jobs.core.store import open_store
from tailrace.jobs.probe.conditions import filter_notes, kept_items
from tailrace.jobs.probe.labels import is_quantity
from tailrace.jobs.probe.plots import short_names
from tailrace.jobs.probe.reading import require_pool
from tailrace.jobs.probe.settings import PCASettings
from tailrace.jobs.probe.vectors import Vectors
from tailrace.store.names import find_column
from tailrace.store.segment import site_words

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

HELD_BYTES = 1 << 30  # vectors up to this size are held in memory
_NARROW = 1024  # up to this width, one product of the vectors costs less than the solver's passes
_TOLERANCE = 1e-6  # of a component's variance, which is about what float32 holds
_MOST_POINTS = 5000
_MARKERS = "o^sDv"


class _Components(NamedTuple):
    points: Array  # [items, components]
    shares: Array  # [components]: of the total variance


@public(PCASettings)
def pca(settings: PCASettings) -> Result:
    """The principal components of one site, with a point for each item. No label is used.

    The vectors are centred and not standardised. The summary has each component's share of the
    variance, beside that of a random direction.
    """
    store = open_store(settings.store)
    site, *others = choose_sites(store, [settings.layer])
    if others:
        raise InputError(f"{settings.layer} names {len(others) + 1} sites. Name one.")
    color = find_column(store.columns, "label")
    if settings.color is not None:
        color = column_name(store, settings.color, "color")
    kept, spans = kept_items(store, settings.where), Spans.of(store)
    pool = require_pool(store, settings.pool) or settings.pool or "mean"
    vectors = Vectors(store, spans[kept[spans.item]], pool).without_first_tokens().at(site)
    items = vectors.spans.item
    colors = color and column(store.read_items(items, [color]), color, "color")
    with waiting("finding the components"):
        points, shares = _components(vectors, site, settings.components, settings.center)
    details = pa.table({"item": items} | {f"pc{i + 1}": x for i, x in enumerate(points.T)})
    if color:
        details = details.append_column("color" if color in details.schema.names else color, colors)
    random = np.full(len(shares), 1 / vectors.width)
    summary = pa.table(
        {"component": np.arange(len(shares)) + 1, "variance_share": shares, "chance": random}
    )
    notes = filter_notes(kept, settings.where)
    notes += ["Each store is centred on its own mean."] if settings.center else []
    return Result(
        summary,
        details,
        {"site": site, "pool": pool, "center": settings.center, "color": color},
        title=f"Principal components of {site_words(site)} of {store.path}",
        notes=[*notes, "`chance` is the share of the variance along a random direction."],
        draw=partial(_plot, summary, details, site, color),
    )


def _components(vectors: Vectors, site: Site, count: int, by_store: bool) -> _Components:
    """By Lanczos iteration, which finds a few components without the rest."""
    n, width = len(vectors), vectors.width
    if count > (most := min(n, width) - 1):
        raise InputError(f"{n} items of {width} numbers give {most} components, not {count}.")
    stores = vectors.store_means(site)
    overall = np.broadcast_to(stores.sums.sum(0) / n, stores.sums.shape)
    centred = replace(vectors, means=stores.means if by_store else overall)
    held = list(centred.blocks(site)) if 4 * n * width <= HELD_BYTES else None

    def blocks() -> Iterator[Array]:
        return (x for _, x in held or centred.blocks(site))

    def scatter_times(vector: Array) -> Array:
        products = (x @ vector.astype(x.dtype) @ x for x in blocks())
        return np.asarray(sum(products, np.zeros(width)))

    scatter: Any
    if held and width > min(_NARROW, n // 4):
        scatter = LinearOperator((width, width), scatter_times, dtype=np.float64)
        total = sum(float(np.vecdot(x, x).sum(dtype=np.float64)) for x in blocks())
    else:  # one pass for the matrix, in place of a pass for each step
        scatter = sum((x.T @ x for x in blocks()), np.zeros((width, width)))
        total = np.trace(scatter)
    if not total > 0:
        raise InputError(f"every item has the same vector at {site_words(site)}. Try a later one.")
    start = np.random.default_rng(0).normal(size=width)
    values, axes = eigsh(scatter, count, which="LA", v0=start, tol=_TOLERANCE)
    values, axes = np.maximum(values[::-1], 0), axes[:, ::-1]
    points = np.vstack([x @ axes.astype(x.dtype) for x in blocks()])
    # A component's sign is arbitrary, so it is fixed: the farthest point is on the positive side.
    signs = np.sign(points[np.abs(points).argmax(0), np.arange(count)])
    return _Components(points * signs, values / total)


def _plot(summary: pa.Table, details: pa.Table, site: Site, color: str | None) -> "Figure":
    from tailrace.jobs.core import figures

    figure, (ax,) = figures.new_figure(width=5.4, height=5.0)
    n = len(details)
    shown = details.take(np.random.default_rng(0).permutation(n)[:_MOST_POINTS])
    x, y = np.asarray(shown["pc1"]), np.asarray(shown["pc2"])
    values = shown.columns[-1].combine_chunks()
    if color is None:
        ax.scatter(x, y, s=9, alpha=0.6, linewidths=0, color=figures.COLORS[0])
    elif not pa.types.is_boolean(values.type) and is_quantity(values):
        _color_by_number(ax, x, y, values, figures.literal(color))
    else:
        _color_by_class(ax, x, y, values, color)
    (first, second, *_), chance = summary["variance_share"].to_pylist(), summary["chance"][0]
    ax.set_xlabel(f"Component 1: {first:.1%} of the variance", fontsize=9, color=figures.INK)
    ax.set_ylabel(f"Component 2: {second:.1%} of the variance", fontsize=9, color=figures.INK)
    items = f"{n:,} items" if n == len(shown) else f"{len(shown):,} of {n:,} items, drawn at random"
    control = f"In the vectors' own units. A random direction has {chance.as_py():.2%}."
    figures.title(ax, f"{figures.literal(site_words(site).capitalize())}: {items}\n{control}")
    return figure


def _color_by_number(ax: "Axes", x: Array, y: Array, values: pa.Array, name: str) -> None:
    from matplotlib import colormaps

    from tailrace.jobs.core import figures

    shades = colormaps["viridis"].with_extremes(bad=figures.GREY)
    marks = ax.scatter(
        x, y, c=as_numbers(values), s=9, linewidths=0, cmap=shades, plotnonfinite=True
    )
    ax.figure.colorbar(marks, ax=ax, label=name)


def _color_by_class(ax: "Axes", x: Array, y: Array, values: pa.Array, name: str) -> None:
    """The commonest classes get a colour and a marker each, and the rest are grey."""
    from tailrace.jobs.core import figures

    counts = pc.value_counts(values.drop_null())
    commonest = np.argsort(-np.asarray(counts.field("counts")), kind="stable")
    classes = counts.field("values").take(commonest[: 2 * len(figures.COLORS)]).sort()
    places = np.asarray(pc.index_in(values, classes).fill_null(-1))
    texts = list(map(str, classes.to_pylist()))
    if name in ("store", "source_file"):
        texts = list(short_names(texts).values())
    style: dict[str, Any] = {"s": 10, "alpha": 0.55, "linewidths": 0}
    if (rest := places < 0).any():
        ax.scatter(x[rest], y[rest], color=figures.GREY, label="other or none", **style)
    for index, text in enumerate(texts):
        own, label = places == index, figures.literal(f"{name} = {text}", 32)
        color, marker = figures.COLORS[index % len(figures.COLORS)], _MARKERS[index % len(_MARKERS)]
        ax.scatter(x[own], y[own], color=color, marker=marker, label=label, **style)
    figures.legend(ax)
