"""What a job is given: a store, its model, a place for results, and workers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pyarrow as pa

from tailrace.engine.parallel.devices import cpu_threads
from tailrace.engine.settings import ModelSettings
from tailrace.jobs.core.common_settings import (
    JobSettings,
    ModelOrName,
    StoreModelSettings,
)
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
        return cls(open_store(settings.store), settings.out, **parts)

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
        layers: Sequence[int],
        compute: Callable[[int], pa.Table],
        label: str,
        threads: int | None = None,
    ) -> None:
        """Commit `compute(layer)` for each layer, so one that a store gains costs only itself."""
        threads = threads or cpu_threads()
        where = vars(self.workers)
        map_units(results, layers, compute, label=label, unit="layers", threads=threads, **where)

    def summarise(self, layers: Sequence[int], rows: Callable[[list[int]], list[Row]]) -> pa.Table:
        """A row for each layer. `rows` takes several, since they share the bootstrap's draws."""
        workers = self.workers
        n_parts = min(len(layers), workers.workers or _SUMMARY_TASKS) if workers.on_ray else 1
        parts = [part.tolist() for part in np.array_split(layers, n_parts)]
        with waiting("resampling"):
            found = [row for part in fan_out(rows, parts, **vars(workers)) for row in part]
        return pa.Table.from_pylist(
            [{"layer": layer, **row} for layer, row in zip(layers, found, strict=True)]
        )


def open_results(
    store: Store, name: str, settings: Mapping[str, Any], out: Location | None
) -> Results:
    name = f"{name}-{digest([settings, store.fingerprint, store.shard_rows])[:12]}"
    return store.results(name, settings, out=None if out is None else f"{out}/{name}")
