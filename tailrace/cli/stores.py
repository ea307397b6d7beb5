"""`info`, `verify` and `label`."""

from typing import TYPE_CHECKING, Any

from tailrace.cli.common import Commands, Report, add_command, add_model_options

if TYPE_CHECKING:
    from tailrace.store.faults import Fault
    from tailrace.store.store import Store


def register(commands: Commands) -> None:
    parser = add_command(commands, "info", "say what a store holds", info)
    parser.add_argument("path", metavar="STORE")

    parser = add_command(commands, "verify", "check every byte of a store", verify)
    parser.add_argument("path", metavar="STORE")
    parser.add_argument("--repair", action="store_true", help="recompute what is not sound")
    parser.add_argument("--model", help="for --repair (default: the one that the store names)")
    add_model_options(parser)

    parser = add_command(commands, "label", "join new labels to a store's items", label)
    parser.add_argument("path", metavar="STORE")
    parser.add_argument("file", metavar="LABELS", help="a table of ids and labels")
    parser.add_argument("--on", metavar="COLUMN", help="the ids (default: item, an item's number)")


def info(path: str) -> Report:
    from tailrace.store.store import Store

    return Store(path).info()


def verify(path: str, repair: bool = False, **model: Any) -> Report:
    from tailrace.store.store import Store

    store = Store(path)
    found = faults = _find_faults(store)
    if repair and found:
        from tailrace.jobs.capture import job

        job.repair(store, **model)
        faults = [fault for fault in found if fault.check()]
    return {
        "path": store.path,
        "faults": [{"file": fault.file, "problem": fault.problem} for fault in faults],
        "repaired": len(found) - len(faults) if repair else None,
        "ok": not faults,
    }


def label(path: str, file: str, **options: Any) -> Report:
    from tailrace.jobs.data.items import read_table
    from tailrace.store.store import Store

    store = Store(path)
    names = store.add_labels(read_table(file), **options)
    labelled = {name: store.n_items - store.items[name].null_count for name in names}
    return {"path": store.path, "items": store.n_items, "labelled": labelled or "nothing new"}


def _find_faults(store: "Store") -> "list[Fault]":
    from tailrace.jobs.progress import progress_bar

    with progress_bar("verify", 0, unit="files") as bar:

        def advance(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        return store.verify(advance)
