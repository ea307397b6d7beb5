"""`encode_sae`: the sparse code of every stored row, saved in the store."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from tailrace.engine.parallel.devices import pick_device
from tailrace.jobs.core.context import Context
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.layers import choose_layers
from tailrace.jobs.core.progress import waiting
from tailrace.jobs.core.result import Result
from tailrace.jobs.core.runner import fan_out, run_units
from tailrace.jobs.core.settings import public
from tailrace.jobs.core.store import Store
from tailrace.jobs.sae.autoencoder import SAE
from tailrace.jobs.sae.features import EncodedUnit, Features
from tailrace.jobs.sae.load import SAEs, open_saes
from tailrace.jobs.sae.quality import (
    OUTLIER_NORM_RATIO,
    POOR_FVU,
    Firing,
    Measured,
    Variance,
    measure,
)
from tailrace.jobs.sae.settings import CheckpointSettings, EncodeSettings
from tailrace.store.threads import prefetch
from tailrace.store.zarr.batches import read_ahead

# Units that are under way at once: one is copied in, one is in the kernel, one is written.
_UNITS_IN_FLIGHT = 3


@public(EncodeSettings)
def encode_sae(settings: EncodeSettings) -> Result:
    """Store the sparse code of every row, at each layer that has an autoencoder. It resumes.

    The summary has each layer's FVU, L0 and share of dead latents. The details have each latent
    that fired: layer, latent, rows, mean and largest.
    """
    context = Context.of(settings)
    store, device = context.store, pick_device("cpu" if settings.on_ray else settings.device)
    saes = open_saes(settings.saes, **vars(settings.part(CheckpointSettings)))
    summary, details, records = [], [], {}
    for layer in _choose(store, saes, settings):
        with waiting(f"loading layer {layer}'s autoencoder"):
            sae = saes.read(layer)
            stored = Features.begin(store, sae, context.out)
        totals = _Totals(stored)
        work = partial(_encode_here, stored, sae.to(device), totals)
        if settings.on_ray:
            task = partial(_encode_on_worker, stored, sae)
            work = partial(fan_out, task, **vars(context.workers))
        run_units(
            range(stored.n_units),
            done=stored.results.committed(),
            work=work,
            label=f"encoding layer {layer}",
            sizes=[len(stored.unit(index)) for index in range(stored.n_units)],
            unit="rows",
        )
        with waiting("summarising"):
            totals.add_saved(before=stored.n_units)
        summary.append(totals.summary())
        details.append(totals.details())
        records[f"layer {layer}"] = stored.results.settings
    absent = [layer for layer in saes if layer not in store.layers and settings.layers is None]
    return Result(
        pa.Table.from_pylist(summary),
        pa.concat_tables(details),
        records,
        title="Sparse features",
        notes=_notes(summary, absent),
        path=str(context.out or f"{store.path}/results"),
    )


def _choose(store: Store, saes: SAEs, settings: EncodeSettings) -> list[int]:
    saes.check(d_model=store.d_model, depth=store.provenance.get("depth"))
    layers = settings.layers
    if layers is None or (isinstance(layers, str) and layers == "all"):
        layers = [layer for layer in store.layers if layer in saes]
        if not layers:
            raise InputError(
                f"the autoencoders read layers {list(saes)}; the store has {store.layers}. "
                "Capture one of those layers first."
            )
    chosen = choose_layers(store, layers)
    if missing := [layer for layer in chosen if layer not in saes]:
        raise InputError(f"no autoencoder reads layer {missing[0]}; they read {list(saes)}.")
    if settings.input_scale and len(chosen) > 1:
        raise InputError(
            f"each autoencoder has an input scale of its own, and there are layers {chosen}. "
            "Name one with --layer."
        )
    return chosen


class _Totals:
    """Sums over a layer's units, added in their order so that a resume gives the same values."""

    def __init__(self, stored: Features) -> None:
        self.stored, self.n_added = stored, 0
        self.variances = {"all": Variance(), "ordinary": Variance()}
        self.firing = Firing.never(stored.n_latents)

    def add(self, sums: dict[str, Any], firing: Firing) -> None:
        for name, variance in self.variances.items():
            variance.merge(Variance.from_json(sums[name]))
        self.firing.merge(firing)
        self.n_added += 1

    def add_saved(self, *, before: int) -> None:
        """Add the units that an earlier run or another process committed."""
        if saved := range(self.n_added, before):
            for code, sums in prefetch(self.stored.part, saved, threads=2, depth=2):
                firing = Firing.never(self.stored.n_latents)
                firing.add(torch.tensor(code.indices, dtype=torch.int64), torch.tensor(code.data))
                self.add(sums, firing)

    def summary(self) -> dict[str, Any]:
        n_rows, counts = self.stored.store.n_rows, self.firing.counts.numpy()
        return {
            "layer": self.stored.layer,
            "unexplained_variance": self.variances["ordinary"].fvu,
            "active": float(counts.sum() / n_rows),
            "unused": 1 - np.count_nonzero(counts) / len(counts),
            "outsized": n_rows - self.variances["ordinary"].rows,
            "with_outsized": self.variances["all"].fvu,
        }

    def details(self) -> pa.Table:
        counts, sums = self.firing.counts.numpy(), self.firing.sums.numpy()
        fired = np.flatnonzero(counts)
        columns = {
            "layer": np.full(len(fired), self.stored.layer),
            "latent": fired,
            "rows": counts[fired],
            "mean": sums[fired] / counts[fired],
            "largest": self.firing.largest.numpy()[fired],
        }
        return pa.table(columns)


