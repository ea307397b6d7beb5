"""The store as users hold it: its vectors and tables, and what has been added to them since.

pyarrow and torch are imported where they are needed, so that `tailrace info` answers at once.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

from tailrace.jobs.core.map_settings import MapSettings
from tailrace.jobs.core.settings import public_method
from tailrace.store.errors import StoreError
from tailrace.store.io.location import Location
from tailrace.store.segment_list import SegmentList
from tailrace.store.summary import as_html, summarize

if TYPE_CHECKING:
    import pyarrow as pa

    from tailrace.jobs.core.mapping import Mapped
    from tailrace.store.faults import Fault


class Store(SegmentList):
    """An activation store: one capture's residuals, with its labels and its jobs' results."""

    @cached_property
    def items(self) -> pa.Table:
        """The table with a row for each input item, and the labels that were added since."""
        from tailrace.store.labels import labelled_items

        return labelled_items(self)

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
        token's logit. It is otherwise the summed log-probability of the choice's tokens.
        """
        import pyarrow.compute as pc

        if "answers" not in self.tokens.column_names:
            return None
        longest = pc.max(pc.list_value_length(pc.list_flatten(self.tokens["answers"]))).as_py()
        if longest is None:
            return None
        identity = self.identity
        ends_on_prompt = not (
            identity["format"] == "cloze" or identity["pool"] or identity["tokens"] == "assistant"
        )
        return "logit" if ends_on_prompt and longest == 1 else "log_probability"

    def scores(self) -> pa.Table:
        """The model's own score of each choice, in the columns item, scores and kind.

        `kind` is "logit" or "log_probability", as `score_kind` explains.
        """
        import pyarrow as pa

        from tailrace.store.results import RECORD, Results

        if not self.files.exists(f"results/scores/{RECORD}"):
            raise StoreError(
                f"{self.path} does not have the model's own answers.\n"
                "Capture its last layer, from questions with choices."
            )
        results = self.results("scores", Results(f"{self.path}/results/scores").settings)
        if len(results.parts()) < self.n_shards:
            raise StoreError(f"{self.path} lacks some scores. Run the same capture again.")
        scores = results.read(range(self.n_shards))
        if self.score_kind is None:
            return scores
        return scores.append_column("kind", pa.repeat(self.score_kind, len(scores)))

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
            if fault.derived and fault.check() not in (None, "missing"):
                self.files.remove(fault.file)

    def _repr_html_(self) -> str:
        return as_html(self)


def open_store(path: Location | Store) -> Store:
    """Open the store in a folder or at `s3://…`. Every job takes a path or a store through this."""
    return path if isinstance(path, Store) else Store(path)


open = open_store  # its public name
