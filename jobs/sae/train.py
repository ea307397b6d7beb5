"""`train_sae`: an autoencoder a layer, from a store or from a model and a corpus."""

import json
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from tailrace.engine.model import LOAD_KEYWORDS, Model
from tailrace.engine.models.checkpoint import Checkpoint
from tailrace.engine.settings import ModelSettings
from tailrace.jobs.core.common_settings import ModelOrName
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.keywords import check_keywords, field_names
from tailrace.jobs.core.layers import choose_layers, parse_layers
from tailrace.jobs.core.models import closing_own, model_of, resolve_model
from tailrace.jobs.core.option_types import Layers
from tailrace.jobs.core.progress import progress_bar, waiting
from tailrace.jobs.core.result import Result
from tailrace.jobs.core.store import Store, open_store
from tailrace.jobs.core.trained import claim_folder
from tailrace.jobs.data.settings import Data
from tailrace.jobs.sae.encode import local_device
from tailrace.jobs.sae.load import open_saes
from tailrace.jobs.sae.quality import held_out_figures, spliced_losses
from tailrace.jobs.sae.run import Run, layers_that_fit
from tailrace.jobs.sae.settings import PRESETS, Schedule, TrainSettings
from tailrace.jobs.sae.sources import ModelRows, Source, StoredRows, read_corpus
from tailrace.store.io.location import Location

RECORD = "_training.json"
CONTEXT = 1024
_MEASURED_TOGETHER = 16  # layers


def train_sae(
    source: ModelOrName | Store,
    out: Location,
    *,
    corpus: Data | None = None,
    layers: Layers = "all",
    preset: str | None = None,
    splice: bool = True,
    model: ModelOrName | None = None,
    text_column: str | None = None,
    encoding: str = "utf-8",
    delimiter: str | None = None,
    **options: Any,
) -> Result:
    """Train into the folder `out`. The same call resumes, and can add layers.

    source: a store; or a model, with `corpus` and the keywords of `load`.
    latents, k: the size of a top-k autoencoder. With l1 it is a ReLU one. preset: "paper".
    tokens: how many different ones to train on (default: all). epochs, batch, lr, seed.
    context: the longest piece of a document. buffer: how many tokens are shuffled together.
    held_out: how many tokens to set aside. splice: also measure the model's loss.
    model: the store's model, if it has moved.
    """
    settings, placement = _sort_options(preset, options)
    if "://" in str(out):
        raise InputError(f"autoencoders are saved in a folder, and {out} is not one.")
    split: dict[str, Any] = {key: getattr(settings, key) for key in ("tokens", "held_out", "seed")}
    rows: Source
    if corpus is None:
        store = _open_store(source, settings)
        chosen, name = choose_layers(store, layers), store.provenance["model"]
        with waiting("setting rows aside"):
            rows = StoredRows(store, **split)
            ours = model_of(store, model, ModelSettings(**placement)) if splice else None
    else:
        if isinstance(source, Store) or model is not None:
            raise InputError("train from a store, or from a model and a corpus, but not both.")
        texts = read_corpus(corpus, text_column, encoding, delimiter)
        with waiting("tokenising"):
            ours, model = resolve_model(source, ModelSettings(**placement), None), source
            chosen, name = parse_layers(layers, ours.checkpoint.depth), ours.checkpoint.name
            rows = ModelRows(ours, texts, context=_context(settings, ours), **split)
        del texts
    device = local_device(ours.placement.device if ours else placement.get("device"))
    with closing_own(ours, model) if ours else nullcontext():
        return _train(rows, chosen, settings, device, ours if splice else None, name, out)


def _train(
    rows: Source,
    layers: list[int],
    settings: TrainSettings,
    device: torch.device,
    spliced_into: Model | None,
    model_name: str,
    out: Location,
) -> Result:
    schedule = Schedule.of(settings, rows.sizes, rows.d_model)
    layers_that_fit(schedule, rows.d_model, device)
    record = asdict(settings) | asdict(schedule.recipe) | {"epochs": schedule.epochs}
    what = "a folder of autoencoders in training"
    folder = Path(claim_folder(out, RECORD, record | rows.identity, what).path)
    # Without this keyword TransformerLens would centre the residuals that it gives SAELens.
    metadata = {"model_from_pretrained_kwargs": {"center_writing_weights": False}}
    run = Run(folder, rows, schedule, device, metadata | {"model_name": model_name})
    run.train(layers)
    figures = _measure(run, layers, spliced_into, settings.held_out // 4)
    run.tidy()
    summary = pa.Table.from_pylist(figures)
    notes = [f"Trained on {schedule.rows:,} tokens × {schedule.epochs} epochs.", *rows.notes]
    title = "Autoencoders, on held-out documents"
    return Result(summary, summary, record, title=title, notes=notes, path=str(folder))


def _sort_options(preset: str | None, options: dict[str, Any]) -> tuple[TrainSettings, Any]:
    if preset is not None and preset not in PRESETS:
        raise InputError(f"preset is {preset!r}; use {', '.join(PRESETS)}.")
    own = field_names(TrainSettings)
    check_keywords("train_sae", options, [*own, *LOAD_KEYWORDS], train_sae)
    given = {name: value for name, value in options.items() if name in own and value is not None}
    placement = {name: value for name, value in options.items() if name not in own}
    return TrainSettings(**PRESETS.get(preset or "", {}) | given), placement


def _open_store(source: ModelOrName | Store, settings: TrainSettings) -> Store:
    if isinstance(source, Model | Checkpoint) or not (
        isinstance(source, Store) or Store.exists(source)
    ):
        raise InputError(f"{source} is not a store. To train from a model, give a corpus too.")
    if settings.context is not None:
        raise InputError("context cuts the documents of a corpus; a store's rows are as captured.")
    return open_store(source)


def _context(settings: TrainSettings, model: Model) -> int:
    limit = model.checkpoint.context
    if (settings.context or 0) > limit:
        raise InputError(f"context is {settings.context}, and the model takes at most {limit}.")
    return settings.context or min(CONTEXT, limit)


def _measure(
    run: Run, layers: Sequence[int], model: Model | None, loss_tokens: int
) -> list[dict[str, Any]]:
    """Each layer's figures, which are saved beside it and so measured once."""
    files = {layer: run.saved(layer) / "quality.json" for layer in layers}
    figures = {i: json.loads(file.read_bytes()) for i, file in files.items() if file.exists()}
    needed = "spliced_loss" if model and run.source.held_out else "layer"
    todo = [layer for layer in layers if figures.get(layer, {}).get(needed) is None]
    ends = np.cumsum([len(sequence) for sequence in run.source.held_out])
    sequences = run.source.held_out[: np.searchsorted(ends, loss_tokens) + 1]
    with progress_bar("measuring", len(todo), unit="layers") as bar:
        for start in range(0, len(todo), _MEASURED_TOGETHER):
            some = todo[start : start + _MEASURED_TOGETHER]
            saes = open_saes({layer: run.saved(layer) for layer in some}).to(run.device)
            residuals = run.source.read_held_out(some)
            loss, spliced = None, dict[int, float]()
            if model and sequences:
                loss, spliced = spliced_losses(model, saes, sequences)
            for layer in some:
                figures[layer] = {"layer": layer} | held_out_figures(saes[layer], residuals[layer])
                figures[layer] |= {"loss": loss, "spliced_loss": spliced.get(layer)}
                text = json.dumps(figures[layer], indent=2)
                run.publish(files[layer], partial(Path.write_text, data=text))
            bar.update(len(some))
    return [figures[layer] for layer in layers]
