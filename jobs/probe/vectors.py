"""Which rows of a store a probe reads, and reading them in blocks of bounded size."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self, TypeAlias

import numpy as np
from scipy.sparse import csr_array, diags_array, issparse

from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.layers import choose_layers
from tailrace.jobs.core.option_types import Layers
from tailrace.jobs.core.spans import BLOCK_BYTES, Spans, read
from tailrace.jobs.core.stats import Array
from tailrace.jobs.core.store import Store
from tailrace.jobs.probe.settings import Pool
from tailrace.jobs.sae.features import Features, encoded_layers, features
from tailrace.store.io.location import Location

Block: TypeAlias = tuple[Array, Any]  # each vector's span, and the vectors: dense or sparse
Codes: TypeAlias = Mapping[int, Features]  # an autoencoder's stored features, by layer


@dataclass(frozen=True)
class Vectors:
    """What a probe sees: a vector for each span or, with pool "none", for each row of each."""

    store: Store
    spans: Spans
    pool: Pool
    codes: Codes | None = None  # to read in place of the residuals

    @property
    def width(self) -> int:
        return max(c.n_latents for c in self.codes.values()) if self.codes else self.store.d_model

    def __len__(self) -> int:
        return self.spans.n_rows if self.pool == "none" else len(self.spans)

    def pooled(self) -> Self:
        """One vector a span. A linear score of the rows' mean is the mean of the rows' scores."""
        return replace(self, pool="mean") if self.pool == "none" else self

    def without_first_tokens(self) -> Self:
        """A prompt's first token has about a hundred times the others' norm, and swamps a mean.

        Tokens that a role or a mask chose are used as given.
        """
        store, spans = self.store, self.spans
        if self.pool == "last" or stored_pool(store) or store.identity["tokens"] != "all":
            return self
        positions = store.read_rows(spans.start, ["position"])["position"]
        start = np.where(np.asarray(positions.fill_null(-1)) == 0, spans.start + 1, spans.start)
        if len(empty := spans.item[start == spans.stop]):
            raise InputError(
                f"item {empty[0]} of {store.path} has one token, and a probe on every token leaves "
                "out the first, whose norm would swamp the rest.\n"
                "Use --pool last, or capture with other text before it."
            )
        return replace(self, spans=replace(spans, start=start))

    def blocks(self, layer: int) -> Iterator[Block]:
        spans = self.spans.last_rows() if self.pool == "last" else self.spans
        for span, rows in spans.blocks(BLOCK_BYTES // (4 * self.store.d_model)):
            if self.codes:
                x = self.codes[layer].read(rows)
            else:
                x = read(self.store, layer, rows).float().numpy()
            several = self.pool == "mean" and (span[1:] == span[:-1]).any()
            yield _means(span, x) if several else (span, x)


def stored_pool(store: Store) -> Pool | None:
    """How each span became one row, or None if the store has each token's."""
    if store.identity.get("pool"):
        return "mean"
    return "last" if store.identity["tokens"] == "last" else None


def means_include_first_token(store: Store) -> bool:
    """Whether this is a store of means from Tailrace 0.2, which averaged every token."""
    identity = store.identity
    return (
        bool(identity.get("pool")) and identity["tokens"] == "all" and "mean_from" not in identity
    )


def stored_codes(
    store: Store, layers: Layers | None, source: Any, out: Location | None
) -> Codes | None:
    """The features that `sae encode` left, in `out` or the store. `source`: True, or which ones."""
    if not source:
        return None
    folder = out if out and encoded_layers(store, out) else None
    if layers is None:
        layers = encoded_layers(store, folder) or None
    sae = None if source is True else source
    chosen = choose_layers(store, layers)
    return {layer: features(store, layer, sae=sae, out=folder) for layer in chosen}


def _means(span: Array, x: Any) -> Block:
    ids, members, counts = np.unique(span, return_inverse=True, return_counts=True)
    # A float64 sum and then a division keep a constant column constant. Any rounding there would
    # be magnified by standardising.
    sums = csr_array((np.ones(len(span)), (members, np.arange(len(span))))) @ x
    return ids, diags_array(1 / counts) @ sums if issparse(sums) else sums / counts[:, None]
