"""`view`: one offline page of a store's items, tokens, layers and latents."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.settings import public
from tailrace.jobs.core.stats import Array
from tailrace.jobs.core.store import Store, open_store
from tailrace.jobs.pages.page import MARK, in_notebook, render_view
from tailrace.jobs.view.contents import ITEMS_SHARE, PageContents
from tailrace.jobs.view.selection import ItemSelection, n_shown, select
from tailrace.jobs.view.settings import ViewSettings
from tailrace.jobs.view.shown import Showable
from tailrace.jobs.view.sources import Sources
from tailrace.store.io.files import human_bytes, write_whole
from tailrace.store.io.location import Location
from tailrace.store.segment import site_words

_SCRIPTS = ["store-data", "store-list", "store-item", "store-token", "store"]
_ATTEMPTS = 4  # at a page that is within its size, which is known only once it is made


@dataclass(frozen=True, repr=False, eq=False)
class StoreView:
    """The page of a store. A notebook shows it, and `save` writes it."""

    html: str  # the whole page
    items: Array  # the numbers of the items that it holds
    notes: list[str]  # what it leaves out, as it says itself
    path: str | None = None  # where it was written

    def save(self, path: Location) -> None:
        """Write the page to an .html file. Only an earlier page of `view` is replaced."""
        write_whole(_page_file(path), self.html.encode())

    def report(self) -> dict[str, Any]:
        """What the command prints."""
        size = human_bytes(len(self.html.encode()))
        return {"path": self.path, "items": len(self.items), "size": size, "notes": self.notes}

    def __repr__(self) -> str:
        where = "" if self.path is None else f" at {self.path}"
        return "\n".join([f"<A page of {len(self.items):,} items{where}>", *self.notes])

    def _repr_html_(self) -> str:
        return in_notebook(self.html, 680)


@public(ViewSettings)
def view(settings: ViewSettings) -> StoreView:
    """Make one offline page on which to rank, filter, search and read a store's items.

    An item's tokens are coloured by a probe's score, a latent or a norm. A token shows its layers
    and its strongest latents, and a latent its top examples. Of a large store the page holds the
    top items and a random sample. No model is loaded, and nothing is written to the store.
    """
    path = None if settings.out is None else _page_file(settings.out)
    sources = Sources(Showable(open_store(settings.store), settings))
    sources.check()
    limit = budget = settings.megabytes * 1e6
    for _ in range(_ATTEMPTS):
        page = _make_page(sources, budget)
        if (size := len(page.html.encode())) < limit:
            break
        budget *= 0.85 * limit / size
    else:
        raise InputError(
            f"the least of this store that can be shown takes {human_bytes(size)}. Raise "
            "--megabytes, or show fewer --layers."
        )
    if len(left := np.setdiff1d(sources.named_items, page.items)):
        raise InputError(f"{len(left):,} of the named items do not fit. Raise --megabytes.")
    if path is None:
        return page
    page.save(path)
    return replace(page, path=str(path))


def _make_page(sources: Sources, budget: float) -> StoreView:
    store, ready, counts = sources.store, sources.ready, sources.showable.item_rows.counts

    def fitting(order: Array, share: float) -> ItemSelection:
        cost, with_text = sources.row_cost, sources.model.speller is None
        return select(store, order, counts[order], cost, share * budget, with_text=with_text)

    # A page of the whole store needs no room for examples from elsewhere.
    whole = fitting(ready, 0.8) if len(ready) <= sources.showable.settings.max_items else None
    if whole and whole.is_whole:
        contents = PageContents(sources, whole, None, budget)
    else:
        sample = sources.sample
        contents = PageContents(sources, fitting(sample.order, ITEMS_SHARE), sample, budget)
    data = contents.data()
    notes = [
        *_notes(contents),
        *_fit_notes(sources),
        *_lens_notes(data["lens"]),
        *sources.model.notes,
    ]
    given = sources.showable.settings.store
    title = str(given) if isinstance(given, str | Path) else store.path
    data |= {"title": title, "facts": _facts(store), "notes": notes}
    html = render_view("store", f"{title} · Tailrace", data, _SCRIPTS)
    return StoreView(html, np.sort(contents.selection.items), notes)


def _facts(store: Store) -> list[str]:
    """What the page's heading says of the store."""
    provenance, identity = store.provenance, store.identity
    adapter = [f"adapter {provenance['adapter']}"] if provenance.get("adapter") else []
    kept = f"tokens: {identity['tokens']}" + (", their mean" if identity.get("pool") else "")
    edited = ["edited"] if identity.get("edits") else []
    sizes = [f"{store.n_items:,} items", f"{store.n_rows:,} rows"]
    return [provenance["model"], *adapter, *sizes, kept, *edited]


def _notes(contents: PageContents) -> list[str]:
    sources, sample, shown = contents.sources, contents.sample, contents.selection.items
    store, n_ready, notes = sources.store, len(sources.ready), []
    if n_ready < store.n_items or not store.ended:
        notes.append(f"The store is unfinished: {n_ready:,} items are complete so far.")
    if sample is None:
        return notes
    if len(shown) < n_ready:
        counts = ((n_shown(ranking, shown), ranking.reason) for ranking in sample.rankings)
        parts = [f"{count:,} {reason}" for count, reason in counts if count]
        has_top = len(sample.rankings) > 1 + (sources.label is not None)
        kind = "the top and a random sample" if has_top else "a random sample"
        if len(sample.rankings) > 1:
            kind += f": {'; '.join(parts)}. An item may count in several"
        notes.append(f"This page has {len(shown):,} of the {n_ready:,} items, {kind}.")
    if contents.n_cut:
        notes.append(f"{contents.n_cut:,} long items are shown in part. --megabytes makes room.")
    n_rows = sources.showable.item_rows.counts[sources.ready].sum()
    searches = zip(sources.latents, sample.searches, strict=True)
    if partial := [(source.site, each.n_rows) for source, each in searches if each.n_rows < n_rows]:
        listed = ", ".join(f"{searched:,} at {site_words(site)}" for site, searched in partial)
        notes.append(
            f"Latents' top examples are from a random sample of the {n_rows:,} rows ({listed}). "
            "After `tailrace sae encode` they are from all."
        )
    return notes


def _fit_notes(sources: Sources) -> list[str]:
    poor = [site_words(x.site) for x in sources.latents if x.fits_poorly(sources.ready)]
    note = (
        f"At {', '.join(poor)} the latents explain little of how these rows differ. Check that "
        "the autoencoders are of this model, and of tokens like these."
    )
    return [note] if poor else []


def _lens_notes(lens: dict[str, Any] | None) -> list[str]:
    if lens is None or (n := np.count_nonzero(lens["slots"] >= 0)) == len(lens["slots"]):
        return []
    return [
        f"{n:,} of the {len(lens['slots']):,} stored tokens here have the lens, beginning with "
        "each item's last. --lens all gives it to all."
    ]


def _page_file(out: Location) -> Path:
    """The file to write. One that holds anything but a page of ours is refused."""
    if "://" in str(out):
        raise InputError("a page is written to a local file. Copy it elsewhere from there.")
    path = Path(out).expanduser().resolve()
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise InputError(f"{out} is not an .html file. Name one, such as page.html.")
    if path.exists():
        with path.open("rb") as file:
            if (beginning := file.read(256)) and MARK.encode() not in beginning:
                raise InputError(
                    f"{out} exists, and is not a page of `view`. Name another file, or delete it."
                )
    return path
