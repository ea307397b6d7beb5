"""A page's data: the chosen items, with their tokens, scores, layers and latents."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from tailrace.jobs.core.stats import Array
from tailrace.jobs.view.columns import ItemColumn, flags
from tailrace.jobs.view.examples import example_data
from tailrace.jobs.view.layers import LENS_BYTES, lens_data, site_data
from tailrace.jobs.view.selection import FLOPS_PER_BYTE, ItemSelection, first_of_each
from tailrace.jobs.view.sources import Sample, Sources
from tailrace.jobs.view.transcripts import Pieces, Transcript, row_places
from tailrace.store.segment import site_words

# Shares of the page's size. The rest is for the script, the tokens' texts, and errors of estimate.
ITEMS_SHARE, _EXAMPLES_SHARE, _LENS_SHARE = 0.6, 0.2, 0.08
_LENS_WORK = 2  # times the work that the page's size allows for encoding


class _Excerpt(NamedTuple):
    """An item's transcript as it is shown, and how many tokens it had."""

    shown: Transcript
    n_tokens: int


@dataclass(frozen=True)
class PageContents:
    """The data of a page of about `budget` bytes. Its items are in the store's order."""

    sources: Sources
    selection: ItemSelection
    sample: Sample | None  # None if the selection has every item and every token
    budget: float

    def data(self) -> dict[str, Any]:
        rows = self._rows
        shown = [each.shown for each in self._cuts]
        token_rows = np.concatenate([each.rows for each in shown])
        data = {
            "items": {
                "numbers": self._items,
                "starts": np.cumsum([0, *(len(each.ids) for each in shown)]),
                "lengths": np.array([each.n_tokens for each in self._cuts]),
                "headings": [each.headings for each in shown],
            },
            "tokens": {
                "pieces": self._pieces.of_sequences([each.ids for each in shown]),
                "positions": np.concatenate([each.positions for each in shown]),
                "rows": np.where(token_rows < 0, -1, rows.searchsorted(token_rows)),
            },
            "rows": rows,
            "columns": [each._asdict() for each in self._columns()],
            "signals": self._signals(),
            "sites": self._sites,
            "lens": self._lens(),
            "saes": list(map(self._sae, range(len(self.sources.latents)))),
            "labels": [self.sources.label, "condition"],
            "latent": next(iter(self.sources.named_latents), None),
            "whole": self.sample is None,
            "has_text": self.sources.model.speller is not None,
        }
        return data | {"pieces": list(self._pieces.numbers)}

    @property
    def n_cut(self) -> int:
        """How many items are shown only in part."""
        return sum(len(each.shown.ids) < each.n_tokens for each in self._cuts)

    @cached_property
    def _places(self) -> Array:
        """Where each of the page's items stands in the selection."""
        return self.selection.items.argsort()

    @cached_property
    def _items(self) -> Array:
        return np.asarray(self.selection.items[self._places])

    @cached_property
    def _pieces(self) -> Pieces:
        return Pieces(self.sources.model.speller)

    @cached_property
    def _all_rows(self) -> Array:
        """Those of the page's items, before any is cut."""
        return self.sources.showable.item_rows.rows(self._items)

    @cached_property
    def _row_scores(self) -> list[Array]:
        """Each signal's value at all of those rows."""
        scorers = self.sources.scorers
        return [x for scorer in scorers for x in scorer.of_rows(self._items, self._all_rows)]

    @cached_property
    def _cuts(self) -> list[_Excerpt]:
        rows, selection = self._all_rows, self.selection
        places, cuts = row_places(self.sources.store, rows), []
        stops = self.sources.showable.item_rows.counts[self._items].cumsum().tolist()
        for index, own in zip(self._places.tolist(), map(slice, [0, *stops], stops), strict=False):
            columns = {name: values[own] for name, values in places.items()}
            whole = selection.tokens.transcript(index, rows[own], columns)
            fits = len(whole.ids) <= (size := selection.sizes[index])
            focus = None if fits else self._focus(int(selection.items[index]), own, columns)
            cuts.append(
                _Excerpt(whole if focus is None else whole.around(focus, size), len(whole.ids))
            )
        return cuts

    def _focus(self, item: int, own: slice, places: dict[str, Array]) -> int:
        """The row of a long item to show: the one that it was chosen for, or else its last."""
        if self.sample and item in self.sample.peaks:
            return self.sample.peaks[item]
        rows = self._all_rows[own]
        scored = zip(self.sources.signals, self._row_scores, strict=True)
        if (scores := next((x for signal, x in scored if signal.locates), None)) is None:
            return int(rows[-1])
        # A context's first token has an outlier norm, and so a score that means nothing.
        is_first = places.get("context_position", places["position"]) == 0
        return int(rows[np.where(is_first, -np.inf, scores[own]).argmax()])

    @cached_property
    def _rows(self) -> Array:
        rows = np.concatenate([each.shown.rows for each in self._cuts])
        return np.sort(rows[rows >= 0])

    @cached_property
    def _sites(self) -> list[dict[str, Any]]:
        return site_data(self.sources.store, self.sources.showable.sites, self._rows)

    def _columns(self) -> list[ItemColumn]:
        places = self._places.tolist()
        own = [ItemColumn(x.name, [x.values[i] for i in places]) for x in self.selection.columns]
        own += [x for scorer in self.sources.scorers for x in scorer.columns(self._items)]
        if self.sample and len(self._items) < len(self.sources.ready):
            drawn = np.isin(self._items, self.sample.drawn(self._items))
            own.append(flags("in the random sample", drawn))
        return own

    def _signals(self) -> list[dict[str, Any]]:
        kept = self._all_rows.searchsorted(self._rows)
        return [
            signal._asdict()
            | {"items": None if signal.items is None else signal.items[self._items]}
            | {"rows": scores[kept], "histogram": signal.histogram()}
            for signal, scores in zip(self.sources.signals, self._row_scores, strict=True)
        ]

    def _lens(self) -> dict[str, Any] | None:
        """If not every row can have it, each item's last comes first, and then whole items."""
        lens, layers, rows = self.sources.model.lens, self.sources.model.lens_layers, self._rows
        if lens is None:
            return None
        item_rows, order = self.sources.showable.item_rows, self.sources.by_score(self._items)
        starts, stops = (rows.searchsorted(item_rows.starts[x]) for x in (order, order + 1))
        chosen = first_of_each(np.concatenate([stops - 1, *map(np.arange, starts, stops)]))
        if self.sources.showable.settings.lens != "all":
            by_size = _LENS_SHARE * self.budget / (LENS_BYTES * lens.top)
            by_work = _LENS_WORK * self.budget * FLOPS_PER_BYTE / lens.flops
            # The rows of a shared prefix are equal, and cost as one. Their norms show which.
            norms = self._sites[self.sources.showable.sites.index(layers[-1])]["norms"][chosen, 0]
            distinct = np.append(np.sort(np.unique(norms, return_index=True)[1]), len(chosen))
            most = distinct[min(len(distinct) - 1, int(by_work / len(layers)))]
            chosen = chosen[: max(1, min(most, int(by_size / len(layers))))]
        return lens_data(lens, layers, rows, np.sort(chosen), self._pieces)

    def _sae(self, index: int) -> dict[str, Any]:
        sources = self.sources.latents
        source, examples = sources[index], None
        code = source.read(self._rows)
        if self.sample:
            budget = _EXAMPLES_SHARE * self.budget / len(sources)
            searched = self.sample.searches[index]
            examples = example_data(self.sources.store, searched, code, self._pieces, budget)
        name = site_words(source.site)
        if source.stored and sum(each.site == source.site for each in sources) > 1:
            name += f" ({source.stored.sae[:6]})"
        return {
            "name": name,
            "n_latents": source.n_latents,
            "starts": code.indptr,
            "latents": code.indices,
            "values": code.data,
            "examples": examples,
        }
