"""Reading every file of a store to find those that are missing or unsound."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from tailrace.store import manifest
from tailrace.store.errors import StoreError
from tailrace.store.files import Files
from tailrace.store.labels import label_files
from tailrace.store.results import RECORD, Results
from tailrace.store.threads import ahead

if TYPE_CHECKING:
    from tailrace.store.store import Store


@dataclass(frozen=True)
class Fault:
    file: str  # within the store
    check: Callable[[], str | None] = field(repr=False, compare=False)  # its problem as of now
    layer: int | None = None  # of a shard of residuals
    window: int | None = None  # of such a shard, or of a part of the scores
    problem: str = ""  # missing, truncated, damaged, or from another place or store


def suspects(store: "Store") -> list[Fault]:
    """Every file that the store should have, not yet checked."""
    files, layers = store.files, store.layers
    found = [
        Fault(key, partial(_node_problem, files, key, node))
        for key, node in store.layout.nodes(files, layers).items()
    ]
    for table in (*map(store.table, ("items", "tokens", "rows")), *label_files(store).values()):
        found.append(Fault(table.key, partial(table.problem, deep=True)))
    for array in store.layout.head_arrays(files).values():
        found += [Fault(array.key(w), partial(array.problem, w)) for w in range(array.n_windows)]
    for layer in layers:
        array = store.array(layer)
        windows = range(store.n_windows)
        found += [Fault(array.key(w), partial(array.problem, w), layer, w) for w in windows]
    for name in sorted(files.folders("results")):
        found += _result_parts(store, name)
    return found


def find_faults(store: "Store", progress: Callable[[int, int], object] | None) -> Iterator[Fault]:
    files = suspects(store)
    problems = ahead(lambda file: file.check(), files, store.files.threads)
    for done, (file, problem) in enumerate(zip(files, problems, strict=True), 1):
        if progress:
            progress(done, len(files))
        if problem:
            yield replace(file, problem=problem)


def _result_parts(store: "Store", name: str) -> list[Fault]:
    folder = f"results/{name}"
    if not store.files.exists(f"{folder}/{RECORD}"):
        return []  # begun by a job that was killed at once, or not made of parts
    results = Results(f"{store.path}/{folder}")
    scores = name == "scores"  # the only results whose units the store knows
    parts = {w: results.part(w) for w in range(store.n_windows)} if scores else results.parts()
    return [
        Fault(f"{folder}/{p.key}", partial(p.problem, deep=True), window=unit if scores else None)
        for unit, p in parts.items()
    ]


def _node_problem(files: Files, key: str, expected: dict[str, Any]) -> str | None:
    try:
        node = manifest.read_json(files, key)
    except StoreError:
        return "damaged"
    if node is None:
        return "missing"
    return None if expected.items() <= node.items() else "damaged"
