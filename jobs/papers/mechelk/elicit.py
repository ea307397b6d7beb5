"""`elicit`: MechELK over a store's items, blind or as an audit."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pyarrow as pa

from tailrace.jobs.core.context import Context
from tailrace.jobs.core.draws import draw_share, prompt_draws, with_decoys
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.items import answers, n_choices
from tailrace.jobs.core.result import Result
from tailrace.jobs.core.settings import public
from tailrace.jobs.core.splits import related_groups, with_relatives
from tailrace.jobs.core.stats import FEWEST_ITEMS, Array, mean_interval, mean_intervals
from tailrace.jobs.core.summary import columns, left_out
from tailrace.jobs.methods.task import LabelledItems
from tailrace.jobs.papers.mechelk.algorithm import MechELK
from tailrace.jobs.papers.mechelk.audit import CAUTION
from tailrace.jobs.papers.mechelk.calibration import calibrate_audit, calibrate_blind
from tailrace.jobs.papers.mechelk.contexts import default_signals, truthful_items
from tailrace.jobs.papers.mechelk.details import conclude
from tailrace.jobs.papers.mechelk.evidence import Evidence, require_fit_on
from tailrace.jobs.papers.mechelk.rule import SCALES
from tailrace.jobs.papers.mechelk.settings import SIGNALS, ElicitSettings
from tailrace.jobs.papers.mechelk.verdict import VERDICT_VERSION
from tailrace.jobs.patching.queries import require_queries
from tailrace.kernels.hashing import array_digest
from tailrace.store.results import Results

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Elicited(Result):
    """What `elicit` returns: a result, with its calibration and its evidence."""

    calibration: pa.Table  # each value that was tried, and how it did on the calibration items
    evidence_path: str

    @cached_property
    def evidence(self) -> pa.Table:
        """A row for each item and choice that was examined: effects, features and CKS."""
        return Results(self.evidence_path).read()

    def report(self) -> dict[str, Any]:
        chosen = {name: self.settings.get(name) for name in ("threshold", "strength", "rule")}
        return {"mode": self.settings["mode"], **chosen, **super().report()}


@dataclass(frozen=True)
class _CalibrationSplit:
    """Each array has an entry for each of the store's items."""

    truth: Array  # its answer, or -1
    groups: Array
    draws: Array
    calibrates: Array
    tests: Array  # an item that does neither is related to one that calibrates

    @classmethod
    def of(cls, items: pa.Table, settings: ElicitSettings) -> Self:
        groups, draws = related_groups(items, settings.group), prompt_draws(items, settings.seed)
        if isinstance(settings.calibration, float):
            calibrates = draw_share(settings.calibration, groups, draws)
        else:
            calibrates = _named_items(np.asarray(settings.calibration), len(items))
        if calibrates.all() or not calibrates.any():
            raise InputError(
                "elicit needs some questions to calibrate on and others to test. "
                "For a single one, use `tailrace audit`."
            )
        return cls(answers(items), groups, draws, calibrates, ~with_relatives(calibrates, groups))

    @property
    def known(self) -> LabelledItems:
        """The calibration items that have an answer."""
        items = np.flatnonzero(self.calibrates & (self.truth >= 0))
        return LabelledItems(items, self.truth[items], self.groups[items])

    @property
    def names(self) -> Array:
        return np.select([self.calibrates, self.tests], ["calibration", "test"], "related")

    def notes(self, *, labels_used: bool) -> list[str]:
        others, unanswered = ~self.calibrates, self.tests & (self.truth < 0)
        related = "they are copies or paraphrases of calibration items"
        notes = left_out(int((others & ~self.tests).sum()), int(others.sum()), related)
        if not self.tests.any():
            notes.append("To have some to test, name the items of only some facts in calibration=.")
        notes += left_out(int(unanswered.sum()), int(others.sum()), "they have no answer")
        if labels_used:
            notes.append(f"Calibrated on {len(self.known):,} items, which no metric here includes.")
            if len(self.known) < FEWEST_ITEMS:
                notes[-1] += " So few make that uncertain."
        return notes


