"""`steering_sweep`: what a direction does to the text, by layer and strength, beside a control."""

from collections.abc import Iterator, Sequence
from dataclasses import fields
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from tailrace.engine.edits import Edit
from tailrace.engine.model import Model
from tailrace.engine.request import Request
from tailrace.engine.settings import ModelSettings
from tailrace.engine.sites import Site
from tailrace.jobs.capture.kinds import GeneratedRows
from tailrace.jobs.core.context import Context
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.items import interval_notes
from tailrace.jobs.core.layers import parse_layers, site_column
from tailrace.jobs.core.models import closing_own, resolve_model
from tailrace.jobs.core.option_types import listed
from tailrace.jobs.core.progress import progress_bar
from tailrace.jobs.core.result import Result
from tailrace.jobs.core.settings import public
from tailrace.jobs.core.splits import Relations
from tailrace.jobs.core.stats import Array, mean_intervals
from tailrace.jobs.core.store import Store
from tailrace.jobs.core.summary import Row, columns
from tailrace.jobs.generate.directions import Direction, Monitor, direction_of, monitor_of
from tailrace.jobs.generate.job import Generation
from tailrace.jobs.generate.settings import GenerateSettings, SweepSettings
from tailrace.store.segment import site_words

if TYPE_CHECKING:
    from matplotlib.figure import Figure

VERSION = 1  # of the losses and scores that are saved
UNSTEERED = "unsteered"
_TOKENS_PER_REQUEST = 8192
_NOTES = (
    "loss is the unsteered model's, in nats per token: higher is less fluent. Repeats lower it.",
    "score is read as each token is made, so at or after the edit it holds the added vector. "
    "text_score is read from the unsteered model on the same text, and shows what the text says.",
)


class _Condition(NamedTuple):
    """One condition of the sweep."""

    direction: str  # given, random or none
    site: Site | None
    strength: float

    @property
    def name(self) -> str:
        if self.site is None:
            return UNSTEERED
        control = "random, " if self.direction == "random" else ""
        return f"{control}{site_words(self.site)}, strength {self.strength!r}"


@public(SweepSettings)
def steering_sweep(settings: SweepSettings) -> Result:
    """Generate with a direction added at each layer and strength, and with a random one.

    The summary has each condition's mean score and fluency. The completions are in the store.
    """
    store = Store(settings.path) if Store.exists(settings.path) else None
    model = resolve_model(settings.model, settings, store)
    with closing_own(model, settings.model):
        if model.vllm:
            model.vllm.check_runs(edited=True)
        direction = direction_of(settings, model)
        monitor, cells = (
            monitor_of(direction, settings),
            dict(_conditions(settings, model, direction)),
        )
        store = Generation(_generating(settings, model, direction, cells)).run()
        details = _details(model, store, monitor)
    groups = Relations.of_store(store).groups
    measures = [name for name in ("score", "text_score", "loss") if name in details.column_names]
    key = site_column([cell.site for cell in cells if cell.site is not None])[0]
    summary = pa.Table.from_pylist([_row(cell, key, details, measures, groups) for cell in cells])
    return Result(
        summary,
        details,
        {"strengths": settings.strengths, "positions": settings.positions, "seed": settings.seed},
        title=f"Steering {store.provenance['model']}",
        notes=[*_NOTES[: 2 if monitor else 1], *interval_notes(groups)],
        path=store.path,
        draw=partial(_plot, summary, monitor.name if monitor else ""),
    )


def _conditions(
    settings: SweepSettings, model: Model, direction: Direction
) -> Iterator[tuple[_Condition, list[Edit]]]:
    sites: Sequence[Site] = [] if direction.site is None else [direction.site]
    if settings.steer_layers is not None:
        if direction.head is not None:
            raise InputError(
                "the direction is one head's, so it fits no layer. Leave out the layers."
            )
        sites = parse_layers(settings.steer_layers, model.checkpoint.depth)
    noise = np.random.default_rng([settings.seed, 1]).standard_normal(len(direction.vector))
    random = torch.from_numpy(noise / np.linalg.norm(noise)).float()
    yield _Condition("none", None, 0.0), []
    assert isinstance(settings.strengths, tuple)
    for kind, vector in {"given": direction.vector, "random": random}.items():
        for site in sites:
            for strength in settings.strengths:
                edit = direction.edit(model, site, strength * vector, settings.positions)
                yield _Condition(kind, site, strength), [edit]


