"""What there is of a store to show: some sites, and the items whose rows are all committed."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tailrace.engine.sites import Site, expand, in_order
from tailrace.jobs.core.layers import parse_layers
from tailrace.jobs.core.stats import Array
from tailrace.jobs.core.store import Store
from tailrace.jobs.lens.item_rows import ItemRows
from tailrace.jobs.view.settings import ViewSettings
from tailrace.store.row_results import RowResults


@dataclass(frozen=True)
class Showable:
    """A store, complete or not, with the sites that were asked for."""

    store: Store
    settings: ViewSettings

    @cached_property
    def item_rows(self) -> ItemRows:
        return ItemRows.of(self.store)

    @cached_property
    def asked(self) -> list[list[Site]]:
        """The sites that each given layer, name or pattern stands for."""
        layers, names = self.settings.layers, self.settings.sites
        depth = self.store.provenance["depth"]
        listed = names.replace(" ", "").split(",") if isinstance(names, str) else names or ()
        groups: list[list[Site]] = [list(expand(name, depth)) for name in listed]
        if isinstance(layers, str) and layers == "all":
            return [*groups, list(range(depth + 1))]
        return groups + [[x] for x in ([] if layers is None else parse_layers(layers, depth))]

    def wants(self, site: Site) -> bool:
        return not self.asked or any(site in group for group in self.asked)

    @cached_property
    def sites(self) -> list[Site]:
        """Those that were asked for and have activations."""
        return in_order(filter(self.wants, self.store.sites))

    @cached_property
    def captured(self) -> Array:
        """Whether each item has all of its rows at those sites."""
        return self._outside(map(self.store.shard_range, self.store.pending(self.sites)))

    def covered_by(self, results: RowResults) -> Array:
        """Whether each item has all of its rows in these results."""
        lacking = set(range(results.n_units)) - results.committed()
        return self._outside(map(results.rows, lacking))

    def can_show(self, site: Site, results: RowResults) -> bool:
        """Whether these results of a site are worth showing.

        A capture commits what it keeps in place of a site as it goes. But where the site is stored,
        results that stop short of it are those of another job, which has not finished.
        """
        return site not in self.store.sites or bool(self.covered_by(results)[self.captured].all())

    def _outside(self, runs: Iterable[range]) -> Array:
        whole = np.ones(self.store.n_items, bool)
        for rows in runs:
            first, last = self.item_rows.items(np.array([rows[0], rows[-1]]))
            whole[first : last + 1] = False
        return whole
