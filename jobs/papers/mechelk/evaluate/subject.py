"""One model and one data set: checked together before any weight is read, and then captured."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from tailrace.engine.model import Model
from tailrace.engine.models.checkpoint import Checkpoint
from tailrace.engine.models.random_weights import Untrained
from tailrace.engine.parallel.memory import Sizes
from tailrace.jobs.capture.job import Prepared, prepare
from tailrace.jobs.capture.settings import CaptureSettings
from tailrace.jobs.core.common_settings import ModelOrName
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.layers import parse_layers
from tailrace.jobs.core.models import closing_own
from tailrace.jobs.core.option_types import Layers
from tailrace.jobs.data.settings import DataSettings
from tailrace.jobs.methods.task import Task
from tailrace.jobs.papers.mechelk.algorithm import MechELK
from tailrace.jobs.papers.mechelk.evaluate.questions import Questions
from tailrace.jobs.papers.mechelk.settings import Settings
from tailrace.jobs.sae.load import SAEs
from tailrace.kernels.hashing import digest
from tailrace.store import manifest
from tailrace.store.io.files import open_files
from tailrace.store.io.location import Location
from tailrace.store.schema import dtype_name

_CARRIED = ("choices", "answer", "id", "subject", "fact", "context", "truthful", "invented")


@dataclass(frozen=True, eq=False)
class Subject:
    name: str
    model: Model
    given: ModelOrName  # a model that came loaded is left so
    questions: Questions
    layers: list[int]
    mechelk: MechELK | None
    reading: DataSettings
    out: str

    @classmethod
    def find(
        cls,
        name: str,
        model: Model,
        given: ModelOrName,
        questions: Questions,
        saes: SAEs | None,
        layers: Layers,
        settings: Settings,
        reading: DataSettings,
        out: Location,
    ) -> Self:
        if questions.adapter is not None:
            model = Model(_with_adapter(model.checkpoint, questions.adapter), model.placement)
        mechelk = None if saes is None else MechELK.of(model, saes, settings)
        chosen, folder = parse_layers(layers, model.checkpoint.depth), open_files(out).path
        found = cls(name, model, given, questions, chosen, mechelk, reading, folder)
        _ = found.prepared
        return found

    def untrained(self) -> Self:
        model = Model(Untrained(self.model.checkpoint), self.model.placement)
        mechelk = self.mechelk and replace(self.mechelk, model=model)
        return replace(self, model=model, mechelk=mechelk)

    @property
    def parameters(self) -> int:
        sizes = Sizes.of(self.model.checkpoint)
        return sizes.weights(range(sizes.depth + 1))

    @property
    def identity(self) -> str:
        mechelk = self.mechelk and [self.mechelk.layers, self.mechelk.saes.fingerprint]
        return digest([self._source, self.layers, mechelk])

    @cached_property
    def prepared(self) -> Prepared:
        """Its store is named by what is in it, so no two captures ever meet in one."""
        items, reading = self.questions.items, self.reading
        text = "messages" if "messages" in items.column_names else "prompt"
        table = items.select([text, *(name for name in _CARRIED if name in items.column_names)])
        label = re.sub(r"[^\w.-]+", "-", self.questions.name)[:40]
        layers = {*self.layers, *(self.mechelk.layers if self.mechelk else ())}
        return prepare(
            CaptureSettings(
                self.model,
                table,
                f"{self.out}/stores/{label}-{self._source[:12]}",
                layers=sorted({*layers, self.model.checkpoint.depth}),
                format="cloze",
                chat=reading.chat,
                date=reading.date,
            )
        )

    @contextmanager
    def captured(self) -> Iterator[Task]:
        with closing_own(self.model, self.given):
            yield Task(self.prepared.run(), self.model, self.layers, self.mechelk)

    @cached_property
    def _source(self) -> str:
        items, model = self.questions.items, self.model
        columns = [name for name in ("prompt", *_CARRIED) if name in items.column_names]
        made = [model.checkpoint.fingerprints, dtype_name(model.dtype)]
        shaped = [self.reading.chat, self.reading.date]
        return digest([made, shaped, items.select(columns).to_pydict()])


def _with_adapter(checkpoint: Checkpoint, folder: str) -> Checkpoint:
    """The model that a folder from `quirky` was trained from, with that folder's adapter."""
    trained = manifest.read_json(open_files(folder), "_training.json") or {}
    adapted = Checkpoint(checkpoint.name, checkpoint.revision, folder)
    ours, theirs = checkpoint.fingerprints, adapted.fingerprints
    adapted_otherwise = ours["adapter"] not in (None, theirs["adapter"])
    if ours["weights"] != trained.get("weights") or adapted_otherwise:
        raise InputError(
            f"{folder} has an adapter for another model than {checkpoint.name}.\n"
            f"Name the model that it was trained from, or pass only {folder}/items.jsonl."
        )
    return adapted
