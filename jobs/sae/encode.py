"""`encode_sae`: the sparse code of every stored row, saved in the store."""

import inspect
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from scipy import sparse

from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.keywords import check_keywords
from tailrace.jobs.core.layers import Workers, choose_layers
from tailrace.jobs.core.option_types import Layers
from tailrace.jobs.core.progress import waiting
from tailrace.jobs.core.result import Result
from tailrace.jobs.core.runner import fan_out, run_units
from tailrace.jobs.core.store import Store, open_store
from tailrace.jobs.sae.autoencoder import SAE
from tailrace.jobs.sae.features import Features
from tailrace.jobs.sae.load import SAEs, SAESource, open_saes
from tailrace.jobs.sae.quality import OUTSIZED, Variance, measure
from tailrace.store.io.location import Location

_POOR_FIT = 0.8


def encode_sae(
    store: Location | Store,
    saes: SAESource,
    *,
    layers: Layers | None = None,
    device: str | torch.device | None = None,
    out: Location | None = None,
    workers: int | None = None,
    address: str | None = None,
    **options: Any,
) -> Result:
    """Encode each stored layer that has an autoencoder, or `layers`. The same call resumes.

    saes: a folder or a hub name, an autoencoder, or {layer: either}. Other keywords are those of
    `load_sae`. `details` has each latent that fired: layer, latent, rows, mean, largest.
    """
    check_keywords("encode_sae", options, inspect.signature(open_saes).parameters, encode_sae)
    store, where = open_store(store), Workers(workers=workers, address=address)
    opened_saes = open_saes(saes, **options)
    chosen = _choose(store, opened_saes, layers)
    here = local_device("cpu" if where.on_ray and device is None else device)
    if where.on_ray and here.type != "cpu":
        raise InputError("Ray tasks encode on CPUs. For a GPU, leave out --workers and --address.")
    summary, details, settings = [], [], {}
    for layer in chosen:
        with waiting(f"loading layer {layer}'s autoencoder"):
            sae = opened_saes[layer]
            stored = Features.create(store, layer, sae.fingerprint, sae.n_latents, out)
        run_units(
            range(stored.n_units),
            done=stored.results.committed(),
            work=partial(fan_out, partial(_encode_unit, stored, sae.to(here)), **vars(where)),
            label=f"encoding layer {layer}",
            sizes=[len(stored.unit(index)) for index in range(stored.n_units)],
            unit="rows",
        )
        with waiting("summarising"):
            row, latents = _summarise(stored)
        summary.append(row)
        details.append(latents)
        settings[f"layer {layer}"] = stored.results.settings
    return Result(
        pa.Table.from_pylist(summary),
        pa.concat_tables(details),
        settings,
        title="Sparse features",
        notes=_notes(summary, [i for i in opened_saes if i not in store.layers and layers is None]),
        path=str(out or f"{store.path}/results"),
    )


def local_device(device: str | torch.device | None) -> torch.device:
    """The device of this process that autoencoders run on: by default a GPU if there is one."""
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    known = ["cpu", *(["cuda", *gpus] if gpus else [])]
    if device is not None and str(device) not in known:
        raise InputError(f"there is no device {device} on this machine. Use {', '.join(known)}.")
    return torch.device(device or ("cuda" if gpus else "cpu"))


def _choose(store: Store, saes: SAEs, layers: Layers | None) -> list[int]:
    saes.check(d_model=store.d_model, depth=store.provenance.get("depth"))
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
    return chosen


def _encode_unit(stored: Features, sae: SAE, index: int) -> int:
    rows, store = stored.unit(index), stored.store
    first = store.read_rows(rows, ["position"])["position"].fill_null(1).to_numpy() == 0
    code, *sums = measure(sae, store.read(stored.layer, rows), torch.from_numpy(first))
    matrix = sparse.csr_array((code.values().numpy(), code.indices().numpy()), tuple(code.shape))
    every, ordinary = (vars(each) | {"total": np.asarray(each.total).tolist()} for each in sums)
    stored.commit(index, matrix, {"all": every, "ordinary": ordinary})
    return index


def _summarise(stored: Features) -> tuple[dict[str, Any], pa.Table]:
    variances, n = {"all": Variance(), "ordinary": Variance()}, stored.n_latents
    counts, totals, largest = np.zeros(n, np.int64), np.zeros(n), np.zeros(n, np.float32)
    for index in range(stored.n_units):
        code, sums = stored.part(index)
        for name, variance in variances.items():
            variance.merge(Variance(**sums[name] | {"total": np.array(sums[name]["total"])}))
        counts += np.bincount(code.indices, minlength=n)
        totals += np.bincount(code.indices, code.data, minlength=n)
        np.maximum.at(largest, code.indices, code.data)
    (fired,) = counts.nonzero()
    row = {
        "layer": stored.layer,
        "unexplained_variance": variances["ordinary"].unexplained,
        "active": float(counts.sum() / stored.store.n_rows),
        "unused": 1 - len(fired) / n,
        "outsized": stored.store.n_rows - variances["ordinary"].rows,
        "with_outsized": variances["all"].unexplained,
    }
    latents = {"layer": np.full(len(fired), stored.layer), "latent": fired, "rows": counts[fired]}
    latents |= {"mean": totals[fired] / counts[fired], "largest": largest[fired]}
    return row, pa.table(latents)


def _notes(summary: list[dict[str, Any]], absent: list[int]) -> list[str]:
    notes = [f"The store lacks layers {absent}, which have autoencoders."] if absent else []
    if any(row["outsized"] for row in summary):
        notes.append(
            f"First tokens and rows over {OUTSIZED} times the median length are outsized. They are "
            "encoded, but only with_outsized counts their variance."
        )
    if poor := [row["layer"] for row in summary if (row["unexplained_variance"] or 0) > _POOR_FIT]:
        notes.append(
            f"At layers {poor} the code explains little of how these rows differ. Check that the "
            "autoencoders are of this model, and were trained on tokens like these."
        )
    return notes
