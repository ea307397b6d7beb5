"""How a store grew: the log of its segments, and the one way to add to it.

A segment's tables are written first, in a folder that is named for its contents. It becomes part of
the store by an entry in the log, and only then gets shards. So a kill leaves either a folder that
nothing reads, or a segment that its own token ids can finish.
"""

from collections.abc import Mapping
from typing import Any, Self

from tailrace.kernels.hashing import digest
from tailrace.store import manifest
from tailrace.store.errors import OvertakenError, StoreError
from tailrace.store.io.location import Location
from tailrace.store.log import Entry, Log
from tailrace.store.root import Root
from tailrace.store.schema import SEGMENTS, SegmentLayout, SiteKey
from tailrace.store.segment import Segment, SegmentContents, describe_segment


class History:
    """The segments that a store had when it was opened, and those added through this object."""

    def __init__(self, path: Location, n_entries: int | None = None) -> None:
        """`n_entries` opens the store as it was when its log had that many."""
        self.root = root = Root(path)
        self._folders = set(root.files.folders(SEGMENTS, ()))
        self._read_log(n_entries)
        if n_entries is None and self._unlisted():
            self._read_log(None)  # a writer may have been adding it
            if unlisted := self._unlisted():
                raise StoreError(
                    f"{root.path}/{self.log.key(len(self.log.entries) + 1)} is missing: it lists "
                    f"{unlisted}.\nRestore it from a copy. Or delete that folder, to give it up."
                )

    def __reduce__(self) -> tuple[type[Self], tuple[str, int]]:
        return type(self), (self.root.path, len(self.log.entries))

    @property
    def ended(self) -> bool:
        """Whether the last input has no more items to come."""
        entries = self.log.entries
        return self.segments[-1].ended or bool(entries and "layout" not in entries[-1])

    @property
    def finished(self) -> bool:
        """Whether `finish` was the last to add to the log."""
        return bool(self.log.entries) and "layout" not in self.log.entries[-1]

    def has_folder(self, segment: Segment) -> bool:
        """Whether a segment's folder was listed. A web server lists none, and is taken on trust."""
        is_served = self.root.path.startswith(("http://", "https://"))
        return is_served or not segment.number or segment.layout.name in self._folders

    def n_whole(self, sites: list[SiteKey]) -> int:
        """How many of the first segments were last recorded to have every shard at these sites."""
        last = self.log.entries[-1]["whole"] if self.log.entries else None
        return int(last["segments"]) if last and last["sites"] == _digest_of(sites) else 0

    def add(self, contents: SegmentContents) -> Segment:
        """Claim the next number, or take the segment that has it if that has these items."""
        root, number = self.root, len(self.segments)
        header = describe_segment(contents, number)
        layout = header.layout
        if differ := setting_differences(root.header.layout, layout):
            raise refusal(root.path, differ)
        draft = self._segment(layout, header.input)
        draft.publish_nodes({layout.key: header.metadata()})
        draft.restore(contents)
        entry = {"layout": layout.stored(), "input": header.input, "whole": self._find_whole()}
        while len(self.segments) == number:  # an entry of a rival's `finish` adds no segment
            was_open = not self.ended
            self._append(entry)
            if was_open and len(self.segments) == number:
                raise OvertakenError(f"another writer has ended the input of {root.path}.")
        if self.segments[-1].layout.differences(layout):
            raise OvertakenError(
                f"another writer has added other items to {root.path}.\n"
                "Run the same command again once it has finished."
            )
        self._folders.add(self.segments[-1].layout.name)
        return self.segments[-1]

    def finish(self) -> None:
        """End the input, and record which segments are whole. A rival's later entry stands."""
        sites = self.root.sites
        if self.ended and len(self.segments) == 1 and sites:
            return  # one listing a site says as much
        whole = self._find_whole()
        if not self.finished or whole != self.log.entries[-1]["whole"]:
            self._append({"whole": whole})

    def _find_whole(self) -> dict[str, Any]:
        sites = self.root.sites
        count = self.n_whole(sites)
        while count < len(self.segments) and not any(map(self.segments[count].unfinished, sites)):
            count += 1
        return {"segments": count, "sites": _digest_of(sites)}

    def _read_log(self, n_entries: int | None) -> None:
        self.log = Log(self.root.files, "log", self.root.header.layout.checksum)
        if n_entries is not None:
            if len(self.log.entries) < n_entries:
                raise StoreError(f"{self.root.path} has lost segments since it was opened.")
            del self.log.entries[n_entries:]
        self.segments = [Segment.first_of(self.root)]
        for entry in self.log.entries:
            self._take(entry)

    def _append(self, entry: Entry) -> None:
        self.log.append(entry)
        self._take(self.log.entries[-1])

    def _take(self, entry: Entry) -> None:
        if "layout" in entry:
            layout = SegmentLayout.from_stored(entry["layout"])
            self.segments.append(self._segment(layout, entry["input"]))

    def _segment(self, layout: SegmentLayout, record: Any) -> Segment:
        last = self.segments[-1]
        first_item = last.first_item + last.layout.n_items
        return Segment(root=self.root, layout=layout, input=record, first_item=first_item)

    def _unlisted(self) -> str | None:
        """A folder past the log's end that has been written to, and so was once in the log."""
        for name in sorted(self._folders):
            number, folder = name.partition("-")[0], f"{SEGMENTS}/{name}"
            if number.isdecimal() and int(number) >= len(self.segments):
                files = self.root.files
                written = files.exists(f"{folder}/activations.zarr/resid/zarr.json")
                if written or files.names(f"{folder}/results"):
                    return folder
        return None


def setting_differences(stored: SegmentLayout, asked: SegmentLayout) -> list[str]:
    """Why two segments cannot be in one store, in words."""
    shapes = ({"d_model": side.d_model, "dtype": side.dtype} for side in (stored, asked))
    return identity_differences(stored.identity, asked.identity) or manifest.differences(*shapes)


def identity_differences(stored: Mapping[str, Any], asked: Mapping[str, Any]) -> list[str]:
    """All that differs but the token ids, which are each segment's own."""
    return manifest.differences({**stored, "token_ids": None}, {**asked, "token_ids": None})


def refusal(path: str, differ: list[str], *, appendable: bool = False) -> StoreError:
    """`appendable` says that only the items differ."""
    advice = "Use the settings that it was made with, or a new path."
    if appendable:
        advice += " To add these items to it, pass append=True (--append)."
    return StoreError(f"{path} holds another capture. These differ: {'; '.join(differ)}.\n{advice}")


def _digest_of(sites: list[SiteKey]) -> str:
    return digest(sorted(map(str, sites)))
