"""`capture`: run a model over items, and keep its residuals in a store."""

import os
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from tailrace.engine.model import Model
from tailrace.engine.settings import ModelSettings
from tailrace.jobs.capture.rows import RowMap, map_rows
from tailrace.jobs.capture.settings import CaptureSettings
from tailrace.jobs.capture.windows import fill, window_rows
from tailrace.jobs.core.common_settings import ModelOrName
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.layers import parse_layers
from tailrace.jobs.core.models import closing_own, describe_edits, model_of, resolve_model
from tailrace.jobs.core.progress import waiting
from tailrace.jobs.core.settings import public
from tailrace.jobs.core.store import Store
from tailrace.jobs.data.items import read_items
from tailrace.jobs.data.settings import Data, DataSettings
from tailrace.kernels.hashing import short_digest
from tailrace.kernels.head import Head
from tailrace.store.faults import Fault
from tailrace.store.io.files import check_space
from tailrace.store.io.location import Location
from tailrace.store.schema import dtype_name
from tailrace.store.zarr.array import ITEM_BYTES


@public(CaptureSettings)
def capture(settings: CaptureSettings) -> Store:
    """Run a model over data, into a store. The same call resumes, and can add layers."""
    return prepare(settings).run()


@dataclass(frozen=True, kw_only=True, eq=False)
class Prepared:
    """A capture that is read, tokenised and checked. Nothing is written and no weight is loaded."""

    model: Model
    given: ModelOrName  # a model that the caller gave stays open
    path: Location
    items: pa.Table
    format: str
    rows: RowMap
    layers: list[int]
    settings: CaptureSettings
    provenance: dict[str, Any]

    def run(self, label: str = "capturing") -> Store:
        with closing_own(self.model, self.given):
            with waiting("preparing the store"):
                store = self._create()
                self.model.placement.require_visible(store)
                pending = store.pending([*store.layers, *self.layers])
            n_vectors = sum(len(store.window(i)) * len(todo) for i, todo in pending.items())
            check_space(self.path, n_vectors * store.d_model * ITEM_BYTES[store.dtype])
            store.add_layers(self.layers)
            fill(store, self.model, self.rows, pending, label)
        return store

    def _create(self) -> Store:
        model, rows, checkpoint = self.model, self.rows, self.model.checkpoint
        existing = Store(self.path) if Store.exists(self.path) else None
        identity = _identity(model, rows, self.format, self.settings, existing)
        dtype = torch.float32 if self.settings.pool or identity["upcast"] else model.dtype
        row_bytes = checkpoint.d_model * dtype.itemsize
        if existing is None:
            check_space(self.path, rows.n_rows * row_bytes * len(self.layers))
            if model.vllm:  # if it cannot start, no store is left that is tied to it
                _ = model.schedule
        return Store.create(
            self.path,
            items=self.items,
            tokens=rows.table,
            rows=rows.record_batches(),
            n_rows=rows.n_rows,
            d_model=checkpoint.d_model,
            dtype=dtype_name(dtype),
            window_rows=window_rows(rows, row_bytes * checkpoint.depth),
            head=_head(model, rows),
            provenance=self.provenance,
            identity=identity,
            compression=self.settings.compression,
        )


def prepare(settings: CaptureSettings) -> Prepared:
    """The part of `capture` that finds mistakes in its arguments."""
    model, data, path = settings.model, settings.data, settings.path
    data_settings = settings.part(DataSettings)
    read = read_items(data, data_settings)
    existing = Store(path) if Store.exists(path) else None
    data_settings = data_settings.dated(existing.provenance.get("date") if existing else None)
    with waiting("opening the model"):
        ours = resolve_model(model, settings, existing)
    if ours.vllm:
        ours.vllm.check_runs(edited=bool(settings.edits))
    layers = parse_layers(settings.layers, ours.checkpoint.depth)
    rows = map_rows(read, ours.checkpoint, settings, data_settings)
    for edit in settings.edits:
        ours.checkpoint.check_edit(edit, int(rows.prompts.sizes.min()))
    return Prepared(
        model=ours,
        given=model,
        path=path,
        items=read.table,
        format=read.format,
        rows=rows,
        layers=layers,
        settings=settings,
        provenance=_provenance(ours, data, data_settings, settings),
    )


def repair(
    store: Store, faults: list[Fault], model: ModelOrName | None = None, **options: Any
) -> None:
    """Compute again what `store.verify` found missing or damaged."""
    backend = store.identity["backend"]
    if not isinstance(model, Model):
        options["backend"] = options.get("backend") or backend
    ours = model_of(store, model, ModelSettings(**options))
    if ours.backend != backend:
        raise InputError(f"{store.path} was captured with --backend {backend}. Repair it so too.")
    with closing_own(ours, model):
        ours.placement.require_visible(store)
        store.discard(faults)
        rows = RowMap.of(store)
        store.restore(head=_head(ours, rows))
        fill(store, ours, rows, store.pending(), "repairing")


def _identity(
    model: Model, rows: RowMap, format: str, settings: CaptureSettings, existing: Store | None
) -> dict[str, Any]:
    """Everything that decides the stored values. A capture with another identity is refused."""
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
        "edits": short_digest(describe_edits(settings.edits)) if settings.edits else None,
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
        "date": data_settings.date,
        "edits": describe_edits(settings.edits),
        "versions": {name: version(name) for name in packages},
    }


def _head(model: Model, rows: RowMap) -> Head:
    return model.checkpoint.head(np.unique(rows.first_tokens))
