"""Reading every file of a store to find those that are missing or corrupt."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from tailrace.kernels.hashing import digest
from tailrace.store import manifest
from tailrace.store.errors import StoreError
from tailrace.store.io.interface import Files
from tailrace.store.labels import label_files
from tailrace.store.results import RECORD, Results
from tailrace.store.schema import ROOT, SEGMENTS, SiteKey
from tailrace.store.segment import TABLES, Segment
from tailrace.store.segment_list import SegmentList
from tailrace.store.tables import TableFile
from tailrace.store.threads import ahead


@dataclass(frozen=True)
class Fault:
    """A file of a store, and what is wrong with it."""

    files: Files = field(repr=False, compare=False)  # those of the store that it is in
    file: str  # within the store
    check: Callable[[], str | None] = field(repr=False, compare=False)  # its problem as of now
    layer: SiteKey | None = None  # the site of a shard of activations
    shard: int | None = None  # the number of such a shard, or of a part of the scores
    derived: bool = True  # whether a job can compute it again, so that a repair may delete it
    problem: str = ""  # missing, truncated, damaged, or from another place or store
    content: Any = field(default=None, repr=False, compare=False)  # JSON, if that is all it is

    def discard(self) -> None:
        """Delete it if it is still corrupt and can be made again. Metadata is written at once."""
        if self.derived and (problem := self.check()):
            if problem != "missing":
                self.files.remove(self.file)
            if self.content is not None:
                self.files.publish({self.file: manifest.encode_json(self.content)})


def suspects(store: SegmentList) -> list[Fault]:
    """Every file that the store should have, not yet checked."""
    found = []
    for history in store.histories:
        for log in (history.log, history.root.shape_log):
            records = {log.key(n): log.record(n) for n in range(1, len(log.entries) + 1)}
            found += _metadata(history.root.files, records)
    sites = {root: root.sites for root in store.roots}
    for number, segment in enumerate(store.segments):
        files = segment.root.files
        found += _segment_files(segment, sites[segment.root], int(store.starts.shards[number]))
        if not segment.number:
            found.append(Fault(files, ROOT, store.part(number).edits_problem, derived=False))
            found += map(_table, label_files(segment.root).values())
    return found


def _segment_files(segment: Segment, sites: list[SiteKey], first_shard: int) -> list[Fault]:
    files, layout = segment.root.files, segment.layout
    # A later segment gets its arrays' metadata with their first shards.
    nodes = segment.site_nodes(sites) if sites or not segment.number else {}
    found = _metadata(files, segment.head_nodes() | nodes)
    if segment.number:
        found.append(Fault(files, layout.key, partial(_header_problem, segment), derived=False))
    found += (_table(segment.table(name)) for name in TABLES)
    for array in layout.head_arrays(files).values():
        shards = range(array.n_shards)
        found += [Fault(files, array.key(i), partial(array.problem, i)) for i in shards]
    for site in sites:
        array = replace(segment.array(site), cache=False)  # it is the disk that is in question
        found += [
            Fault(files, array.key(i), partial(array.problem, i), site, first_shard + i)
            for i in range(layout.n_shards)
        ]
    results, shards = f"{layout.prefix}results", range(first_shard, first_shard + layout.n_shards)
    for name in sorted(files.folders(results, [f"scores/{RECORD}"])):
        found += _result_parts(files, f"{results}/{name}", shards)
    return found


def _table(table: TableFile) -> Fault:
    return Fault(table.files, table.key, partial(table.problem, deep=True), derived=False)


def _metadata(files: Files, expected: Mapping[str, dict[str, Any]]) -> list[Fault]:
    return [
        Fault(files, key, partial(_json_problem, files, key, content), content=content)
        for key, content in expected.items()
    ]


def find_faults(
    store: SegmentList, progress: Callable[[int, int], object] | None
) -> Iterator[Fault]:
    """Check the files on several threads, and yield those with a problem."""
    files = suspects(store)
    problems = ahead(lambda file: file.check(), files, store.files.threads)
    for done, (file, problem) in enumerate(zip(files, problems, strict=True), 1):
        if progress:
            progress(done, len(files))
        if problem:
            yield replace(file, problem=problem)


def _result_parts(files: Files, folder: str, shards: range | None) -> list[Fault]:
    if not files.exists(f"{folder}/{RECORD}"):
        return []  # begun by a job that was killed at once, or not made of parts
    try:
        results = Results(f"{files.path}/{folder}")
    except manifest.DamagedError:
        return [Fault(files, f"{folder}/{RECORD}", lambda: "damaged", derived=False)]
    if shards and (results.by_shard or folder.endswith("results/scores")):  # a capture made them
        parts = map(results.part, range(len(shards)))
        return [
            Fault(files, f"{folder}/{part.key}", partial(part.problem, deep=True), shard=shard)
            for shard, part in zip(shards, parts, strict=True)
        ]
    saved = results.parts().values()
    found = [Fault(files, f"{folder}/{part.key}", partial(_part_problem, part)) for part in saved]
    for name in sorted(files.folders(f"{folder}/{SEGMENTS}", ())):
        found += _result_parts(files, f"{folder}/{SEGMENTS}/{name}", None)
    return found


def _part_problem(part: TableFile) -> str | None:
    problem = part.problem(deep=True)
    return None if problem == "missing" else problem  # its job makes it when next asked


def _header_problem(segment: Segment) -> str | None:
    try:
        segment.read_provenance()
    except StoreError as error:
        if isinstance(error, manifest.DamagedError):
            return "damaged"
        if segment.root.files.exists(segment.layout.key):
            raise
        return "missing"
    return None


def _json_problem(files: Files, key: str, expected: dict[str, Any]) -> str | None:
    try:
        found = manifest.read_json(files, key)
    except manifest.DamagedError:
        return "damaged"
    if found is None:
        return "missing"
    names = expected.keys() - ({"dimension_names"} - found.keys())  # version 1 named no axes
    return None if all(digest(found.get(n)) == digest(expected[n]) for n in names) else "damaged"
