"""All that a page is made from, and the order in which a store's items claim a place in it."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.items import column_name
from tailrace.jobs.core.stats import Array
from tailrace.jobs.core.store import Store
from tailrace.jobs.lens.item_rows import parse_items
from tailrace.jobs.view.latents import LatentSource, Searched, latent_sources
from tailrace.jobs.view.layers import LENS_BYTES, n_heads
from tailrace.jobs.view.model_files import LENS_TOP, StoreModel
from tailrace.jobs.view.scores import GeneratedLogProbs, ProbeScores, Scorer, Signal, StoredScores
from tailrace.jobs.view.selection import (
    FLOPS_PER_BYTE,
    RankedItems,
    RowCost,
    by_label,
    ends,
    first_of_each,
    interleave,
    n_shown,
)
from tailrace.jobs.view.shown import Showable
from tailrace.store.errors import StoreError
from tailrace.store.names import find_column
from tailrace.store.segment import site_words

_NONE = np.empty(0, np.int64)
_NUMBER_BYTES = 4 * 4 / 3  # in base 64


class Sample(NamedTuple):
    """The items of a store that does not fit in a page."""

    order: Array
    rankings: list[RankedItems]  # the random one last
    searches: list[Searched]  # of each autoencoder
    peaks: dict[int, int]  # the row for whose latent an item was chosen

    def drawn(self, shown: Array) -> Array:
        """Those of the items `shown` that are a uniform sample of the store's."""
        return self.rankings[-1].items[: n_shown(self.rankings[-1], shown)]


