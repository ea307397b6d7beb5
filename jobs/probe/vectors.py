"""Which rows of a store a readout reads, and reading them in blocks of bounded size."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, Self, TypeAlias

import numpy as np

from tailrace.jobs.core.spans import BLOCK_BYTES, Spans, read
from tailrace.jobs.core.stats import Array
from tailrace.jobs.core.store import Store

if TYPE_CHECKING:
    from tailrace.jobs.sae.features import Features

Pool: TypeAlias = Literal["last", "mean", "none"]
Block: TypeAlias = tuple[Array, Any]  # each vector's span, and the vectors: dense or sparse


@dataclass(frozen=True)
class Vectors:
    """What a probe sees: a vector for each span or, with pool "none", for each row of each."""

    store: Store
    spans: Spans
    pool: Pool
    codes: "Mapping[int, Features] | None" = None  # by layer, to read in place of the residuals

    @property
    def width(self) -> int:
        return max(c.n_latents for c in self.codes.values()) if self.codes else self.store.d_model

    def __len__(self) -> int:
        rows = self.spans.stop - self.spans.start
        return int(rows.sum()) if self.pool == "none" else len(rows)

    def pooled(self) -> Self:
        """One vector a span. A linear score of the rows' mean is the mean of the rows' scores."""
        return replace(self, pool="mean") if self.pool == "none" else self

    def blocks(self, layer: int) -> Iterator[Block]:
        spans = self.spans.last_rows() if self.pool == "last" else self.spans
        for span, rows in spans.blocks(BLOCK_BYTES // (4 * self.store.d_model)):
            if self.codes:
                x = self.codes[layer].read(rows)
            else:
                x = read(self.store, layer, rows).float().numpy()
            yield _means(span, x) if self.pool == "mean" else (span, x)


def stored_pool(store: Store) -> Pool | None:
    """How each span became one row, or None if the store has each token's."""
    if store.identity.get("pool"):
        return "mean"
    return "last" if store.identity["tokens"] == "last" else None


def _means(span: Array, x: Any) -> Block:
    from scipy.sparse import csr_array

    ids, members, counts = np.unique(span, return_inverse=True, return_counts=True)
    # In float64: rounding would make a constant column vary, and standardising would magnify that.
    means = csr_array((1 / counts[members], (members, np.arange(len(span))))) @ x
    return ids, means.astype(np.float32)
