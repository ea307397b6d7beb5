"""`capture`: run a model over items, and keep its residuals in a store."""

import os
from importlib.metadata import version
from typing import Any

import numpy as np
import torch

from tailrace.engine.files import fingerprint
from tailrace.engine.model import Model
from tailrace.jobs.capture.origin import (
    ModelOrName,
    closing_own,
    describe_edits,
    model_of,
    resolve_model,
)
from tailrace.jobs.capture.rows import RowMap, Sequences, map_rows
from tailrace.jobs.capture.settings import CaptureSettings, parse_layers, sort_options
from tailrace.jobs.capture.windows import fill, window_rows
from tailrace.jobs.data.items import load_items
from tailrace.jobs.data.settings import Data, DataSettings
from tailrace.jobs.errors import InputError
from tailrace.jobs.opened import Store
from tailrace.kernels.head import Head
from tailrace.store import store as stores
from tailrace.store.faults import Fault
from tailrace.store.files import Location, check_space
from tailrace.store.layout import dtype_name


def capture(model: ModelOrName, data: Data, path: Location, **options: Any) -> Store:
    """Capture `data` into the store at `path`. The same call resumes, and can add layers.

    model: a loaded model, or a name, with the keywords of `load`.
    data: a file or folder, a built-in name, a list of strings or dicts, or an Arrow table.
    layers: "all" (1 to the depth), "even:10", "3,7,11", "4-8", or numbers.
    tokens: "last", "all" or "assistant". With pool="mean", their mean is kept.
    edits: applied to every item before its residuals are read.
    compression: "zstd" or "lz4".
    format, template, chat, sample, seed, shots, shots_from and more shape the prompts.
    """
    settings, data_settings, load_options = sort_options(options)
    items, format = load_items(data, data_settings)
    existing = Store(path) if Store.exists(path) else None
    ours = resolve_model(model, load_options, existing)
    if ours.vllm:
        ours.vllm.check_runs(edited=bool(settings.edits))
    checkpoint = ours.checkpoint
    layers = parse_layers(settings.layers, checkpoint.depth)
    rows = map_rows(items, format, checkpoint, settings, data_settings)
    with closing_own(ours, model):
        identity = _identity(ours, rows, format, settings, existing)
        dtype = torch.float32 if settings.pool or identity["upcast"] else ours.dtype
        row_bytes = checkpoint.d_model * dtype.itemsize
        if existing is None:
            check_space(path, rows.n_rows * row_bytes * len(layers))
            if ours.vllm:  # if it cannot start, no store is left that is tied to it
                _ = ours.schedule
        store = Store.create(
            path,
            items=items,
            tokens=rows.table,
            rows=rows.record_batches(),
            n_rows=rows.n_rows,
            d_model=checkpoint.d_model,
            dtype=dtype_name(dtype),
            window_rows=window_rows(rows, row_bytes * checkpoint.depth),
            head=_head(ours, rows),
            provenance=_provenance(ours, data, data_settings, settings),
            identity=identity,
            compression=settings.compression,
        )
        del items, rows
        ours.placement.require_visible(store)
        pending = store.pending([*store.layers, *layers])
        shards = sum(len(store.window(index)) * len(todo) for index, todo in pending.items())
        check_space(path, shards * row_bytes)
        store.add_layers(layers)
        fill(store, ours)
    return store


def repair(
    store: stores.Store, faults: list[Fault], model: ModelOrName | None = None, **options: Any
) -> None:
    """Compute again what `store.verify` found missing or damaged."""
    backend = store.identity["backend"]
    if not isinstance(model, Model):
        options["backend"] = options.get("backend") or backend
    ours = model_of(store, model, **options)
    if ours.backend != backend:
        raise InputError(f"{store.path} was captured with --backend {backend}. Repair it so too.")
    with closing_own(ours, model):
        ours.placement.require_visible(store)
        store.discard(faults)
        store.restore(head=_head(ours, Sequences(store.tokens)))
        fill(store, ours)


def _identity(
    model: Model, rows: RowMap, format: str, settings: CaptureSettings, existing: Store | None
) -> dict[str, Any]:
    """Everything that decides the stored values. A capture with another identity is refused."""
    shortest = int(rows.prompts.sizes.min())
    for edit in settings.edits:
        model.checkpoint.check_edit(edit, shortest)
    if existing is None:
        upcast = model.needs_float32(settings.edits, rows.prompts[0])
    else:
        upcast = existing.identity["upcast"]
    return {
        **model.checkpoint.fingerprints,
        "token_ids": rows.fingerprint(),
        "format": format,
        "tokens": settings.tokens,
        "pool": settings.pool,
        "edits": fingerprint(describe_edits(settings.edits)) if settings.edits else None,
        "dtype": dtype_name(model.dtype),
        "upcast": upcast,
        "backend": model.backend,
    }


def _provenance(
    model: Model, data: Data, data_settings: DataSettings, settings: CaptureSettings
) -> dict[str, Any]:
    checkpoint = model.checkpoint
    packages = ["tailrace", "torch", "transformers", *(["vllm"] if model.vllm else [])]
    return {
        "model": checkpoint.name,
        "revision": checkpoint.revision,
        "adapter": checkpoint.adapter.name if checkpoint.adapter else None,
        "family": checkpoint.config.model_type,
        "depth": checkpoint.depth,
        "data": os.fspath(data) if isinstance(data, str | os.PathLike) else None,
        "seed": int(data_settings.seed),
        "sample": data_settings.sample and int(data_settings.sample),
        "shots": int(data_settings.shots),
        "template": data_settings.template,
        "chat": bool(data_settings.chat),
        "edits": describe_edits(settings.edits),
        "versions": {name: version(name) for name in packages},
    }


def _head(model: Model, sequences: Sequences) -> Head:
    return model.checkpoint.head(np.unique(sequences.first_tokens))
