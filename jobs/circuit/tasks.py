"""Running the units of a job on edges: here or as Ray tasks, each with the model on one device."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import tee
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
import pyarrow as pa
import torch

from tailrace.engine.edges.graph import EdgeGraph
from tailrace.engine.edges.graph_model import GraphModel
from tailrace.engine.model import Model
from tailrace.engine.models.checkpoint import Checkpoint
from tailrace.engine.parallel.devices import pick_device
from tailrace.engine.parallel.placement import Placement
from tailrace.engine.parallel.schedule import InProcess
from tailrace.engine.settings import ModelSettings
from tailrace.jobs.circuit.settings import EdgeSettings
from tailrace.jobs.core.models import closing_own, resolve_model
from tailrace.jobs.core.result_cache import ITEMS_PER_UNIT, model_results
from tailrace.jobs.core.runner import run_units
from tailrace.jobs.core.stats import Array
from tailrace.jobs.patching.metrics import PatchMetric
from tailrace.jobs.patching.pair_inputs import listed_pairs
from tailrace.jobs.patching.pairs import PairSet, PromptPair
from tailrace.kernels.hashing import digest
from tailrace.store.results import Results
from tailrace.store.schema import dtype_name

VERSION = 1  # of the cached effects

# It gives some numbers for each of the pairs, [pairs, n]. It must be picklable.
Compute: TypeAlias = Callable[[GraphModel, Sequence[PromptPair]], Array]

_on_this_worker: dict[str, GraphModel] = {}  # the model of a Ray worker's last task


class EdgeUnit(NamedTuple):
    """What is committed at once: one part of the numbers of some consecutive pairs."""

    pairs: range
    compute: Compute
    size: int  # what it counts for in the progress bar


class Computed(NamedTuple):
    values: Array  # float32 [pairs, n]
    path: str | None  # where they are saved


@dataclass(frozen=True)
class EdgeJob:
    """One call's model and pairs. In each pair the prompt is clean, and the donor corrupted."""

    settings: EdgeSettings
    model: Model
    graph: EdgeGraph
    pairs: PairSet
    metric: PatchMetric

    @classmethod
    @contextmanager
    def opened(cls, settings: EdgeSettings) -> Iterator[Self]:
        """Check the input. No weight is read until a unit is computed."""
        given = resolve_model(settings.model, settings.part(ModelSettings, address=None))
        graph = EdgeGraph.of(given.checkpoint)
        pairs, metric = listed_pairs(
            given, settings.pairs, settings, settings.metric, donor="corrupted"
        )
        with _on_one_device(given, settings) as model:
            yield cls(settings, model, graph, pairs, metric)

    @property
    def inputs(self) -> dict[str, Any]:
        """What decides every number, besides the model and the job's own options."""
        dtype = dtype_name(self.model.dtype)
        return {"pairs": self.pairs.digest(), "metric": self.metric.name, "dtype": dtype}

    def in_groups(self, compute: Compute) -> list[EdgeUnit]:
        """Return units that each hold all the numbers of some pairs."""
        everything = range(len(self.pairs.pairs))
        groups = (everything[i : i + ITEMS_PER_UNIT] for i in everything[::ITEMS_PER_UNIT])
        return [EdgeUnit(group, compute, len(group)) for group in groups]

    def fill(
        self, name: str, key: Mapping[str, Any], units: Sequence[EdgeUnit], unit: str = "pairs"
    ) -> Computed:
        """Compute the units that are not saved. A pair's parts are joined in the units' order."""
        results = model_results(self.model, self.settings.out, name, key, version=VERSION)
        found = self._run(name, units, results, unit)
        parts: list[list[Array]] = [[] for _ in self.pairs.pairs]
        for number, own in enumerate(units):
            values = found.pop(number) if results is None else _values(results.read([number]))
            for pair, row in zip(own.pairs, values, strict=True):
                parts[pair].append(row)
        joined = np.stack(list(map(np.concatenate, parts)))
        return Computed(joined, None if results is None else results.path)

    def _run(
        self, label: str, units: Sequence[EdgeUnit], results: Results | None, unit: str
    ) -> dict[int, Array]:
        unsaved = {}

        def work(numbers: Iterator[int]) -> Iterator[int]:
            numbers, asked = tee(numbers)
            tasks = (
                (units[n].compute, [self.pairs.pairs[i] for i in units[n].pairs]) for n in asked
            )
            for number, values in zip(numbers, self._map(tasks), strict=True):
                if results is None:
                    unsaved[number] = values
                else:
                    results.commit(number, _table(self.pairs.items[units[number].pairs], values))
                yield number

        done, sizes = results.committed() if results else (), [each.size for each in units]
        run_units(range(len(units)), done=done, work=work, label=label, sizes=sizes, unit=unit)
        return unsaved

    def _map(self, tasks: Iterator[tuple[Compute, list[PromptPair]]]) -> Iterator[Array]:
        settings, model = self.settings, self.model
        if not settings.on_ray:
            return (compute(self._here, pairs).astype(np.float32) for compute, pairs in tasks)
        from tailrace.engine.parallel.cluster import run_tasks  # Ray is slow to import

        on_worker = partial(_on_worker, model.checkpoint, model.placement)
        gpus = int(model.placement.device == "cuda")
        return run_tasks(
            on_worker, tasks, workers=settings.workers, address=settings.address, gpus=gpus
        )

    @cached_property
    def _here(self) -> GraphModel:
        return GraphModel(self.model)


def _on_one_device(model: Model, settings: EdgeSettings) -> AbstractContextManager[Model]:
    """Return the model if it is loaded as it is needed, and otherwise a copy that will be."""
    dtype = torch.float32 if settings.upcast else model.dtype
    loaded = vars(model).get("schedule")
    if isinstance(loaded, InProcess) and dtype == model.dtype and not settings.on_ray:
        return closing_own(model, model)
    alone = replace(model.placement, dtype=dtype, stages=None, replicas=None, address=None)
    if settings.on_ray:  # a task sees one device, of the kind that the cluster has
        kind = torch.device(alone.device).type if alone.device else None
        device = replace(alone, device=kind, address=settings.address).device_type()
    else:
        device = str(pick_device(alone.device))
    return Model(model.checkpoint, replace(alone, device=device))


def _on_worker(
    checkpoint: Checkpoint, placement: Placement, task: tuple[Compute, list[PromptPair]]
) -> Array:
    key = digest([checkpoint.fingerprints, repr(placement)])
    if key not in _on_this_worker:
        _on_this_worker.clear()
        _on_this_worker[key] = GraphModel(Model(checkpoint, placement))
    compute, pairs = task
    return compute(_on_this_worker[key], pairs).astype(np.float32)


def _table(items: Array, values: Array) -> pa.Table:
    offsets = np.arange(len(items) + 1) * values.shape[1]
    return pa.table(
        {"item": items, "values": pa.LargeListArray.from_arrays(offsets, values.ravel())}
    )


def _values(table: pa.Table) -> Array:
    return np.asarray(table["values"].combine_chunks().flatten()).reshape(len(table), -1)
