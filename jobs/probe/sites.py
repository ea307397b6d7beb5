"""What one probe reads: a layer, another site with its heads end to end, or one head of a site.

A head is keyed as `blocks.9.attn.hook_z[6]`. Results show it as two columns, `site` and `head`.
"""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa
from torch import Tensor

from tailrace.engine.sites import Site
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.layers import site_column, site_unit
from tailrace.jobs.core.spans import read
from tailrace.jobs.core.stats import Array
from tailrace.jobs.core.store import Store
from tailrace.store.results import Results
from tailrace.store.segment import site_words

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Probed(NamedTuple):
    """A site, or one of its heads."""

    site: Site
    head: int | None = None

    @classmethod
    def of(cls, key: Site) -> "Probed":
        if isinstance(key, str) and key.endswith("]"):
            site, _, head = key[:-1].partition("[")
            return cls(site, int(head))
        return cls(key)

    @property
    def key(self) -> Site:
        return self.site if self.head is None else f"{self.site}[{self.head}]"

    def width(self, store: Store) -> int:
        shape = store.shape(self.site)
        return math.prod(shape if self.head is None else shape[1:])

    def vectors(self, x: Tensor) -> Tensor:
        """[rows, width], from the site's rows [rows, *shape]."""
        return (x if self.head is None else x[:, self.head]).flatten(1)

    def read(self, store: Store, rows: Array) -> Tensor:
        return self.vectors(read(store, self.site, rows))


def each_head(store: Store, sites: Sequence[Site]) -> list[Site]:
    """The key of every head of `sites`."""
    for site in sites:
        if len(store.shape(site)) != 2:
            raise InputError(
                f"{site_words(site)} has no heads. Capture and name a site that has, such as "
                "blocks.*.attn.hook_z."
            )
    return [Probed(site, head).key for site in sites for head in range(store.shape(site)[0])]


def read_one(results: Results, key: Site) -> pa.Table:
    return results.read([site_unit(key)])


def read_details(results: Results, keys: Sequence[Site]) -> pa.Table:
    """The details of `keys` in turn. If any is no layer, all are named as sites."""
    name, values = site_column(keys)
    if name == "layer":
        return results.read(map(site_unit, keys))
    tables = (read_one(results, key) for key in keys)
    return with_heads(
        pa.concat_tables(
            table.set_column(1, name, pa.repeat(value, len(table)))
            for table, value in zip(tables, values, strict=True)
        )
    )


def with_heads(table: pa.Table) -> pa.Table:
    """With the keys of heads in its column `site` as two columns, if it has any."""
    if "site" not in table.column_names:
        return table
    encoded = table["site"].combine_chunks().dictionary_encode()
    sites, heads = zip(*map(Probed.of, encoded.dictionary.to_pylist()), strict=True)
    if heads[0] is None:
        return table
    place = table.column_names.index("site")
    table = table.set_column(place, "site", pa.array(sites).take(encoded.indices))
    return table.add_column(place + 1, "head", pa.array(heads).take(encoded.indices))


def plot_heads(summary: pa.Table) -> "Figure":
    """The main metric of each site and head, as a heat map."""
    from tailrace.jobs.core import figures

    rows: list[dict[str, Any]] = summary.to_pylist()
    measure, sites = summary.column_names[2], list(dict.fromkeys(row["site"] for row in rows))
    grid = np.full((len(sites), 1 + max(row["head"] for row in rows)), np.nan)
    for row in rows:
        grid[sites.index(row["site"]), row["head"]] = row[measure]
    figure, (ax,) = figures.new_figure(width=6.0, height=1.4 + 0.22 * len(sites))
    chance = rows[0].get("chance")
    image = ax.imshow(grid, aspect="auto", cmap="Blues", vmin=chance or 0, vmax=1)
    label = "R²" if measure == "r2" else "Accuracy"
    figure.colorbar(image, label=f"{label}, from chance" if chance else label)
    ax.set_yticks(range(len(sites)), [figures.literal(site, 28) for site in sites])
    ax.set_xticks(range(0, grid.shape[1], -(-grid.shape[1] // 16)))
    ax.set_xlabel("Head", fontsize=9, color=figures.INK)
    return figure
