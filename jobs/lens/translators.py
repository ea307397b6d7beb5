"""A tuned lens as it is saved: an affine map for each layer, in a folder of results."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
import torch.nn.functional as F
from torch import Tensor

from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.layers import require_weights
from tailrace.jobs.core.result import Result
from tailrace.jobs.core.store import Store
from tailrace.kernels.hashing import digest
from tailrace.store.io.files import open_files
from tailrace.store.io.location import Location
from tailrace.store.results import Results

READOUT = "translators"


@dataclass(frozen=True)
class Translators:
    results: Results

    @classmethod
    def open(cls, tuned: Location | Result, store: Store, layers: Sequence[int]) -> Self:
        """The tuned lens, if it is for the model of `store` and has all of `layers`."""
        results = Results(str(tuned.path) if isinstance(tuned, Result) else _folder(tuned))
        if results.settings.get("readout") != READOUT:
            raise InputError(f"{results.path} is not a tuned lens. Make one with train-lens.")
        require_weights(results.store, store.identity, "the lens", "Train one for this model.")
        trained = results.committed()
        if missing := set(layers) - trained - {results.settings["depth"]}:
            raise InputError(
                f"this tuned lens has no layer {min(missing)}; it has {sorted(trained)}.\n"
                "Train that layer too, or choose others with --layers."
            )
        return cls(results)

    @property
    def fingerprint(self) -> str:
        return digest([self.results.settings, self.results.store])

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


def _folder(path: Location) -> Location:
    """A lens's own folder, or the only one in the store that it was trained on."""
    if not Store.exists(path):
        return path
    files = open_files(f"{open_files(path).path}/results")
    names = sorted(name for name in files.folders("") if name.startswith(f"{READOUT}-"))
    if len(names) != 1:
        advice = f"Name one, as {files.path}/{names[0]}" if names else "Make one with train-lens"
        raise InputError(f"{path} has {len(names)} tuned lenses. {advice}.")
    return f"{files.path}/{names[0]}"


def translator_table(layer: int, weight: Tensor, bias: Tensor, **more: Tensor) -> pa.Table:
    """A layer's part: one row, with each tensor flattened into a list."""
    lists = {
        name: pa.ListArray.from_arrays([0, values.numel()], values.float().cpu().numpy().ravel())
        for name, values in {"weight": weight, "bias": bias, **more}.items()
    }
    return pa.table({"layer": [layer], **lists})
