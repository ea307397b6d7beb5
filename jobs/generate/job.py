"""`generate`: continue prompts, and keep the text with the activations behind it."""

import math
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import asdict
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from tailrace.engine.decode.generation import Completion, Decoding
from tailrace.engine.model import Model
from tailrace.engine.plain.lengths import LengthGroups
from tailrace.engine.request import Output
from tailrace.engine.sites import Site, in_order
from tailrace.jobs.capture.commit import RequestCommit, ShardCommit, ShardReduction
from tailrace.jobs.capture.identity import identity_of, provenance_of, require_same_prompts
from tailrace.jobs.capture.kinds import GeneratedRows
from tailrace.jobs.capture.reducers import Reducers
from tailrace.jobs.capture.settings import CaptureSettings
from tailrace.jobs.capture.shards import choose_shard_rows
from tailrace.jobs.capture.stored import extend, head_of
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.layers import parse_layers
from tailrace.jobs.core.models import closing_own, resolve_model
from tailrace.jobs.core.progress import progress_bar, waiting
from tailrace.jobs.core.settings import public
from tailrace.jobs.core.store import Store
from tailrace.jobs.data.items import read_items
from tailrace.jobs.data.settings import DataSettings
from tailrace.jobs.generate.sequences import Conditions, Inputs
from tailrace.jobs.generate.settings import GenerateSettings, SamplingSettings
from tailrace.jobs.reduce.job import reducers_for
from tailrace.store.errors import StoreError
from tailrace.store.identity import Identity, Provenance
from tailrace.store.schema import dtype_name
from tailrace.store.segment import SegmentContents

# A segment is committed after this long, which doubles each time, or at this size.
FIRST_COMMIT_S, LATEST_COMMIT_S, SEGMENT_BYTES = 2.0, 30.0, 256 << 20
_MEASURED_PROMPTS = 4


@public(GenerateSettings)
def generate(settings: GenerateSettings) -> Store:
    """Continue prompts into a store, under any conditions. The same call resumes.

    The store has an item for each input, condition and sample, and a row for each new token.
    """
    generation = Generation(settings)
    with closing_own(generation.model, settings.model):
        return generation.run()


