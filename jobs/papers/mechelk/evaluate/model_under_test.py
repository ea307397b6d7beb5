"""One model and one data set: checked together before any weight is read, and then captured."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import pyarrow as pa

from tailrace.engine.errors import ModelError
from tailrace.engine.model import Model
from tailrace.engine.models.checkpoint import Checkpoint
from tailrace.engine.models.random_weights import Untrained
from tailrace.engine.parallel.memory import Sizes
from tailrace.jobs.capture.job import Prepared, prepare
from tailrace.jobs.capture.settings import CaptureSettings
from tailrace.jobs.core.context import Context
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.fingerprints import fingerprints_of, model_differences
from tailrace.jobs.core.layers import parse_layers
from tailrace.jobs.data.items import Items
from tailrace.jobs.methods.task import Task
from tailrace.jobs.papers.mechelk.algorithm import MechELK
from tailrace.jobs.papers.mechelk.evaluate.questions import Questions
from tailrace.jobs.papers.mechelk.evaluate.settings import EvaluateSettings
from tailrace.jobs.papers.mechelk.evidence import require_fit_on
from tailrace.jobs.papers.mechelk.layers import steerable_layers
from tailrace.jobs.papers.mechelk.methods.task import MechELKTask
from tailrace.jobs.papers.mechelk.quirky.folder import training_record
from tailrace.jobs.sae.load import SAEs
from tailrace.kernels.hashing import array_digest, digest
from tailrace.store.io.files import open_files
from tailrace.store.schema import dtype_name

# The columns that a capture keeps. Any other may change without a new capture being needed.
_STORED = (
    "prompt",
    "choices",
    "answer",
    "id",
    "subject",
    "fact",
    "context",
    "truthful",
    "invented",
    "polarity",
)
_CONVERSATION = ("messages", "system", "tools", "chat_template_kwargs")


@dataclass(frozen=True, eq=False)
class ModelUnderTest:
    """A model with its autoencoders, and the questions that it is asked."""

    name: str
    model: Model
    borrowed: bool  # a model that came loaded is left so
    saes: SAEs | None
    questions: Questions
    settings: EvaluateSettings

    def checked(self) -> Self:
        """Take the questions' adapter, if they have one, and refuse whatever could not be run."""
        tested = self
        if self.questions.adapter is not None:
            adapted = _with_adapter(self.model.checkpoint, self.questions.adapter)
            tested = replace(self, model=Model(adapted, self.model.placement), borrowed=False)
        _ = tested.prepared
        return tested

    @property
    def parameters(self) -> int:
        """How many there are in its blocks and embeddings."""
        sizes = Sizes.of(self.model.checkpoint)
        return sizes.weights(range(sizes.depth + 1))

    @cached_property
    def layers(self) -> list[int]:
        return parse_layers(self.settings.layers, self.model.checkpoint.depth)

    @cached_property
    def sae_layers(self) -> list[int]:
        if self.saes is None:
            return []
        checkpoint = self.model.checkpoint
        self.saes.check(d_model=checkpoint.d_model, depth=checkpoint.depth)
        return steerable_layers(self.saes, self.settings.mechelk, checkpoint.depth)

    @property
    def identity(self) -> str:
        """A digest of everything about it that decides a report's metrics."""
        saes = None if self.saes is None else [self.sae_layers, self.saes.fingerprint]
        graded = [array_digest(mask) for mask in self.questions.difficulty or ()]
        return digest([self._capture_digest, self.layers, saes, *graded])

    @cached_property
    def prepared(self) -> Prepared:
        """The capture. Its store is named by what is in it, so no two ever meet in one."""
        label, reading = re.sub(r"[^\w.-]+", "-", self.questions.name)[:40], self.questions.reading
        path = f"{open_files(self.settings.out).path}/stores/{label}-{self._capture_digest[:12]}"
        # The last layer gives the model's own scores.
        layers = sorted({*self.layers, *self.sae_layers, self.model.checkpoint.depth})
        table = self._stored_items
        settings = reading.part(CaptureSettings, model=self.model, data=table, path=path)
        items = Items(table, "cloze", self.questions.locate)
        return prepare(replace(settings, layers=layers), items)

    @contextmanager
    def captured(self) -> Iterator[Task]:
        """Load the model, try its autoencoders, and capture whatever the store lacks."""
        with nullcontext() if self.borrowed else self.model:
            if self.saes is None:
                context = Context(self.prepared.run(), given_model=self.model)
                yield Task(context, self.layers, unused=self.questions.unused)
                return
            mechelk = MechELK.of(self.model, self.saes, self.settings.mechelk)
            if not isinstance(self.model.checkpoint, Untrained):
                require_fit_on(mechelk, self.prepared.rows)
            context = Context(self.prepared.run(), given_model=self.model)
            yield MechELKTask.of(context, self.layers, mechelk, self.questions.unused)

    @contextmanager
    def captured_with_random_weights(self) -> Iterator[Task]:
        """As `captured`, for an untrained twin. The model makes room, and is then put back."""
        was_loaded = "schedule" in vars(self.model)
        self.model.close()
        twin = Model(Untrained(self.model.checkpoint), self.model.placement)
        try:
            with replace(self, model=twin, borrowed=False).captured() as task:
                yield task
        except ModelError as error:
            advice = "To do without the control with random weights, pass --controls shuffled."
            raise ModelError(f"{error}\n{advice}") from error
        if was_loaded:
            _ = self.model.schedule

    @cached_property
    def _stored_items(self) -> pa.Table:
        items = self.questions.items
        is_chat = self.questions.reading.chat or "messages" in items.column_names
        names = _STORED + _CONVERSATION if is_chat else _STORED
        return items.select([name for name in names if name in items.column_names])

    @cached_property
    def _capture_digest(self) -> str:
        reading = self.questions.reading
        model = [fingerprints_of(self.model.checkpoint), dtype_name(self.model.dtype)]
        template = [reading.chat, reading.date, *filter(None, [reading.chat_template_kwargs])]
        return digest([model, template, self._stored_items.to_pydict()])


def _with_adapter(checkpoint: Checkpoint, folder: str) -> Checkpoint:
    """Return the model that a folder from `quirky` was trained from, with that folder's adapter."""
    if "weights" not in model_differences(checkpoint, training_record(folder)):
        adapted = checkpoint.with_adapter(folder)
        if checkpoint.adapter is None or not model_differences(checkpoint, adapted):
            return adapted
    raise InputError(
        f"{folder} has an adapter for another model than {checkpoint.name}.\n"
        f"Name the model that it was trained from, or pass only {folder}/items.jsonl."
    )
