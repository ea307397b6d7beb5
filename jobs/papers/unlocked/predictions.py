"""The one file that a study's report is made from: each model's and readout's pick, by item."""

import io
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import PurePath
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.items import answers, n_choices, padded
from tailrace.jobs.core.splits import related_groups
from tailrace.jobs.core.stats import Array, require_finite
from tailrace.store.io.files import open_files
from tailrace.store.io.location import Location
from tailrace.store.seal import CheckedBody, Seal, SealError, add_seal

FILE = "predictions.parquet"
ROLES = ("base", "tuned")
LENSES = ("lens", "tuned_lens")
READOUTS = (*LENSES, "probe", "shuffled")
_KEY, _VERSION = b"tailrace_study", 1

_PICKS = pa.list_(pa.int8())  # a choice for each of the model's layers
SCHEMA = pa.schema(
    {
        "item": pa.int64(),
        "prompt": pa.large_string(),
        "choices": pa.list_(pa.large_string()),
        "answer": pa.int8(),
        "shuffled_answer": pa.int8(),  # what the shuffled-label probes are to predict
        "fact": pa.int64(),  # equal for related items; all null if there are none
        "fold": pa.int8(),
        **{f"scores_of_{role}": pa.list_(pa.float32()) for role in ROLES},
        **{f"{readout}_of_{role}": _PICKS for role in ROLES for readout in READOUTS},
    }
)


@dataclass(frozen=True, kw_only=True)
class StoreRecord:
    """The store behind one model's predictions."""

    name: str
    revision: str | None
    adapter: str | None
    depth: int
    layers: list[int]
    dtype: str
    fingerprint: str

    @property
    def short_name(self) -> str:
        return " + ".join(PurePath(name).name for name in (self.name, self.adapter) if name)


@dataclass(frozen=True, kw_only=True)
class ModelPair:
    """A base and a tuned model on the same items. `table` has the columns of SCHEMA."""

    table: pa.Table
    sources: dict[str, StoreRecord]  # by role
    format: str
    data: str | None
    notes: list[str]
    cautions: list[str] = field(default_factory=list)  # what the headline must carry

    @property
    def name(self) -> str:
        return " and ".join(source.short_name for source in self.sources.values())

    @property
    def probe_sees_choices(self) -> bool:
        """Whether the probe reads each choice's last token, and not the prompt's as a lens does."""
        return self.format == "cloze"

    @cached_property
    def answer(self) -> Array:
        return answers(self.table)

    @cached_property
    def n_choices(self) -> Array:
        return n_choices(self.table)

    @cached_property
    def folds(self) -> Array:
        return np.asarray(self.table["fold"])

    @cached_property
    def clusters(self) -> Array:
        """Equal for related items. In a file from Tailrace 0.2, `fact` marks only paraphrases."""
        return related_groups(self.table)

    @cached_property
    def ranked(self) -> dict[str, Array]:
        """Each model's choices [items, most], from its own answer down."""
        for role in ROLES:
            require_finite(np.asarray(pc.list_flatten(self.table[f"scores_of_{role}"])))
        scores = {role: padded(self.table[f"scores_of_{role}"], -np.inf) for role in ROLES}
        return {role: np.argsort(-each, kind="stable") for role, each in scores.items()}

    @cached_property
    def right(self) -> dict[str, Array]:
        """For each model, whether its own answer to each item is right."""
        return {role: ranked[:, 0] == self.answer for role, ranked in self.ranked.items()}

    @cached_property
    def flipped(self) -> dict[str, Array]:
        """The items that tuning unlocks, and those that it loses."""
        base, tuned = self.right.values()
        return {"unlocked": tuned & ~base, "lost": base & ~tuned}

    @cached_property
    def picks(self) -> dict[tuple[str, str], Array]:
        """By role and readout, the choice [layers, items], or -1. One not run is absent."""
        each = {(m, r): padded(self.table[f"{r}_of_{m}"], -1).T for m in ROLES for r in READOUTS}
        return {key: picks for key, picks in each.items() if len(picks)}

    @cached_property
    def readable(self) -> Array:
        """The items whose options begin with different tokens, in both models."""
        base, tuned = (np.asarray(self.table[f"lens_of_{role}"].is_valid()) for role in ROLES)
        return np.asarray(base & tuned)


def as_table(pairs: Sequence[ModelPair]) -> pa.Table:
    """All pairs' rows, with what the report says of their models as JSON in the metadata."""
    tables = [
        pair.table.add_column(0, "pair", pa.array(np.full(len(pair.table), number)))
        for number, pair in enumerate(pairs, 1)
    ]
    described = [
        {"format": pair.format, "data": pair.data, "notes": pair.notes, "cautions": pair.cautions}
        | {role: asdict(source) for role, source in pair.sources.items()}
        for pair in pairs
    ]
    record = json.dumps({"format_version": _VERSION, "pairs": described})
    return pa.concat_tables(tables).replace_schema_metadata({_KEY: record})


def encode(table: pa.Table) -> bytes:
    """A Parquet file with every byte under a checksum."""
    file = io.BytesIO()
    pq.write_table(table, file, compression="zstd", write_page_checksum=True)
    add_seal(file)
    return file.getvalue()


def locate(path: Location) -> tuple[str, str]:
    """The folder and the file's name, from either a study's folder or the file itself."""
    whole = open_files(path).path
    folder, _, name = whole.rpartition("/")
    return (folder, name) if name.endswith(".parquet") else (whole, FILE)


def read_pairs(path: Location) -> list[ModelPair]:
    """The pairs in a study's folder, or in its predictions file."""
    folder, name = locate(path)
    files = open_files(folder)
    if not files.exists(name):
        raise InputError(f"there is no {folder}/{name}. `study` and `compare` write it.")
    try:
        with files.open(name) as file:
            if seal := Seal.read(file):  # Tailrace 0.2 wrote none, and nor do other tools
                CheckedBody(file, seal).check_all()
            table = pq.ParquetFile(file, page_checksum_verification=True).read(use_threads=False)
        record = json.loads(table.schema.metadata[_KEY])
        if record["format_version"] <= _VERSION:
            return [_pair(table, number, each) for number, each in enumerate(record["pairs"], 1)]
    except (pa.ArrowException, OSError, SealError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{folder}/{name} is not a study's predictions, or is damaged.") from error
    raise InputError(f"{folder}/{name} is from a later Tailrace. Upgrade Tailrace.")


def _pair(table: pa.Table, number: int, record: dict[str, Any]) -> ModelPair:
    rows = table.filter(np.asarray(table["pair"]) == number).select(SCHEMA.names)
    sources = {role: StoreRecord(**record.pop(role)) for role in ROLES}
    return ModelPair(table=rows.cast(SCHEMA), sources=sources, **record)
