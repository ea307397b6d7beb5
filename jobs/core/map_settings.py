"""The options of `Store.map`."""

from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.option_types import Count
from tailrace.jobs.core.worker_settings import WorkerSettings
from tailrace.store.io.location import Location

if TYPE_CHECKING:
    from torch import Tensor

Readout: TypeAlias = Callable[["Tensor", "Tensor"], Any]


@dataclass(frozen=True)
class MapSettings(WorkerSettings):
    """What to run over a store, and where its results go."""

    fn: Readout
    """A function of a batch's row numbers [n] and vectors. It returns an array, a dict of arrays,
    a table or None."""
    _: KW_ONLY
    name: str
    """The results go in the store's results/, under this name."""
    layers: int | str | Iterable[int] | None = None
    """A number gives vectors of [n, d_model], and a list [layers, n, d_model]. By default a list
    of all."""
    sites: int | str | Iterable[int | str] | None = None
    """In place of `layers`. A site gives [n, *shape]; a list or a pattern, [sites, n, *shape]."""
    rows: slice | Iterable[int] | None = None
    """A slice, row numbers, or one boolean per row. By default all."""
    size: Count | None = None
    """The rows in a batch. By default at most 4,096 rows, 32 MiB and one shard."""
    out: Location | None = None
    """Save the results in this new folder or s3:// prefix, and not in the store."""
    version: str | int | None = None
    """Your own name for the function, in place of its fingerprint. Change it with the function."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.layers is not None and self.sites is not None:
            raise InputError("give layers or sites, not both. A layer's number is a site too.")
