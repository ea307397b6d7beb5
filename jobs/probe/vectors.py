"""Which rows of a store a probe reads, and reading them in blocks of bounded size."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
from scipy.sparse import csr_array, diags_array, hstack, issparse

from tailrace.engine.sites import Site, expand, in_order
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.layers import Sites, choose_sites, parse_layers
from tailrace.jobs.core.option_types import Layers
from tailrace.jobs.core.spans import BLOCK_BYTES, Spans, context_starts
from tailrace.jobs.core.stats import Array
from tailrace.jobs.core.store import Store
from tailrace.jobs.probe.settings import Pool
from tailrace.jobs.probe.sites import Probed, parts_of
from tailrace.jobs.probe.token_scores import SavedScores
from tailrace.jobs.sae.features import Features, encoded_sites, features
from tailrace.store.io.location import Location

Block: TypeAlias = tuple[Array, Any]  # each vector's span, and the vectors: dense or sparse
Codes: TypeAlias = Mapping[Any, Features]  # an autoencoder's stored features, by site


class GroupSums(NamedTuple):
    """The vectors of each of some groups, summed in float64."""

    counts: Array  # [groups]
    sums: Array  # [groups, width]

    @property
    def means(self) -> Array:
        """[groups, width], with zeros for an empty group."""
        return np.asarray(self.sums / np.where(self.counts > 0, self.counts, 1)[:, None])


@dataclass(frozen=True)
class Vectors:
    """What a probe sees: a vector for each span or, with pool "none", for each row of each."""

    store: Store
    spans: Spans
    pool: Pool
    codes: Codes | None = None  # to read in place of the activations
    scores: SavedScores | None = None  # likewise: a probe's own outputs
    site: Site | None = None  # the one that is about to be read, which decides `width`
    skipped: Array | None = None  # rows inside the spans that are left out, ascending
    means: Array | None = None  # [stores, width]: what is subtracted from each store's vectors

    @property
    def width(self) -> int:
        if self.site is not None:
            return sum(self.widths(self.site))
        return max(c.n_latents for c in self.codes.values()) if self.codes else self.store.d_model

    def widths(self, site: Site) -> list[int]:
        """The width of each of the sites that the key `site` lays end to end."""
        codes, parts = self.codes, parts_of(site)
        return [codes[part.key].n_latents if codes else part.width(self.store) for part in parts]

    @cached_property
    def stores(self) -> Array:
        """For each span, which of the stores that are read as one it is from."""
        return store_numbers(self.store, self.spans.item)

    def store_means(self, site: Site) -> GroupSums:
        """Of each store's spans. A span counts once, however many tokens it has."""
        return group_sums(self.pooled().blocks(site), self.stores, len(self.store.members()))

    def __len__(self) -> int:
        if self.pool != "none":
            return len(self.spans)
        return self.spans.n_rows - (0 if self.skipped is None else len(self.skipped))

    def at(self, site: Site) -> Self:
        return replace(self, site=site)

    def pooled(self) -> Self:
        """One vector a span. A linear score of the rows' mean is the mean of the rows' scores."""
        return replace(self, pool="mean") if self.pool == "none" else self

    def without_first_tokens(self) -> Self:
        """A prompt's first token has about a hundred times the others' norm, and swamps a mean.

        Tokens that a role or a mask chose are used as given.
        """
        store, spans = self.store, self.spans
        if stored_pool(store) or store.identity["tokens"] != "all":
            return self
        if self.pool == "last" and not store.identity.get("pack"):
            return self
        # Packed contexts may begin anywhere in a document.
        firsts = context_starts(store)
        before, through = firsts.searchsorted(spans.start), firsts.searchsorted(spans.stop)
        if len(empty := spans.item[through - before == spans.stop - spans.start]):
            raise InputError(
                f"item {empty[0]} of {store.path} has one token, and a probe on every token leaves "
                "out the first, whose norm would swamp the rest.\n"
                "Use --pool last, or capture with other text before it."
            )
        start = spans.start + np.isin(spans.start, firsts)
        stop = spans.stop - np.isin(spans.stop - 1, firsts)
        owner = start.searchsorted(firsts, side="right") - 1
        inside = firsts[(owner >= 0) & (firsts < stop[owner])]
        spans = replace(spans, start=start, stop=stop)
        return replace(self, spans=spans, skipped=inside if len(inside) else None)

    def rows(self, size: int) -> Iterator[tuple[Array, Array]]:
        """Whole spans, about `size` rows at a time: each row's span, and its own number."""
        spans = self.spans.last_rows() if self.pool == "last" else self.spans
        for span, rows in spans.blocks(size):
            if self.skipped is not None:
                kept = self.skipped.take(self.skipped.searchsorted(rows), mode="clip") != rows
                span, rows = span[kept], rows[kept]
            yield span, rows

    def rows_per_block(self, site: Site) -> int:
        width = self.store.d_model
        if not (self.codes or self.scores):
            width = sum(Probed(part.site).width(self.store) for part in parts_of(site))
        return max(1, BLOCK_BYTES // (4 * width))

    def blocks(self, site: Site) -> Iterator[Block]:
        for span, rows in self.rows(self.rows_per_block(site)):
            x = self.read(site, rows)
            if self.pool == "mean" and (span[1:] == span[:-1]).any():
                span, x = span_means(span, x)
            yield span, x if self.means is None else _centred(x, self.means, self.stores[span])

    def read(self, site: Site, rows: Array) -> Any:
        """[rows, width] for ascending `rows`, neither pooled nor centred."""
        parts = parts_of(site)
        if self.scores:
            return self.scores.read(rows)
        if self.codes:
            each = [self.codes[part.key].read(rows) for part in parts]
            return each[0] if len(each) == 1 else hstack(each, format="csr")
        each = [part.read(self.store, rows).float().numpy() for part in parts]
        return each[0] if len(each) == 1 else np.hstack(each)


def store_numbers(store: Store, items: Array) -> Array:
    """For each of `items`, which of the stores that are read as one it is from."""
    return np.searchsorted([member.first_item for member in store.members()], items, "right") - 1


def group_sums(
    blocks: Iterable[Block], groups: Array, n_groups: int, weights: Array | None = None
) -> GroupSums:
    """One pass over dense or sparse `blocks`. `groups` and any `weights` are by span."""
    counts: Any = 0
    sums: Any = 0
    for span, x in blocks:
        own = np.ones(len(span)) if weights is None else weights[span]
        members = csr_array((own, (groups[span], np.arange(len(span)))), (n_groups, len(span)))
        counts, sums = counts + members.sum(1), sums + members @ x
    return GroupSums(counts, sums.toarray() if issparse(sums) else sums)


def stored_pool(store: Store) -> Pool | None:
    """How each span became one row, or None if the store has each token's."""
    if store.identity.get("pool"):
        return "mean"
    return "last" if str(store.identity["tokens"]).partition(":")[0] == "last" else None


def means_include_first_token(store: Store) -> bool:
    """Whether this is a store of means from Tailrace 0.2, which averaged every token."""
    identity = store.identity
    return (
        bool(identity.get("pool")) and identity["tokens"] == "all" and "mean_from" not in identity
    )


def stored_codes(
    store: Store, sites: Sites | None, layers: Layers | None, source: Any, out: Location | None
) -> Codes | None:
    """The features that `sae encode` left, in `out` or the store. `source`: True, or which ones."""
    if not source:
        return None
    folder = out if out and encoded_sites(store, out) else None
    encoded = encoded_sites(store, folder)
    chosen = list(encoded) if sites is None and layers is None else []
    # A capture may have kept the codes alone, so the store need not have these sites.
    names = sites.split(",") if isinstance(sites, str) else () if sites is None else sites
    for name in names if isinstance(names, Iterable) else [names]:
        found = expand(name, store.provenance["depth"])
        chosen += [site for site in found if site in encoded] or found[:1]
    if layers is not None and not (isinstance(layers, str) and layers == "all"):
        chosen += parse_layers(layers, store.provenance["depth"])
    sae = None if source is True else source
    chosen = in_order(chosen or encoded or choose_sites(store))
    return {site: features(store, site, sae=sae, out=folder) for site in chosen}


def _centred(x: Array, means: Array, stores: Array) -> Array:
    """Each row less its store's mean. It is subtracted in float64, since it can dwarf the rest."""
    centred = np.empty_like(x)
    for store in np.unique(stores):
        own = slice(*stores.searchsorted([store, store + 1]))
        np.subtract(x[own], means[store], out=centred[own], casting="same_kind")
    return centred


def span_means(span: Array, x: Any) -> Block:
    """The distinct spans, and the mean of each one's rows of `x`."""
    ids, members, counts = np.unique(span, return_inverse=True, return_counts=True)
    # A float64 sum and then a division keep a constant column constant. Any rounding there would
    # be magnified by standardising.
    sums = csr_array((np.ones(len(span)), (members, np.arange(len(span))))) @ x
    return ids, diags_array(1 / counts) @ sums if issparse(sums) else sums / counts[:, None]
