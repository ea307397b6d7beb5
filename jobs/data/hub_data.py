"""A data set on the hub, streamed a file at a time through the `datasets` library."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from tailrace.jobs.core.errors import InputError
from tailrace.jobs.data.marks import Portion
from tailrace.jobs.data.objects import ObjectRows
from tailrace.jobs.data.parquet import parquet_size, read_parquet
from tailrace.jobs.data.settings import FileSettings
from tailrace.jobs.data.sheet import Sheet
from tailrace.jobs.data.source import InputFile

PREFIX = "hf://datasets/"
_ADDRESS = re.compile(rf"{PREFIX}([\w.-]+/[\w.-]+)(?:@([^/]+))?(?:/(.*))?")


def hub_files(address: str, settings: FileSettings) -> list[InputFile]:
    """The files of one split of hf://datasets/owner/name, at the commit that it has now."""
    if not (match := _ADDRESS.fullmatch(address)):
        raise InputError(
            f"{address!r} is not a data set's address. Write {PREFIX}owner/name, and after it "
            "perhaps @revision, or /a/pattern/for/its/files."
        )
    repository, revision, pattern = match.groups()
    if Path(repository).is_dir():
        raise InputError(
            f"the folder {repository} would be read in place of {address}. Work from another one."
        )
    with _from_hub(address):
        builder = _builder(
            repository, settings.subset, revision=revision, data_files=pattern or None
        )
        split = _choose_split(address, list(map(str, builder.config.data_files)), settings.split)
    stream = _Split(builder, split)
    return [_HubFile(stream, index).as_input() for index in range(len(stream.urls))]


def _builder(repository: str, subset: str | None, **keywords: Any) -> Any:
    import datasets  # here, since it is slow to import

    # Left on, these have it ask two other hosts: one counts downloads, and one describes columns.
    quiet = {"HF_UPDATE_DOWNLOAD_COUNTS": False, "USE_PARQUET_EXPORT": False}
    before = {name: getattr(datasets.config, name) for name in quiet}
    vars(datasets.config).update(quiet)
    try:
        return datasets.load_dataset_builder(repository, subset, **keywords)
    finally:
        vars(datasets.config).update(before)


def _choose_split(address: str, splits: list[str], split: str | None) -> str:
    chosen = split or (splits[0] if len(splits) == 1 else "train")
    if chosen not in splits:
        raise InputError(f"{address} has the splits {', '.join(splits)}. Name one with --split.")
    return chosen


@contextmanager
def _from_hub(name: str) -> Iterator[None]:
    """The library lets through the errors of its parsers, of its file systems and of the hub."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        cause = " ".join(str(error or type(error).__name__).split())
        advice = "\nName one with --subset." if "Config name is missing" in cause else ""
        cause = cause.partition(" Example of usage")[0]
        raise InputError(f"{name} cannot be read: {cause[:400]}{advice}") from error


class _Split:
    """One split of a data set, and the addresses of its files."""

    def __init__(self, builder: Any, name: str) -> None:
        self.builder, self.name = builder, name
        self.urls: list[str] = list(builder.config.data_files[name])
        config = builder.config
        self.is_plain_parquet = builder.name == "parquet" and not (config.columns or config.filters)

    @cached_property
    def rows(self) -> Any:
        return self.builder.as_streaming_dataset(self.name)


class _HubFile:
    """One of a split's files. Parquet is read by ranges, so that a resume fetches no row twice."""

    def __init__(self, split: _Split, index: int) -> None:
        self.split, self.index, self.url = split, index, split.urls[index]
        self.name = re.sub(r"@[^/]+", "", self.url, count=1)

    def as_input(self) -> InputFile:
        return InputFile(key=self.name, read=self._read, size=self._size, stamp=self.url)

    def _size(self, limit: int) -> int:
        with _from_hub(self.name):
            if self.split.is_plain_parquet:
                return parquet_size(self._open, limit)
            return self._rows.size()

    def _read(self, portion: Portion) -> Iterator[Sheet]:
        with _from_hub(self.name):
            if self.split.is_plain_parquet:
                sheets = read_parquet(self.name, self._open, portion)
            else:
                sheets = self._rows.read(portion)
                del self._rows  # so that its first rows are let go
            # With a path, its numeric answers are settled as a file's are.
            for sheet in sheets:
                yield replace(sheet, path=Path(self.name), options_used={"split", "subset"})

    def _open(self) -> Any:
        from datasets.utils.file_utils import xopen

        return xopen(self.url, "rb")

    @cached_property
    def _rows(self) -> ObjectRows:
        rows, n_files = self.split.rows, len(self.split.urls)
        if rows.num_shards != n_files:
            raise InputError(
                f"{self.name} is of a kind that is not read a file at a time. Load it with "
                "datasets.load_dataset(…, streaming=True), and pass that."
            )
        return ObjectRows(rows.shard(n_files, self.index), self.name)
