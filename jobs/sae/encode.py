"""`encode_sae`: the sparse code of every stored row, saved in the store."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from tailrace.engine.parallel.devices import pick_device
from tailrace.engine.sites import Site, in_order
from tailrace.jobs.core.context import Context
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.layers import choose_sites, site_column
from tailrace.jobs.core.progress import waiting
from tailrace.jobs.core.result import Result
from tailrace.jobs.core.runner import fan_out, run_units
from tailrace.jobs.core.settings import public
from tailrace.jobs.core.spans import first_in_context
from tailrace.jobs.core.store import Store
from tailrace.jobs.sae.autoencoder import SAE
from tailrace.jobs.sae.features import EncodedUnit, Features, encoded_sites
from tailrace.jobs.sae.find import list_sites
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
from tailrace.jobs.sae.site_names import stored_site
from tailrace.store.segment import site_words
from tailrace.store.threads import prefetch
from tailrace.store.zarr.batches import read_ahead

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Units that are under way at once: one is copied in, one is in the kernel, one is written.
_UNITS_IN_FLIGHT = 3


@public(EncodeSettings)
def encode_sae(settings: EncodeSettings) -> Result:
    """Store the sparse code of every row, at each site that has an autoencoder. It resumes.

    The summary has each one's FVU, L0 and share of dead latents. The details have each latent
    that fired: layer (or site), latent, rows, mean and largest.
    """
    context = Context.of(settings)
    store, device = context.store, pick_device("cpu" if settings.on_ray else settings.device)
    saes = open_saes(settings.saes, **vars(settings.part(CheckpointSettings)))
    summary, details, records = [], [], {}
    chosen = _choose(store, saes, settings, context)
    key, names = site_column(list(chosen))
    for (site, own_site), name in zip(chosen.items(), names, strict=True):
        with waiting(f"loading the autoencoder of {site_words(site)}"):
            sae = saes.read(own_site)
            stored = Features.begin(store, site, sae, context.out)
        target = None if sae.output_site is None else stored_site(store, sae.output_site)
        encoding = _Encoding(stored, sae, target)
        totals = _Totals(stored)
        work = partial(_encode_here, replace(encoding, sae=sae.to(device)), totals)
        if settings.on_ray:
            task = partial(_encode_on_worker, encoding)
            work = partial(fan_out, task, **vars(context.workers))
        run_units(
            range(stored.n_units),
            done=stored.results.committed(),
            work=work,
            label=f"encoding {site_words(site)}",
            sizes=[len(stored.unit(index)) for index in range(stored.n_units)],
            unit="rows",
        )
        with waiting("summarising"):
            totals.add_saved(before=stored.n_units)
        summary.append({key: name, **totals.summary()})
        details.append((fired := totals.details()).add_column(0, key, pa.repeat(name, len(fired))))
        records[site_words(site)] = stored.results.settings
    narrowed = settings.layers is not None or settings.sites is not None
    absent = [] if narrowed else [site for site in saes if site not in chosen.values()]
    tables = pa.Table.from_pylist(summary), pa.concat_tables(details)
    sizes = [record["n_latents"] for record in records.values()]
    return Result(
        *tables,
        records,
        title="Sparse features",
        notes=_notes(summary, key, absent),
        path=str(context.out or store.results_folder),
        draw=partial(_plot, *tables, store.n_rows, sizes),
    )


def _plot(summary: pa.Table, details: pa.Table, n_rows: int, sizes: list[int]) -> "Figure":
    from tailrace.jobs.sae.plots import plot_encoding  # matplotlib is slow to import

    return plot_encoding(summary, details, n_rows, sizes)


def _choose(
    store: Store, saes: SAEs, settings: EncodeSettings, context: Context
) -> dict[Site, Site]:
    """The sites to encode, each with its autoencoder's name for it."""
    saes.check(d_model=store.d_model, depth=store.provenance.get("depth"))
    readers = {site: own for own in saes if (site := stored_site(store, own)) is not None}
    layers = settings.layers
    if settings.sites is None and (layers is None or (isinstance(layers, str) and layers == "all")):
        # A capture may have kept the codes alone. They are then only summarised.
        reduced = {site: site for site in encoded_sites(store, context.out) if site in saes}
        if not readers and not reduced:
            raise InputError(
                f"the autoencoders read {list_sites(saes)}; the store has {store.sites}. "
                "Capture one of those first."
            )
        chosen = choose_sites(store, list(readers)) if readers else []
        chosen, readers = in_order([*chosen, *reduced]), reduced | readers
    else:
        chosen = choose_sites(store, settings.sites, layers)
    for site in chosen:
        if site not in readers:
            raise InputError(f"no autoencoder reads {site_words(site)}; they read {list(saes)}.")
        if site in store.sites:
            saes.check_shape(readers[site], store.shape(site))
    if settings.input_scale and len(chosen) > 1:
        raise InputError(
            f"each autoencoder has an input scale of its own, and there are {list_sites(chosen)}. "
            "Name one with --layer."
        )
    return {site: readers[site] for site in chosen}


