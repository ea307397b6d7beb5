"""Getting a model: by name, or the one behind a store."""

import os
from contextlib import AbstractContextManager, nullcontext
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import torch

from tailrace.engine.model import Model
from tailrace.engine.models.checkpoint import Checkpoint
from tailrace.engine.models.in_memory import InMemory
from tailrace.engine.settings import ModelSettings
from tailrace.jobs.core.common_settings import LoadSettings, ModelOrName
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.fingerprints import model_differences
from tailrace.jobs.core.loaded_model import LoadedModel
from tailrace.jobs.core.settings import public
from tailrace.jobs.core.store import Store

_DEFAULTS = ModelSettings()


@public(LoadSettings)
def load(settings: LoadSettings) -> Model:
    """Load a model, to run it in several jobs or to ask it directly."""
    name = settings.name
    if isinstance(name, torch.nn.Module):
        name = InMemory(name, settings.tokenizer, os.fspath(settings.adapter or ""))
        # Where it is and as it is, unless the caller asks: anything else would be a copy.
        device, dtype = settings.device or str(name.device), settings.dtype or name.dtype
        settings = replace(settings, device=device, dtype=dtype, adapter=None)
    elif settings.tokenizer is not None:
        raise InputError("tokenizer is for a model in memory. A name or a folder has its own.")
    model = resolve_model(name, settings)
    _ = model.schedule  # which reads the weights
    return model


def resolve_model(
    model: ModelOrName, settings: ModelSettings = _DEFAULTS, store: Store | None = None
) -> Model:
    """The model that `model` names. Settings that are left open are as `store` was captured.

    Its weights are not read until it runs.
    """
    values = {field.name: getattr(settings, field.name) for field in fields(ModelSettings)}
    given = {name: value for name, value in values.items() if value is not None}
    if isinstance(model, Model):
        if given:
            raise InputError(f"the model is already loaded. Give {next(iter(given))} to load().")
        if store is None or model.placement.dtype is not None:
            return model
        dtype = getattr(torch, store.identity["dtype"])
        if model.dtype == dtype:
            return model
        return LoadedModel(model.checkpoint, replace(model.placement, dtype=dtype), model.vllm)
    if isinstance(model, Checkpoint) and (unused := given.keys() & {"revision", "adapter"}):
        raise InputError(f"the checkpoint is already chosen. Give {min(unused)} with a name.")
    stored: dict[str, Any] = {}
    if store is not None:
        stored = {"dtype": store.identity["dtype"], "backend": store.identity["backend"]}
        is_hub_name = str(model) == store.provenance["model"] and not Path(str(model)).is_dir()
        if is_hub_name:  # the hub's main branch may have moved since
            stored["revision"] = store.provenance["revision"]
    return LoadedModel.named(model, ModelSettings(**stored | given))


def model_of(
    store: Store, model: ModelOrName | None = None, settings: ModelSettings = _DEFAULTS
) -> Model:
    """The model that the store names, or `model` if it has the same weights.

    It runs in the native engine unless another is asked for, since only that one takes edits.
    """
    if not isinstance(model, Model):
        settings = replace(settings, backend=settings.backend or "native")
    name, adapter = store.provenance["model"], store.provenance["adapter"]
    # An adapter that lay beside the weights has moved with them.
    if not isinstance(model, Model | Checkpoint) and adapter != name:
        settings = replace(settings, adapter=settings.adapter or adapter)
    found = resolve_model(model or name, settings, store)
    if differ := model_differences(store, found.checkpoint):
        raise InputError(
            f"{store.path} was captured from {name}, and {found.checkpoint.name} differs from "
            f"that in its {' and '.join(differ)}.\n"
            "Give the model that it came from with --model, or capture again."
        )
    return found


def closing_own(ours: Model, given: ModelOrName | None) -> AbstractContextManager[Model]:
    """A context that closes `ours` afterwards, unless it is the model that the caller gave."""
    return nullcontext(ours) if ours is given else ours


def checkpoint_of(store: Store, model: ModelOrName | None = None) -> Checkpoint:
    """The files of the model behind a store, for a job that does not run it."""
    backend = None if isinstance(model, Model) else store.identity["backend"]
    return model_of(store, model, ModelSettings(backend=backend)).checkpoint
