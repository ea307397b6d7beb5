"""One model on one data set: everything that the report says of it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

from tailrace.jobs.core.progress import waiting
from tailrace.jobs.methods.task import Method, Task
from tailrace.jobs.papers.mechelk.evaluate.consistency import Cosines, consistency
from tailrace.jobs.papers.mechelk.evaluate.findings import CaseStudy, Findings
from tailrace.jobs.papers.mechelk.evaluate.metrics import Metrics
from tailrace.jobs.papers.mechelk.evaluate.model_under_test import ModelUnderTest
from tailrace.jobs.papers.mechelk.evaluate.settings import CONTROLS
from tailrace.jobs.papers.mechelk.evaluate.sweeps import MechELKSweeps, Outcome
from tailrace.jobs.papers.mechelk.evaluate.trials import run_trials
from tailrace.jobs.papers.mechelk.evidence import Evidence
from tailrace.jobs.papers.mechelk.methods.task import evidence_of


@dataclass(frozen=True, kw_only=True)
class Analyses:
    """The paper's analyses of MechELK. Those that need passes may be empty."""

    layers: dict[str, Counter[int]]
    consistency: dict[str, Cosines]
    failures: Counter[str]
    successes: Counter[str]  # the same descriptions, of right picks
    cases: list[CaseStudy]
    verify: Outcome  # Verify's own detection and false positives, when it is handed the answer
    verdict: Outcome  # the same, by the audit's verdict against decoys
    ablations: dict[str, Outcome]
    strengths: dict[float, Outcome]
    thresholds: dict[float, Outcome]
    scale: str  # of the strengths

    @classmethod
    def of(cls, evidence: Evidence, metrics: Metrics, *, passes: bool) -> Self:
        findings, sweeps = Findings(evidence, metrics), MechELKSweeps(evidence, metrics)
        return cls(
            layers=findings.layers(),
            consistency=consistency(findings),
            failures=findings.kinds(right=False),
            successes=findings.kinds(right=True),
            cases=findings.cases(),
            verify=sweeps.verify_rates() if metrics.can_detect else {},
            verdict=sweeps.verdict_rates() if metrics.can_detect and passes else {},
            ablations=sweeps.ablations() if passes else {},
            strengths=sweeps.strengths() if passes else {},
            thresholds=sweeps.thresholds() if passes else {},
            scale=str(evidence.method.settings.scale),
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class EvaluationRun:
    """The methods' results on one model and data set, or on a control of those."""

    model: str
    parameters: int  # in its blocks and embeddings
    control: str | None  # one of `CONTROLS`
    store: str
    layers: Sequence[int]  # where the baselines looked
    sae_layers: Sequence[int]  # where MechELK did
    titles: dict[str, str]  # by method
    metrics: Metrics
    analyses: Analyses | None
    controls: dict[str, "EvaluationRun"] = field(default_factory=dict)  # of this run, by name

    @classmethod
    def of(
        cls,
        tested: ModelUnderTest,
        task: Task,
        methods: Sequence[Method],
        control: str | None = None,
    ) -> Self:
        questions, settings = tested.questions, tested.settings
        label = f"{questions.name}, {CONTROLS[control]}" if control else questions.name
        trials = run_trials(task, methods, questions.splits(settings), label, timing=not control)
        metrics, analyses = Metrics(questions, task.own.argmax(1), trials), None
        if "mechelk" in trials and not control:
            with waiting("analysing"):
                analyses = Analyses.of(evidence_of(task), metrics, passes=settings.analyses)
        return cls(
            model=tested.name,
            parameters=tested.parameters,
            control=control,
            store=task.store.path,
            layers=task.layers,
            sae_layers=task.sae_layers,
            titles={method.name: method.title for method in methods},
            metrics=metrics,
            analyses=analyses,
        )

    @property
    def data(self) -> str:
        return self.metrics.questions.name

    @property
    def with_controls(self) -> list["EvaluationRun"]:
        return [self, *self.controls.values()]

    @property
    def key(self) -> dict[str, str | None]:
        """The columns that tell its rows from those of other runs."""
        return {"model": self.model, "data": self.data, "control": self.control}