@dataclass(frozen=True)
class _Encoding:
    """One autoencoder at work on a store."""

    stored: Features
    sae: SAE
    target: Site | None  # what a transcoder predicts, if the store has that

    def measure(self, index: int, x: Tensor) -> Measured:
        store, rows = self.stored.store, self.stored.unit(index)
        target = None if self.target is None else store.read(self.target, rows)
        return measure(self.sae, x, torch.from_numpy(first_in_context(store, rows)), target)

    def commit(self, index: int, measured: Measured) -> dict[str, Any]:
        """Save a unit, and return the sums that were saved with it."""
        self.stored.commit(index, EncodedUnit(measured.code, sums := measured.sums()))
        return sums


class _Totals:
    """Sums over a site's units, added in their order so that a resume gives the same values."""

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
            "latent": fired,
            "rows": counts[fired],
            "mean": sums[fired] / counts[fired],
            "largest": self.firing.largest.numpy()[fired],
        }
        return pa.table(columns)


def _encode_here(encoding: _Encoding, totals: _Totals, todo: Iterator[int]) -> Iterator[int]:
    """Reading, the kernel, committing and summing all overlap."""
    stored, sae = encoding.stored, encoding.sae
    if not (units := list(todo)):
        return
    take_turn = _turns(sae)
    array, on_gpu = stored.store.array(stored.site), sae.device.type == "cuda"
    vectors = read_ahead(array, map(stored.unit, units), pinned=on_gpu)

    def encode(unit: tuple[int, Tensor]) -> tuple[dict[str, Any], Firing]:
        index, x = unit
        with take_turn():
            measured = encoding.measure(index, x)
        return encoding.commit(index, measured), measured.firing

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


def _encode_on_worker(encoding: _Encoding, index: int) -> int:
    stored = encoding.stored
    x = stored.store.read(stored.site, stored.unit(index))
    encoding.commit(index, encoding.measure(index, x))
    return index


def _notes(summary: list[dict[str, Any]], key: str, absent: list[Site]) -> list[str]:
    notes = [f"The store lacks {list_sites(absent)}, which have autoencoders."] if absent else []
    notes.append("unexplained_variance is the FVU, active the L0, and unused the dead latents.")
    if any(row["outsized"] for row in summary):
        notes.append(
            f"First tokens and rows over {OUTLIER_NORM_RATIO} times the median norm are outsized. "
            "They are encoded, but only with_outsized counts their variance."
        )
    if poor := [row[key] for row in summary if (row["unexplained_variance"] or 0) > POOR_FVU]:
        notes.append(
            f"At {key}s {poor} the code explains little of how these rows differ. Check that the "
            "autoencoders are of this model and of tokens like these, and whether they need "
            "--center or --input-scale."
        )
    return notes
