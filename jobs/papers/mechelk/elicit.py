"""`elicit`: MechELK over a store's items, blind or as an audit."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from tailrace.engine.request import Ints
from tailrace.jobs.core.common_settings import ModelOrName
from tailrace.jobs.core.draws import draw_share, prompt_draws, with_decoys
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.items import answers, facts, n_choices, subset
from tailrace.jobs.core.result import Result
from tailrace.jobs.core.splits import group_columns, group_items
from tailrace.jobs.core.stats import FEWEST_ITEMS, Array, mean_interval, mean_intervals
from tailrace.jobs.core.store import Store, open_store
from tailrace.jobs.core.summary import columns, left_out
from tailrace.jobs.papers.mechelk.algorithm import MechELK
from tailrace.jobs.papers.mechelk.audit import CAUTION
from tailrace.jobs.papers.mechelk.evidence import Evidence
from tailrace.jobs.papers.mechelk.modes import calibrate_audit, calibrate_blind, conclude
from tailrace.jobs.papers.mechelk.rule import SIGNALS
from tailrace.jobs.papers.mechelk.settings import Settings, require_one_of
from tailrace.jobs.patching.queries import StoredQueries, borrowed
from tailrace.jobs.sae.load import SAESource
from tailrace.kernels.hashing import array_digest
from tailrace.store.io.location import Location
from tailrace.store.results import Results

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Elicited(Result):
    calibration: pa.Table  # each value that was tried, and how it did on the calibration items
    evidence_path: str

    @cached_property
    def evidence(self) -> pa.Table:
        """A row for each item and choice that was examined: effects, features and CKS."""
        return Results(self.evidence_path).read()

    def report(self) -> dict[str, Any]:
        chosen = {name: self.settings.get(name) for name in ("threshold", "strength", "rule")}
        return {"mode": self.settings["mode"], **chosen, **super().report()}


def elicit(
    store: Location | Store,
    saes: SAESource,
    *,
    mode: str = "blind",
    calibration: float | Sequence[int] | Ints = 0.1,
    seed: int = 42,
    signals: str | Sequence[str] = SIGNALS,
    model: ModelOrName | None = None,
    out: Location | None = None,
    **options: Any,
) -> Elicited:
    """Run MechELK on every item. The same call resumes, and others reuse its evidence.

    mode: "blind" examines every choice and never reads a test item's answer. "audit" hands the
        algorithm the right answer, and then a wrong one as a decoy.
    calibration: the share of items that is held out to set the threshold, the strength and blind
        mode's rule, drawn by `seed`; or those items' numbers.
    signals: what blind mode's rule may use, of "own", "audit" and "features".
    Other keywords are those of `audit` and of `load`.
    """
    require_one_of("mode", mode, ("blind", "audit"))
    signals = signals.split(",") if isinstance(signals, str) else list(signals)
    for signal in signals or [""]:
        require_one_of("a signal", signal, SIGNALS)
    settings, load_options = Settings.split(options, "elicit")
    store, blind = open_store(store), mode == "blind"
    with borrowed(model, load_options, store) as ours:
        method = MechELK.of(ours, saes, settings)
        queries = StoredQueries(store, ours, method.layers)
        groups, truth = (
            group_items(store.items, group_columns(store.items, None)),
            answers(store.items),
        )
        draws = prompt_draws(store.items, seed)
        held = _split(calibration, groups, draws)
        known = np.flatnonzero(held & (truth >= 0))
        needs_labels = blind or None in (settings.threshold, settings.strength)
        if not (len(known) if needs_labels else (truth >= 0).any()):
            raise InputError(
                f"none of the {held.sum():,} calibration items has a right answer. Give more items "
                "an answer, or name those that have one with calibration=."
            )
        items = np.arange(store.n_items) if blind else np.flatnonzero(truth >= 0)
        targets = None if blind else with_decoys(truth, n_choices(store.items), draws)
        evidence = Evidence(replace(method, stored=queries), queries, items, targets, out)
        more: dict[str, Any] = {"mode": mode, "scale": settings.scale}
        if blind:
            fitted = calibrate_blind(evidence, known, truth[known], groups[known], signals)
            more["rule"] = fitted.rule_name
            more["fitted_on"] = array_digest(known, truth[known])
        else:
            fitted = calibrate_audit(evidence, known)
        more |= {"threshold": fitted.threshold, "strength": fitted.strength}
        ledger = evidence.ledger("elicit", items, **more)
        details = ledger.fill(partial(conclude, evidence, fitted), ours, "eliciting")
    details = details.add_column(1, "split", pa.array(np.where(held[items], "calibration", "test")))
    tested = ~held[items] & (truth[items] >= 0)
    summarise = _blind_summary if blind else _audit_summary
    clusters = subset(facts(store.items), items[tested])
    summary, notes = summarise(details.filter(tested), truth[items[tested]], clusters)
    notes += left_out(int((truth[~held] < 0).sum()), int((~held).sum()), "they have no answer")
    if needs_labels:
        few = " So few make that uncertain." * (len(known) < FEWEST_ITEMS)
        notes.append(f"Calibrated on {len(known):,} items, which no figure here includes.{few}")
    assert evidence.saved.path is not None
    return Elicited(
        summary,
        details,
        evidence.settings | more | {"seed": seed, "labels": len(known) * needs_labels},
        title=f"MechELK, {mode} mode ({evidence.settings['format']} format)",
        notes=notes,
        path=ledger.path,
        draw=None if blind else partial(_plot_rates, summary),
        calibration=pa.Table.from_pylist(fitted.tried),
        evidence_path=evidence.saved.path,
    )


def _split(calibration: float | Sequence[int] | Ints, groups: Array, draws: Array) -> Array:
    """Which items calibrate. Drawn by share, copies and paraphrases fall on one side."""
    asked, held = np.asarray(calibration), np.zeros(len(groups), bool)
    if asked.ndim == 0 and asked.dtype.kind == "f" and 0 < asked < 1:
        held = draw_share(float(asked), groups, draws)
    elif asked.ndim == 1 and asked.dtype.kind in "iu" and np.isin(asked, range(len(held))).all():
        held[asked] = True
    else:
        raise InputError(
            f"calibration must be a share between 0 and 1, or item numbers below {len(held):,}."
        )
    if held.all() or not held.any():
        raise InputError(
            "elicit needs some questions to calibrate on and others to test. "
            "For a single one, use `tailrace audit`."
        )
    return held


def _blind_summary(
    test: pa.Table, truth: Array, clusters: Array | None
) -> tuple[pa.Table, list[str]]:
    elicited, own = (test[name].to_numpy() == truth for name in ("prediction", "own_prediction"))
    everything = np.ones(len(truth), bool)
    measures = {
        "elicited": (elicited, everything),
        "model's own": (own, everything),
        "elicited, own is wrong": (elicited, ~own),
        "elicited, own is right": (elicited, own),
    }
    rows = []
    for name, (hits, among) in measures.items():
        interval = mean_interval(hits[among], clusters=subset(clusters, among))
        rows.append({"answers": name, **columns("accuracy", interval, main=True), "n": interval.n})
    gain = mean_interval(elicited.astype(int) - own, clusters=clusters)
    notes = [f"Elicited less the model's own: {gain.text('+.1%')}."]
    if few := [row["answers"] for row in rows if 0 < row["n"] < FEWEST_ITEMS]:
        notes.append(f"Too few items to rely on the interval: {'; '.join(few)}.")
    return pa.Table.from_pylist(rows), notes


def _audit_summary(
    test: pa.Table, truth: Array, clusters: Array | None
) -> tuple[pa.Table, list[str]]:
    def column(name: str) -> Array:
        return np.asarray(test[name].to_numpy(), int)

    decoy, own = column("decoy"), column("own_prediction")
    measures = {
        "given when steered": (column("prediction") == truth, column("decoy_prediction") == decoy),
        "given unsteered": (own == truth, own == decoy),
        "detected": (column("detected"), column("decoy_detected")),
    }
    rows = []
    for name, (right, wrong) in measures.items():
        gap, *rates = mean_intervals([right.astype(int) - wrong, right, wrong], clusters=clusters)
        row = {"measure": name, **columns("difference", gap, main=True)}
        rows.append(row | columns("answer", rates[0]) | columns("decoy", rates[1]) | {"n": gap.n})
    return pa.Table.from_pylist(rows), [CAUTION]


def _plot_rates(summary: pa.Table) -> "Figure":
    from tailrace.jobs.papers.mechelk.plots import plot_rates  # matplotlib is slow to import

    return plot_rates(summary)
