"""`info`, `verify` and `label`."""

import shlex
import warnings
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING

from tailrace.cli.command import Command, Flag, Report, Shortened, Typed
from tailrace.engine.settings import ModelSettings
from tailrace.jobs.core.common_settings import StoreModelSettings, StoreOrPath
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.settings import Settings
from tailrace.jobs.data.settings import FileSettings
from tailrace.store.io.location import Location

if TYPE_CHECKING:
    from tailrace.jobs.core.store import Store
    from tailrace.store.faults import Fault

SHOWN_FAULTS = 20


@dataclass(frozen=True)
class InfoSettings(Settings):
    """The store."""

    path: StoreOrPath
    """A store that `capture` made: a folder or s3://… Several are read as one."""


@dataclass(frozen=True)
class VerifySettings(InfoSettings, StoreModelSettings, ModelSettings):
    """What to do about faults."""

    _: KW_ONLY
    repair: bool = False
    """Load the model, and compute again what is missing or corrupt."""

    def __post_init__(self) -> None:
        super().__post_init__()
        unused = [] if self.repair else self.given(StoreModelSettings) + self.given(ModelSettings)
        if unused:
            raise InputError(f"--{unused[0].replace('_', '-')} is used only with --repair.")


@dataclass(frozen=True)
class LabelSettings(InfoSettings, FileSettings):
    """The labels."""

    file: Location
    """A table of ids and labels."""
    _: KW_ONLY
    on: str | None = None
    """The column to join on. It may be left out if it is id, item or prompt."""


def info(typed: Typed) -> Report:
    from tailrace.jobs.core.store import open_store
    from tailrace.store.summary import for_people

    facts = open_store(InfoSettings(**typed).path).info()
    return Shortened(facts, for_people(facts))


def verify(typed: Typed) -> Report:
    from tailrace.jobs.core.store import open_store

    settings = VerifySettings(**typed)
    store = open_store(settings.path)
    found = faults = _find_faults(store)
    if settings.repair and any(fault.derived for fault in found):
        from tailrace.jobs.capture.stored import repair
        from tailrace.jobs.core.context import Context

        loading = settings.part(ModelSettings)
        repair(Context(store, given_model=settings.model, loading=loading), found)
        faults = [fault for fault in found if fault.check()]
    listed = [{"file": _file_name(store, fault), "problem": fault.problem} for fault in faults]
    facts = {"path": store.path, "repaired": len(found) - len(faults) if settings.repair else None}
    verdict = "every file is valid"
    if faults:
        advice = "`tailrace verify --repair` computes them again"
        if settings.repair or not all(fault.derived for fault in faults):
            advice = (
                "the same capture makes its codes, scores and first segment's tables again; "
                "restore the others from a copy"
            )
        verdict = f"{len(faults):,} missing or corrupt; {advice}"
    elif not store.ended:
        verdict += ", but the store is incomplete: its input has more. The same capture resumes it"
    return Shortened(
        facts | {"faults": listed, "ok": not faults and store.ended},
        facts | {"faults": listed[:SHOWN_FAULTS], "files": verdict},
    )


def label(typed: Typed) -> Report:
    import pyarrow as pa

    from tailrace.jobs.core.store import open_store
    from tailrace.jobs.data.items import read_table
    from tailrace.store.names import find_column

    settings = LabelSettings(**typed)
    store = open_store(settings.path)
    # A key that is text in the items must stay so in the file: 007 is not 7.
    key = find_column(store.items.column_names, settings.on or "prompt")
    is_text = key is not None and store.items[key].type in (pa.string(), pa.large_string())
    table = read_table(settings.file, settings, text=[key] if key and is_text else [])
    with warnings.catch_warnings(record=True) as notes:
        warnings.simplefilter("always", UserWarning)
        names = store.add_labels(table, on=settings.on)
    added = [{"column": n, "labelled": store.n_items - store.items[n].null_count} for n in names]
    facts = {"items": store.n_items, "added": added, "notes": [str(n.message) for n in notes]}
    probe = ["tailrace", "probe", *_paths(settings.path), "--label", *names[:1]]
    following = shlex.join(probe) if names else None
    return Shortened(facts, facts | {"added": added or "nothing new", "next": following})


def _paths(typed: StoreOrPath) -> list[str]:
    return list(map(str, typed)) if isinstance(typed, list) else [str(typed)]


def _file_name(store: "Store", fault: "Fault") -> str:
    return f"{fault.files.path}/{fault.file}" if len(store.roots) > 1 else fault.file


def _find_faults(store: "Store") -> "list[Fault]":
    from tailrace.jobs.core.progress import progress_bar

    with progress_bar("verify", 0, unit="files") as bar:

        def advance(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        return store.verify(advance)


_STORE = {"path": Flag(metavar="STORE")}
COMMANDS = [
    Command(
        name="info",
        summary="say what a store holds",
        run=info,
        settings=[InfoSettings],
        flags=_STORE,
    ),
    Command(
        name="verify",
        summary="check every byte of a store",
        run=verify,
        settings=[VerifySettings],
        flags=_STORE,
    ),
    Command(
        name="label",
        summary="join new labels to a store's items",
        run=label,
        settings=[LabelSettings],
        flags=_STORE | {"file": Flag(metavar="LABELS"), "on": Flag(metavar="COLUMN")},
    ),
]
