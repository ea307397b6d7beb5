"""What a job is given: a store, its model, a place for results, and workers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Self, TypeVar

import numpy as np
import pyarrow as pa

from tailrace.engine.parallel.devices import cpu_threads
from tailrace.engine.settings import ModelSettings
from tailrace.engine.sites import Site
from tailrace.jobs.core.common_settings import (
    JobSettings,
    ModelOrName,
    StoreModelSettings,
)
from tailrace.jobs.core.layers import site_column, site_unit
from tailrace.jobs.core.progress import waiting
from tailrace.jobs.core.runner import fan_out, map_units
from tailrace.jobs.core.store import Store, open_store
from tailrace.jobs.core.summary import Row
from tailrace.jobs.core.worker_settings import WorkerSettings
from tailrace.kernels.hashing import digest
from tailrace.store.io.location import Location
from tailrace.store.results import Results

if TYPE_CHECKING:
    from tailrace.engine.model import Model
    from tailrace.engine.models.checkpoint import Checkpoint

S = TypeVar("S", bound=Site)

_SUMMARY_TASKS = 8  # on a cluster, when `workers` does not say


@dataclass(frozen=True)
class Context:
    """The model is found when it is first asked for. Leaving a `with` block closes it again.

    For the same job on another store, use `dataclasses.replace(context, store=other)`.
    """

    store: Store
    out: Location | None = None
    workers: WorkerSettings = field(default_factory=WorkerSettings)
    given_model: ModelOrName | None = None  # by default, the one that the store names
    loading: ModelSettings = field(default_factory=ModelSettings)

    @classmethod
    def of(cls, settings: JobSettings) -> Self:
        """From whichever of the common groups of options a job takes."""
        parts: dict[str, Any] = {}
        if isinstance(settings, WorkerSettings):
            parts["workers"] = settings.part(WorkerSettings)
        if isinstance(settings, StoreModelSettings):
            parts["given_model"] = settings.model
        if isinstance(settings, ModelSettings):
            parts["loading"] = settings.part(ModelSettings)
        store = open_store(settings.store)
        store.require_ended()
        return cls(store, settings.out, **parts)

    @cached_property
    def model(self) -> "Model":
        """The model that made the store. One with other weights is refused."""
        from tailrace.jobs.core.models import model_of  # readouts do without the engine

        return model_of(self.store, self.given_model, self.loading)

    @cached_property
    def checkpoint(self) -> "Checkpoint":
        """That model's files, for a job that does not run it."""
        from tailrace.jobs.core.models import checkpoint_of

        return checkpoint_of(self.store, self.given_model)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if "model" in vars(self) and self.model is not self.given_model:
            self.model.close()

    def results(self, name: str, settings: Mapping[str, Any], *, version: int) -> Results:
        """The cache for these settings. Each set has its own folder, so none is overwritten.

        `settings` must hold everything that decides the values. `version` is that of the
        algorithm: raise it with any change to the values, so that earlier ones are not reused.
        """
        return open_results(self.store, name, {**settings, "algorithm": version}, self.out)

    def map_layers(
        self,
        results: Results,
        layers: Sequence[S],
        compute: Callable[[S], pa.Table],
        label: str,
        threads: int | None = None,
    ) -> None:
        """Commit `compute(layer)` for each layer or other site, so a new one costs only itself."""
        threads = threads or cpu_threads()
        where = vars(self.workers)
        by_unit = {site_unit(site): site for site in layers}
        work, unit = partial(_at_site, compute, by_unit), f"{site_column(layers)[0]}s"
        map_units(results, list(by_unit), work, label=label, unit=unit, threads=threads, **where)

    def summarise(self, layers: Sequence[S], rows: Callable[[list[S]], list[Row]]) -> pa.Table:
        """A row for each site. `rows` takes several, since they share the bootstrap's draws."""
        workers = self.workers
        n_parts = min(len(layers), workers.workers or _SUMMARY_TASKS) if workers.on_ray else 1
        parts = [[layers[i] for i in part] for part in np.array_split(range(len(layers)), n_parts)]
        with waiting("resampling"):
            found = [row for part in fan_out(rows, parts, **vars(workers)) for row in part]
        name, keys = site_column(layers)
        return pa.Table.from_pylist(
            [{name: key, **row} for key, row in zip(keys, found, strict=True)]
        )


def _at_site(compute: Callable[[S], pa.Table], by_unit: Mapping[int, S], unit: int) -> pa.Table:
    return compute(by_unit[unit])


def open_results(
    store: Store, name: str, settings: Mapping[str, Any], out: Location | None
) -> Results:
    name = f"{name}-{digest([settings, store.fingerprint, store.origin['window_rows']])[:12]}"
    return store.results(name, settings, out=None if out is None else f"{out}/{name}")
