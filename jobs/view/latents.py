"""An autoencoder's codes for a page: stored or encoded here, and each latent's largest rows."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from tailrace.engine.parallel.devices import pick_device
from tailrace.engine.sites import Site, in_order
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.progress import progress_bar
from tailrace.jobs.core.spans import BLOCK_BYTES, read
from tailrace.jobs.core.stats import Array
from tailrace.jobs.sae.autoencoder import SAE
from tailrace.jobs.sae.features import READ_THREADS, Features, begun_features, stored_features
from tailrace.jobs.sae.find import list_sites
from tailrace.jobs.sae.load import open_saes
from tailrace.jobs.sae.quality import POOR_FVU, measure, to_csr
from tailrace.jobs.sae.site_names import stored_site
from tailrace.jobs.view.shown import Showable
from tailrace.store.rows import as_array
from tailrace.store.segment import site_words
from tailrace.store.threads import ahead

EXAMPLES = 10  # of each latent
_SELECTING_FLOPS = 400  # as many as it costs to compare one latent with the others
_TRIAL_ROWS = 256
_RUN_ROWS = 64  # that are sampled together: the most that a chunk of the store has


class CodedRows(NamedTuple):
    rows: Array
    code: Any  # a SciPy CSR array [rows, n_latents]


class Largest:
    """The `n` largest values of each latent so far, by latent and then from the largest down."""

    def __init__(self, n_latents: int, n: int) -> None:
        self.n, self.latents = n, np.empty(0, np.int64)
        self.rows, self.values = np.empty(0, np.int64), np.empty(0, np.float32)
        self.floors = np.zeros(n_latents, np.float32)  # what a value must pass to be among them
        self._n_seen = 0

    def add(self, rows: Array, code: Any) -> None:
        # Few values pass the floors once those have risen, and only they are sorted.
        start = 0
        while start < len(rows):
            stop = min(len(rows), start + max(_TRIAL_ROWS, self._n_seen))
            first, last = code.indptr[[start, stop]]
            passing = code.data[first:last] > self.floors.take(code.indices[first:last])
            found = first + np.flatnonzero(passing)
            owners = rows[code.indptr.searchsorted(found, "right") - 1]
            self._merge(code.indices[found], owners, code.data[found])
            self._n_seen += stop - start
            start = stop

    @property
    def ranks(self) -> Array:
        """Each value's place among its latent's, from 0."""
        counts = np.bincount(self.latents)
        return np.asarray(np.arange(len(self.latents)) - (counts.cumsum() - counts).repeat(counts))

    def _merge(self, latents: Array, rows: Array, values: Array) -> None:
        latents, rows = np.append(self.latents, latents), np.append(self.rows, rows)
        values = np.append(self.values, values)
        # Positive floats are in the order of their bits, so one integer sorts by both.
        order = np.argsort((latents << 32) - values.view(np.int32), kind="stable")
        self.latents = latents[order]
        ranks = self.ranks
        kept, last = order[ranks < self.n], order[ranks == self.n - 1]
        self.latents, self.rows, self.values = latents[kept], rows[kept], values[kept]
        self.floors[latents[last]] = values[last]


class Searched(NamedTuple):
    """What a pass over the codes of `n_rows` rows found."""

    n_rows: int
    counts: Array  # [n_latents]: the rows on which each is active
    examples: Largest
    named: Largest  # many more rows, of the latents that the user named


@dataclass(frozen=True)
class LatentSource:
    """One autoencoder at one site. Its codes are `stored`, or else `sae` makes them."""

    showable: Showable
    site: Site
    stored: Features | None
    sae: SAE | None = None

    @property
    def n_latents(self) -> int:
        return (self.stored or self._sae).n_latents

    @property
    def flops(self) -> int:
        """What a row's code costs."""
        return 0 if self.stored else self.n_latents * (2 * self._sae.d_model + _SELECTING_FLOPS)

    def active(self, items: Array) -> float:
        """About how many latents are active on a row of these items."""
        rows = self._trial_rows(items)
        return float(self.read(rows).nnz / len(rows))

    def fits_poorly(self, items: Array) -> bool:
        """Whether its code explains little of these items' rows. `sae encode` says so itself."""
        rows = self._trial_rows(items)
        if self.stored or len(rows) < _TRIAL_ROWS:
            return False
        x = read(self.showable.store, self.site, rows)
        return (measure(self._sae, x).ordinary.fvu or 0) > POOR_FVU

    def _trial_rows(self, items: Array) -> Array:
        return self.showable.item_rows.rows(items[:_TRIAL_ROWS])[:_TRIAL_ROWS]

    def read(self, rows: Array) -> Any:
        """The codes of these rows, which ascend, as a SciPy CSR array."""
        if self.stored:
            return self.stored.read(rows)
        return sparse.vstack([each.code for each in self._encode(rows)], format="csr")

    def search(self, items: Array, named: Array, flops: float) -> Searched:
        """Go through the rows of `items` or, if encoding them takes over `flops`, a sample."""
        examples = Largest(self.n_latents, EXAMPLES)
        of_named = Largest(self.n_latents, self.showable.settings.max_items)
        of_named.floors[np.setdiff1d(np.arange(self.n_latents), named)] = np.inf
        counts, n_rows = np.zeros(self.n_latents, np.int64), 0
        total, blocks = self._stored(items) if self.stored else self._sampled(items, flops)
        with progress_bar(f"searching {site_words(self.site)}", total, unit="rows") as bar:
            for rows, code in blocks:
                counts += np.bincount(code.indices, minlength=self.n_latents)
                for largest in (examples, of_named) if len(named) else (examples,):
                    largest.add(rows, code)
                n_rows += len(rows)
                bar.update(len(rows))
        return Searched(n_rows, counts, examples, of_named)

    def _stored(self, items: Array) -> tuple[int, Iterator[CodedRows]]:
        stored, item_rows = self.stored, self.showable.item_rows
        assert stored is not None
        is_wanted = np.zeros(self.showable.store.n_items, bool)
        is_wanted[items] = True

        def unit(index: int) -> CodedRows:
            rows, code = as_array(stored.unit(index)), stored.part(index).code
            wanted = is_wanted[item_rows.items(rows)]
            return CodedRows(rows, code) if wanted.all() else CodedRows(rows[wanted], code[wanted])

        units = sorted(stored.results.committed())
        return int(item_rows.counts[items].sum()), ahead(unit, units, READ_THREADS)

    def _sampled(self, items: Array, flops: float) -> tuple[int, Iterator[CodedRows]]:
        """Runs of rows at random, since a store is read in chunks."""
        item_rows, n_rows = self.showable.item_rows, self.showable.store.n_rows
        most = max(1, int(flops / self.flops / _RUN_ROWS))
        if item_rows.counts[items].sum() <= most * _RUN_ROWS:
            rows = item_rows.rows(items)
        else:
            rng = np.random.default_rng(self.showable.settings.seed)
            runs = np.sort(rng.choice(-(-n_rows // _RUN_ROWS), most, replace=False))
            rows = (runs[:, None] * _RUN_ROWS + np.arange(_RUN_ROWS)).ravel()
            rows = rows[np.isin(item_rows.items(rows), items)]
        return len(rows), self._encode(rows)

    def _encode(self, rows: Array) -> Iterator[CodedRows]:
        store = self.showable.store
        size = max(1, BLOCK_BYTES // store.array(self.site).row_bytes)
        for start in range(0, len(rows), size):
            some = rows[start : start + size]
            yield CodedRows(some, to_csr(self._sae.encode(read(store, self.site, some))))

    @cached_property
    def _sae(self) -> SAE:
        assert self.sae is not None
        return self.sae.to(pick_device(self.showable.settings.device))


def latent_sources(showable: Showable) -> list[LatentSource]:
    """The autoencoders that were given or, if none were, those whose codes are stored."""
    store, settings = showable.store, showable.settings
    if settings.saes is None:
        found = stored_features(store, settings.results)
        order = in_order(each.site for each in found)
        return [
            LatentSource(showable, x.site, x)
            for x in sorted(found, key=lambda each: order.index(each.site))
            if showable.wants(x.site) and showable.can_show(x.site, x.results)
        ]
    saes, sources = open_saes(settings.saes), []
    saes.check(d_model=store.d_model, depth=store.provenance["depth"])
    encoded = {each.site for each in stored_features(store, settings.results)}
    for own in saes:
        site = own if (known := stored_site(store, own)) is None else known
        if not showable.wants(site) or (known is None and site not in encoded):
            continue
        sae = saes.read(own)
        stored = begun_features(store, site, sae, settings.results)
        if stored and showable.can_show(site, stored.results):
            sources.append(LatentSource(showable, site, stored))
        elif known is not None:
            saes.check_shape(own, store.shape(site))
            sources.append(LatentSource(showable, site, None, sae))
    if not sources:
        raise InputError(
            f"the autoencoders read {list_sites(saes)}, and the store has {showable.sites} to show "
            "and none of their codes.\nCapture one of those sites first."
        )
    return sources
