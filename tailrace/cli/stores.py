"""`info`, `verify` and `label`."""

import shlex
import warnings
from typing import TYPE_CHECKING, Any

from tailrace.cli.common import Commands, Report, Shortened, add_command, add_model_options
from tailrace.cli.data import add_file_options

if TYPE_CHECKING:
    from tailrace.jobs.core.store import Store
    from tailrace.store.faults import Fault


SHOWN_FAULTS = 20
_STORE = "a folder or s3://… that `capture` made"


def register(commands: Commands) -> None:
    parser = add_command(commands, "info", "say what a store holds", info)
    parser.add_argument("path", metavar="STORE", help=_STORE)

    parser = add_command(commands, "verify", "check every byte of a store", verify)
    parser.add_argument("path", metavar="STORE", help=_STORE)
    parser.add_argument("--repair", action="store_true", help="recompute what is not sound")
    parser.add_argument("--model", help="for --repair (default: the one that the store names)")
    add_model_options(parser)

    parser = add_command(commands, "label", "join new labels to a store's items", label)
    parser.add_argument("path", metavar="STORE", help=_STORE)
    parser.add_argument("file", metavar="LABELS", help="a table of ids and labels")
    parser.add_argument(
        "--on", metavar="COLUMN", help="the ids (default: id, item, or a column that both have)"
    )
    add_file_options(parser)


def info(path: str) -> Report:
    from tailrace.jobs.core.store import Store
    from tailrace.store.summary import for_people

    facts = Store(path).info()
    return Shortened(facts, for_people(facts))


def verify(path: str, repair: bool = False, **model: Any) -> Report:
    from tailrace.jobs.core.store import Store

    store = Store(path)
    found = faults = _find_faults(store)
    if repair and any(fault.derived for fault in found):
        from tailrace.jobs.capture import job

        job.repair(store, found, **model)
        faults = [fault for fault in found if fault.check()]
    listed = [{"file": fault.file, "problem": fault.problem} for fault in faults]
    facts = {"path": store.path, "repaired": len(found) - len(faults) if repair else None}
    verdict = "every file is sound"
    if faults:
        advice = "`tailrace verify --repair` computes them again"
        if not all(fault.derived for fault in faults):
            advice = "the same capture rewrites its tables; delete bad labels or results by hand"
        verdict = f"{len(faults):,} not sound; {advice}"
    return Shortened(
        facts | {"faults": listed, "ok": not faults},
        facts | {"faults": listed[:SHOWN_FAULTS], "files": verdict},
    )


def label(path: str, file: str, on: str | None = None, **reading: Any) -> Report:
    from tailrace.jobs.core.store import Store
    from tailrace.jobs.data.items import read_table
    from tailrace.jobs.data.settings import DataSettings

    store = Store(path)
    table = read_table(file, DataSettings(**reading))
    with warnings.catch_warnings(record=True) as notes:
        warnings.simplefilter("always", UserWarning)
        names = store.add_labels(table, on=on)
    added = [{"column": n, "labelled": store.n_items - store.items[n].null_count} for n in names]
    facts = {"items": store.n_items, "added": added, "notes": [str(n.message) for n in notes]}
    following = shlex.join(["tailrace", "probe", path, "--label", *names[:1]]) if names else None
    return Shortened(facts, facts | {"added": added or "nothing new", "next": following})


def _find_faults(store: "Store") -> "list[Fault]":
    from tailrace.jobs.core.progress import progress_bar

    with progress_bar("verify", 0, unit="files") as bar:

        def advance(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        return store.verify(advance)
