"""Segments read and filled as one store, with one numbering of their rows, items and shards.

pyarrow and torch are imported where they are needed, so that `tailrace info` answers at once.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from tailrace.kernels.hashing import digest, short_digest
from tailrace.store.errors import StoreError
from tailrace.store.history import History
from tailrace.store.identity import Identity, Provenance, StoredEdit
from tailrace.store.io.location import Location
from tailrace.store.root import Root
from tailrace.store.rows import Rows, Selection, select, starts_of
from tailrace.store.schema import ROOT, SiteKey
from tailrace.store.segment import Segment, site_words
from tailrace.store.threads import ahead
from tailrace.store.zarr.joined import JoinedArray

if TYPE_CHECKING:
    import pyarrow as pa
    from torch import Tensor

    from tailrace.kernels.head import Head
    from tailrace.store.joined_table import JoinedTable
    from tailrace.store.zarr.batches import Batches


class Starts(NamedTuple):
    """Where each segment begins, and then where the last one ends."""

    rows: NDArray[np.int64]
    items: NDArray[np.int64]
    shards: NDArray[np.int64]


class SegmentList:
    """One store, several stores read as one, or some of a store's segments.

    Each segment's rows are cut into shards, and each site has a file for each shard.
    """

    def __init__(self, path: Location) -> None:
        """Open the store in a folder or a bucket. Opening never writes."""
        self._hold([History(path)])

    def _hold(
        self,
        histories: Sequence[History],
        segments: Sequence[Segment] | None = None,
        first_row: int = 0,
        first_item: int = 0,
    ) -> None:
        """Become the whole of some stores or, with no histories, just `segments`."""
        self.histories = histories
        self.segments = segments or [each for history in histories for each in history.segments]
        self.first_row, self.first_item = first_row, first_item  # in what this is a part of
        self.roots: list[Root] = list(dict.fromkeys(segment.root for segment in self.segments))
        self.files, self.path = self.roots[0].files, ",".join(root.path for root in self.roots)
        self.layout = layout = self.segments[0].layout  # the first segment's
        self.d_model, self.dtype = layout.d_model, layout.dtype
        self.shard_rows, self.compression = layout.shard_rows, layout.compression
        layouts = [segment.layout for segment in self.segments]
        self.starts = Starts(
            rows=starts_of(each.n_rows for each in layouts),
            items=starts_of(each.n_items for each in layouts),
            shards=starts_of(each.n_shards for each in layouts),
        )
        self.n_rows, self.n_items, self.n_shards = (int(starts[-1]) for starts in self.starts)
        self._arrays: dict[SiteKey, JoinedArray] = {}
        self._tables: dict[str, JoinedTable] = {}
        self._seen_sites: list[SiteKey] = []

    @classmethod
    def _of(cls, *held: Any) -> Self:
        """From the arguments of `_hold`."""
        store = cls.__new__(cls)
        store._hold(*held)
        return store

    def __reduce__(self) -> tuple[Any, tuple[Any, ...]]:
        if self.histories:  # so a worker has the same rows, even if the store has grown since
            return self._of, (self.histories,)
        return self._of, ([], self.segments, self.first_row, self.first_item)

    def __repr__(self) -> str:
        shape = f"{self.n_rows:,} rows × {self.d_model}, {self.dtype}"
        sites = self.sites
        held = "layers" if all(isinstance(site, int) for site in sites) else "sites"
        return f"<{type(self).__name__} {self.path!r}: {shape}, {held} {sites}>"

    # Its parts

    def part(self, index: int | slice) -> Self:
        """A segment, or a run of them, as a store of its own, whose rows and items count from 0.

        `first_row` and `first_item` say where it begins in this one.
        """
        numbers = range(len(self.segments))[index]
        run = numbers if isinstance(numbers, range) else range(numbers, numbers + 1)
        first_row, first_item = int(self.starts.rows[run[0]]), int(self.starts.items[run[0]])
        return self._of([], self.segments[run.start : run.stop], first_row, first_item)

    def parts(self) -> Iterator[Self]:
        """Each segment as a store of its own. The tables that one reads are freed with it."""
        return map(self.part, range(len(self.segments)))

    def members(self) -> list[Self]:
        """Each of the stores that are read as one, as a part."""
        firsts = [i for i, segment in enumerate(self.segments) if not (i and segment.number)]
        stops = [*firsts[1:], len(self.segments)]
        return [self.part(slice(*ends)) for ends in zip(firsts, stops, strict=True)]

    @property
    def ended(self) -> bool:
        """Whether its input has no more items to come. Until then it is not complete."""
        return all(history.ended for history in self.histories)

    def require_ended(self) -> None:
        """Refuse to take the rows so far for the whole store."""
        if unended := [history.root.path for history in self.histories if not history.ended]:
            raise StoreError(
                f"{unended[0]} is not complete: its input has not been read to the end.\n"
                "Run the same capture again to finish it."
            )

    # How it was made

    @cached_property
    def identity(self) -> Identity:
        """Everything that decides the stored values."""
        if len(self.segments) == 1:
            return self.layout.identity
        each = [segment.layout.identity.get("token_ids") for segment in self.segments]
        return {**self.layout.identity, "token_ids": short_digest(each)}

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the identity and the items, which changes with each segment that is added."""
        each = [segment.layout.fingerprint for segment in self.segments]
        return each[0] if len(each) == 1 else digest(each)

    @cached_property
    def provenance(self) -> Provenance:
        """Where the model, and the first segment's data, came from."""
        return self.segments[0].read_provenance()

    @property
    def edits(self) -> list[StoredEdit]:
        """The edits under which it was captured. The identity holds their checksum."""
        self.require_edits()
        return self.provenance.get("edits", [])

    def require_edits(self) -> None:
        """Refuse a store whose record of its edits is damaged."""
        if self.edits_problem():
            raise StoreError(
                f"the edits in {self.files.path}/{ROOT} are not those that it was captured with.\n"
                "Restore that file from a copy, or capture again at a new path."
            )

    def edits_problem(self) -> str | None:
        """As a file's problem: "damaged" if the edits differ from their checksum."""
        edits = self.provenance.get("edits")
        checksum = short_digest(edits) if edits else None
        return None if checksum == self.identity.get("edits") else "damaged"

    # Tables

    def table(self, name: str) -> JoinedTable:
        """The table items, tokens or rows, as it was captured."""
        from tailrace.store.joined_table import JoinedTable

        if name not in self._tables:
            first_items = self.starts.items.tolist() if name == "rows" else None
            self._tables[name] = JoinedTable([s.table(name) for s in self.segments], first_items)
        return self._tables[name]

    @cached_property
    def captured_columns(self) -> list[str]:
        """The columns that any segment's items were captured with."""
        return list(dict.fromkeys(name for segment in self.segments for name in segment.columns))

    @cached_property
    def tokens(self) -> pa.Table:
        """The table of each item's token ids. `read_tokens` reads a part of a large one."""
        return self.table("tokens").read()

    @cached_property
    def rows(self) -> pa.Table:
        """The table with a row for each stored vector. `read_rows` reads a part of a large one."""
        return self.table("rows").read()

    def read_rows(self, rows: Rows = None, columns: Sequence[str] | None = None) -> pa.Table:
        """Some of `self.rows`, without loading the rest."""
        return self.table("rows").take(select(rows, self.n_rows), columns)

    def read_tokens(self, items: Rows = None, columns: Sequence[str] | None = None) -> pa.Table:
        """Some of `self.tokens`, without loading the rest."""
        return self.table("tokens").take(select(items, self.n_items, "item"), columns)

    @cached_property
    def head(self) -> Head | None:
        """The final norm, and the unembedding's rows for the choices' first tokens."""
        from tailrace.store.heads import joined_head

        return joined_head(self.segments)

    # Activations

    @property
    def layers(self) -> list[int]:
        """The layers that have an array, complete or not."""
        return sorted(set.intersection(*(set(root.layers) for root in self.roots)))

    @property
    def sites(self) -> list[SiteKey]:
        """The layers and other sites that have an array, complete or not."""
        first, *others = (root.sites for root in self.roots)
        return [site for site in first if all(site in sites for sites in others)]

    def shape(self, site: SiteKey) -> tuple[int, ...]:
        """The shape of one row at a site."""
        return self.array(site).shape[1:]

    def array(self, site: SiteKey) -> JoinedArray:
        """The Zarr arrays of a site that the store has."""
        site = self._spelt(site)
        if site not in self._arrays:
            self._require_site(site)
            self._arrays[site] = JoinedArray([segment.array(site) for segment in self.segments])
        return self._arrays[site]

    def shard_range(self, index: int) -> range:
        """The rows that a shard holds, at every site."""
        number, own = self._place(index)
        size = self.segments[number].layout.shard_rows
        return range(*self.starts.rows[number : number + 2].tolist())[own * size :][:size]

    def pending(self, sites: Iterable[SiteKey] | None = None) -> dict[int, list[SiteKey]]:
        """For each shard's number, the sites whose file is absent or is not of its full length."""
        asked = self.sites if sites is None else list(dict.fromkeys(map(self._spelt, sites)))
        asked.sort(key=lambda site: math.inf if isinstance(site, str) else site)
        pairs = [(number, site) for number in range(len(self.segments)) for site in asked]
        threads = self.files.threads if "://" in self.path else 1  # a disk answers at once
        found = ahead(lambda pair: self.segments[pair[0]].unfinished(pair[1]), pairs, threads)
        pending = defaultdict(list)
        for (number, site), shards in zip(pairs, found, strict=True):
            for shard in shards:
                pending[int(self.starts.shards[number]) + shard].append(site)
        return dict(sorted(pending.items()))

    def write(self, shard: int, activations: Mapping[SiteKey, Tensor]) -> None:
        """Commit a shard's rows [rows, *shape] at some sites. A valid shard there is kept."""
        number, own = self._place(shard)
        for site in activations:
            self._require_site(site)
        first_row = self.first_row + int(self.starts.rows[number])
        self.segments[number].write(own, activations, first_row)

    def read(self, layer: SiteKey, rows: Rows = None) -> Tensor:
        """A layer's or another site's values [rows, *shape], as stored.

        `rows` is a slice, row numbers or one boolean per row.
        """
        return self.array(layer).read(self._select(rows))

    def batches(
        self,
        layers: SiteKey | Iterable[SiteKey],
        size: int,
        *,
        seed: int | None = None,
        rows: Rows = None,
        buffer_bytes: int = 256 << 20,
        cache: bool | None = None,
    ) -> Batches:
        """Row numbers and values, each row once: [size, *shape], or [sites, size, *shape].

        The result can be iterated again, or given to a DataLoader with `batch_size=None`.

        Args:
            layers: A layer's number or another site, or a list or a pattern of sites of one shape.
            size: The rows in a batch. Only the last batch is shorter.
            seed: Shuffle the rows. The same seed gives the same order.
            rows: A slice, row numbers, or one boolean per row. By default all.
            buffer_bytes: The size of each of the two buffers through which rows are shuffled.
            cache: Whether to read through the page cache. By default only a pass that takes under
                a quarter of memory does.
        """
        from tailrace.store.zarr.batches import Batches

        chosen = self.spell(layers)
        sites = chosen if isinstance(chosen, list) else [chosen]
        if not sites:
            raise StoreError("batches needs at least one layer or other site.")
        if not (isinstance(buffer_bytes, Real) and 0 <= buffer_bytes < math.inf):
            raise StoreError(f"buffer_bytes is {buffer_bytes!r}; use a number of bytes.")
        if unlike := [site for site in sites if self.shape(site) != self.shape(sites[0])]:
            shapes = (f"{site_words(s)} is {list(self.shape(s))}" for s in (sites[0], unlike[0]))
            raise StoreError(
                f"sites are stacked in a batch, but a row of {' and one of '.join(shapes)}.\n"
                "Read each shape by itself, or use store.read(site, rows) for the others."
            )
        return Batches(
            [self.array(site) for site in sites],
            size,
            stacked=isinstance(chosen, list),
            seed=seed,
            rows=self._select(rows),
            buffer_bytes=int(buffer_bytes),
            cache=cache,
        )

    def spell(self, sites: SiteKey | Iterable[SiteKey]) -> SiteKey | list[SiteKey]:
        """One site, or a list of them, as the store keys them."""
        plain = sites.tolist() if hasattr(sites, "tolist") else sites
        if isinstance(plain, str) or not isinstance(plain, Iterable):
            return self._spelt(plain)
        return list(map(self._spelt, plain))

    def _spelt(self, site: Any) -> SiteKey:
        """A site's key. What knows a site's other spellings overrides this."""
        return int(site) if isinstance(site, Integral) else site

    def _select(self, rows: Rows) -> Selection:
        if rows is None:
            self.require_ended()
        return select(rows, self.n_rows)

    def _place(self, shard: int) -> tuple[int, int]:
        """A shard's segment, and its number there."""
        if not 0 <= shard < self.n_shards:
            raise StoreError(f"there is no shard {shard}: they are 0 to {self.n_shards - 1}.")
        number = int(np.searchsorted(self.starts.shards, shard, side="right")) - 1
        return number, shard - int(self.starts.shards[number])

    def _require_site(self, site: SiteKey) -> None:
        if site not in self._seen_sites:  # list them again: another process may have added it
            self._seen_sites = self.sites
        if site in self._seen_sites:
            return
        known = ", ".join(map(str, self._seen_sites)) or "none"
        if isinstance(site, str):
            what, advice = "site", "The same capture with other --sites adds them."
        elif isinstance(site, int) and site >= 0:
            what, advice = "layer", "The same capture with other --layers adds them."
        else:
            what, advice = "layer", "Give one of those numbers: the last is store.layers[-1]."
        raise StoreError(f"{self.path} has no {what} {site!r}; it has {known}.\n{advice}")
