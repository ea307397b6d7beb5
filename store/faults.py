"""Reading every file of a store to find those that are missing or corrupt."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from tailrace.store import manifest
from tailrace.store.io.interface import Files
from tailrace.store.labels import label_files
from tailrace.store.results import RECORD, Results
from tailrace.store.schema import ROOT
from tailrace.store.segment import Segment
from tailrace.store.tables import TableFile
from tailrace.store.threads import ahead


@dataclass(frozen=True)
class Fault:
    """A file of a store, and what is wrong with it."""

    file: str  # within the store
    check: Callable[[], str | None] = field(repr=False, compare=False)  # its problem as of now
    layer: int | None = None  # of a shard of residuals
    shard: int | None = None  # the number of such a shard, or of a part of the scores
    derived: bool = True  # whether a job can compute it again, so that a repair may delete it
    problem: str = ""  # missing, truncated, damaged, or from another place or store


def suspects(store: Segment) -> list[Fault]:
    """Every file that the store should have, not yet checked."""
    files, layers = store.files, store.layers
    found = [
        Fault(key, partial(_node_problem, files, key, node))
        for key, node in store.layout.nodes(files, layers).items()
    ]
    found.append(Fault(ROOT, store.edits_problem, derived=False))
    for table in (*map(store.table, ("items", "tokens", "rows")), *label_files(store).values()):
        found.append(Fault(table.key, partial(table.problem, deep=True), derived=False))
    for array in store.layout.head_arrays(files).values():
        found += [Fault(array.key(i), partial(array.problem, i)) for i in range(array.n_shards)]
    for layer in layers:
        array = replace(store.array(layer), cache=False)  # it is the disk that is in question
        shards = range(store.n_shards)
        found += [Fault(array.key(i), partial(array.problem, i), layer, i) for i in shards]
    for name in sorted(files.folders("results")):
        found += _result_parts(store, name)
    return found


def find_faults(store: Segment, progress: Callable[[int, int], object] | None) -> Iterator[Fault]:
    """Check the files on several threads, and yield those with a problem."""
    files = suspects(store)
    problems = ahead(lambda file: file.check(), files, store.files.threads)
    for done, (file, problem) in enumerate(zip(files, problems, strict=True), 1):
        if progress:
            progress(done, len(files))
        if problem:
            yield replace(file, problem=problem)


def _result_parts(store: Segment, name: str) -> list[Fault]:
    folder = f"results/{name}"
    if not store.files.exists(f"{folder}/{RECORD}"):
        return []  # begun by a job that was killed at once, or not made of parts
    try:
        results = Results(f"{store.path}/{folder}")
    except manifest.DamagedError:
        return [Fault(f"{folder}/{RECORD}", lambda: "damaged", derived=False)]
    if name == "scores":  # the only results whose units the store knows
        parts = map(results.part, range(store.n_shards))
        return [
            Fault(f"{folder}/{part.key}", partial(part.problem, deep=True), shard=shard)
            for shard, part in enumerate(parts)
        ]
    return [Fault(f"{folder}/{p.key}", partial(_part_problem, p)) for p in results.parts().values()]


def _part_problem(part: TableFile) -> str | None:
    problem = part.problem(deep=True)
    return None if problem == "missing" else problem  # its job makes it when next asked


def _node_problem(files: Files, key: str, expected: dict[str, Any]) -> str | None:
    try:
        node = manifest.read_json(files, key)
    except manifest.DamagedError:
        return "damaged"
    if node is None:
        return "missing"
    return None if expected.items() <= node.items() else "damaged"
