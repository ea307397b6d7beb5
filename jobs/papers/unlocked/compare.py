"""`compare`: the base-against-tuned study on stores that are already captured."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from tailrace.jobs.core.context import Context
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.layers import choose_layers
from tailrace.jobs.core.settings import public
from tailrace.jobs.core.splits import Relations
from tailrace.jobs.core.stats import Array
from tailrace.jobs.core.store import Store, open_store
from tailrace.jobs.core.summary import left_out
from tailrace.jobs.core.translators import Translators
from tailrace.jobs.core.worker_settings import WorkerSettings
from tailrace.jobs.lens.device import layer_device
from tailrace.jobs.lens.logit_lens import LogitLens
from tailrace.jobs.lens.options import first_tokens, own_choices
from tailrace.jobs.lens.settings import TunedLens
from tailrace.jobs.papers.unlocked import checks
from tailrace.jobs.papers.unlocked.predictions import ROLES, SCHEMA, ModelPair, StoreRecord
from tailrace.jobs.papers.unlocked.report import StudyResult, check_folder, write_report
from tailrace.jobs.papers.unlocked.settings import CompareSettings
from tailrace.jobs.probe.settings import ProbeFitSettings
from tailrace.jobs.probe.training import TrainingSet


class _Side(NamedTuple):
    """The base or the tuned model of a pair."""

    context: Context
    record: StoreRecord
    tuned_lens: Translators | None


@public(CompareSettings)
def compare(settings: CompareSettings) -> StudyResult:
    """Run the logit lens and the probes on a base and a tuned store, and write the report."""
    return compare_stores(settings)


def compare_stores(settings: CompareSettings) -> StudyResult:
    """`compare`, for a caller that has its settings."""
    stores = [open_store(store) for store in checks.interleave(settings.base, settings.tuned)]
    lenses = [None] * len(stores) if settings.lenses is None else settings.lenses
    if len(lenses) != len(stores):
        raise InputError(f"give {len(stores)} tuned lenses: one for each store, base first.")
    layer_device(settings.device, settings)  # so that a wrong one is refused before the probes run
    sides = [_side(settings, store, lens) for store, lens in zip(stores, lenses, strict=True)]
    pairs = list(zip(sides[::2], sides[1::2], strict=True))
    for base, tuned in pairs:
        checks.check_same_items(base.context.store, tuned.context.store, settings.group)
    fingerprints = [store.fingerprint for store in stores]
    check_folder(settings.out, settings.overwrite, "fingerprint", fingerprints)
    predicted = [_predict(settings, pair) for pair in pairs]
    return write_report(predicted, settings.out, settings.overwrite)


def _side(settings: CompareSettings, store: Store, lens: TunedLens | None) -> _Side:
    identity, provenance = store.identity, store.provenance
    checks.check_study(identity["format"], store.items, identity["tokens"], identity["pool"])
    store.scores()  # refuses a store without them
    layers = choose_layers(store, settings.layers)
    checks.check_inner_layer(layers, provenance["depth"])
    tuned_lens = None if lens is None else Translators.open(lens, store, layers)
    if tuned_lens is not None:
        checks.check_unseen(tuned_lens.seen(Relations.of_store(store)))
    record = StoreRecord(
        name=provenance["model"],
        revision=provenance["revision"],
        adapter=provenance["adapter"],
        depth=provenance["depth"],
        layers=layers,
        dtype=store.dtype,
        fingerprint=store.fingerprint,
    )
    context = Context(store, settings.results, settings.part(WorkerSettings))
    return _Side(context, record, tuned_lens)


def _predict(settings: CompareSettings, sides: Sequence[_Side]) -> ModelPair:
    """Both models' own scores and every readout's picks, on the items that have an answer."""
    device = None if settings.device is None else str(settings.device)
    fitting = ProbeFitSettings(group=settings.group, shuffled=True, device=device)
    base, tuned = (TrainingSet(side.context, "answer", fitting) for side in sides)
    tuned.relations = base.relations  # the items are the same, and the folds must be
    store, kept = base.context.store, base.items
    readable = np.logical_and(*(first_tokens(side.context.store)[1][kept] for side in sides))
    any_related = len(np.unique(base.groups)) < len(kept)
    columns: dict[str, Any] = {"item": kept, "fact": base.groups if any_related else None}
    columns |= {name: store.items[name].take(kept) for name in ("prompt", "choices", "answer")}
    cautions = []
    for role, side, training in zip(ROLES, sides, (base, tuned), strict=True):
        scores, layers = side.context.store.scores(), side.record.layers
        columns[f"scores_of_{role}"] = scores["scores"].take(np.searchsorted(scores["item"], kept))
        results = training.out_of_fold(layers, f"{role} probe")
        probed, everywhere = results.read(layers), np.ones_like(readable)
        columns["fold"] = training.folds
        columns["shuffled_answer"] = probed["shuffled_truth"][: len(kept)]
        columns[f"probe_of_{role}"] = _by_item(probed, "prediction", kept, everywhere)
        columns[f"shuffled_of_{role}"] = _by_item(probed, "shuffled", kept, everywhere)
        below_chance = training.below_chance(results, layers)
        cautions += [f"{role.capitalize()} model: {note}" for note in below_chance]
        for name, details in _lenses(settings, side, role).items() if readable.any() else ():
            columns[f"{name}_of_{role}"] = _by_item(details, "prediction", kept, readable)
    present = {name: values for name, values in columns.items() if values is not None}
    table = pa.table({name: present.get(name, pa.nulls(len(kept))) for name in SCHEMA.names})
    return ModelPair(
        table=table.cast(SCHEMA),
        sources={role: side.record for role, side in zip(ROLES, sides, strict=True)},
        format=store.identity["format"],
        data=store.provenance["data"],
        notes=_notes(store.n_items, readable, any_related, settings.group),
        cautions=cautions,
    )


def _lenses(settings: CompareSettings, side: _Side, role: str) -> dict[str, pa.Table]:
    """The details of the logit lens, and of the tuned lens if there is one."""
    store, layers = side.context.store, side.record.layers
    kinds = {"lens": None} | ({"tuned_lens": side.tuned_lens} if side.tuned_lens else {})
    options, details = own_choices(store), {}
    for name, translators in kinds.items():
        readout = LogitLens(store, options, translators)
        details[name] = readout.compute(side.context, layers, settings.device, role).read(layers)
    return details


def _by_item(details: pa.Table, name: str, items: Array, valid: Array) -> pa.Array:
    """A readout's picks as a list over layers for each of `items`; null where not `valid`."""
    n_layers = len(details["layer"].unique())
    known = np.asarray(details["item"])[: len(details) // n_layers]
    picks = np.asarray(details[name]).reshape(n_layers, -1)
    values = picks[:, np.searchsorted(known, items[valid])].T.ravel()
    offsets = np.append(0, np.cumsum(valid * n_layers)).astype(np.int32)
    return pa.ListArray.from_arrays(offsets, values, mask=pa.array(~valid))


def _notes(n_items: int, readable: Array, any_related: bool, group: str | None) -> list[str]:
    notes = left_out(n_items - len(readable), n_items, "they have no right answer")
    if shared := int((~readable).sum()):
        notes.append(
            f"The logit lens cannot read {shared:,} of {len(readable):,} items, whose options "
            "share a first token. A panel that shows the lens leaves them out of every curve."
        )
    if any_related:
        grouped = f", and items with the same {group}," if group else ""
        notes.append(
            f"Copies and paraphrases of one question{grouped} stay in one fold, and count as one "
            "in the intervals and in McNemar’s test."
        )
    return notes
