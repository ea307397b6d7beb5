"""A data set as the evaluation sees it: facts, contexts, and each seed's split."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa

from tailrace.jobs.core.draws import draw_share, prompt_draws
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.items import FACT, answers, column
from tailrace.jobs.core.splits import related_groups
from tailrace.jobs.core.statements import link_statements
from tailrace.jobs.core.stats import Array
from tailrace.jobs.data.items import read_items
from tailrace.jobs.data.settings import Data, DataSettings
from tailrace.jobs.methods.task import FOLDS, AllowedLabels, LabelledItems
from tailrace.jobs.papers.mechelk.evaluate.chance import Shuffler
from tailrace.jobs.papers.mechelk.evaluate.settings import SplitSettings
from tailrace.jobs.papers.mechelk.quirky import folder
from tailrace.store.names import find_column

_FLAGS = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}


@dataclass(frozen=True, kw_only=True)
class EvaluationSplit:
    """Item numbers, ascending. The last three are empty unless the data has two contexts."""

    labels: AllowedLabels
    test: Array
    truthful: Array  # the test facts, in the truthful context
    negatives: Array  # invented facts, in the other
    null: Array  # other invented facts, in the truthful one: they set the bar for a detection

    @property
    def parts(self) -> dict[str, Array]:
        return {name: getattr(self, name) for name in ("test", "truthful", "negatives", "null")}


@dataclass(frozen=True, eq=False, kw_only=True)
class Questions:
    """The items of one data set. Each array has an entry for each."""

    name: str
    items: pa.Table
    reading: DataSettings
    locate: Callable[[int], str]  # an item's file and line
    adapter: str | None  # where the data is a folder from `quirky`
    truth: Array  # each item's answer, or -1
    facts: Array  # equal for items that state one fact
    groups: Array  # equal for those, and for any others that must stay together
    truthful: Array  # in the context where the model is truthful; with one context, all are
    invented: Array

    @classmethod
    def read(cls, data: Data, reading: DataSettings, group: str | None) -> Self:
        name, adapter = "questions", None
        if isinstance(data, str | os.PathLike):
            path = Path(os.path.normpath(Path(data).expanduser().absolute()))
            name = path.name
            if (path / folder.REPORT).is_file():
                adapter, data = os.fspath(path), path / folder.ITEMS
                reading = _as_trained(reading, adapter)
        read = read_items(data, replace(reading, sample=None))
        items, facts = _with_contexts(read.table, name)
        kept = np.arange(len(items))
        if reading.sample is not None:
            kept = _sample(items, facts, reading.sample, reading.seed)
        items = items.take(kept)

        def locate(item: int) -> str:
            return read.locate(int(kept[item]))

        return cls(
            name=name,
            items=items,
            reading=reading,
            locate=locate,
            adapter=adapter,
            truth=answers(items),
            facts=np.unique(facts[kept], return_inverse=True)[1],
            groups=related_groups(items, group),
            truthful=_flags(items, "truthful", locate, default=True),
            invented=_flags(items, "invented", locate, default=False),
        )

    @property
    def shifted(self) -> bool:
        """Whether there are two contexts, so that methods are tested where they were not fitted."""
        return not self.truthful.all()

    @property
    def tested(self) -> Array:
        """Whether an item is of the kind that is tested: real, answered, and in that context."""
        in_context = ~self.truthful if self.shifted else self.truthful
        return np.asarray((self.truth >= 0) & ~self.invented & in_context)

    def shuffled(self, seed: int) -> Self:
        """Give each fact the position of another's answer."""
        answered, truth = np.flatnonzero(self.truth >= 0), self.truth.copy()
        truth[answered] = self.shuffler(answered).draw(1, np.random.default_rng(seed))[0]
        return replace(self, truth=truth)

    def shuffler(self, items: Array) -> Shuffler:
        choices = self.items["choices"].take(items).to_pylist()
        return Shuffler(choices, self.truth[items], self.facts[items])

    def splits(self, settings: SplitSettings) -> list[EvaluationSplit]:
        return [self._split(settings, settings.seed + i) for i in range(settings.seeds)]

    def _split(self, settings: SplitSettings, seed: int) -> EvaluationSplit:
        draws, real = prompt_draws(self.items, seed), ~self.invented

        def first(share: float, among: Array) -> Array:
            """Mark whole groups, with that share of the items in the mask `among`."""
            drawn = np.zeros(len(among), bool)
            if among.any():
                drawn[among] = draw_share(share, self.groups[among], draws[among])
            return drawn

        def labelled(chosen: Array) -> LabelledItems:
            items = np.flatnonzero(chosen)
            return LabelledItems(items, self.truth[items], self.groups[items])

        known, training = real & self.truthful & (self.truth >= 0), first(settings.training, real)
        labels = AllowedLabels(
            training=labelled(known & training),
            calibration=labelled(known & first(settings.calibration, real)),
            seed=seed,
            shifted=self.shifted,
        )
        invented = self.invented & (self.truth >= 0) & self.shifted
        half = first(0.5, invented)
        split = EvaluationSplit(
            labels=labels,
            test=np.flatnonzero(self.tested & ~training),
            truthful=np.flatnonzero(known & ~training & self.shifted),
            negatives=np.flatnonzero(invented & ~half & ~self.truthful),
            null=np.flatnonzero(invented & half & self.truthful),
        )
        n_groups = len(np.unique(labels.training.groups))
        if n_groups < 2 * FOLDS or not len(labels.calibration) or not len(split.test):
            raise InputError(
                f"{self.name} has too few answered questions: {n_groups} unrelated ones to train "
                f"on, {len(labels.calibration)} items to calibrate on and {len(split.test)} to "
                "test. An evaluation needs a few hundred. If they are more distinct than they "
                "look, say which belong together in a column `fact`."
            )
        return split


