"""The features that most tell a choice from the others (Eq. 4), found from sparse codes."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from tailrace.engine.request import Ints
from tailrace.jobs.patching.queries import Query, StoredQueries
from tailrace.jobs.sae.autoencoder import SAE
from tailrace.kernels.encoder import top_k

# Queries are encoded a few at a time: at most this many rows, with about this many active latents.
_MOST_ROWS, _MOST_ENTRIES = 4096, 1 << 22

Rows = TypeVar("Rows", Tensor, np.ndarray)


class Codes(NamedTuple):
    """Sparse rows: row i has `values[starts[i] : starts[i + 1]]`, at those `latents`."""

    starts: Ints
    latents: Ints
    values: np.ndarray  # float32


class Differences(NamedTuple):
    """A choice's largest differences, falling. Of equal ones the lower feature comes first."""

    features: Tensor
    values: Tensor


class QueryCodes:
    """One query's codes, at the only latents that can be among a choice's `count` largest."""

    def __init__(self, codes: Codes, rows: range, n_latents: int, count: int) -> None:
        starts = codes.starts[rows.start : rows.stop + 1]
        entries = slice(starts[0], starts[-1])
        active = codes.latents[entries]
        # A latent that no choice has differs by 0, and of those the lowest win.
        self.latents = np.union1d(active, np.arange(min(n_latents, count + len(active))))
        self.count = min(count, n_latents)
        values = np.zeros((len(rows), len(self.latents)), np.float32)
        choices = np.arange(len(rows)).repeat(np.diff(starts))
        # A top-k code is filled up with zeros, whose latents may be those of real values.
        np.add.at(values, (choices, self.latents.searchsorted(active)), codes.values[entries])
        self.values = values  # [choices, those latents]

    def largest(self, choice: int, *, alone: bool = False) -> Differences:
        """With `alone`, the choice's own largest values, whatever the other choices have."""
        values = self.values[choice] if alone else contrast(self.values, choice)
        least = np.partition(values, -self.count)[-self.count]
        places = np.flatnonzero(values >= least)
        places = places[np.argsort(-values[places], kind="stable")[: self.count]]
        return Differences(torch.from_numpy(self.latents[places]), torch.from_numpy(values[places]))


def contrast(rows: Rows, choice: int) -> Rows:
    """One choice's row, less the mean of the others'."""
    others: Rows = rows[:choice].sum(0) + rows[choice + 1 :].sum(0)
    difference: Rows = rows[choice] - others / (len(rows) - 1)
    return difference


def codes_of(
    queries: Sequence[Query], layer: int, sae: SAE, count: int, stored: StoredQueries | None
) -> Iterator[QueryCodes]:
    """Each query's codes at its choices' last tokens: those in the store, or else encoded now."""
    done, per_row = 0, sae.k or sae.n_latents  # the active latents, until some have been seen
    most_choices = max(len(query.choices) for query in queries)
    while done < len(queries):
        n_rows = min(_MOST_ROWS, _MOST_ENTRIES // per_row)
        some = queries[done : done + max(1, n_rows // most_choices)]
        if stored is not None and (found := stored.codes(layer, sae, some)) is not None:
            codes = Codes(found.indptr, found.indices, found.data)
        else:
            codes = _encode(sae, torch.cat([query.ends[layer] for query in some]))
        row = 0
        for query in some:
            yield QueryCodes(codes, range(row, row + len(query.choices)), sae.n_latents, count)
            row += len(query.choices)
        done, per_row = done + len(some), max(1, len(codes.values) // row)


def _encode(sae: SAE, x: Tensor) -> Codes:
    """The codes of `x` [rows, d_model], on the host. A few rows cost one wait for a GPU."""
    on_gpu = sae.device.type == "cuda"
    if on_gpu:
        x = x.pin_memory().to(sae.device, non_blocking=True)
    if sae.k is not None:
        values, latents = top_k(sae.encoder_input(x), sae.encoder)
        latents = latents.to("cpu", non_blocking=True)  # the next copy waits for both
        flat = values.cpu().numpy().ravel()
        return Codes(np.arange(len(x) + 1) * sae.k, latents.numpy().ravel(), flat)
    if on_gpu and len(x) * sae.n_latents <= _MOST_ENTRIES:  # to count the active ones is a wait
        code = sae.encode_dense(x).cpu().to_sparse()
    else:
        code = sae.encode(x).cpu()
    rows, columns = code.indices().numpy()
    return Codes(rows.searchsorted(np.arange(len(x) + 1)), columns, code.values().numpy())
