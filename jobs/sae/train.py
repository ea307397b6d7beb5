"""`train_sae`: an autoencoder a layer, from a store or from a model and a corpus."""

import json
import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from tailrace.engine.model import Model
from tailrace.engine.models.checkpoint import Checkpoint
from tailrace.engine.parallel.devices import pick_device
from tailrace.engine.settings import ModelSettings
from tailrace.engine.sites import Site, in_order
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.layers import choose_sites, parse_layers, site_column
from tailrace.jobs.core.models import closing_own, model_of, resolve_model
from tailrace.jobs.core.progress import progress_bar, waiting
from tailrace.jobs.core.result import Result
from tailrace.jobs.core.settings import public
from tailrace.jobs.core.store import Store, is_store, open_store
from tailrace.jobs.core.trained import claim_folder
from tailrace.jobs.sae.load import open_saes
from tailrace.jobs.sae.quality import held_out_metrics, spliced_losses
from tailrace.jobs.sae.run import TrainingRun, layers_that_fit
from tailrace.jobs.sae.schedule import TrainingSchedule
from tailrace.jobs.sae.settings import CorpusSettings, TrainingSettings, TrainSAESettings
from tailrace.jobs.sae.sources import ModelRows, RowSource, StoredRows, read_corpus
from tailrace.store.io.files import write_whole

if TYPE_CHECKING:
    from matplotlib.figure import Figure

RECORD = "_training.json"
_LAYERS_MEASURED_TOGETHER = 16


@public(TrainSAESettings)
def train_sae(settings: TrainSAESettings) -> Result:
    """Train a sparse autoencoder for each layer or other site, and save it as SAELens does.

    The summary has each one's FVU, L0 and share of dead latents on held-out documents.
    """
    return _from_store(settings) if settings.corpus is None else _from_corpus(settings)


def _from_store(settings: TrainSAESettings) -> Result:
    source = settings.source
    if isinstance(source, Model | Checkpoint) or not is_store(source):
        raise InputError(f"{source} is not a store. To train from a model, give a corpus too.")
    _refuse_unused(settings)
    store = open_store(source)
    layers = choose_sites(store, settings.sites, settings.layers)
    with waiting("setting rows aside"):
        rows = StoredRows(store, settings, _one_width(layers, store.shape))
        model = model_of(store, settings.model, settings) if settings.splice else None
    with closing_own(model, settings.model) if model else nullcontext():
        return _train(rows, layers, model, store.provenance["model"], settings)


def _refuse_unused(settings: TrainSAESettings) -> None:
    """Refuse the options that training from a store would ignore."""
    for_corpus = settings.given(CorpusSettings) + (["context"] if settings.context else [])
    if for_corpus:
        raise InputError(
            f"{for_corpus[0]} is for a corpus; a store's rows are as they were captured."
        )
    for_model = [name for name in settings.given(ModelSettings) if name != "device"]
    for_model += ["model"] if settings.model else []
    if for_model and not settings.splice:
        raise InputError(f"{for_model[0]} is for the model, which --no-splice does not load.")


def _from_corpus(settings: TrainSAESettings) -> Result:
    source: Any = settings.source
    is_several = isinstance(source, Sequence) and not isinstance(source, str)
    if is_several or isinstance(source, Store) or settings.model is not None:
        raise InputError("train from a store, or from a model and a corpus, but not both.")
    texts = read_corpus(settings)
    with waiting("tokenising"):
        model = resolve_model(source, settings)
        sites, named = model.checkpoint.sites, settings.sites
        layers = sites.expand(named.split(",") if isinstance(named, str) else named or ())
        if settings.layers is not None or not layers:
            chosen = "all" if settings.layers is None else settings.layers
            layers = in_order([*layers, *parse_layers(chosen, model.checkpoint.depth)])
        rows = ModelRows(model, texts, settings, _one_width(layers, sites.shape))
    del texts  # training needs their memory
    with closing_own(model, source):
        return _train(rows, layers, model, model.checkpoint.name, settings)


