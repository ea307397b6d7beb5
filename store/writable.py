"""Adding to a store: segments, sites, and the results of jobs.

pyarrow and torch are imported where they are needed, so that `tailrace info` answers at once.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, Unpack

from tailrace.kernels.hashing import digest
from tailrace.store import manifest
from tailrace.store.errors import StoreError
from tailrace.store.history import History, identity_differences, refusal, setting_differences
from tailrace.store.identity import Identity
from tailrace.store.io.files import open_files
from tailrace.store.io.location import Location
from tailrace.store.schema import ROOT, SEGMENTS, SiteKey
from tailrace.store.segment import Segment, SegmentContents, SegmentTables, describe_segment
from tailrace.store.segment_list import SegmentList
from tailrace.store.threads import ahead

if TYPE_CHECKING:
    from tailrace.store.results import Results
    from tailrace.store.row_results import RowResults, SegmentFolder


class WritableStore(SegmentList):
    """A store only grows: nothing that it has committed is changed by what is added."""

    @classmethod
    def exists(cls, path: Location) -> bool:
        """Whether a store has been begun at `path`."""
        return manifest.read_json(open_files(path), ROOT) is not None

    # Segments

    @classmethod
    def create(cls, path: Location, **contents: Unpack[SegmentContents]) -> Self:
        """Make a store, or reopen the one at `path` if its first segment has these contents.

        The first file decides whose store it is. Any later call adds the files that are missing,
        so a process may be killed here, or race another.
        """
        header = describe_segment(contents, 0)
        manifest.claim(open_files(path), ROOT, header.metadata(), "a store")
        store = cls(path)
        if differ := store.layout.differences(header.layout):
            raise refusal(
                store.path, differ, appendable=not setting_differences(store.layout, header.layout)
            )
        store.require_edits()
        store.part(0)._restore(contents)
        return store

    def add_segment(self, **contents: Unpack[SegmentContents]) -> Self:
        """Add rows after those that this object knows of, and return them as a part, to be filled.

        If another writer has put the same items there, that is the part. If it has put others,
        `OvertakenError` is raised, and the store must be opened again.
        """
        history = self._own_history()
        try:
            history.add(contents)
        finally:
            vars(self).clear()  # with all that was read from fewer segments
            self._hold([history])
        return self.part(-1)

    def require_identity(self, identity: Identity) -> None:
        """Refuse another model or other settings, as `add_segment` would."""
        if differ := identity_differences(self.identity, manifest.as_stored(identity)):
            raise refusal(self.path, differ)
        self.require_edits()

    def finish(self) -> None:
        """End the input with the items that it has, and record which segments are whole."""
        history = self._own_history()
        history.finish()
        if len(history.segments) > len(self.segments):  # another writer has gone on
            vars(self).clear()
            self._hold([history])

    @property
    def notes(self) -> list[dict[str, Any] | None]:
        """What the writer of each segment recorded of its input."""
        return [segment.note for segment in self.segments]

    def unchecked_parts(self) -> Iterator[Self]:
        """The segments after those that were last recorded to have every shard."""
        first = self._own_history().n_whole(self.sites)
        return map(self.part, range(first, len(self.segments)))

    def restore(self, **given: Unpack[SegmentTables]) -> None:
        """Write a segment's metadata, and the head and tables given, where missing or corrupt."""
        self._restore(given)

    def _restore(self, given: SegmentTables) -> None:
        segment = self._only_segment()
        self.files.sweep()
        segment.publish_nodes(segment.site_nodes(self.sites))
        segment.restore(given)

    def _own_history(self) -> History:
        if len(self.histories) != 1:
            raise StoreError(f"{self.path} is not one whole store. Open the one to add to.")
        return self.histories[0]

    def _only_segment(self) -> Segment:
        if len(self.segments) > 1:
            raise StoreError(f"{self.path} has several segments. Use each of store.parts().")
        return self.segments[0]

    # Sites

    def add_sites(self, shapes: Mapping[SiteKey, Sequence[int]]) -> None:
        """Give every segment an empty array for each site that it lacks, by the shape of a row."""
        shapes = {self._spelt(site): shape for site, shape in shapes.items()}
        for root in self.roots:
            root.record_shapes(shapes)
            first = Segment.first_of(root)
            first.publish_nodes(first.site_nodes(shapes))

    def add_layers(self, layers: Iterable[int]) -> None:
        """Make an empty array for each layer that has none."""
        self.add_sites(dict.fromkeys(layers, (self.d_model,)))

    # Results

    @property
    def origin(self) -> dict[str, Any]:
        """What results are tied to. Their units may be shards, so a shard's size counts."""
        sizes = [segment.layout.shard_rows for segment in self.segments]
        shards = sizes[0] if len(sizes) == 1 else digest(sizes)
        return {**self.identity, "fingerprint": self.fingerprint, "window_rows": shards}

    @property
    def results_folder(self) -> str:
        """Where results go by default: with the first segment."""
        return self.segments[0].results_folder

    def results_path(self, name: str, out: Location | None = None) -> Location:
        """Where results with this name go. A name that could leave results/ is refused."""
        if not re.fullmatch(r"\w[\w.=,+-]{0,199}", name):
            raise StoreError(f"{name!r} cannot name results: use letters, digits, - and _.")
        return f"{self.results_folder}/{name}" if out is None else out

    def result_names(self, out: Location | None = None) -> list[str]:
        """The folders in results/, or in `out`."""
        return sorted(open_files(out or self.results_folder).folders("", ()))

    def results(
        self, name: str, settings: Mapping[str, Any], *, out: Location | None = None
    ) -> Results:
        """The folder results/`name`, or the folder `out`, for a job over all of these rows."""
        from tailrace.store.results import Results

        return Results.create(self.results_path(name, out), settings, self.origin)

    def row_results(
        self,
        name: str,
        settings: Mapping[str, Any],
        *,
        unit_rows: int | None = None,
        out: Location | None = None,
    ) -> RowResults:
        """Results that each segment keeps for its own rows, so that they extend with the store.

        Args:
            name: The folder in each segment's results/.
            settings: All that decides the values. Results from others are refused.
            unit_rows: The rows that are committed together. By default a shard's.
            out: A folder to use in place of those in the store.
        """
        from tailrace.store.row_results import UNIT_ROWS, RowResults

        asked = {**settings, UNIT_ROWS: unit_rows} if unit_rows else settings
        first, *others = folders = self.segment_folders(name, out)
        begun = [first.begin(asked)]  # before the others, which may lie inside it
        begun += ahead(lambda folder: folder.begin(asked), others, self.files.threads)
        return RowResults(folders, begun, self.origin, ended=self.ended)

    def find_row_results(self, name: str, *, out: Location | None = None) -> RowResults | None:
        """What `row_results` has saved under this name, complete or not. It writes nothing."""
        from tailrace.store.row_results import UNIT_ROWS, RowResults, SegmentFolder

        folders = self.segment_folders(name, out)
        found = list(ahead(SegmentFolder.read_settings, folders, self.files.threads))
        keys = [None if own is None else digest({**own, UNIT_ROWS: None}) for own in found]
        if (first := next(filter(None, keys), None)) is None:
            return None
        alike = [own if key == first else None for own, key in zip(found, keys, strict=True)]
        return RowResults(folders, alike, self.origin, ended=self.ended)

    def segment_folders(self, name: str, out: Location | None) -> list[SegmentFolder]:
        """Each segment's place for results. In `out`, later segments' lie inside the first's."""
        from tailrace.store.row_results import SegmentFolder

        folders = []
        for part in self.parts():
            path = str(part.results_path(name, out))
            if out is not None and self.first_row + part.first_row:
                path += f"/{SEGMENTS}/{part.layout.name}"
            rows = range(part.first_row, part.first_row + part.n_rows)
            folders.append(SegmentFolder(path, part.origin, rows, part.first_item, part.shard_rows))
        return folders
