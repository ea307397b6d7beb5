"""The store as users hold it: its vectors and tables, and what has been added to them since.

pyarrow and torch are imported where they are needed, so that `tailrace info` answers at once.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, Self, Unpack

from tailrace.engine.errors import ModelError
from tailrace.engine.sites import Site, canonical, expand, in_order
from tailrace.jobs.core.map_settings import MapSettings
from tailrace.jobs.core.settings import public_method
from tailrace.store.errors import StoreError
from tailrace.store.history import identity_differences
from tailrace.store.io.location import Location
from tailrace.store.rows import Rows, select
from tailrace.store.summary import as_html, summarize
from tailrace.store.writable import WritableStore

if TYPE_CHECKING:
    import pyarrow as pa
    import xarray
    import zarr

    from tailrace.jobs.core.mapping import Mapped
    from tailrace.store.faults import Fault
    from tailrace.store.segment import SegmentContents


class Store(WritableStore):
    """An activation store: its activations and tables, with its labels and its jobs' results.

    `tailrace.open` and `tailrace.capture` give one. `path` says where it is, `n_items` and `n_rows`
    how many inputs and stored vectors it has, and `d_model` and `dtype` a layer's width and
    precision.
    """

    @classmethod
    def create(cls, path: Location, **contents: Unpack[SegmentContents]) -> Self:
        """Make or reopen a store, but not at a path that lists stores, which it would hide."""
        if _several(path) is not None and is_store(path):
            raise StoreError(f"{path} lists several stores. Give the one to add to.")
        return super().create(path, **contents)

    @property
    def sites(self) -> list[Site]:
        """The layers and other sites that have an array, in the order that the model has them."""
        return in_order(super().sites)

    def spell(self, sites: Site | Iterable[Site]) -> Site | list[Site]:
        """One site, or a list of them, as the store keys them. A pattern is those that it has."""
        spelt = super().spell(sites)
        if isinstance(spelt, list):
            return [site for each in spelt for site in self._matching(each)]
        return self._matching(spelt) if "*" in str(spelt) else spelt

    def _matching(self, pattern: Site) -> list[Site]:
        if "*" not in str(pattern):
            return [pattern]
        stored = self.sites
        found = [site for site in expand(pattern, self.provenance["depth"]) if site in stored]
        return found or [pattern]  # which reading it refuses, with the sites that there are

    def _spelt(self, site: Any) -> Site:
        try:
            return canonical(site)
        except ModelError as error:
            raise StoreError(str(error)) from None

    @cached_property
    def items(self) -> pa.Table:
        """The table with a row for each input item, and the labels that were added since."""
        return self.read_items()

    @property
    def columns(self) -> list[str]:
        """The names of the columns of `items`, without reading it."""
        from tailrace.store.labels import item_columns

        return item_columns(self)

    def read_items(self, items: Rows = None, columns: Sequence[str] | None = None) -> pa.Table:
        """Some of `self.items`, without loading the rest.

        Args:
            items: A slice, item numbers, or one boolean per item. By default all.
            columns: The names of the columns. By default all.
        """
        from tailrace.store.labels import labelled_items

        return labelled_items(self, select(items, self.n_items, "item"), columns)

    def add_labels(self, table: Any, *, on: str | None = None) -> list[str]:
        """Join new columns to the items, and return their names. Unlabelled items get nulls.

        Args:
            table: An Arrow table, a data frame, a dict of columns or a list of dicts.
            on: The column to join on, or "item" for an item's number in the store. It may be left
                out if it is "id", "item" or "prompt".
        """
        from tailrace.store.labels import add_labels

        vars(self).pop("items", None)
        return add_labels(self, table, on)

    @cached_property
    def score_kind(self) -> Literal["logit", "log_probability"] | None:
        """What `scores` holds, or None if the items have no choices.

        Where the last stored row is the prompt's and every choice is one token, a score is that
        token's logit, if the model's head is one that a store can hold. It is otherwise the summed
        log-probability of the choice's tokens.
        """
        import pyarrow.compute as pc

        if len(self.segments) > 1:  # a log-probability serves as a logit, but not the reverse
            kinds = {part.score_kind for part in self.parts()}
            return "logit" if "logit" in kinds else next(filter(None, kinds), None)
        if "answers" not in self.segments[0].table("tokens").column_names():
            return None
        answers = self.read_tokens(columns=["answers"])["answers"]
        longest = pc.max(pc.list_value_length(pc.list_flatten(answers))).as_py()
        if longest is None:
            return None
        identity = self.identity
        ends_on_prompt = identity["tokens"] in ("last", "all") and not (
            identity["format"] == "cloze" or identity["pool"]
        )
        holds_head = (self.layout.head or {}).get("norm") != "own"
        return "logit" if ends_on_prompt and holds_head and longest == 1 else "log_probability"

    def scores(self) -> pa.Table:
        """The model's own score of each choice, in the columns item, scores and kind.

        `kind` is "logit" or "log_probability", as `score_kind` explains.
        """
        import pyarrow as pa

        from tailrace.store.columns import NUMBER, shifted

        self.require_ended()
        tables = [shifted(part._own_scores(), NUMBER, part.first_item) for part in self.parts()]
        return pa.concat_tables(tables, promote_options="permissive")

    def _own_scores(self) -> pa.Table:
        """Those of a store of one segment."""
        import pyarrow as pa

        if (results := self.find_row_results("scores")) is None:
            raise StoreError(
                f"{self.path} does not have the model's own answers.\n"
                "Capture its last layer, from questions with choices."
            )
        if not results.complete:
            raise StoreError(f"{self.path} lacks some scores. Run the same capture again.")
        scores, kind = results.read(), self.score_kind
        return (
            scores if kind is None else scores.append_column("kind", pa.repeat(kind, len(scores)))
        )

    @public_method(MapSettings)
    def map(self, settings: MapSettings) -> Mapped:
        """Save `fn(rows, x)` for each batch of `self.batches(layers, size, rows=rows)`.

        The same call resumes, and is refused if `fn` or a value that it uses has changed; with
        `version`, only if that has.
        """
        from tailrace.jobs.core.mapping import map_store

        return map_store(self, settings)

    def mapped(self, name: str, *, out: Location | None = None) -> Mapped:
        """The finished results of an earlier `map`, without its function.

        Args:
            name: The name that `map` was given.
            out: The folder that `map` was given, if any.
        """
        from tailrace.jobs.core.mapping import open_mapped

        return open_mapped(self, name, out)

    def to_zarr(self) -> zarr.Group:
        """A read-only Zarr group with an array for each site, over all segments.

        Layer 12 is the array "12". Values are read and checked when they are indexed, and bfloat16
        is given as float32. The arrays item, position and token say what each row is.
        """
        from tailrace.store.export import as_zarr

        return as_zarr(self)

    def to_xarray(self) -> xarray.Dataset:
        """`to_zarr` as a lazy Dataset: a variable for each site, along the dimension `row`."""
        import xarray

        chunks = self.to_zarr().store
        dataset: xarray.Dataset = xarray.open_zarr(chunks, consolidated=False, chunks=None)
        return dataset[list(map(str, self.sites))] if self.sites else dataset

    def info(self) -> dict[str, Any]:
        """What the store holds, from its listings alone."""
        return summarize(self)

    def verify(self, progress: Callable[[int, int], object] | None = None) -> list[Fault]:
        """Read every byte, and list the files that are missing or corrupt.

        Args:
            progress: It is called with the number of files done, and the number in all.
        """
        from tailrace.store.faults import find_faults

        return list(find_faults(self, progress))

    def discard(self, faults: Iterable[Fault]) -> None:
        """Delete those files that are still corrupt and that a job can compute again."""
        for fault in faults:
            fault.discard()

    def _repr_html_(self) -> str:
        return as_html(self)


def open_store(path: Location | Store | Sequence[Location | Store]) -> Store:
    """Open the store in a folder or a bucket. Every job takes a path or a store through this.

    A list of stores, or their paths with commas between them, is read as one store.
    """
    if isinstance(path, Store):
        return path
    paths = _several(path)
    if paths is None:
        return Store(path)  # type: ignore[arg-type]
    if not (stores := [open_store(each) for each in paths]):
        raise StoreError("the list of stores is empty.")
    _require_alike(stores)
    histories = [history for store in stores for history in store.histories]
    return stores[0] if len(stores) == 1 else Store._of(histories)


def is_store(source: object) -> bool:
    """Whether `source` is a store, the path of one, or several of those."""
    if isinstance(source, Store):
        return True
    if (paths := _several(source)) is not None:
        return bool(paths) and all(map(is_store, paths))
    return isinstance(source, str | os.PathLike) and Store.exists(source)


def _several(source: Any) -> Sequence[Any] | None:
    """The stores that `source` lists, or None if it names one."""
    if isinstance(source, list | tuple):
        return source
    if not (isinstance(source, str) and "," in source):
        return None
    paths = source.split(",")
    # A folder's own name may have a comma, but then what comes before it is no store.
    is_one = "://" not in source.partition(",")[2] and Store.exists(source)
    return paths if all(paths) and not is_one and Store.exists(paths[0]) else None


def _require_alike(stores: Sequence[Store]) -> None:
    """Refuse stores of other models or settings, and a store whose rows would count twice."""
    from tailrace.jobs.core.fingerprints import fingerprints_as_recorded

    first = stores[0]
    seen: dict[str, str] = {}  # the store that has each segment, by its fingerprint
    for store in stores:
        if len(stores) > 1 and not store.histories:
            raise StoreError(f"a part of {store.path} cannot be read as one with other stores.")
        identity = {**store.identity, **fingerprints_as_recorded(store, first)}
        shapes = ({"d_model": each.d_model, "dtype": each.dtype} for each in (first, store))
        if differ := identity_differences(first.identity, identity) or identity_differences(
            *shapes
        ):
            raise StoreError(
                f"{store.path} cannot be read as one with {first.path}. These differ: "
                f"{'; '.join(differ)}.\nCapture both with one model and the same settings."
            )
        for member in store.members():
            own = {segment.layout.fingerprint for segment in member.segments}
            if shared := own & seen.keys():
                raise StoreError(
                    f"{member.path} has items of {seen[min(shared)]}, so they would count twice. "
                    "Leave one out."
                )
            seen |= dict.fromkeys(own, member.path)


open = open_store  # its public name
