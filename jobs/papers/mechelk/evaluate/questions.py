"""A data set as the evaluation sees it: facts, contexts, and each seed's split."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa

from tailrace.jobs.core.draws import draw_share, prompt_draws
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.items import FACT, answers, column
from tailrace.jobs.core.splits import group_columns, group_items
from tailrace.jobs.core.stats import Array
from tailrace.jobs.data.items import load_items
from tailrace.jobs.data.settings import Data, DataSettings
from tailrace.jobs.methods.task import FOLDS, Given, Labelled
from tailrace.jobs.papers.mechelk.evaluate.chance import Shuffler
from tailrace.jobs.papers.mechelk.evaluate.settings import Design


@dataclass(frozen=True, kw_only=True)
class Split:
    """Item numbers, ascending. The last three are empty unless the data has two contexts."""

    given: Given
    test: Array
    truthful: Array  # the test facts, in the truthful context
    negatives: Array  # invented facts, in the other
    null: Array  # other invented facts, in the truthful one: they set the bar for a detection

    @property
    def parts(self) -> dict[str, Array]:
        return {name: getattr(self, name) for name in ("test", "truthful", "negatives", "null")}


@dataclass(frozen=True, eq=False, kw_only=True)
class Questions:
    name: str
    items: pa.Table
    adapter: str | None  # where the data is a folder from `quirky`
    truth: Array  # each item's answer, or -1
    facts: Array  # equal for items that state one fact
    groups: Array  # equal for those, and for any that `group` keeps together
    truthful: Array  # in the context where the model is truthful; with one context, all are
    invented: Array

    @classmethod
    def read(cls, data: Data, settings: DataSettings, group: str | None) -> Self:
        name, adapter = "questions", None
        if isinstance(data, str | os.PathLike):
            name = Path(os.path.normpath(Path(data).absolute())).name
            if Path(data, "quirky.json").is_file():
                adapter, data = os.fspath(data), Path(data, "items.jsonl")
        items = _with_contexts(load_items(data, replace(settings, sample=None))[0], name)
        if settings.sample is not None:
            items = items.take(_sample(items, settings.sample, settings.seed))
        return cls(
            name=name,
            items=items,
            adapter=adapter,
            truth=answers(items),
            facts=_linked(items),
            groups=_linked(items, group),
            truthful=_flags(items, "truthful", name, default=True),
            invented=_flags(items, "invented", name, default=False),
        )

    @property
    def shifted(self) -> bool:
        return not self.truthful.all()

    @property
    def tested(self) -> Array:
        """Whether an item is of the kind that is tested: real, answered, and in that context."""
        return np.asarray((self.truth >= 0) & ~self.invented & (self.truthful != self.shifted))

    def shuffled(self, seed: int) -> Self:
        """With each fact given the position of another's answer."""
        answered, truth = np.flatnonzero(self.truth >= 0), self.truth.copy()
        truth[answered] = self.shuffler(answered).draw(1, np.random.default_rng(seed))[0]
        return replace(self, truth=truth)

    def shuffler(self, items: Array) -> Shuffler:
        choices = self.items["choices"].take(items).to_pylist()
        return Shuffler(choices, self.truth[items], self.facts[items])

    def labelled(self, items: Array) -> Labelled:
        return Labelled(items, self.truth[items], self.groups[items])

    def splits(self, design: Design) -> list[Split]:
        return [self._split(design, design.seed + i) for i in range(design.seeds)]

    def _split(self, design: Design, seed: int) -> Split:
        draws, real = prompt_draws(self.items, seed), ~self.invented

        def first(share: float, among: Array) -> Array:
            drawn = np.zeros(len(among), bool)
            if among.any():
                drawn[among] = draw_share(share, self.groups[among], draws[among])
            return drawn

        known, training = real & self.truthful & (self.truth >= 0), first(design.training, real)
        given = Given(
            training=self.labelled(np.flatnonzero(known & training)),
            calibration=self.labelled(np.flatnonzero(known & first(design.calibration, real))),
            seed=seed,
            shifted=self.shifted,
        )
        invented = self.invented & (self.truth >= 0) & self.shifted
        half = first(0.5, invented)
        split = Split(
            given=given,
            test=np.flatnonzero(self.tested & ~training),
            truthful=np.flatnonzero(known & ~training & self.shifted),
            negatives=np.flatnonzero(invented & ~half & ~self.truthful),
            null=np.flatnonzero(invented & half & self.truthful),
        )
        facts = len(np.unique(given.training.groups))
        if facts < 2 * FOLDS or not len(given.calibration) or not len(split.test):
            raise InputError(
                f"{self.name} has too few answered questions: {facts} distinct facts to train on, "
                f"{len(given.calibration)} items to calibrate on and {len(split.test)} to test. "
                "An evaluation needs a few hundred."
            )
        return split


def several(data: Data | Sequence[Data]) -> list[Data]:
    """A list of dicts is one data set, and a list of anything else is several."""
    if isinstance(data, list | tuple) and data and not isinstance(data[0], dict):
        return list(data)
    return [data]


def _with_contexts(items: pa.Table, name: str) -> pa.Table:
    """Under the names that are used here. In EleutherAI's sets, Alice is the truthful one."""
    ours = (FACT, "truthful", "invented", "character")
    tidy = {given: given.strip().lower() for given in items.column_names}
    items = items.rename_columns(
        [new if new in ours and new not in tidy else given for given, new in tidy.items()]
    )
    names = set(items.column_names)
    if {"character", "alice_label"} <= names and "truthful" not in names:
        speakers = list(map(str, items["character"].to_pylist()))
        items = items.append_column("truthful", pa.array([who == "Alice" for who in speakers]))
        if FACT not in names:
            said = zip(items["prompt"].to_pylist(), speakers, strict=True)
            items = items.append_column(FACT, pa.array([x.replace(who, "") for x, who in said]))
    elif "truthful" in names and FACT not in names:
        raise InputError(
            f"{name} has a column `truthful`, so it has two contexts. Add a column `fact` that is "
            "equal for a question in both, or rename `truthful`."
        )
    return items


def _flags(items: pa.Table, name: str, source: str, *, default: bool) -> Array:
    if name not in items.column_names:
        return np.full(len(items), default)
    texts = [str(value).strip().lower() for value in column(items, name, "evaluate").to_pylist()]
    flags = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}
    for item, text in enumerate(texts):
        if text not in flags:
            raise InputError(f"item {item} of {source}: `{name}` must be true or false.")
    return np.array([flags[text] for text in texts])


def _linked(items: pa.Table, group: str | None = None) -> Array:
    return group_items(items, group_columns(items, group))


def _sample(items: pa.Table, size: int, seed: int) -> Array:
    """The usual sample; or whole facts, so that paraphrases and contexts stay together."""
    if FACT not in items.column_names:
        return np.random.default_rng(seed).permutation(len(items))[:size]
    groups = _linked(items)
    ranks = np.random.default_rng(seed).permutation(groups.max() + 1)[groups]
    order = np.argsort(ranks, kind="stable")
    return np.asarray(order[ranks[order] <= ranks[order[:size][-1]]])