def _encode_here(stored: Features, sae: SAE, totals: _Totals, todo: Iterator[int]) -> Iterator[int]:
    """Reading, the kernel, committing and summing all overlap."""
    units, take_turn = list(todo), _turns(sae)
    array, on_gpu = stored.store.array(stored.layer), sae.device.type == "cuda"
    vectors = read_ahead(array, map(stored.unit, units), pinned=on_gpu)

    def encode(unit: tuple[int, Tensor]) -> tuple[dict[str, Any], Firing]:
        index, x = unit
        with take_turn():
            measured = _measure_unit(stored, sae, index, x)
        return _commit(stored, index, measured), measured.firing

    pending = zip(units, vectors, strict=True)
    finished = prefetch(encode, pending, threads=_UNITS_IN_FLIGHT, depth=_UNITS_IN_FLIGHT)
    for index, (sums, firing) in zip(units, finished, strict=True):
        totals.add_saved(before=index)
        totals.add(sums, firing)
        yield index


def _turns(sae: SAE) -> Callable[[], AbstractContextManager[Any]]:
    """How threads share the device: a GPU by a stream for each, and a CPU one at a time."""
    _ = sae.encoder  # made once, before the threads start
    if sae.device.type == "cpu":
        lock = threading.Lock()
        return lambda: lock
    torch.cuda.current_stream(sae.device).synchronize()
    local = threading.local()

    def own_stream() -> AbstractContextManager[Any]:
        if not hasattr(local, "stream"):
            local.stream = torch.cuda.Stream(sae.device)
        return torch.cuda.stream(local.stream)

    return own_stream


def _encode_on_worker(stored: Features, sae: SAE, index: int) -> int:
    x = stored.store.read(stored.layer, stored.unit(index))
    _commit(stored, index, _measure_unit(stored, sae, index, x))
    return index


def _measure_unit(stored: Features, sae: SAE, index: int, x: Tensor) -> Measured:
    positions = stored.store.read_rows(stored.unit(index), ["position"])["position"]
    first = torch.from_numpy(positions.fill_null(1).to_numpy() == 0)  # a mean has no position
    return measure(sae, x, first)


def _commit(stored: Features, index: int, measured: Measured) -> dict[str, Any]:
    """Save a unit, and return the sums that were saved with it."""
    sums = {"all": measured.all.to_json(), "ordinary": measured.ordinary.to_json()}
    stored.commit(index, EncodedUnit(measured.code, sums))
    return sums


def _notes(summary: list[dict[str, Any]], absent: list[int]) -> list[str]:
    notes = [f"The store lacks layers {absent}, which have autoencoders."] if absent else []
    notes.append("unexplained_variance is the FVU, active the L0, and unused the dead latents.")
    if any(row["outsized"] for row in summary):
        notes.append(
            f"First tokens and rows over {OUTLIER_NORM_RATIO} times the median norm are outsized. "
            "They are encoded, but only with_outsized counts their variance."
        )
    if poor := [row["layer"] for row in summary if (row["unexplained_variance"] or 0) > POOR_FVU]:
        notes.append(
            f"At layers {poor} the code explains little of how these rows differ. Check that the "
            "autoencoders are of this model and of tokens like these, and whether they need "
            "--center or --input-scale."
        )
    return notes