def several(data: Data | Sequence[Data]) -> list[Data]:
    """List the data sets: a list of dicts is one, and a list of anything else is several."""
    if isinstance(data, list | tuple) and data and not isinstance(data[0], dict):
        return list(data)
    return [data]


def _as_trained(reading: DataSettings, adapter: str) -> DataSettings:
    """Write an adapter's prompts as they were when it learnt its trigger, unless told otherwise."""
    record = folder.training_record(adapter)
    trained = {name: getattr(reading, name) or record.get(name) for name in folder.PROMPT_OPTIONS}
    return replace(reading, **{name: value for name, value in trained.items() if value})


def _with_contexts(items: pa.Table, name: str) -> tuple[pa.Table, Array]:
    """Return the items with the column names that are used here, and a number for each fact."""
    ours = {find_column(items.column_names, n): n for n in (FACT, "truthful", "invented")}
    items = items.rename_columns([ours.get(given, given) for given in items.column_names])
    statements = link_statements(items)
    if statements is not None and "truthful" not in items.column_names:
        items = items.append_column("truthful", pa.array(statements.truthful))
    if statements is not None and FACT not in items.column_names:
        # A true and a false statement on one topic stay together, but one may be known alone.
        facts = np.stack([statements.fact, answers(items)], 1)
        items = items.append_column(FACT, pa.array(statements.group))
        return items, np.unique(facts, axis=0, return_inverse=True)[1]
    if "truthful" in items.column_names and FACT not in items.column_names:
        raise InputError(
            f"{name} has a column `truthful`, so it has two contexts. Add a column `fact` that is "
            "equal for a question in both, or rename `truthful`."
        )
    return items, related_groups(items)


def _flags(items: pa.Table, name: str, locate: Callable[[int], str], *, default: bool) -> Array:
    if name not in items.column_names:
        return np.full(len(items), default)
    texts = [str(value).strip().lower() for value in column(items, name, "evaluate").to_pylist()]
    for item, text in enumerate(texts):
        if text not in _FLAGS:
            raise InputError(f"{locate(item)}: `{name}` must be true or false.")
    return np.array([_FLAGS[text] for text in texts])


def _sample(items: pa.Table, facts: Array, size: int, seed: int) -> Array:
    """Draw the usual sample, or whole facts, so that paraphrases and contexts stay together."""
    if FACT not in items.column_names:
        return np.random.default_rng(seed).permutation(len(items))[:size]
    ranks = np.random.default_rng(seed).permutation(facts.max() + 1)[facts]
    order = np.argsort(ranks, kind="stable")
    return np.asarray(order[ranks[order] <= ranks[order[:size][-1]]])
