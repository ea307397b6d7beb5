"""The options that many jobs share."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, TypeAlias, Union

from tailrace.engine.settings import ModelSettings
from tailrace.jobs.core.settings import Settings
from tailrace.store.io.location import Location

if TYPE_CHECKING:
    from torch.nn import Module

    from tailrace.engine.model import Model
    from tailrace.engine.models.checkpoint import Checkpoint
    from tailrace.jobs.core.store import Store

ModelOrName: TypeAlias = Union["Model", "Checkpoint", Location]
StoreOrPath: TypeAlias = Union["Store", Location, Sequence[Union["Store", Location]]]


@dataclass(frozen=True)
class LoadSettings(ModelSettings, Settings):
    name: Union["Checkpoint", "Module", Location]
    """A hub name, a folder, or a transformers or PEFT model that is already in memory."""
    _: KW_ONLY
    tokenizer: Any = None
    """The tokenizer of a model in memory. By default that of the name or folder it came from."""


@dataclass(frozen=True)
class JobSettings(Settings):
    """The store, and where results go."""

    store: StoreOrPath
    """A store that `capture` made: a folder or s3://…"""
    _: KW_ONLY
    out: Location | None = None
    """Save the results in this folder, and not in the store's results/."""


@dataclass(frozen=True, kw_only=True)
class StoreModelSettings(Settings):
    """The store's model."""

    model: ModelOrName | None = None
    """The model that the store was captured from, if it has moved or is loaded already."""
