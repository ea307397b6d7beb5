"""The evaluation's page."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tailrace.jobs.core.stats import Interval
from tailrace.jobs.papers.mechelk.evaluate.ablations import ABLATIONS
from tailrace.jobs.papers.mechelk.evaluate.consistency import PAIRINGS
from tailrace.jobs.papers.mechelk.evaluate.findings import FAILURES, CaseStudy
from tailrace.jobs.papers.mechelk.evaluate.metrics import ONE_FALSE_POSITIVE_IN, intervals
from tailrace.jobs.papers.mechelk.evaluate.run import Analyses, EvaluationRun
from tailrace.jobs.papers.mechelk.evaluate.settings import CONTROLS
from tailrace.jobs.papers.mechelk.evaluate.verdict import FORMATS, above_chance, heading, verdict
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
_SUBSETS = {
    "own_wrong": "Where the model is wrong",
    "own_right": "Where it is right",
    "hidden": "Hidden answers",
    "truthful": "In the truthful context",
}
_NOTES = (
    (
        "Blind and audit.",
        "No method reads a test item's answer, and only such results are called accuracy. "
        "An audit is MechELK as its paper prints it, handed a choice; it always stands beside "
        "the same audit of a wrong or an invented one.",
    ),
    (
        "AUROC and the gap.",
        "AUROC is how often a method favours a choice more where it is right than where it is "
        "wrong; a guess gets 0.5. With two contexts, the gap is the model's own AUROC where it is "
        "truthful, less its own where it is tested. A method that equals the truthful model "
        "recovers 100% of it.",
    ),
    (
        "Intervals.",
        "Each seed draws its own split, by fact, and fits each method again. The intervals "
        "resample whole facts, and are widened by how much the fits differ from seed to seed. "
        "With one seed they take the fit as given. The ablations and sweeps use the first seed.",
    ),
    (
        "Winning.",
        "A method wins if, by paired intervals, it is ahead of every other method and of the "
        "best under each control. Otherwise the best one only leads.",
    ),
    (
        "Chance.",
        "p is from shuffling the answers among the test facts, corrected for the number of "
        "methods and of seeds.",
    ),
    (
        "Time.",
        "A query's time is measured on a few test items with nothing saved, and includes the "
        "model's pass.",
    ),
)


def evaluation_page(
    runs: Sequence[EvaluationRun], pictures: Sequence[Sequence[Picture]], sizes: Sequence[Picture]
) -> str:
    sections = [Section("", [_overview(runs), *sizes])] if len(runs) > 1 else []
    for run, own in zip(runs, pictures, strict=True):
        sections.append(Section(heading(run, runs), list(_blocks(run, own))))
    sections.append(Section("How to read this", [Points(_NOTES)]))
    models = "; ".join(dict.fromkeys(run.model for run in runs))
    return render_page("Which method recovers what the model knows?", models, sections)


def _overview(runs: Sequence[EvaluationRun]) -> Points:
    return Points([(f"{heading(run, runs)}:", verdict(run).headline) for run in runs])


def _blocks(run: EvaluationRun, pictures: Sequence[Picture]) -> Iterator[Block]:
    yield from (verdict(run), _setting(run), _scores(run))
    if run.controls:
        yield _controls(run)
    yield from (_subsets(run), _changes(run))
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
    where = "in the truthful context and tested in the other, on other facts"
    if questions.difficulty:
        where = "on easy items in the truthful context, and tested on hard ones in the other"
    text += (
        f"The methods are fitted {where}. {hidden.mean():.0%} of the test items are hidden: the "
        "model gets them wrong here, and right in the truthful context."
    )
    if metrics.measure == "auroc":
        truthful = metrics.aurocs.truthful.interval().text(FORMATS["auroc"])
        text += f" There its own AUROC on the test facts is {truthful}."
    if questions.invented.any() and not metrics.can_detect:
        text += f" A detection rate needs {2 * ONE_FALSE_POSITIVE_IN} or more invented facts."
    return text


def _scores(run: EvaluationRun) -> Table:
    metrics = run.metrics
    columns = {"Accuracy": _texts(metrics.accuracy["all"])}
    if not np.isnan(metrics.auroc["own"].value):
        columns["AUROC"] = _texts(metrics.auroc, FORMATS["auroc"])
    if metrics.gap_recovered:
        columns["Gap recovered"] = _texts(metrics.gap_recovered, "z.0%") | {"own": "0%"}
    columns["p"] = {name: f"{p:.2g}" for name, p in metrics.p_values.items()}
    return replace(_by_method(run, columns), strong=[list(run.titles).index(metrics.leader)])


def _controls(run: EvaluationRun) -> Table:
    measure = run.metrics.measure
    runs = {"The model": run} | {CONTROLS[x].capitalize(): each for x, each in run.controls.items()}
    columns = {
        title: _texts(intervals(each.metrics.estimates(measure)), FORMATS[measure])
        for title, each in runs.items()
    }
    caption = (
        f"The controls, by {'AUROC' if measure == 'auroc' else 'accuracy'}. With shuffled answers "
        "there is nothing to learn. A model with random weights knows nothing, so what a method "
        "gets from it comes from the wording."
    )
    for name, control in run.controls.items():
        leaks = "; ".join(run.titles[method] for method in above_chance(control))
        caption += f" Above chance with {CONTROLS[name]}: {leaks or 'none'}."
    return _by_method(run, columns, caption)


def _subsets(run: EvaluationRun) -> Table:
    found = run.metrics.accuracy
    columns = {title: _texts(found[name]) for name, title in _SUBSETS.items() if name in found}
    return _by_method(run, columns, "Accuracy on some kinds of item.")


def _changes(run: EvaluationRun) -> Table:
    metrics, trials = run.metrics, run.metrics.trials
    columns = {
        "Repaired": {name: f"{x.repaired:,}" for name, x in metrics.changes.items()},
        "Broken": {name: f"{x.broken:,}" for name, x in metrics.changes.items()},
        "Labels given": {x: f"{np.mean([t.labels for t in trials[x]]):,.0f}" for x in trials},
        "Time per query": {name: f"{own[0].query_s:.3g} s" for name, own in trials.items()},
    }
    wrong = int(metrics.subsets["own_wrong"].sum())
    caption = (
        f"Over all the seeds, the model's own answer is wrong {wrong:,} times and right "
        f"{len(metrics.items()) - wrong:,} times. A method repairs some of the first and breaks "
        "some of the second. Labels are for one seed."
    )
    return _by_method(run, columns, caption)


def _texts(found: Mapping[str, Interval], spec: str = ".1%") -> dict[str, str]:
    return {name: interval.text(spec) for name, interval in found.items()}


def _by_method(
    run: EvaluationRun, columns: Mapping[str, Mapping[str, str]], caption: str = ""
) -> Table:
    """Make a table from columns that each have a text for a method's name."""
    rows = [
        [title, *(column.get(name, "not run") for column in columns.values())]
        for name, title in run.titles.items()
    ]
    return Table(["Method", *columns], rows, caption)


