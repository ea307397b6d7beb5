"""An autoencoder as a capture applies it, while the rows are still on their device."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import torch
from scipy import sparse
from torch import Tensor

from tailrace.engine.sites import Site
from tailrace.jobs.sae.autoencoder import SAE
from tailrace.jobs.sae.features import EncodedUnit, folder_name, folder_settings
from tailrace.jobs.sae.quality import measure

_PARTS = ("data", "indices", "indptr")  # of a SciPy CSR array


@dataclass(frozen=True)
class CodeReducer:
    """It saves what `encode_sae` would, so `features` and `encode_sae` read its results."""

    site: Site
    sae: SAE

    @property
    def name(self) -> str:
        return folder_name(self.site, self.sae)

    @property
    def settings(self) -> Mapping[str, Any]:
        return folder_settings(self.site, self.sae)

    def on(self, device: torch.device) -> Callable[[Tensor, Tensor], Mapping[str, Tensor]]:
        sae = self.sae.to(device)

        def encode(x: Tensor, first: Tensor) -> Mapping[str, Tensor]:
            measured = measure(sae, x, first)
            sums = torch.frombuffer(
                bytearray(json.dumps(measured.sums()).encode()), dtype=torch.uint8
            )
            code = {name: torch.from_numpy(getattr(measured.code, name)) for name in _PARTS}
            return {**code, "sums": sums}

        return encode

    def table(self, reduced: Mapping[str, Tensor], rows: pa.Table) -> pa.Table:
        parts = tuple(reduced[name].numpy() for name in _PARTS)
        code = sparse.csr_array(parts, (len(rows), self.sae.n_latents))
        unit = EncodedUnit(code, json.loads(reduced["sums"].numpy().tobytes()))
        return unit.table().add_column(0, "row", rows["row"])
