"""From what a user passes as data to the files of a source, with no meaning given to any column."""

import glob
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from tailrace.jobs.core.errors import InputError
from tailrace.jobs.data.builtin import NAMES, download
from tailrace.jobs.data.delimited import HEADINGS
from tailrace.jobs.data.facts import fact_questions
from tailrace.jobs.data.hub_data import PREFIX, hub_files
from tailrace.jobs.data.marks import Portion, mark_items
from tailrace.jobs.data.objects import ObjectRows, object_source
from tailrace.jobs.data.readers import KINDS, kind_of, read_file, unpacked_size
from tailrace.jobs.data.settings import Data, FileSettings
from tailrace.jobs.data.sheet import Sheet, log
from tailrace.jobs.data.source import InputFile, Source
from tailrace.jobs.data.text import COMPRESSIONS
from tailrace.store.names import column_key

_NOTES = re.compile(r"[._~].*|(readme|licen[cs]e|dataset_infos?)(\..*)?", re.IGNORECASE)


def find_data(name: str | os.PathLike[str]) -> list[Path]:
    """Give the file or folder, or a pattern's files. A path that exists comes first.

    A built-in name and a data set on the hub have none.
    """
    if os.path.exists(path := os.path.expanduser(name)):  # noqa: PTH110, PTH111 (these never raise)
        return [Path(path)]
    if name in NAMES or path.startswith(PREFIX):
        return []
    if glob.escape(path) == path:
        raise InputError(
            f"there is no file or folder {str(name)!r}. The built-in names are {', '.join(NAMES)}; "
            f"a data set on the hub is {PREFIX}owner/name."
        )
    if not (matches := sorted(glob.glob(path, recursive=True))):  # noqa: PTH207 (it may be absolute)
        raise InputError(f"no file matches {str(name)!r}.")
    return list(map(Path, matches))


def open_source(data: Data, settings: FileSettings, names: Iterable[str] = ()) -> Source:
    """The files of any data, in name order. `names` are columns by which a header is known."""
    local = partial(_local_file, settings, HEADINGS | set(map(column_key, names)))
    if not isinstance(data, str | os.PathLike):
        if _lists_files(data):
            return Source(list(map(local, _listed_files(data))), has_several=True)
        rows = ObjectRows(data)
        _refuse_paths(rows.head)
        if getattr(settings, "sample", None):  # which counts the rows before it takes some
            rows.hold()
        return object_source(rows)
    name, found = os.fspath(data), find_data(data)
    if found == [Path(name).expanduser()]:
        return Source(list(map(local, _files(found[0]))), name, has_several=found[0].is_dir())
    if found:
        return Source(list(map(local, _matched_files(name, found))), name, has_several=True)
    if name.startswith(PREFIX):
        return Source(hub_files(name, settings), name, has_several=True)
    file = local(Path(__file__).with_name("facts.tsv") if name == "facts" else download(name))
    return Source([replace(file, key=name, read=partial(_read_built_in, name, file))], name)


def read_sheets(
    data: Data, settings: FileSettings, names: Iterable[str] = (), batch_rows: int | None = None
) -> Iterator[Sheet]:
    """Yield a sheet for each file, or for each batch of a file's rows."""
    return open_source(data, settings, names).sheets(batch_rows)


def _local_file(settings: FileSettings, headings: set[str], path: Path) -> InputFile:
    try:
        status = path.stat()
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    return InputFile(
        key=os.path.abspath(path),  # noqa: PTH100 (a link keeps its own name)
        read=partial(read_file, path, settings, headings),
        size=partial(unpacked_size, path),
        # A program can set the time of a change back, but not that of the inode's.
        stamp=f"{status.st_ino}:{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}",
        stored_bytes=status.st_size,
    )


def _read_built_in(name: str, file: InputFile, portion: Portion) -> Iterator[Sheet]:
    if name == "facts":
        facts = _local_file(FileSettings(), HEADINGS, Path(file.key)).read(Portion())
        return mark_items(name, [fact_questions(*facts)], portion)
    return (replace(sheet, name=name) for sheet in file.read(portion))


def _listed_files(names: Iterable[Any]) -> list[Path]:
    paths = [Path(str(name)).expanduser() for name in names]
    path, count = Counter(path.resolve() for path in paths).most_common(1)[0]
    if count > 1:
        raise InputError(
            f"{path} is listed {count} times, and so would its items be. Give it once."
        )
    return paths


def _matched_files(pattern: str, matches: list[Path]) -> list[Path]:
    """The data files among a pattern's matches. A folder that matches is not looked into."""
    matches = [path for path in matches if not (path.is_dir() or _NOTES.fullmatch(path.name))]
    if not (files := list(filter(kind_of, matches))):
        raise InputError(f"{pattern!r} matches no {', '.join(KINDS)} file.")
    if others := [repr(str(path)) for path in matches if not kind_of(path)]:
        log.warning("%r: left out %s.", pattern, ", ".join(others[:8]))
    return files


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    if (path / "activations.zarr").is_dir():
        raise InputError(f"{path} is a store, not data. Check the order of the arguments.")
    if (path / "facts").is_dir() and (path / "patterns").is_dir():  # ParaRel
        path /= "facts"
    entries = {entry.name: entry for entry in path.iterdir() if not _NOTES.fullmatch(entry.name)}
    names = sorted(name for name, entry in entries.items() if kind_of(entry) and not entry.is_dir())
    # A workbook or a compressed file beside a text file of its name is that file's source.
    exported = {name for x in names if kind_of(Path(x)) != ".xlsx" for name in _sources(x)}
    names = [name for name in names if name not in exported]
    others = ", ".join(map(repr, sorted(entries.keys() - set(names))[:8]))
    if not names:
        inside = f" Name one of its parts: {others}." if others else ""
        raise InputError(f"the folder {path} has no {', '.join(KINDS)} file.{inside}")
    if others:
        log.warning("%r: left out %s.", str(path), others)
    return [entries[name] for name in names]


def _sources(name: str) -> list[str]:
    return [f"{Path(name).stem}.xlsx", *(name + suffix for suffix in COMPRESSIONS)]


def _lists_files(data: Any) -> bool:
    return isinstance(data, list | tuple) and bool(data) and all(map(_is_data_file, data))


def _refuse_paths(records: Sequence[Any]) -> None:
    if records and (all(map(_names_data, records)) or _is_data_file(records[0])):
        stray = next((x for x in records if not _is_data_file(x)), None)
        cause = "is not a list" if stray is None else f"has {str(stray)!r}, which is no data file"
        raise InputError(
            f"the data looks like a list of paths, but {cause}. Pass a list of files, a folder or "
            'a pattern. If they are prompts, give each as {"text": ...}.'
        )


def _is_data_file(item: Any) -> bool:
    is_path = isinstance(item, str | os.PathLike) and kind_of(Path(item)) is not None
    return is_path and os.path.isfile(item)  # noqa: PTH113 (it never raises)


def _names_data(item: Any) -> bool:
    if not isinstance(item, str):
        return isinstance(item, os.PathLike)
    if os.path.exists(os.path.expanduser(item)) and re.search(r"\w[./]", item):  # noqa: PTH110, PTH111
        return True  # a bare word may name a folder by chance
    return len(item.split()) == 1 and (kind_of(Path(item)) is not None or item in NAMES[1:])
