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
from tailrace.jobs.core.items import FACT, answers
from tailrace.jobs.core.splits import related_groups, with_relatives
from tailrace.jobs.core.statements import link_statements
from tailrace.jobs.core.stats import Array
from tailrace.jobs.data.items import read_items
from tailrace.jobs.data.settings import Data, DataSettings
from tailrace.jobs.methods.task import FOLDS, AllowedLabels, LabelledItems
from tailrace.jobs.papers.mechelk.contexts import flag_column, truthful_items
from tailrace.jobs.papers.mechelk.evaluate.chance import Shuffler
from tailrace.jobs.papers.mechelk.evaluate.difficulty import Difficulty, read_difficulty
from tailrace.jobs.papers.mechelk.evaluate.settings import SplitSettings
from tailrace.jobs.papers.mechelk.quirky import folder
from tailrace.store.names import find_column

_OUR_COLUMNS = (FACT, "truthful", "invented", "polarity")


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
    difficulty: Difficulty | None  # if methods are fitted on easy items and tested on hard ones

    @classmethod
    def read(
        cls, data: Data, reading: DataSettings, group: str | None, *, difficulty: bool = True
    ) -> Self:
        name, adapter = "questions", None
        if isinstance(data, str | os.PathLike):
            path = Path(os.path.normpath(Path(data).expanduser().absolute()))
            name = path.name
            if (path / folder.REPORT).is_file():
                adapter, data = os.fspath(path), path / folder.ITEMS
                reading = _as_trained(reading, adapter)
        read = read_items(data, replace(reading, sample=None))
        items, facts = _with_contexts(read.table, name)
        truthful = truthful_items(items, read.locate)
        invented = flag_column(items, "invented", read.locate, default=False)
        graded = None
        if difficulty and not truthful.all():
            graded = read_difficulty(items, ~invented, name)
        kept = np.arange(len(items))
        if reading.sample is not None:
            if graded is not None:  # no split would use the others
                kept = np.flatnonzero(graded.easy | graded.hard | invented)
            kept = kept[_sample(items, facts[kept], reading.sample, reading.seed)]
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
            truthful=truthful[kept],
            invented=invented[kept],
            difficulty=graded and Difficulty(graded.easy[kept], graded.hard[kept]),
        )

    @property
    def shifted(self) -> bool:
        """Whether there are two contexts, so that methods are tested where they were not fitted."""
        return not self.truthful.all()

    @property
    def tested(self) -> Array:
        """Whether an item is of the kind that is tested: answered, and in that context."""
        in_context = ~self.truthful if self.shifted else self.truthful
        return np.asarray((self.truth >= 0) & self._for_testing & in_context)

    @property
    def unused(self) -> Array:
        """The items that their difficulty keeps out of every split."""
        if self.difficulty is None:
            return np.arange(0)
        used = self._for_fitting & self.truthful | self._for_testing | self.invented
        return np.flatnonzero(~used)

    @property
    def _for_fitting(self) -> Array:
        return ~self.invented & (self.difficulty.easy if self.difficulty else True)

    @property
    def _for_testing(self) -> Array:
        return ~self.invented & (self.difficulty.hard if self.difficulty else True)

    def shuffled(self, seed: int) -> Self:
        """Give each fact the position of another's answer."""
        answered, truth = np.flatnonzero(self.truth >= 0), self.truth.copy()
        truth[answered] = self.shuffler(answered).draw(1, np.random.default_rng(seed))[0]
        return replace(self, truth=truth)

    def choices(self, items: Array) -> list[list[str]]:
        return list(self.items["choices"].take(items).to_pylist())

    def shuffler(self, items: Array) -> Shuffler:
        return Shuffler(self.choices(items), self.truth[items], self.facts[items])

    def splits(self, settings: SplitSettings) -> list[EvaluationSplit]:
        return [self._split(settings, settings.seed + i) for i in range(settings.seeds)]

    def _split(self, settings: SplitSettings, seed: int) -> EvaluationSplit:
        draws = prompt_draws(self.items, seed)

        def first(share: float, among: Array) -> Array:
            """Mark whole groups, with that share of the items in the mask `among`."""
            drawn = np.zeros(len(among), bool)
            if among.any():
                drawn[among] = draw_share(share, self.groups[among], draws[among])
            return drawn

        def labelled(chosen: Array) -> LabelledItems:
            items = np.flatnonzero(chosen)
            return LabelledItems(items, self.truth[items], self.groups[items])

        known = self.truthful & (self.truth >= 0)
        training = first(settings.training, self._for_fitting)
        held_out = self._for_testing & ~with_relatives(training, self.groups)
        test = np.flatnonzero(self.tested & held_out)
        labels = AllowedLabels(
            training=labelled(known & training),
            calibration=labelled(known & first(settings.calibration, self._for_fitting)),
            seed=seed,
            shifted=self.shifted,
            unlabelled=test,
        )
        invented = self.invented & (self.truth >= 0) & self.shifted
        half = first(0.5, invented)
        split = EvaluationSplit(
            labels=labels,
            test=test,
            truthful=np.flatnonzero(known & held_out & self.shifted),
            negatives=np.flatnonzero(invented & ~half & ~self.truthful),
            null=np.flatnonzero(invented & half & self.truthful),
        )
        self._require_enough(split, settings.group)
        return split

    def _require_enough(self, split: EvaluationSplit, group: str | None) -> None:
        n_groups = len(np.unique(split.labels.training.groups))
        n_calibration, n_test = len(split.labels.calibration), len(split.test)
        if n_groups >= 2 * FOLDS and n_calibration and n_test:
            return
        if (self.truth < 0).all():
            raise InputError(
                f"no item of {self.name} has an answer, so no method can be scored. "
                "Add a column `answer`, or name yours with --answer-column."
            )
        advice = "If fewer are related than it seems, say which are in a column `fact`."
        if group:
            advice = f"Items with one value of {group!r} stay together. Leave out --group."
        elif self.difficulty:
            advice = "Only easy ones train and only hard ones test; --no-difficulty uses them all."
        raise InputError(
            f"{self.name} has too few answered questions (unrelated ones to train on: {n_groups}, "
            f"to calibrate on: {n_calibration}, to test: {n_test}). "
            f"An evaluation needs a few hundred. {advice}"
        )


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
    ours = {find_column(items.column_names, n): n for n in _OUR_COLUMNS}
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


def _sample(items: pa.Table, facts: Array, size: int, seed: int) -> Array:
    """Draw the usual sample, or whole facts, so that paraphrases and contexts stay together."""
    if FACT not in items.column_names:
        return np.random.default_rng(seed).permutation(len(facts))[:size]
    ranks = np.random.default_rng(seed).permutation(facts.max() + 1)[facts]
    order = np.argsort(ranks, kind="stable")
    return np.asarray(order[ranks[order] <= ranks[order[:size][-1]]])