@dataclass(frozen=True)
class Sources:
    """A store with its scores, its autoencoders and its model's files."""

    showable: Showable

    @property
    def store(self) -> Store:
        return self.showable.store

    @cached_property
    def model(self) -> StoreModel:
        return StoreModel(self.showable)

    @cached_property
    def latents(self) -> list[LatentSource]:
        return latent_sources(self.showable)

    @cached_property
    def ready(self) -> Array:
        """The items that have all of their activations, or the codes and scores kept for them."""
        showable = self.showable
        kept = [x.stored.results for x in self.latents if x.stored]
        kept += [x.results for x in self._stored_scores]
        whole = np.logical_and.reduce([showable.captured, *map(showable.covered_by, kept)])
        if not whole.any():
            raise StoreError(
                f"{self.store.path} has no complete item yet.\nRun the same capture again."
            )
        return np.flatnonzero(whole)

    @cached_property
    def scorers(self) -> list[Scorer]:
        scorers: list[Scorer] = [*ProbeScores.given(self.showable, self.ready)]
        is_generated = self.store.identity["tokens"] == "generated"
        log_probs = [GeneratedLogProbs(self.store)] if is_generated else []
        return [*(scorers or self._stored_scores), *log_probs]

    @property
    def signals(self) -> list[Signal]:
        return [signal for scorer in self.scorers for signal in scorer.signals]

    @cached_property
    def _stored_scores(self) -> list[StoredScores]:
        return StoredScores.find(self.showable)

    def check(self) -> None:
        """Refuse options that name what the store lacks, before the work begins."""
        sites = self.showable.sites + [x.site for x in self.latents]
        sites += [x.site for x in self._stored_scores]
        for group in self.showable.asked:
            if not {*group} & {*sites}:
                raise InputError(
                    f"{self.store.path} has nothing to show at {site_words(group[0])}. Its sites "
                    f"are {self.store.sites}."
                )
        _ = self.named_items, self.named_latents, self.label

    @cached_property
    def row_cost(self) -> RowCost:
        store, sites = self.store, self.showable.sites
        numbers: float = 1 + sum(n_heads(store, site) for site in sites)
        numbers += len(self.signals)
        for source in self.latents:
            per_latent = 1.5 if source.n_latents <= 1 << 16 else 2  # its number, and its value
            numbers += 1 + per_latent * source.active(self.ready)
        page_bytes = numbers * _NUMBER_BYTES
        if self.showable.settings.lens == "all":
            page_bytes += LENS_BYTES * LENS_TOP * len(self.model.lens_layers)
        site_bytes = [store.array(site).row_bytes for site in sites]
        return RowCost(page_bytes, site_bytes, sum(source.flops for source in self.latents))

    def by_score(self, items: Array) -> Array:
        """These items as the page first lists them: by the first score, from the highest."""
        scores = next((signal.items for signal in self.signals), None)
        return items if scores is None else items[np.argsort(-scores[items], kind="stable")]

    @cached_property
    def sample(self) -> Sample:
        """About half of its items are drawn at random."""
        settings = self.showable.settings
        most, rankings = settings.max_items, []
        for signal in self.signals:
            if signal.items is not None:
                rankings += ends(signal.name, signal.items, most)
        flops = settings.megabytes * 1e6 * FLOPS_PER_BYTE / max(1, len(self.latents))
        searches = [x.search(self.ready, self.named_latents, flops) for x in self.latents]
        by_latent, peaks = self._by_latents(searches)
        shuffled = np.random.default_rng(settings.seed).permutation(self.ready)
        labelled = [] if self.label is None else by_label(self.store, self.label, shuffled, most)
        # A long item that has a high score is shown where that is highest.
        for ranking in rankings[:1]:
            peaks = {x: peaks[x] for x in peaks.keys() - {*ranking.items[: most // 4].tolist()}}
        rankings += [*by_latent, *labelled]
        weight = sum(ranking.weight for ranking in rankings) or 1.0
        rankings.append(RankedItems("drawn at random", shuffled[:most], weight))
        return Sample(interleave(self.named_items, rankings, most), rankings, searches, peaks)

    def _by_latents(self, searches: list[Searched]) -> tuple[list[RankedItems], dict[int, int]]:
        """Each latent's best item comes before any one's second best, the strongest first."""
        if not searches:
            return [], {}
        is_named = len(self.named_latents) > 0
        found = [each.named if is_named else each.examples for each in searches]
        rows = np.concatenate([each.rows for each in found])
        # Autoencoders differ in scale, so each has its own order of strength.
        strengths = [(-each.values).argsort(kind="stable").argsort() for each in found]
        ranks = [each.ranks for each in found]
        rows = rows[np.lexsort([np.concatenate(strengths), np.concatenate(ranks)])]
        items = self.showable.item_rows.items(rows)
        peaks = dict(zip(items[::-1].tolist(), rows[::-1].tolist(), strict=True))
        which = "the named latents are" if is_named else "a latent is"
        best = first_of_each(items)[: self.showable.settings.max_items]
        return [RankedItems(f"where {which} largest", best)], peaks

    @cached_property
    def named_items(self) -> Array:
        settings = self.showable.settings
        named = _NONE if settings.items is None else parse_items(settings.items, self.store.n_items)
        if len(lacking := np.setdiff1d(named, self.ready, assume_unique=True)):
            raise InputError(f"item {lacking[0]} is not complete. Run the same capture again.")
        if len(named) > settings.max_items:
            raise InputError(f"{len(named):,} items are named. Raise --max-items to show them.")
        return named

    @cached_property
    def named_latents(self) -> Array:
        if (named := self.showable.settings.latents) is None:
            return _NONE
        if len(self.latents) != 1:
            raise InputError(
                f"--latents is for one autoencoder, and there are {len(self.latents)}. Give it "
                "with --saes, or choose its layer with --layers."
            )
        return parse_items(named, self.latents[0].n_latents, "latent")

    @cached_property
    def label(self) -> str | None:
        if (name := self.showable.settings.label) is not None:
            return column_name(self.store, name, "label")
        names = [x.label for x in self.scorers if isinstance(x, ProbeScores)]
        if (found := find_column(self.store.columns, *names, "label")) is None:
            return None
        kind = self.store.read_items(slice(0, 1), [found])[found].type
        return None if pa.types.is_nested(kind) else found  # such as a label for each token
