"""`capture`: run a model over items, and keep its residuals in a store."""

import os
import shlex
from dataclasses import dataclass, replace
from importlib import import_module
from importlib.metadata import version

import numpy as np
import pyarrow as pa
import torch

from tailrace.engine.model import Model
from tailrace.jobs.capture.rows import RowMap, map_rows
from tailrace.jobs.capture.settings import CaptureSettings
from tailrace.jobs.capture.shards import choose_shard_rows, fill
from tailrace.jobs.core.common_settings import ModelOrName
from tailrace.jobs.core.context import Context
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.fingerprints import fingerprints_as_recorded
from tailrace.jobs.core.layers import parse_layers
from tailrace.jobs.core.models import closing_own, describe_edits, edits_of, resolve_model
from tailrace.jobs.core.progress import waiting
from tailrace.jobs.core.settings import public
from tailrace.jobs.core.store import Store
from tailrace.jobs.core.version import VERSION
from tailrace.jobs.data.items import Items, read_items
from tailrace.jobs.data.settings import DataSettings
from tailrace.kernels.hashing import short_digest
from tailrace.kernels.head import Head
from tailrace.store.errors import StoreError
from tailrace.store.faults import Fault
from tailrace.store.identity import Identity, Provenance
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
    provenance: Provenance

    def run(self, label: str = "capturing") -> Store:
        """Make or reopen the store, and compute the shards that it lacks."""
        with closing_own(self.model, self.given):
            with waiting("preparing the store"):
                store = self._create()
                self.model.placement.require_visible(store)
                pending = store.pending([*store.layers, *self.layers])
            n_vectors = sum(len(store.shard_range(i)) * len(todo) for i, todo in pending.items())
            check_space(self.path, n_vectors * store.d_model * ITEM_BYTES[store.dtype])
            store.add_layers(self.layers)
            fill(store, self.model, self.rows, pending, label)
        return store

    def _create(self) -> Store:
        model, rows, checkpoint = self.model, self.rows, self.model.checkpoint
        existing = Store(self.path) if Store.exists(self.path) else None
        identity = self._identity(existing)
        if existing is not None:
            _require_same_rules(existing, identity, rows)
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
            shard_rows=choose_shard_rows(rows, row_bytes * checkpoint.depth),
            head=_head(model, rows),
            provenance=self.provenance,
            identity=identity,
            compression=self.settings.compression,
        )

    def _identity(self, existing: Store | None) -> Identity:
        """Everything that decides the stored values. A store with another identity is refused."""
        model, settings = self.model, self.settings
        fingerprints = fingerprints_as_recorded(model.checkpoint, existing)
        identity: Identity = {
            "weights": fingerprints["weights"],
            "config": fingerprints["config"],
            "adapter": fingerprints["adapter"],
            "token_ids": self.rows.fingerprint(),
            "format": self.format,
            "tokens": settings.tokens or "last",
            "pool": settings.pool,
            "edits": short_digest(describe_edits(settings.edits)) if settings.edits else None,
            "dtype": dtype_name(model.dtype),
            "upcast": self._upcast(existing),
            "backend": model.backend,
        }
        if self.rows.mean_from:
            identity["mean_from"] = self.rows.mean_from
        return identity

    def _upcast(self, existing: Store | None) -> bool:
        """Whether to compute in float32. A store goes on in the precision that it began with."""
        model, settings = self.model, self.settings
        if settings.upcast:
            return model.needs_float32()
        if existing is not None:
            return bool(existing.identity["upcast"])
        # Upcasting this capture alone would leave its baseline with other rounding.
        prompts = [self.rows.prompts[item] for item in range(len(self.rows)) if settings.edits]
        if model.blurs(settings.edits, prompts):
            raise InputError(
                f"an edit is under a quarter of the residual's norm, so {dtype_name(model.dtype)} "
                "would blur its effect.\nPass upcast=True to this capture, and to the unedited "
                "one that you compare it with."
            )
        return False