class Generation:
    """A generation that is read, tokenised and checked. Nothing is written until it is run."""

    def __init__(self, settings: GenerateSettings) -> None:
        self.settings, reading = settings, settings.part(DataSettings)
        Decoding(**self._sampling)  # which refuses a bad value
        items = read_items(settings.data, reading)
        if settings.date and not (settings.chat or "messages" in items.table.column_names):
            raise InputError("--date is for a chat template, so it needs --chat or messages.")
        self.store = store = Store(settings.path) if Store.exists(settings.path) else None
        self.reading = reading.dated(store.provenance.get("date") if store else None)
        with waiting("opening the model"):
            self.model: Model = resolve_model(settings.model, settings, store)
        checkpoint, self.conditions = self.model.checkpoint, Conditions.of(settings)
        if self.model.vllm:
            self.model.vllm.check_runs(edited=bool(self.conditions.edits))
        reducers = reducers_for(settings.saes, settings.probes, checkpoint)
        self.reducers = Reducers(reducers, through_ray=not self.model.vllm)
        self.shapes = {site: checkpoint.sites.shape(site) for site in self._stored_sites()}
        self.inputs = Inputs(items, checkpoint, self.reading, self.conditions, settings.samples)
        self.n_held = 0 if store is None else self._count_held(store)

    def run(self) -> Store:
        """Write the completions that the store lacks, and then any rows that a kill left out."""
        if self.store is not None:
            self.store.add_sites(self.shapes)
        inputs, start = self.inputs, self.n_held
        if start < len(inputs):
            self._generate(start)
        store = self.store
        assert store is not None
        extend(store, self.model, edits=self.conditions.edits, reducers=self.reducers)
        if store.ended or self._is_ours(store.notes[-1]):
            store.finish()
        return store

    def _generate(self, start: int) -> None:
        inputs = self.inputs
        sites = in_order([*self.shapes, *(reducer.site for reducer in self.reducers.all)])
        decoding = Decoding(**self._sampling, sites=sites, float32=self._identity["upcast"])
        total, done = len(inputs) * inputs.per_input, start * inputs.per_input
        with (
            closing(self.model.complete(inputs.continuations(start), decoding)) as completions,
            progress_bar("generating", total, unit="completions", done=done) as bar,
        ):
            for some in _in_segments(completions, inputs.per_input, bar.update):
                self._commit(start, some)
                start += len(some) // inputs.per_input

    def _commit(self, start: int, completions: Sequence[Completion]) -> None:
        """Add a segment. Its tables go first, so that its rows can always be computed again."""
        contents = self._contents(start, completions)
        if self.store is None:
            self.store = Store.create(self.settings.path, **contents)
            self.store.add_sites(self.shapes)
            part = self.store.part(0)
        else:
            part = self.store.add_segment(**contents | {"compression": self.store.compression})
        if self._outgrows_its_angles(start, completions):
            return  # `run` then reads each whole sequence, as a capture or a resume would
        reducers, sites = self.reducers, list(self.shapes)
        results = [part.row_results(each.name, each.settings) for each in reducers.all]
        commits = [
            ShardCommit(
                store=part,
                shard=shard,
                rows=slice((rows := part.shard_range(shard)).start, rows.stop),
                sites=sites,
                scores=None,
                reductions=[
                    ShardReduction(reducers, *each, part, shard) for each in enumerate(results)
                ],
            )
            for shard in range(part.n_shards)
        ]
        activations = {
            site: torch.cat([completion.activations.pop(site) for completion in completions])
            for site in list(completions[0].activations)
        }
        RequestCommit(commits)(Output(activations=activations))

    def _outgrows_its_angles(self, start: int, completions: Sequence[Completion]) -> bool:
        """Whether a sequence's rotary scaling changed after its first new token was read."""
        inputs, group = self.inputs, LengthGroups.of(self.model.checkpoint.config).group
        lengths = inputs.rows.prompts.sizes[start + np.arange(len(completions)) // inputs.per_input]
        return any(
            group(length + 1) != group(length + len(completion.ids))
            for length, completion in zip(lengths.tolist(), completions, strict=True)
        )

    def _contents(self, start: int, completions: Sequence[Completion]) -> SegmentContents:
        checkpoint, inputs = self.model.checkpoint, self.inputs
        items, tokens = inputs.tables(start, completions)
        rows, stop = GeneratedRows(tokens), start + len(completions) // inputs.per_input
        log_probs = pa.array(np.concatenate([each.log_probs.numpy() for each in completions]))
        dtype = torch.float32 if self._identity["upcast"] else self.model.dtype
        width = max(
            sum(map(math.prod, self.shapes.values())), checkpoint.depth * checkpoint.d_model
        )
        return {
            "items": items,
            "tokens": tokens,
            "rows": pa.Table.from_batches(rows.record_batches()).append_column(
                "log_prob", log_probs
            ),
            "n_rows": rows.n_rows,
            "d_model": checkpoint.d_model,
            "dtype": dtype_name(dtype),
            "shard_rows": choose_shard_rows(rows, width * dtype.itemsize),
            "head": head_of(checkpoint, rows),
            "provenance": self._provenance,
            "identity": self._identity | {"token_ids": rows.fingerprint()},
            "compression": self.settings.compression,
            "note": {"data": self._provenance["data"], "prompts": inputs.key, "stop": stop},
            "ended": stop == len(inputs),
        }

    def _stored_sites(self) -> list[Site]:
        """Those that are asked for, and those that the store has."""
        settings, checkpoint, named = self.settings, self.model.checkpoint, self.settings.sites
        layers = [] if settings.layers is None else parse_layers(settings.layers, checkpoint.depth)
        named = named.replace(" ", "").split(",") if isinstance(named, str) else named
        sites = [] if named is None else checkpoint.sites.expand(named)
        return in_order([*layers, *sites, *(self.store.sites if self.store else ())])

    def _count_held(self, store: Store) -> int:
        """How many of the inputs the store has. One of other settings or inputs is refused."""
        store.require_identity(self._identity)
        require_same_prompts(store, self._provenance)
        if stops := [note["stop"] for note in store.notes if note and self._is_ours(note)]:
            return int(max(stops))
        if not self.settings.append:
            raise StoreError(
                f"{store.path} holds the completions of other prompts.\n"
                "Use a new path. To add these after its own, pass append=True (--append)."
            )
        if any(edit.differs_by_item for edit in self.conditions.edits):
            raise InputError("an edit with a list of positions for each item cannot append.")
        store.require_ended()
        return 0

    def _is_ours(self, note: dict[str, Any] | None) -> bool:
        return note is not None and note.get("prompts") == self.inputs.key

    @property
    def _sampling(self) -> dict[str, Any]:
        """The keywords of a `Decoding`."""
        sampling = asdict(self.settings.part(SamplingSettings))
        return {name: value for name, value in sampling.items() if name != "samples"}

    @cached_property
    def _as_capture(self) -> CaptureSettings:
        """A generated store's rows are those of a capture under these edits."""
        settings = self.settings
        return CaptureSettings(
            settings.model, settings.data, settings.path, edits=self.conditions.edits
        )

    @cached_property
    def _identity(self) -> Identity:
        settings = self.settings
        identity = identity_of(
            self.model, self._as_capture, "text", self.store, upcast=self._upcast()
        )
        generation = self._sampling | {
            "samples": settings.samples,
            "seed": settings.seed if settings.temperature else None,
            "conditions": list(self.conditions.numbers),
            "condition_edits": list(self.conditions.numbers.values()),
        }
        return identity | {"tokens": "generated", "generation": generation}

    def _upcast(self) -> bool:
        """Whether to compute in float32: under every condition, so that all round alike."""
        model, rows = self.model, self.inputs.rows
        if self.settings.upcast or not model.needs_float32():
            return model.needs_float32()
        if self.store is not None:
            return self.store.identity["upcast"]
        items = range(min(len(rows), _MEASURED_PROMPTS))
        edits = self.conditions.edits
        if not any(edit.column or edit.differs_by_item for edit in edits):
            return model.blurs(edits, [rows.prompts[item] for item in items])
        return any(model.blurs(rows.edits_on(i, edits), [rows.prompts[i]]) for i in items)

    @cached_property
    def _provenance(self) -> Provenance:
        data = self.settings.data
        name = os.fspath(data) if isinstance(data, str | os.PathLike) else None
        return provenance_of(self.model, name, self.reading, self._as_capture)


def _in_segments(
    completions: Iterable[Completion], per_input: int, count: Callable[[], object]
) -> Iterator[list[Completion]]:
    """Runs of whole inputs' completions, each as much as a kill may lose."""
    some: list[Completion] = []
    n_bytes, wait_s, began = 0, FIRST_COMMIT_S, time.monotonic()
    for completion in completions:
        some.append(completion)
        count()
        n_bytes += sum(x.nbytes for x in completion.activations.values())
        is_due = n_bytes >= SEGMENT_BYTES or time.monotonic() - began >= wait_s
        if is_due and len(some) % per_input == 0:
            yield some
            some, n_bytes = [], 0
            wait_s, began = min(2 * wait_s, LATEST_COMMIT_S), time.monotonic()
    if some:
        yield some
