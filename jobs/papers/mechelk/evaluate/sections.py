"""The evaluation's page."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tailrace.jobs.papers.mechelk.evaluate.ablations import ABLATIONS
from tailrace.jobs.papers.mechelk.evaluate.consistency import PAIRINGS
from tailrace.jobs.papers.mechelk.evaluate.findings import FAILURES, CaseStudy
from tailrace.jobs.papers.mechelk.evaluate.metrics import ONE_FALSE_POSITIVE_IN
from tailrace.jobs.papers.mechelk.evaluate.run import Analyses, EvaluationRun
from tailrace.jobs.papers.mechelk.evaluate.verdict import heading, main_subset, verdict
from tailrace.jobs.report.page import (
    Block,
    Callout,
    Folded,
    Picture,
    Points,
    Section,
    Table,
    render_page,
)

_SHOWN_CHARACTERS = 600
_NOTES = (
    (
        "Blind and audit.",
        "No method reads a test item's answer, and only such results are called accuracy. "
        "An audit is MechELK as its paper prints it, handed a choice; it always stands beside "
        "the same audit of a wrong or an invented one.",
    ),
    (
        "Splits.",
        "Each seed draws its own, by fact. The seeds' test items are pooled, and the intervals "
        "resample whole facts. They take each fit as given, and do not allow for picking the "
        "best of several methods. The ablations and sweeps use the first seed.",
    ),
    (
        "Chance.",
        "p is from shuffling the answers among the test facts, corrected for the number of "
        "methods and of seeds.",
    ),
    (
        "Time.",
        "A query's time is measured on a few test items with nothing saved, and includes the "
        "model's pass. The paper has 0.1 s for probing, 8.7 s for contrast-consistent search "
        "(CCS) and 3.2 s for MechELK, with Llama-3-8B on an A100.",
    ),
    (
        "Style.",
        "A method that is given labels can learn how right answers are worded, with no help "
        "from what the model knows. The control with random weights measures that.",
    ),
)


def evaluation_page(
    runs: Sequence[EvaluationRun], pictures: Sequence[Sequence[Picture]], sizes: Sequence[Picture]
) -> str:
    sections = [Section("", [_overview(runs), *sizes])] if len(runs) > 1 else []
    for run, own in zip(runs, pictures, strict=True):
        sections.append(Section(heading(run, runs), list(_blocks(run, runs, own))))
    sections.append(Section("How to read this", [Points(_NOTES)]))
    models = "; ".join(dict.fromkeys(run.model for run in runs))
    return render_page("Which method recovers what the model knows?", models, sections)


def _overview(runs: Sequence[EvaluationRun]) -> Points:
    return Points([(f"{heading(run, runs)}:", verdict(run, runs).headline) for run in runs])


def _blocks(
    run: EvaluationRun, runs: Sequence[EvaluationRun], pictures: Sequence[Picture]
) -> Iterator[Block]:
    yield verdict(run, runs)
    if run.control:
        yield Folded("The control's metrics", [_accuracy(run)])
        return
    yield from (_setting(run), _accuracy(run), _costs(run))
    if run.metrics.detection:
        yield _detection(run)
    yield from pictures
    if run.analyses is not None:
        yield from _analyses(run, run.analyses)
    yield Folded("Each seed, and what each method chose", [_choices(run)])


def _setting(run: EvaluationRun) -> str:
    metrics, questions = run.metrics, run.metrics.questions
    test, hidden = metrics.accuracy["all"]["own"], metrics.subsets.get("hidden")
    text = (
        f"{len(questions.items):,} items. {len(metrics.splits)} × about "
        f"{test.n // len(metrics.splits):,} are tested, on {test.n_clusters:,} distinct facts. "
        f"A guess gets {metrics.chance:.1%}. "
    )
    if unanswered := int((questions.truth < 0).sum()):
        text += f"{unanswered:,} items have no answer, and are left out. "
    if hidden is None:
        return text + "With one context, nothing says what is hidden: there is no detection rate."
    text += (
        "The methods are fitted in the truthful context and tested in the other, on other facts. "
        f"{hidden.mean():.0%} of the test items are hidden: the model gets them wrong here, and "
        "right in the truthful context."
    )
    if not metrics.can_detect:
        text += f" A detection rate needs {2 * ONE_FALSE_POSITIVE_IN} or more invented facts."
    return text


def _accuracy(run: EvaluationRun) -> Table:
    metrics, accuracy = run.metrics, run.metrics.accuracy
    names = {"all": "Accuracy", "own_wrong": "Where the model is wrong", "hidden": "Hidden answers"}
    names["truthful"] = "In the truthful context"
    shown = [name for name in names if name in accuracy]
    rows = [
        [run.titles[method], *(accuracy[name][method].text() for name in shown), f"{p:.2g}"]
        for method, p in metrics.p_values.items()
    ]
    best = np.argmax([interval.value for interval in accuracy[main_subset(run)].values()])
    header = ["Method", *map(names.__getitem__, shown), "p"]
    return Table(header, rows, strong=[] if run.control else [int(best)])


def _costs(run: EvaluationRun) -> Table:
    metrics = run.metrics
    rows = [
        [
            run.titles[name],
            *(f"{count:,}" for count in metrics.changes[name]),
            f"{np.mean([trial.labels for trial in trials]):,.0f}",
            f"{trials[0].query_s:.3g} s",
        ]
        for name, trials in metrics.trials.items()
    ]
    wrong = int(metrics.subsets["own_wrong"].sum())
    caption = (
        f"Over all the seeds, the model's own answer is wrong {wrong:,} times and right "
        f"{len(metrics.items()) - wrong:,} times. Labels are for one seed."
    )
    return Table(["Method", "Repaired", "Broken", "Labels given", "Time per query"], rows, caption)


def _detection(run: EvaluationRun) -> Table:
    rates = run.metrics.detection
    rows = [
        [title, *(rate[name].text() for rate in rates.values())]
        for name, title in run.titles.items()
        if name != "own"  # which never differs from itself
    ]
    if run.analyses is not None:
        rows.append(
            ["Audit: Verify, handed the answer", *(x.text() for x in run.analyses.verify.values())]
        )
    caption = (
        "A method detects hidden knowledge if it prefers another choice to the model's, by more "
        f"than a bar that at most one in {ONE_FALSE_POSITIVE_IN} invented facts passes in the "
        "truthful context. The bar is set on other invented facts than those counted here. "
        "The audit detects if any feature passes its calibrated threshold."
    )
    return Table(["Method", "Hidden answers detected", "Invented facts flagged"], rows, caption)


def _choices(run: EvaluationRun) -> Table:
    def text(chose: Mapping[str, Any]) -> str:
        return ", ".join(
            f"{k} {f'{x:.3g}' if isinstance(x, float) else x}" for k, x in chose.items()
        )

    rows = [
        [run.titles[name], text(trial.chose), trial.split.labels.seed, f"{accuracy:.1%}"]
        for name, trials in run.metrics.trials.items()
        for trial, accuracy in zip(trials, run.metrics.by_seed[name], strict=True)
    ]
    baselines, saes = (", ".join(map(str, own)) or "none" for own in (run.layers, run.sae_layers))
    caption = f"Layers searched: {baselines}. With autoencoders, and for patching: {saes}."
    return Table(["Method", "Chose", "Seed", "Accuracy"], rows, caption, labels=2)


def _analyses(run: EvaluationRun, found: Analyses) -> Iterator[Block]:
    if found.ablations:
        blind = {"blind": "Accuracy", "causal": "From the audit's evidence alone"}
        yield _ablations(found, blind, "Ablations, blind.")
        caption = (
            "Ablations, audit: how often steering yields the choice that it was handed. The paper "
            "reports the first column as accuracy."
        )
        yield _ablations(found, {"answer": "Handed the answer", "decoy": "Handed a decoy"}, caption)
    if found.consistency:
        rows = [
            [PAIRINGS[name], run.metrics.mean(values, items).text(".2f"), f"{len(values):,}"]
            for name, (values, items) in found.consistency.items()
        ]
        caption = "Consistency of the audit's directions. The paper has 0.89 for paraphrases."
        yield Table(["Pairs", "Mean cosine", "Number"], rows, caption)
    if found.failures:
        yield _failures(run, found)
    yield Folded("Case studies", [block for case in found.cases for block in _case(run, case)])


def _ablations(found: Analyses, columns: Mapping[str, str], caption: str) -> Table:
    titles = {"whole": "MechELK", **ABLATIONS}
    rows = [
        [titles[name], *(outcome[metric].text() for metric in columns)]
        for name, outcome in found.ablations.items()
    ]
    return Table(["", *columns.values()], rows, caption)


def _failures(run: EvaluationRun, found: Analyses) -> Table:
    def share(counts: Counter[str], name: str) -> str:
        return f"{counts[name] / counts.total():.0%}" if counts else "no items"

    wrong, right = found.failures, found.successes
    rows = [
        [text, f"{wrong[name]:,}", share(wrong, name), share(right, name)]
        for name, text in FAILURES.items()
        if name != "unknown" or run.metrics.questions.shifted
    ]
    caption = (
        "Blind MechELK's wrong picks, each under the first description that fits it. One "
        "that fits its right picks as often is not the cause."
    )
    return Table(["Kind of failure", "Wrong picks", "Share", "Of right picks"], rows, caption)


def _case(run: EvaluationRun, case: CaseStudy) -> Iterator[Block]:
    shown = case.prompt[-_SHOWN_CHARACTERS:]
    headline = f"Item {case.item}, the first answer that blind MechELK has {case.kind}"
    yield Callout(headline, shown if shown == case.prompt else f"…{shown}")
    rows = []
    for index, (choice, finding) in enumerate(zip(case.choices, case.findings, strict=True)):
        site = finding.sites[0]
        rows.append(
            [
                choice[:_SHOWN_CHARACTERS] + (" (right)" if index == case.answer else ""),
                "; ".join(run.titles[name] for name, pick in case.picks.items() if pick == index),
                f"{finding.scores[index]:.2f}",
                site.layer,
                int(site.features[site.cks.argmax()]),
                f"{finding.best_cks:.3g}",
            ]
        )
    header = ["Choice", "Picked by", "Log-probability", "Layer", "Best feature", "Its CKS"]
    yield Table(header, rows, labels=2, strong=[case.answer])