def prepare(settings: CaptureSettings, read: Items | None = None) -> Prepared:
    """The part of `capture` that finds mistakes. `read` has the items, if they are read already."""
    model, data, path = settings.model, settings.data, settings.path
    data_settings = settings.part(DataSettings)
    read = read or read_items(data, data_settings)
    if settings.date and not (settings.chat or "messages" in read.table.column_names):
        raise InputError("--date is for a chat template, so it needs --chat or messages.")
    existing = Store(path) if Store.exists(path) else None
    data_settings = data_settings.dated(existing.provenance.get("date") if existing else None)
    with waiting("opening the model"):
        ours = resolve_model(model, settings, existing)
    if ours.vllm:
        ours.vllm.check_runs(edited=bool(settings.edits))
        if settings.upcast and ours.needs_float32():
            raise InputError("--backend vllm cannot upcast. Pass --dtype float32.")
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
        provenance=_provenance(ours, data_settings, settings),
    )


def repair(context: Context, faults: list[Fault]) -> None:
    """Compute again what `store.verify` found missing or damaged.

    It reads the store's own token ids, so it follows the rules that made the store.
    """
    store, backend = context.store, context.store.identity["backend"]
    if not isinstance(context.given_model, Model):
        loading = replace(context.loading, backend=context.loading.backend or backend)
        context = replace(context, loading=loading)
    with context:
        ours = context.model
        if ours.backend != backend:
            raise InputError(f"{store.path} was captured with --backend {backend}. Pass that.")
        ours.placement.require_visible(store)
        rows = RowMap.of(store)
        _require_single_edits(store, rows)
        store.discard(faults)
        store.restore(head=_head(ours, rows))
        fill(store, ours, rows, store.pending(), "repairing")


def _has_earlier_rules(store: Store) -> bool:
    """Whether version 0.2 made it. Every later one records the chat template's keywords."""
    return "chat_template_kwargs" not in store.provenance


def _require_same_rules(store: Store, identity: Identity, rows: RowMap) -> None:
    """Refuse to add to a store whose ids or means an earlier version made in another way."""
    differ = {key for key, value in identity.items() if value != store.identity.get(key)}
    if not _has_earlier_rules(store) or differ - {"mean_from", "token_ids"}:
        return  # `Store.create` names what differs
    if differ:
        cause = "its token ids differ from those that this input gets now"
        if "token_ids" not in differ:
            cause = "its means include the first token, which is now left out"
        raise StoreError(
            f"{store.path} was captured by Tailrace 0.2, and {cause}.\nCapture into a new path. "
            f"Or finish it by its own rules: tailrace verify --repair {shlex.quote(store.path)}"
        )
    _require_single_edits(store, rows)


def _require_single_edits(store: Store, rows: RowMap) -> None:
    """Version 0.2 added an edit twice to a token that it named twice, and no later one can."""
    added = [edit for edit in edits_of(store) if edit.add is not None]
    for length in np.unique(rows.prompts.sizes).tolist() if _has_earlier_rules(store) else ():
        if any(len(set(named := edit.resolve(length))) < len(named) for edit in added):
            raise StoreError(
                f"{store.path} was captured by Tailrace 0.2, which added an edit twice to a token "
                "that it named twice. It is now added once.\nCapture into a new path."
            )


def _provenance(model: Model, data_settings: DataSettings, settings: CaptureSettings) -> Provenance:
    checkpoint, data = model.checkpoint, settings.data
    # Read from the modules, since each may run from a folder without being installed.
    versions = {"tailrace": VERSION}
    versions |= {name: str(import_module(name).__version__) for name in ("torch", "transformers")}
    if model.vllm:  # which only its workers import
        versions["vllm"] = version("vllm")
    keywords = data_settings.chat_template_kwargs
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
        "date": str(data_settings.date),
        "chat_template_kwargs": dict(keywords) if keywords else None,
        "edits": describe_edits(settings.edits),
        "versions": versions,
    }


def _head(model: Model, rows: RowMap) -> Head:
    return model.checkpoint.head(np.unique(rows.first_tokens))
