"""The model behind a store: recording it, and getting it back."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

import torch

from tailrace.engine.checkpoint import Checkpoint
from tailrace.engine.model import Model
from tailrace.engine.request import Edit
from tailrace.jobs.errors import InputError
from tailrace.store.store import Store

ModelOrName: TypeAlias = Model | Checkpoint | str | Path


def resolve_model(model: ModelOrName, options: Mapping[str, Any], store: Store | None) -> Model:
    """A model, not yet loaded unless it came so. What is left open is as `store` was captured."""
    if isinstance(model, Model) and options:
        raise InputError(f"the model is already loaded. Give {next(iter(options))} to load().")
    options = {name: value for name, value in options.items() if value is not None}
    if store is None:
        return model if isinstance(model, Model) else Model.named(model, **options)
    dtype = store.identity["dtype"]
    if isinstance(model, Model):
        if model.placement.dtype is None and model.dtype != getattr(torch, dtype):
            return Model(model.checkpoint, replace(model.placement, dtype=dtype), model.vllm)
        return model
    stored = {"dtype": dtype, "backend": store.identity["backend"]}
    if str(model) == store.provenance["model"]:  # the hub's main branch may have moved since
        stored["revision"] = store.provenance["revision"]
    return Model.named(model, **{**stored, **options})


def model_of(store: Store, model: ModelOrName | None = None, **options: Any) -> Model:
    """The model that the store names, or `model` if it has the same weights.

    It runs in the native engine unless another is asked for, since only that one takes edits.
    """
    if not isinstance(model, Model):
        options["backend"] = options.get("backend") or "native"
    if not isinstance(model, Model | Checkpoint):
        options["adapter"] = options.get("adapter") or store.provenance["adapter"]
    found = resolve_model(model or store.provenance["model"], options, store)
    checkpoint = found.checkpoint
    for part, value in checkpoint.fingerprints.items():
        if value != store.identity[part]:
            raise InputError(
                f"{store.path} was captured from {store.provenance['model']}, and "
                f"{checkpoint.name} differs from that in its {part}.\n"
                "Give the model that it came from with --model, or capture again."
            )
    return found


def closing_own(ours: Model, given: ModelOrName | None) -> AbstractContextManager[Model]:
    """Closes `ours` afterwards, unless it is the model that the caller gave."""
    return nullcontext(ours) if ours is given else ours


def checkpoint_of(store: Store, model: ModelOrName | None = None) -> Checkpoint:
    backend = {} if isinstance(model, Model) else {"backend": store.identity["backend"]}
    return model_of(store, model, **backend).checkpoint


def describe_edits(edits: Sequence[Edit]) -> list[dict[str, Any]]:
    """Edits as JSON, exactly: every float32 is a float64."""
    return [
        {
            "layer": int(edit.layer),
            "positions": edit.positions,
            "add": None if edit.add is None else edit.add.tolist(),
            "replace": None if edit.replace is None else edit.replace.tolist(),
            "donor": edit.donor,
        }
        for edit in edits
    ]


def edits_of(store: Store) -> list[Edit]:
    """The edits under which the store was captured."""
    return [Edit(**edit) for edit in store.provenance["edits"]]