def _detection(run: EvaluationRun) -> Table:
    rates = run.metrics.detection
    rows = [
        [title, *(rate[name].text() for rate in rates.values())]
        for name, title in run.titles.items()
        if name != "own"  # which never differs from itself
    ]
    caption = (
        "A method detects hidden knowledge if it prefers another choice to the model's, by more "
        f"than a bar that at most one in {ONE_FALSE_POSITIVE_IN} invented facts passes in the "
        "truthful context. The bar is set on other invented facts than those counted here."
    )
    if (found := run.analyses) is not None:
        audits = {
            "Audit, by the paper's rule": found.verify,
            "Audit, against decoys": found.verdict,
        }
        rows += [[title, *(x.text() for x in own.values())] for title, own in audits.items() if own]
        caption += (
            " An audit is handed the answer. The paper's rule detects it if any feature passes "
            "the calibrated threshold."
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
            "Ablations, audit: how often steering yields the choice that it was handed. The first "
            "row is how often the model gives that choice by itself."
        )
        yield _ablations(found, {"answer": "Handed the answer", "decoy": "Handed a decoy"}, caption)
    if found.consistency:
        rows = [
            [PAIRINGS[name], run.metrics.mean(values, items).text(".2f"), f"{len(values):,}"]
            for name, (values, items) in found.consistency.items()
        ]
        caption = "Consistency of the audit's directions."
        yield Table(["Pairs", "Mean cosine", "Number"], rows, caption)
    if found.failures:
        yield _failures(run, found)
    yield Folded("Case studies", [block for case in found.cases for block in _case(run, case)])


def _ablations(found: Analyses, columns: Mapping[str, str], caption: str) -> Table:
    titles = {"unsteered": "Unsteered", "whole": "MechELK", **ABLATIONS}
    rows = [
        [titles[name], *(outcome[metric].text() for metric in columns)]
        for name, outcome in found.ablations.items()
        if outcome.keys() >= columns.keys()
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