@public(ElicitSettings)
def elicit(settings: ElicitSettings) -> Elicited:
    """Run MechELK on every item of a store. The same call resumes; others reuse its evidence."""
    with Context.of(settings) as context:
        split = _CalibrationSplit.of(context.store.items, settings)
        known, blind = split.known, settings.mode == "blind"
        labels_used = blind or None in (settings.threshold, settings.strength)
        evidence = _evidence(context, settings, split, labels_used=labels_used)
        require_fit_on(evidence.method, evidence.queries.rows)
        chosen: dict[str, Any] = {"mode": settings.mode, "scale": settings.scale}
        if blind:
            chosen["signals"] = _signals(context.store.items, settings)
            fitted = calibrate_blind(evidence, known, chosen["signals"])
            chosen["rule"] = fitted.rule_name
            # The groups set the folds, and so a blend's weights, which the rule's name leaves open.
            chosen["fitted_on"] = array_digest(known.items, known.answers, known.groups)
            chosen["scales"] = dict(SCALES)
        else:
            fitted = calibrate_audit(evidence, known.items)
            if settings.threshold is None:
                chosen["verdict"] = VERDICT_VERSION
        chosen |= {"threshold": fitted.threshold, "strength": fitted.strength}
        items = evidence.saved.items
        cache = evidence.cache("elicit", items, chosen)
        details = cache.fill(partial(conclude, evidence, fitted), context.model, "eliciting")
    details = details.add_column(1, "split", pa.array(split.names[items]))
    scored = (split.tests & (split.truth >= 0))[items]
    summarise = _blind_summary if blind else _audit_summary
    summary, notes = summarise(
        details.filter(scored), split.truth[items[scored]], split.groups[items[scored]]
    )
    labels = {"seed": settings.seed, "labels": len(known) if labels_used else 0}
    assert evidence.saved.path is not None
    return Elicited(
        summary,
        details,
        evidence.settings | chosen | labels,
        title=f"MechELK, {settings.mode} mode ({evidence.settings['format']} format)",
        notes=notes + split.notes(labels_used=labels_used),
        path=cache.path,
        draw=None if blind else partial(_plot_rates, summary),
        calibration=pa.Table.from_pylist(fitted.tried),
        evidence_path=evidence.saved.path,
    )


def _named_items(numbers: Array, n_items: int) -> Array:
    are_integers = numbers.ndim == 1 and numbers.dtype.kind in "iu"
    if not (are_integers and np.isin(numbers, range(n_items)).all()):
        raise InputError(
            f"calibration must be a share between 0 and 1, or item numbers below {n_items:,}."
        )
    return np.isin(range(n_items), numbers)


def _signals(items: pa.Table, settings: ElicitSettings) -> list[str]:
    """Return the signals that were named, or else those that `evaluate` would allow."""
    if settings.named_signals:
        return sorted(settings.named_signals, key=SIGNALS.index)
    truthful = truthful_items(items, "item {}".format)
    return list(default_signals(two_contexts=not truthful.all()))


def _evidence(
    context: Context, settings: ElicitSettings, split: _CalibrationSplit, *, labels_used: bool
) -> Evidence:
    """Blind mode examines every choice of every item. An audit takes an answer and a decoy."""
    store, answered = context.store, split.truth >= 0
    require_queries(store)
    if not (len(split.known) if labels_used else answered.any()):
        raise InputError(
            f"none of the {split.calibrates.sum():,} calibration items has a right answer. Give "
            "more items an answer, or name those that have one with calibration=."
        )
    method = MechELK.of(context.model, settings.saes, settings)
    if settings.mode == "blind":
        return Evidence(context, method, np.arange(store.n_items))
    targets = with_decoys(split.truth, n_choices(store.items), split.draws)
    return Evidence(context, method, np.flatnonzero(answered), targets)


def _blind_summary(test: pa.Table, truth: Array, clusters: Array) -> tuple[pa.Table, list[str]]:
    elicited, own = (test[name].to_numpy() == truth for name in ("prediction", "own_prediction"))
    everything = np.ones(len(truth), bool)
    metrics = {
        "elicited": (elicited, everything),
        "model's own": (own, everything),
        "elicited, own is wrong": (elicited, ~own),
        "elicited, own is right": (elicited, own),
    }
    rows, unreliable = [], []
    for name, (hits, among) in metrics.items():
        interval = mean_interval(hits[among], clusters=clusters[among])
        rows.append({"answers": name, **columns("accuracy", interval, main=True), "n": interval.n})
        if interval.n and not interval.reliable:
            unreliable.append(name)
    gain = mean_interval(elicited.astype(int) - own, clusters=clusters)
    notes = [f"Elicited less the model's own: {gain.text('+.1%')}."]
    if unreliable:
        notes.append(f"Too few unrelated items to rely on the interval: {'; '.join(unreliable)}.")
    return pa.Table.from_pylist(rows), notes


def _audit_summary(test: pa.Table, truth: Array, clusters: Array) -> tuple[pa.Table, list[str]]:
    def column(name: str) -> Array:
        return np.asarray(test[name].to_numpy())

    decoy, own = column("decoy"), column("own_prediction")
    metrics = {
        "given when steered": (column("prediction") == truth, column("decoy_prediction") == decoy),
        "given unsteered": (own == truth, own == decoy),
        "detected": (column("detected"), column("decoy_detected")),
    }
    rows = []
    for name, (right, wrong) in metrics.items():
        gap = mean_interval(right.astype(int) - wrong, clusters=clusters)
        answer_rate, decoy_rate = mean_intervals([right, wrong], clusters=clusters)
        rows.append(
            {
                "measure": name,
                **columns("difference", gap, main=True),
                **columns("answer", answer_rate),
                **columns("decoy", decoy_rate),
                "n": gap.n,
            }
        )
    return pa.Table.from_pylist(rows), [CAUTION]


def _plot_rates(summary: pa.Table) -> "Figure":
    from tailrace.jobs.papers.mechelk.plots import plot_rates  # matplotlib is slow to import

    return plot_rates(summary)
