"""A capture's units: the store's shards, and the requests that compute them.

A shard is what is committed, and so the most that a crash can spoil. A request computes as many
consecutive shards as it takes to fill the device's batches.
"""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial

import numpy as np

from tailrace.engine.model import Model
from tailrace.engine.parallel.memory import RequestSize
from tailrace.engine.request import Ints, Request
from tailrace.engine.tree.prefix_cache import worth_keeping
from tailrace.engine.tree.token_tree import sort_by_prefix
from tailrace.jobs.capture.commit import RequestCommit, ShardCommit, ShardScores
from tailrace.jobs.capture.rows import RowMap
from tailrace.jobs.core.models import edits_of
from tailrace.jobs.core.runner import run_units
from tailrace.jobs.core.store import Store
from tailrace.kernels import allowance
from tailrace.store.schema import ROW_MULTIPLE
from tailrace.store.zarr.array import ITEM_BYTES

MAX_SHARD_ROWS = 4096
_MAX_SHARD_BYTES = 4 << 30  # at all layers together


def choose_shard_rows(rows: RowMap, bytes_per_row: int) -> int:
    """The rows of a new store's shard: few enough to lose in a crash, and to hold at all layers."""
    items = 128 if len(rows) <= 4096 else 256
    if rows.prompts.sizes.mean() > 1024:
        items = 64
    # Weights may take four fifths of the memory, and a batch some of the rest.
    max_bytes = min(_MAX_SHARD_BYTES, allowance.free_memory() // 8)
    size = min(items * rows.n_rows // len(rows), MAX_SHARD_ROWS, max_bytes // bytes_per_row)
    return max(1, size // ROW_MULTIPLE) * ROW_MULTIPLE


def fill(
    store: Store, model: Model, rows: RowMap, pending: Mapping[int, list[int]], label: str
) -> None:
    """Compute and commit the `pending` shards, and every score that the store lacks."""
    requests = _ShardRequests(store, model.checkpoint.depth, rows, pending)

    def work(shards: Iterator[int]) -> Iterator[int]:
        groups = list(requests.group(shards, model.schedule.request_size))
        keep = requests.prefixes_to_keep(groups)
        outputs = model.run(requests.request(group, keep) for group in groups)
        for _, group in zip(outputs, groups, strict=True):
            yield from group

    everything = range(store.n_shards)
    run_units(
        everything,
        done=set(everything) - pending.keys() - requests.unscored,
        work=work,
        label=label,
        sizes=[len(store.shard_range(shard)) for shard in everything],
        unit="rows",
        shares=requests.shares,
    )


class _ShardRequests:
    """Turns the shards that a store lacks into requests."""

    def __init__(
        self, store: Store, depth: int, rows: RowMap, pending: Mapping[int, list[int]]
    ) -> None:
        self.store, self.depth, self.rows, self.pending = store, depth, rows, pending
        self.edits = edits_of(store)
        self.shares: dict[int, float] = {}  # how much of each shard is computed
        self.unscored: set[int] = set()
        if depth in store.layers and rows.choices.sizes.any():
            self.scores = store.results("scores", {})
            self.unscored = set(range(store.n_shards)) - self.scores.committed()
        self.by_logits = bool(self.unscored) and store.score_kind == "logit"

    def group(self, shards: Iterable[int], size: RequestSize) -> Iterator[range]:
        """Runs of consecutive shards that lack the same things, each as large as `size` asks."""
        store = self.store
        layer_bytes = store.shard_rows * store.d_model * ITEM_BYTES[store.dtype]
        group, tokens = range(0), 0
        for shard in shards:
            output_bytes = (len(group) + 1) * len(self._layers(shard)) * layer_bytes
            has_room = tokens < size.tokens and output_bytes <= size.output_bytes
            if group and has_room and self._continues(group, shard):
                group = range(group.start, shard + 1)
            else:
                if group:
                    yield group
                group, tokens = range(shard, shard + 1), 0
            if size.tokens:
                tokens += self._count_tokens(shard)
        if group:
            yield group

    def prefixes_to_keep(self, groups: list[range]) -> Ints:
        """For each item, how many of its first tokens a later request will share."""
        rows = self.rows
        if self.store.identity["tokens"] == "all":  # a stored token is computed anyway
            return np.zeros(len(rows), np.int64)
        first_rows = [group.start * self.store.shard_rows for group in groups]
        requests = np.searchsorted(first_rows, rows.offsets[:-1], side="right")
        return worth_keeping([rows.prompts[item] for item in range(len(rows))], requests)

    def request(self, shards: range, keep: Ints) -> Request:
        """The request for one of the groups. `keep` is from `prefixes_to_keep`."""
        rows, wanted = self.rows, self._row_range(shards)
        span = rows.items_in(wanted)
        items = np.arange(span.start, span.stop)
        ends_here = rows.offsets[items + 1] <= wanted.stop
        summed = ends_here & (shards.start in self.unscored and not self.by_logits)
        answered = summed | rows.cloze

        # Each item's prompt, and then that with each of its answers where they are needed.
        sequences: list[Ints] = []
        for item, with_answers in zip(span, answered.tolist(), strict=True):
            sequences += [rows.prompts[item], *(rows.answered(item) if with_answers else ())]
        counts = 1 + np.where(answered, rows.choices.sizes[items], 0)  # each item's sequences
        prompts, lengths = np.cumsum(counts) - counts, rows.prompts.sizes[items].repeat(counts)
        scored = np.setdiff1d(np.flatnonzero(summed.repeat(counts)), prompts)

        kept = rows.kept(span)
        inside = (wanted.start <= kept.row) & (kept.row < wanted.stop)
        taps = np.stack([prompts[kept.item - span.start] + 1 + kept.candidate, kept.position], 1)
        return Request(
            sequences=sequences,
            sites=self._layers(shards.start),
            taps=taps[inside],
            pools=kept.row[inside] - wanted.start if rows.pooled else None,
            scored=np.stack([scored, lengths[scored]], 1),
            edits={
                number: tuple(edit.on_prompt(length) for edit in self.edits)
                for number, length in enumerate(lengths.tolist() if self.edits else ())
            },
            float32=self.store.identity["upcast"],
            # An item that goes on in the next request is kept whole.
            keep=np.where(ends_here.repeat(counts), keep[items].repeat(counts), lengths),
            sink=RequestCommit([self._commit(shard, wanted) for shard in shards]),
            progress=partial(_note_progress, self.shares, shards),
        )

    def _layers(self, shard: int) -> list[int]:
        """The layers to read for a shard: those that it lacks, and the last for its scores."""
        for_scores = [self.depth] if shard in self.unscored else []
        return sorted({*self.pending.get(shard, ()), *for_scores})

    def _continues(self, group: range, shard: int) -> bool:
        same_scores = (shard in self.unscored) == (group.start in self.unscored)
        same_layers = self._layers(shard) == self._layers(group.start)
        return shard == group.stop and same_scores and same_layers

    def _row_range(self, shards: range) -> range:
        first, last = self.store.shard_range(shards[0]), self.store.shard_range(shards[-1])
        return range(first.start, last.stop)

    def _count_tokens(self, shard: int) -> int:
        """About how many tokens a shard computes, with a prefix that its prompts share once."""
        rows, wanted = self.rows, self.store.shard_range(shard)
        if self.store.identity["tokens"] == "all" and not rows.pooled:
            return len(wanted)
        prompts = [rows.prompts[item] for item in rows.items_in(wanted)]
        _, shared = sort_by_prefix(prompts)
        return sum(map(len, prompts)) - sum(shared)

    def _commit(self, shard: int, wanted: range) -> ShardCommit:
        own = self.store.shard_range(shard)
        return ShardCommit(
            store=self.store,
            shard=shard,
            rows=slice(own.start - wanted.start, own.stop - wanted.start),
            layers=self.pending.get(shard, []),
            scores=self._scores(own, wanted) if shard in self.unscored else None,
        )

    def _scores(self, own: range, wanted: range) -> ShardScores:
        """For the shard whose rows are `own`, in the request whose rows are `wanted`."""
        rows, head, options = self.rows, self.store.head, None
        # How many items have ended before the request, before the shard, and by its end.
        ended = np.searchsorted(rows.offsets[1:], [wanted.start, own.start, own.stop], side="right")
        before_request, before_shard, by_end = rows.choices.offsets[ended].tolist()
        items = np.arange(*ended[1:])
        n_choices = rows.choices.sizes[items]
        if self.by_logits and head is not None:
            columns = np.arange(n_choices.max(initial=1))
            real = columns < n_choices[:, None]
            answers = np.where(real, rows.choices.offsets[items, None] + columns, 0)
            options = np.searchsorted(head.tokens.numpy(), rows.first_tokens[answers])
            options[~real] = -1
        return ShardScores(
            results=self.scores,
            items=items,
            n_choices=n_choices,
            layer=self.depth,
            summed=slice(before_shard - before_request, by_end - before_request),
            rows=rows.offsets[items + 1] - 1 - own.start,
            options=options,
        )


def _note_progress(shares: dict[int, float], shards: range, share: float) -> None:
    shares.update(dict.fromkeys(shards, share))
