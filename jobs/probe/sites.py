"""What one probe reads: a layer, another site with its heads end to end, or one head of a site.

A head is keyed as `blocks.9.attn.hook_z[6]`. Results show it as two columns, `site` and `head`.
Several sites that one probe reads end to end are keyed as `12+16`.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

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


def concatenated(sites: Sequence[Site]) -> Site:
    """The key of these sites, laid end to end."""
    return sites[0] if len(sites) == 1 else "+".join(map(str, sites))


def parts_of(key: Site) -> list[Probed]:
    """Each of the sites or heads that a key lays end to end. Most keys have one."""
    names = key.split("+") if isinstance(key, str) else [key]
    return [Probed.of(int(name) if str(name).isdecimal() else name) for name in names]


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
