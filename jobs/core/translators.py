"""A tuned lens as it is saved: an affine map for each layer, in a folder of results."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
import torch.nn.functional as F
from torch import Tensor

from tailrace.jobs.core.common_settings import StoreOrPath
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.fingerprints import NamesModel, require_same_model
from tailrace.jobs.core.result import Result
from tailrace.jobs.core.splits import Relations
from tailrace.jobs.core.stats import Array
from tailrace.jobs.core.store import is_store, open_store
from tailrace.kernels.hashing import digest
from tailrace.store.io.files import open_files
from tailrace.store.results import RECORD, Results

READOUT = "translators"


@dataclass(frozen=True)
class Translators:
    """The affine maps of a tuned lens. Each layer is a part of `results`, with its checksum."""

    results: Results

    @classmethod
    def open(cls, tuned: StoreOrPath | Result, model: NamesModel, layers: Sequence[int]) -> Self:
        """The tuned lens, if it has all of `layers` and is for this checkpoint or this store's."""
        results = Results(str(tuned.path) if isinstance(tuned, Result) else _folder(tuned))
        if results.settings.get("readout") != READOUT:
            raise InputError(f"{results.path} is not a tuned lens. Make one with train-lens.")
        require_same_model(results.store, model, "the lens", "Train one for this model.")
        trained = results.committed()
        if missing := set(layers) - trained - {results.settings["depth"]}:
            raise InputError(
                f"this tuned lens has no layer {min(missing)}; it has {sorted(trained)}.\n"
                "Train that layer too, or choose others with --layers."
            )
        return cls(results)

    @property
    def layers(self) -> list[int]:
        """Those that it can read: the trained ones, and the last."""
        return sorted({*self.results.committed(), self.results.settings["depth"]})

    @property
    def fingerprint(self) -> str:
        return digest([self.results.settings, self.results.store])

    def seen(self, relations: Relations) -> Array:
        """Whether each item is related to one that this lens was trained on."""
        part = self.results.read([min(self.results.committed())])
        if "trained_on" not in part.column_names:  # Tailrace 0.2 kept no record
            return np.zeros(len(relations.groups), bool)
        return relations.among(np.asarray(pc.list_flatten(part["trained_on"])))

    def at(self, layer: int, device: torch.device) -> Callable[[Tensor], Tensor]:
        """What to do to a layer's residuals before the final norm. The last layer needs nothing."""
        if layer == self.results.settings["depth"]:
            return lambda x: x
        part = self.results.read([layer])
        weight, bias = (
            torch.tensor(np.asarray(pc.list_flatten(part[name])), device=device)
            for name in ("weight", "bias")
        )
        return lambda x: F.linear(x.float(), weight.view(len(bias), -1), bias)


def _folder(source: StoreOrPath) -> str:
    """A lens's own folder, or that of a store's only lens from the latest algorithm.

    One that was trained on the store as it is now comes before those from before an append.
    """
    if isinstance(source, str | os.PathLike) and not is_store(source):
        return str(source)
    store = open_store(source)
    files = open_files(store.results_folder)
    lenses = (
        Results(f"{files.path}/{name}")
        for name in sorted(files.folders(""))
        if name.startswith(f"{READOUT}-") and files.exists(f"{name}/{RECORD}")
    )
    ranks = {
        str(x.path): (x.settings.get("algorithm", 0), x.store["fingerprint"] == store.fingerprint)
        for x in lenses
    }
    best = [path for path in ranks if ranks[path] == max(ranks.values())]
    if len(best) != 1:
        advice = f"Name one, as {best[0]}" if best else "Make one with train-lens"
        raise InputError(f"{store.path} has {len(best)} tuned lenses. {advice}.")
    return best[0]


def translator_table(layer: int, **arrays: Array) -> pa.Table:
    """A layer's part: one row, with each array flattened into a list."""
    lists = {
        name: pa.ListArray.from_arrays([0, values.size], values.ravel())
        for name, values in arrays.items()
    }
    return pa.table({"layer": [layer], **lists})