def _one_width(sites: Sequence[Site], shape: Callable[[Site], Sequence[int]]) -> int:
    """A run's size and learning rate follow from the width of what it reads."""
    widths = {math.prod(shape(site)): site for site in sites}
    if len(widths) > 1:
        listed = " and ".join(f"{site} has {width}" for width, site in widths.items())
        raise InputError(f"the sites differ in width: {listed}. Train each kind in its own folder.")
    return widths.popitem()[0]


def _train(
    rows: RowSource,
    layers: list[Site],
    model: Model | None,
    model_name: str,
    settings: TrainSAESettings,
) -> Result:
    device = pick_device(model.placement.device if model else settings.device)
    schedule = TrainingSchedule.of(settings, rows.sizes, rows.d_model)
    layers_that_fit(schedule, rows.d_model, device)  # what can never fit is refused at once
    record = asdict(settings.part(TrainingSettings))
    record |= asdict(schedule.config) | {"epochs": schedule.epochs}
    what = "a folder of autoencoders in training"
    claimed = claim_folder(settings.out, RECORD, record | rows.identity, what, rows.origin)
    folder = Path(claimed.path)
    # Without this keyword TransformerLens would centre the residuals that it gives SAELens.
    metadata = {"model_from_pretrained_kwargs": {"center_writing_weights": False}}
    run = TrainingRun(folder, rows, schedule, device, metadata | {"model_name": model_name})
    run.train(layers)
    metrics = _measure(run, layers, model if settings.splice else None, settings.held_out // 4)
    run.tidy()
    summary = pa.Table.from_pylist(metrics)
    notes = [f"Trained on {schedule.rows:,} tokens × {schedule.epochs} epochs.", *rows.notes]
    title = "Autoencoders, on held-out documents"
    draw = partial(_plot, summary)
    return Result(summary, summary, record, title=title, notes=notes, path=str(folder), draw=draw)


def _plot(summary: pa.Table) -> "Figure":
    from tailrace.jobs.sae.plots import plot_training  # matplotlib is slow to import

    return plot_training(summary)


def _measure(
    run: TrainingRun, layers: Sequence[Site], model: Model | None, loss_tokens: int
) -> list[dict[str, Any]]:
    """Each layer's metrics, which are saved beside it and so measured once."""
    files = {layer: run.saved(layer) / "quality.json" for layer in layers}
    metrics = {i: json.loads(file.read_bytes()) for i, file in files.items() if file.exists()}
    needed = "spliced_loss" if model and run.source.held_out else "active"
    todo = [layer for layer in layers if metrics.get(layer, {}).get(needed) is None]
    ends = np.cumsum([len(sequence) for sequence in run.source.held_out])
    sequences = run.source.held_out[: np.searchsorted(ends, loss_tokens) + 1]
    with progress_bar("measuring", len(todo), unit="layers") as bar:
        for start in range(0, len(todo), _LAYERS_MEASURED_TOGETHER):
            some = todo[start : start + _LAYERS_MEASURED_TOGETHER]
            saes = open_saes({layer: run.saved(layer) for layer in some}).to(run.device)
            residuals = run.source.read_held_out(some)
            loss, spliced = None, dict[Site, float]()
            if model and sequences:
                loss, spliced = spliced_losses(model, saes, sequences)
            for layer in some:
                metrics[layer] = held_out_metrics(saes[layer], residuals[layer])
                metrics[layer] |= {"loss": loss, "spliced_loss": spliced.get(layer)}
                write_whole(files[layer], json.dumps(metrics[layer], indent=2).encode())
            bar.update(len(some))
    key, names = site_column(layers)
    # Tailrace 0.2 saved the layer among the metrics.
    rest = ({k: v for k, v in metrics[layer].items() if k != "layer"} for layer in layers)
    return [{key: name, **row} for name, row in zip(names, rest, strict=True)]
