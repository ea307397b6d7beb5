"""What a capture records of how it is made, and which stores it may add to."""

import shlex
from importlib import import_module
from importlib.metadata import version

import numpy as np

from tailrace.engine.model import Model
from tailrace.jobs.capture.rows import RowMap, first_of_mean
from tailrace.jobs.capture.settings import CaptureSettings
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.fingerprints import fingerprints_as_recorded
from tailrace.jobs.core.store import Store
from tailrace.jobs.core.stored_edits import describe_edits, edits_of
from tailrace.jobs.core.version import VERSION
from tailrace.jobs.data.settings import DataSettings
from tailrace.kernels.hashing import short_digest
from tailrace.store import manifest
from tailrace.store.errors import StoreError
from tailrace.store.history import refusal
from tailrace.store.identity import Identity, Provenance
from tailrace.store.schema import dtype_name

_OF_PROMPTS = ("template", "chat", "chat_template_kwargs", "date", "shots")
_MEASURED_ITEMS = 4  # for an edit whose positions differ by item


def identity_of(
    model: Model, settings: CaptureSettings, format: str, existing: Store | None, *, upcast: bool
) -> Identity:
    """Everything that decides the stored values, but for each segment's own `token_ids`."""
    fingerprints = fingerprints_as_recorded(model.checkpoint, existing)
    identity: Identity = {
        "weights": fingerprints["weights"],
        "config": fingerprints["config"],
        "adapter": fingerprints["adapter"],
        "token_ids": "",
        "format": format,
        "tokens": str(settings.tokens),
        "pool": settings.pool,
        "edits": short_digest(describe_edits(settings.edits)) if settings.edits else None,
        "dtype": dtype_name(model.dtype),
        "upcast": upcast,
        "backend": model.backend,
    }
    if mean_from := first_of_mean(settings):
        identity["mean_from"] = mean_from
    if settings.pack:
        identity["pack"] = settings.pack
    return identity


def provenance_of(
    model: Model, data: str | None, reading: DataSettings, settings: CaptureSettings
) -> Provenance:
    """Where the model and the `data` came from."""
    checkpoint = model.checkpoint
    # Read from the modules, since each may run from a folder without being installed.
    versions = {"tailrace": VERSION}
    versions |= {name: str(import_module(name).__version__) for name in ("torch", "transformers")}
    if model.vllm:  # which only its workers import
        versions["vllm"] = version("vllm")
    keywords = reading.chat_template_kwargs
    return {
        "model": checkpoint.name,
        "revision": checkpoint.revision,
        "adapter": checkpoint.adapter.name if checkpoint.adapter else None,
        "family": checkpoint.config.model_type,
        "depth": checkpoint.depth,
        "executor": model.executor,
        "executor_reason": model.executor_reason,
        "data": data,
        "seed": int(reading.seed),
        "sample": reading.sample and int(reading.sample),
        "shots": int(reading.shots),
        "template": reading.template,
        "chat": bool(reading.chat),
        "date": str(reading.date),
        "chat_template_kwargs": dict(keywords) if keywords else None,
        "edits": describe_edits(settings.edits),
        "versions": versions,
    }


def require_precise_edits(model: Model, settings: CaptureSettings, rows: RowMap) -> None:
    """Refuse an edit that half precision would blur, as measured on some of these items."""
    edits = settings.edits
    if not edits or not model.needs_float32():
        return
    prompts = [rows.prompts[item][: settings.pack] for item in range(len(rows))]
    trials = [(edits, prompts)]
    if any(edit.column or edit.differs_by_item for edit in edits):
        items = range(min(len(rows), _MEASURED_ITEMS))
        trials = [(rows.edits_on(item, edits), [prompts[item]]) for item in items]
    # Upcasting this capture alone would leave its baseline with other rounding.
    if any(model.blurs(*trial) for trial in trials):
        raise InputError(
            f"an edit is under a quarter of the residual's norm, so {dtype_name(model.dtype)} "
            "would blur its effect.\nPass upcast=True to this capture, and to the unedited "
            "one that you compare it with."
        )


def require_same_prompts(store: Store, provenance: Provenance) -> None:
    """Refuse to go on with prompts that are written in another way than the store's."""
    stored, asked = (
        {k: side.get(k) for k in _OF_PROMPTS} for side in (store.provenance, provenance)
    )
    stored["date"] = stored["date"] or asked["date"]
    if differ := manifest.differences(stored, manifest.as_stored(asked)):
        raise refusal(store.path, differ)


def require_same_rules(store: Store, identity: Identity, rows: RowMap) -> None:
    """Refuse to add to a store whose ids or means an earlier version made in another way."""
    differ = {key for key, value in identity.items() if value != store.layout.identity.get(key)}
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
    require_single_edits(store, rows)


def require_single_edits(store: Store, rows: RowMap) -> None:
    """Version 0.2 added an edit twice to a token that it named twice, and no later one can."""
    if not _has_earlier_rules(store):
        return
    added = [edit for edit in edits_of(store) if edit.add is not None]
    for length in np.unique(rows.prompts.sizes).tolist():
        if any(len(set(named := edit.resolve(length))) < len(named) for edit in added):
            raise StoreError(
                f"{store.path} was captured by Tailrace 0.2, which added an edit twice to a token "
                "that it named twice. It is now added once.\nCapture into a new path."
            )


def _has_earlier_rules(store: Store) -> bool:
    """Whether version 0.2 made it. Every later one records the chat template's keywords."""
    return "chat_template_kwargs" not in store.provenance
