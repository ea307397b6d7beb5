"""One model on one data set: everything that the report says of it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from tailrace.jobs.core.progress import waiting
from tailrace.jobs.core.stats import Array, Interval
from tailrace.jobs.methods.task import Method, Task
from tailrace.jobs.papers.mechelk.evaluate.consistency import consistency
from tailrace.jobs.papers.mechelk.evaluate.findings import Findings
from tailrace.jobs.papers.mechelk.evaluate.measures import Measures
from tailrace.jobs.papers.mechelk.evaluate.questions import Questions
from tailrace.jobs.papers.mechelk.evaluate.settings import CONTROLS, Design
from tailrace.jobs.papers.mechelk.evaluate.sweeps import Outcome, Sweeps
from tailrace.jobs.papers.mechelk.evaluate.trials import run_trials


@dataclass(frozen=True, kw_only=True)
class Analyses:
    """The paper's analyses of MechELK. The last three need more passes, and may be empty."""

    layers: dict[str, Counter[int]]
    consistency: dict[str, tuple[Array, Array]]
    failures: Counter[str]
    successes: Counter[str]  # the same descriptions, of right picks
    cases: list[dict[str, Any]]
    verify: Outcome  # Verify's own detection and false positives, when it is handed the answer
    ablations: dict[str, Outcome]
    strengths: dict[float, Outcome]
    thresholds: dict[float, Outcome]

    @classmethod
    def of(cls, task: Task, measures: Measures, *, passes: bool) -> Self:
        findings = Findings(task, measures)
        sweeps = Sweeps(task, measures, measures.trials["mechelk"][0])
        return cls(
            layers=findings.layers(),
            consistency=consistency(findings),
            failures=findings.kinds(right=False),
            successes=findings.kinds(right=True),
            cases=findings.cases(),
            verify=_verify(sweeps, measures) if measures.can_detect else {},
            ablations=sweeps.ablations() if passes else {},
            strengths=sweeps.strengths() if passes else {},
            thresholds=sweeps.thresholds() if passes else {},
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class Run:
    model: str
    parameters: int  # in its blocks and embeddings
    control: str | None  # one of `CONTROLS`
    store: str
    layers: dict[str, Sequence[int]]  # where the baselines looked, and where MechELK did
    titles: dict[str, str]  # by method
    measures: Measures
    analyses: Analyses | None

    @classmethod
    def of(
        cls,
        task: Task,
        questions: Questions,
        methods: Sequence[Method],
        design: Design,
        **names: Any,
    ) -> Self:
        label = ", ".join(filter(None, [questions.name, CONTROLS.get(names["control"])]))
        trials = run_trials(task, methods, questions.splits(design), label)
        measures, analyses = Measures(questions, task.own.argmax(1), trials), None
        if "mechelk" in trials and not names["control"]:
            with waiting("analysing"):
                analyses = Analyses.of(task, measures, passes=design.analyses)
        return cls(
            store=task.store.path,
            layers={"baselines": task.layers, "saes": task.mechelk.layers if task.mechelk else []},
            titles={method.name: method.title for method in methods},
            measures=measures,
            analyses=analyses,
            **names,
        )

    @property
    def data(self) -> str:
        return self.measures.questions.name

    @property
    def key(self) -> dict[str, str | None]:
        return {"model": self.model, "data": self.data, "control": self.control}


def _verify(sweeps: Sweeps, measures: Measures) -> Outcome:
    """As the paper counts a detection: a feature passes the calibrated threshold (Eq. 8)."""

    def rate(part: str, among: Array | slice) -> Interval:
        flags = [
            sweeps.best_slopes(trial.split.parts[part])[:, 0] > trial.chose["threshold"]
            for trial in measures.trials["mechelk"]
        ]
        return measures.mean(np.concatenate(flags)[among], measures.items(part)[among])

    hidden = rate("test", measures.subsets["hidden"])
    return {"detection": hidden, "false_positives": rate("negatives", slice(None))}
