"""What a job computed: Parquet parts, one per unit, tied to its settings and its store."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, Self

import pyarrow as pa

from tailrace.kernels.hashing import digest
from tailrace.store import manifest
from tailrace.store.errors import StoreError
from tailrace.store.io.files import open_files
from tailrace.store.io.interface import Numbered
from tailrace.store.io.location import Location
from tailrace.store.tables import TableFile
from tailrace.store.threads import ahead

FORMAT_VERSION = 1  # of a folder of results, which the segments have not changed
RECORD = "_settings.json"  # Parquet readers given the folder skip names that begin with _
_PART_NAMES = Numbered("{:08}.parquet")


class Results:
    """A folder of results. Its settings are part of each part's checksum."""

    def __init__(self, path: Location) -> None:
        self._files = open_files(path)
        self.path = self._files.path
        record = manifest.read_json(self._files, RECORD)
        if record is None:
            raise StoreError(f"there are no results at {self.path}.")
        manifest.check_version(self._files, RECORD, record)
        if not {"settings", "store"} <= record.keys():
            raise manifest.damaged(self._files, RECORD)
        self.settings: dict[str, Any] = record["settings"]
        self.store: dict[str, Any] = record["store"]  # what identifies the store that was read
        self.by_shard = bool(record.get("by_shard"))
        self._checksum = digest(record)

    def __reduce__(self) -> tuple[type[Self], tuple[str]]:
        return type(self), (self.path,)  # so a worker that cannot see the path says so at once

    @classmethod
    def create(
        cls,
        path: Location,
        settings: Mapping[str, Any],
        store: Mapping[str, Any],
        *,
        free: Iterable[str] = (),
        by_shard: bool = False,
    ) -> Self:
        """Begin results at `path`, or reopen those there if their settings and store are these.

        Settings that are named in `free` stay as they were begun, and are not compared.
        `by_shard` records that there must be a part for each shard, which `verify` then expects.
        """
        record = manifest.as_stored(
            {"format_version": FORMAT_VERSION, "settings": settings, "store": store}
            | ({"by_shard": True} if by_shard else {})
        )
        manifest.claim(open_files(path), RECORD, record, "a folder of results")
        results, ignored = cls(path), dict.fromkeys(free)
        for what, stored in (("store", results.store), ("settings", results.settings)):
            if differ := manifest.differences(stored | ignored, record[what] | ignored):
                source = "another store" if what == "store" else "other settings"
                raise StoreError(
                    f"{results.path} holds results from {source}: {'; '.join(differ)}.\n"
                    "Save these elsewhere with out= (--out), or delete that folder."
                )
        return results

    def parts(self) -> dict[int, TableFile]:
        """Each unit that has a file, valid or not."""
        names = self._files.names("", _PART_NAMES)
        matches = (re.fullmatch(r"(\d{8,})\.parquet", name) for name in names)
        units = sorted(int(match[1]) for match in matches if match)
        return {unit: self.part(unit) for unit in units}

    def part(self, unit: int) -> TableFile:
        remedy = "Delete it if it is there, and run the job again."
        return TableFile(self._files, _PART_NAMES.pattern.format(unit), self._checksum, remedy)

    def committed(self) -> set[int]:
        """The units whose part is there and has a valid footer."""
        parts = self.parts()
        problems = ahead(lambda p: p.problem(deep=False), [*parts.values()], self._files.threads)
        return {unit for unit, problem in zip(parts, problems, strict=True) if problem is None}

    def commit(self, unit: int, table: pa.Table) -> None:
        """Save a unit's table, unless a valid one is there already."""
        part = self.part(unit)
        if not part.publish(table) and part.problem(deep=True):
            self._files.remove(part.key)
            part.publish(table)

    def read(self, units: Iterable[int] | None = None, *, sort: bool = True) -> pa.Table:
        """The parts of `units`, or every part, as one table: in unit order, or else as given."""
        chosen = self.parts() if units is None else units
        parts = list(map(self.part, sorted(chosen) if sort else chosen))
        tables = list(ahead(TableFile.read, parts, self._files.threads))
        return pa.concat_tables(tables, promote_options="permissive") if tables else pa.table({})

    def __repr__(self) -> str:
        return f"Results({self.path!r})"