def _generating(
    settings: SweepSettings, model: Model, direction: Direction, cells: dict[_Condition, list[Edit]]
) -> GenerateSettings:
    """What is steered by also scores each token."""
    shared = {field.name for field in fields(GenerateSettings)} & vars(settings).keys()
    options: dict[str, Any] = {name: getattr(settings, name) for name in shared} | {
        "model": model,
        "conditions": {cell.name: edits for cell, edits in cells.items()},
        "probes": [*listed(settings.probes), *listed(direction.probe)] or None,
        "saes": [*listed(settings.saes), *listed(direction.sae)] or None,
    }
    loading = {field.name for field in fields(ModelSettings)}  # the model is loaded by those
    return GenerateSettings(**{name: options[name] for name in options.keys() - loading})


def _details(model: Model, store: Store, monitor: Monitor | None) -> pa.Table:
    """Each completion, with the means over its tokens."""
    table = store.read_items(columns=["input_item", "condition", "sample", "completion"])
    table = table.add_column(0, "item", pa.array(np.arange(store.n_items)))
    with progress_bar("reading unsteered", store.n_items, unit="completions") as bar:
        parts = []
        for part in store.parts():
            parts.append(_reread(model, part, monitor))
            bar.update(part.n_items)
    if monitor:
        items = np.asarray(store.read_rows(columns=["item"])["item"])
        means = np.bincount(items, monitor.of_store(store)) / np.bincount(items)
        table = table.append_column("score", pa.array(means))
    reread = pa.concat_tables(parts)
    for name in reread.column_names:
        table = table.append_column(name, reread[name])
    return table


def _reread(model: Model, part: Store, monitor: Monitor | None) -> pa.Table:
    """What the unsteered model makes of one segment's completions. It is computed once."""
    record = {"readout": "unsteered", "monitor": monitor and monitor.key}
    results = Context(part).results("unsteered", record, version=VERSION)
    if not results.committed():
        rows = GeneratedRows(part.tokens)
        starts = np.unique(rows.offsets[:-1] // _TOKENS_PER_REQUEST, return_index=True)[1].tolist()
        runs = [range(*pair) for pair in pairwise([*starts, len(rows)])]
        sites = model.checkpoint.sites.expand(monitor.site) if monitor else []
        requests = (_request(rows, run, sites, part.identity["upcast"]) for run in runs)
        sums, scores = [], []
        for output in model.run(requests):
            assert output.scores is not None
            sums.append(output.scores)
            scores += [monitor.of_rows(output.activations[sites[0]])] if monitor else []
        counts, found = np.diff(rows.offsets), {}
        if monitor:
            found["text_score"] = (
                np.add.reduceat(torch.cat(scores).double().numpy(), rows.offsets[:-1]) / counts
            )
        results.commit(0, pa.table(found | {"loss": -torch.cat(sums).double().numpy() / counts}))
    return results.read([0])


def _request(rows: GeneratedRows, items: range, sites: list[Site], float32: bool) -> Request:
    kept = rows.kept(items)
    return Request(
        sequences=[rows.prompts[item] for item in items],
        scored=[(item - items.start, rows.prompt_length(item)) for item in items],
        sites=sites,
        taps=np.stack([kept.item - items.start, kept.position], 1) if sites else (),
        float32=float32,
    )


def _row(cell: _Condition, key: str, details: pa.Table, measures: list[str], groups: Array) -> Row:
    """Samples of one prompt are resampled together."""
    own = np.asarray(pc.equal(details["condition"], cell.name))
    values = [np.asarray(details[name])[own] for name in measures]
    site = cell.site if key == "layer" or cell.site is None else str(cell.site)
    row: Row = {"direction": cell.direction, key: site, "strength": cell.strength}
    for name, interval in zip(measures, mean_intervals(values, clusters=groups[own]), strict=True):
        row |= columns(name, interval, main=name == measures[0])
    return row | {"n": int(own.sum())}


def _plot(summary: pa.Table, score_name: str) -> "Figure":
    from tailrace.jobs.generate.plot import plot_sweep  # matplotlib is slow to import

    return plot_sweep(summary, score_name)
