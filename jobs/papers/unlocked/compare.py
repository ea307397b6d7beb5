"""`compare`: the base-against-tuned study on stores that are already captured."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.items import FACT, answers, column, facts, subset
from tailrace.jobs.core.layers import Workers, choose_layers
from tailrace.jobs.core.option_types import Layers
from tailrace.jobs.core.result import Result
from tailrace.jobs.core.stats import Array
from tailrace.jobs.core.store import Store, open_store
from tailrace.jobs.core.summary import left_out
from tailrace.jobs.data.columns import TYPES
from tailrace.jobs.lens.logit_lens import first_tokens, lens_details
from tailrace.jobs.lens.translators import Translators
from tailrace.jobs.papers.unlocked.predictions import READOUTS, ROLES, SCHEMA, Pair, Source
from tailrace.jobs.papers.unlocked.report import StudyResult, check_folder, write_report
from tailrace.jobs.probe.job import ProbeSettings, Training
from tailrace.jobs.report.publish import listed
from tailrace.store.io.location import Location
from tailrace.store.names import find_column

Stores: TypeAlias = Location | Store | Sequence[Location | Store]


def compare(
    base: Stores,
    tuned: Stores,
    out: Location,
    *,
    layers: Layers | None = None,
    group: str | None = None,
    lenses: Sequence[Location | Result] | None = None,
    results: Location | None = None,
    overwrite: bool = False,
    workers: int | None = None,
    address: str | None = None,
) -> StudyResult:
    """Run the lens and the probes on both stores, and write the report into the folder `out`.

    With lists of stores, each base and tuned store at the same place make a pair.
    group: a column whose equal values stay in one fold of the probes.
    lenses: a tuned lens for each store, in the order base, tuned, and so on for further pairs.
    results: where to save the readouts, if the stores are read-only.
    """
    where = Workers(workers=workers, address=address)
    stores = [open_store(store) for store in interleave(base, tuned)]
    if lenses is not None and len(listed(lenses)) != len(stores):
        raise InputError(f"give {len(stores)} tuned lenses: one for each store, base first.")
    tuned_lenses = [None] * len(stores) if lenses is None else list(lenses)
    sources = [_source(store, layers) for store in stores]
    for store, source, tuned_lens in zip(stores, sources, tuned_lenses, strict=True):
        if tuned_lens is not None:
            Translators.open(tuned_lens, store, source.layers)
    places = [slice(first, first + 2) for first in range(0, len(stores), 2)]
    for first, second in (stores[place] for place in places):
        _check_items(first, second, group)
    check_folder(out, overwrite, "fingerprint", [store.fingerprint for store in stores])
    pairs = [
        _predict(stores[p], sources[p], tuned_lenses[p], group, results, where) for p in places
    ]
    return write_report(pairs, out, overwrite)


def interleave(base: Any, tuned: Any) -> list[Any]:
    """Base, tuned, base, tuned and so on, from two values or two lists."""
    bases, tuneds = listed(base), listed(tuned)
    if len(bases) != len(tuneds) or not bases:
        raise InputError(
            f"there are {len(bases)} base and {len(tuneds)} tuned; give them in pairs."
        )
    return [each for pair in zip(bases, tuneds, strict=True) for each in pair]


def check_study(format: str, items: pa.Table, tokens: str | None, pool: str | None) -> None:
    others = ", ".join(name for name in items.column_names if name not in TYPES) or "none"
    if format == "text":
        raise InputError(
            "a study needs questions with choices, in letters or cloze format. Name them with "
            f"--choices-columns (other columns: {others}).\n"
            "For text with labels, use `capture` and then `probe`."
        )
    if items["answer"].null_count == len(items):
        raise InputError(
            "a study needs the right answers, and no column has them. Name it with "
            f"--answer-column (other columns: {others})."
        )
    if pool or tokens == "assistant":
        raise InputError("a study reads the prompt's last token. Leave out --pool and --tokens.")


def check_inner_layer(layers: Sequence[int], depth: int) -> None:
    if min(layers) == depth:
        raise InputError("a study needs a layer before the last. Use --layers even:10, say.")


def _source(store: Store, layers: Layers | None) -> Source:
    identity, provenance = store.identity, store.provenance
    check_study(identity["format"], store.items, identity["tokens"], identity["pool"])
    store.scores()  # refuses a store without them
    chosen = choose_layers(store, layers)
    check_inner_layer(chosen, provenance["depth"])
    return Source(
        name=provenance["model"],
        revision=provenance["revision"],
        adapter=provenance["adapter"],
        depth=provenance["depth"],
        layers=chosen,
        dtype=store.dtype,
        fingerprint=store.fingerprint,
    )


def _check_items(base: Store, tuned: Store, group: str | None) -> None:
    def refuse(difference: str) -> InputError:
        return InputError(
            f"{base.path} and {tuned.path} cannot be compared: {difference}.\n"
            "Capture both from the same data, with the same format, sample and seed."
        )

    if base.n_items != tuned.n_items:
        raise refuse(f"they have {base.n_items:,} and {tuned.n_items:,} items")
    if base.identity["format"] != tuned.identity["format"]:
        raise refuse(f"their formats are {base.identity['format']} and {tuned.identity['format']}")
    for name in ("choices", "prompt", "answer", FACT, *([group] if group else [])):
        if name in TYPES and base.items[name].equals(tuned.items[name]):
            continue
        ours, theirs = (_values(store.items, name) for store in (base, tuned))
        if ours == theirs:
            continue
        if ours is None or theirs is None:
            raise refuse(f"only one has the column {name!r}")
        item = next(i for i, (a, b) in enumerate(zip(ours, theirs, strict=True)) if a != b)
        reordered = name == "choices" and sorted(ours[item] or []) == sorted(theirs[item] or [])
        raise refuse(f"item {item} differs in its {'order of choices' if reordered else name}")


def _values(items: pa.Table, name: str) -> list[Any] | None:
    if not find_column(items.column_names, name):
        return None
    return list((items[name] if name in TYPES else column(items, name, "group")).to_pylist())


def _predict(
    stores: Sequence[Store],
    sources: Sequence[Source],
    tuned_lenses: Sequence[Any],
    group: str | None,
    out: Location | None,
    where: Workers,
) -> Pair:
    items = stores[0].items
    kept = np.flatnonzero(answers(items) >= 0)
    readable = np.logical_and(*(first_tokens(store)[1][kept] for store in stores))
    columns: dict[str, Any] = {
        name: items[name].take(kept) for name in ("prompt", "choices", "answer")
    }
    columns |= {"item": kept, "fact": subset(facts(items), kept)}
    for role, store, source, tuned in zip(ROLES, stores, sources, tuned_lenses, strict=True):
        scores = store.scores()
        columns[f"scores_of_{role}"] = scores["scores"].take(np.searchsorted(scores["item"], kept))
        settings, layers = ProbeSettings(label="answer", group=group, shuffled=True), source.layers
        training = Training(store, settings, None, out, where)
        probed = training.out_of_fold(layers, f"{role} probe")[0].read(layers)
        first = probed[: len(kept)]
        columns |= {"fold": first["fold"], "shuffled_answer": first["shuffled_truth"]}
        everywhere = np.ones_like(readable)
        columns[f"probe_of_{role}"] = _by_item(probed, "prediction", kept, everywhere)
        columns[f"shuffled_of_{role}"] = _by_item(probed, "shuffled", kept, everywhere)
        for name, translators in zip(READOUTS, [None, tuned] if tuned else [None], strict=False):
            if readable.any():
                details = lens_details(store, layers, translators, out, where, role)
                columns[f"{name}_of_{role}"] = _by_item(details, "prediction", kept, readable)
    present = {name: values for name, values in columns.items() if values is not None}
    table = pa.table({name: present.get(name, pa.nulls(len(kept))) for name in SCHEMA.names})
    return Pair(
        table=table.cast(SCHEMA),
        sources=dict(zip(ROLES, sources, strict=True)),
        format=stores[0].identity["format"],
        data=stores[0].provenance["data"],
        notes=_notes(items, readable, group),
    )


def _by_item(details: pa.Table, name: str, items: Array, valid: Array) -> pa.Array:
    """A readout's picks as a list over layers for each of `items`; null where not `valid`."""
    n_layers = len(details["layer"].unique())
    known = np.asarray(details["item"])[: len(details) // n_layers]
    picks = np.asarray(details[name]).reshape(n_layers, -1)
    values = picks[:, np.searchsorted(known, items[valid])].T.ravel()
    offsets = np.append(0, np.cumsum(valid * n_layers)).astype(np.int32)
    return pa.ListArray.from_arrays(offsets, values, mask=pa.array(~valid))


def _notes(items: pa.Table, readable: Array, group: str | None) -> list[str]:
    notes = left_out(len(items) - len(readable), len(items), "they have no right answer")
    if shared := int((~readable).sum()):
        notes.append(
            f"The lens cannot read {shared:,} of {len(readable):,} items, whose options share a "
            "first token. A figure that shows the lens leaves them out of every curve and bar."
        )
    if FACT in items.column_names:
        notes.append(
            "Paraphrases of one fact stay in one fold, and are resampled together. McNemar’s test "
            "takes them as independent, so the reading also needs the interval to exclude zero."
        )
    return notes + ([f"Items with the same {group} stay in one fold."] if group else [])
