"""A capture's sink: it cuts a request's output into shards, and commits each to the store."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from tailrace.engine.errors import ModelError
from tailrace.engine.parallel.writers import Part
from tailrace.engine.request import Ints, Output
from tailrace.engine.sites import Site
from tailrace.jobs.capture.reducers import Reducers
from tailrace.jobs.core.spans import first_in_context
from tailrace.jobs.core.store import Store
from tailrace.kernels.options import project_options
from tailrace.store.results import Results
from tailrace.store.row_results import RowResults
from tailrace.store.segment import site_words

# What one writer takes at a time, unless one layer's shard is larger. Small shards go together so
# that their syncs overlap, and large ones apart so that the pinned buffers stay small.
_PART_BYTES = 16 << 20


@dataclass(frozen=True, kw_only=True)
class ShardScores:
    """How to get the scores of the items whose last row is in one shard."""

    results: Results
    items: Ints
    n_choices: Ints  # of each item
    layer: int  # the model's last
    summed: slice  # where their summed log-probabilities lie among the request's scores
    # Where every answer is one token, its logit is enough, and the whole vocabulary is not needed.
    rows: Ints  # each item's last token, in the shard
    options: Ints | None  # [items, choices]: rows of the store's head, or -1

    def table(self, store: Store, output: Output) -> pa.Table:
        """Each item and its list of scores, from the shard's own part of the output."""
        scores: Tensor = torch.empty(0) if output.scores is None else output.scores
        if self.options is not None and store.head is not None and len(self.items):
            options = torch.from_numpy(self.options)
            logits = project_options(output.activations[self.layer][self.rows], store.head, options)
            scores = logits[options >= 0]
        if not scores.isfinite().all():
            raise ModelError("The model's scores are not finite. Try --dtype float32.")
        offsets = pa.array(np.concatenate([[0], np.cumsum(self.n_choices)]), pa.int32())
        lists = pa.ListArray.from_arrays(offsets, pa.array(scores.numpy(), pa.float32()))
        return pa.table({"item": pa.array(self.items, pa.int64()), "scores": lists})


@dataclass(frozen=True)
class ShardReduction:
    """One reducer's work on one shard: a step on the device, and then a sink for what is left."""

    reducers: Reducers
    index: int
    results: RowResults
    store: Store
    shard: int

    @property
    def site(self) -> Site:
        return self.reducers.all[self.index].site

    def reduce(self, output: Output) -> Output:
        x = output.activations[self.site]
        if not torch.stack(torch.aminmax(x)).isfinite().all():
            raise ModelError(f"{site_words(self.site)} is not finite. Try --dtype float32.")
        first = torch.from_numpy(first_in_context(self.store, self.store.shard_range(self.shard)))
        reduced: dict[Site, Tensor] = dict(self.reducers.step(self.index, x, first).items())
        return Output(activations=reduced)

    def __call__(self, output: Output) -> None:
        reduced = {str(name): x for name, x in output.activations.items()}
        own = self.store.shard_range(self.shard)
        rows = self.store.read_rows(own).append_column("row", [np.arange(own.start, own.stop)])
        self.results.commit(self.shard, self.reducers.all[self.index].table(reduced, rows))


@dataclass(frozen=True, kw_only=True)
class ShardCommit:
    """The sink for one shard's rows, at whichever sites it is given."""

    store: Store
    shard: int
    rows: slice  # where they lie in the request's output
    sites: Sequence[Site]  # that the store lacks
    scores: ShardScores | None
    reductions: Sequence[ShardReduction] = ()

    def __call__(self, output: Output) -> None:
        activations = output.activations
        if wanted := {site: activations[site] for site in self.sites if site in activations}:
            self.store.write(self.shard, wanted)
        if self.scores and self.scores.layer in activations:
            self.scores.results.commit(self.shard, self.scores.table(self.store, output))

    def parts(self, output: Output) -> Iterator[Part]:
        """This shard's rows of a request's `output`, a few sites at a time."""
        own = {site: x[self.rows] for site, x in output.activations.items()}
        for reduction in self.reductions:
            if (site := reduction.site) in own:
                yield Part(Output(activations={site: own[site]}), reduction, reduction.reduce)
        copied = {*self.sites, *([self.scores.layer] if self.scores else [])}
        sites = [(site, x) for site, x in own.items() if site in copied]
        step = max(1, _PART_BYTES // max((x.nbytes for _, x in sites), default=1))
        for start in range(0, len(sites), step):
            part = Output(activations=dict(sites[start : start + step]))
            if self.scores and self.scores.layer in part.activations and output.scores is not None:
                part = replace(part, scores=output.scores[self.scores.summed])
            yield Part(part, self)


@dataclass(frozen=True)
class RequestCommit:
    """The sink for a request of consecutive shards. Each stage calls it with its own sites."""

    shards: Sequence[ShardCommit]

    def __call__(self, output: Output) -> None:
        for part in self.divide(output):
            part.sink(part.reduced())

    def divide(self, output: Output) -> Iterator[Part]:
        for shard in self.shards:
            yield from shard.parts(output)
