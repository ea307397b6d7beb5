"""What a segment lacks, as requests. Each computes as many consecutive shards as fill a device."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Self

import numpy as np

from tailrace.engine.edits import Edit
from tailrace.engine.models.checkpoint import Checkpoint
from tailrace.engine.parallel.memory import RequestSize
from tailrace.engine.request import Ints, Request
from tailrace.engine.sites import Site, in_order
from tailrace.engine.tree.prefix_cache import worth_keeping
from tailrace.engine.tree.token_tree import sort_by_prefix
from tailrace.jobs.capture.commit import RequestCommit, ShardCommit, ShardReduction, ShardScores
from tailrace.jobs.capture.kinds import PackedRows, stored_rows
from tailrace.jobs.capture.reducers import Reducers
from tailrace.jobs.capture.rows import RowMap
from tailrace.jobs.core.store import Store
from tailrace.store.errors import StoreError
from tailrace.store.row_results import UNIT_ROWS, RowResults
from tailrace.store.zarr.array import ITEM_BYTES


class SegmentWork:
    """The sites, scores and reductions that each shard of one segment lacks.

    Args:
        part: The segment, as a store of its own.
        checkpoint: Its model's.
        edits: Those that it is captured under.
        reducers: What to apply to its rows as they are computed.
        rows: Its rows, if they are at hand. Otherwise they are read, if they are needed.
        rows_to_come: About how many rows the segments after it have, if that is known.
    """

    def __init__(
        self,
        part: Store,
        checkpoint: Checkpoint,
        edits: Sequence[Edit],
        reducers: Reducers,
        *,
        rows: RowMap | None = None,
        rows_to_come: int | None = 0,
    ) -> None:
        self.part, self.checkpoint, self.edits, self.reducers = part, checkpoint, edits, reducers
        self._given_rows, self.rows_to_come = rows, rows_to_come
        self.pending, everything = part.pending(), set(range(part.n_shards))
        self.unscored: set[int] = set()
        if checkpoint.depth in part.layers and part.identity["format"] != "text":
            self.scores = part.results("scores", {})
            self.unscored = everything - self.scores.committed()
        self._reduced = [part.row_results(each.name, each.settings) for each in reducers.all]
        self._unreduced = [_shards_without(results) for results in self._reduced]
        self.shards = sorted({*self.pending, *self.unscored}.union(*self._unreduced))
        self.groups: list[range] = []

    @cached_property
    def rows(self) -> RowMap:
        return self._given_rows or stored_rows(self.part)

    def grouped(self, size: RequestSize) -> Self:
        """Settle `groups`: runs of shards that lack the same things, as large as `size` asks."""
        self.groups = list(self._groups(size))
        self._keep = self._prefixes_to_keep()
        self._by_logits = bool(self.unscored) and self.part.score_kind == "logit"
        return self

    def measure(self, shards: range) -> tuple[int, int]:
        """A group's rows, and about how many of the prompts' tokens are theirs."""
        n_rows = len(self._row_range(shards))
        return n_rows, int(self.rows.prompts.offsets[-1]) * n_rows // self.rows.n_rows

    def request(self, shards: range, progress: Callable[[float], object]) -> Request:
        """The request for one of the groups."""
        wanted = self._row_range(shards)
        if isinstance(self.rows, PackedRows):
            request = self._of_contexts(self.rows, wanted)
        else:
            request = self._of_prompts(
                wanted, shards.start in self.unscored and not self._by_logits
            )
        return replace(
            request,
            sites=self._sites(shards.start),
            float32=self.part.identity["upcast"],
            sink=RequestCommit([self._commit(shard, wanted) for shard in shards]),
            progress=progress,
        )

    def _of_prompts(self, wanted: range, scores: bool) -> Request:
        rows = self.rows
        span = rows.items_in(wanted)
        items = np.arange(span.start, span.stop)
        ends_here = rows.offsets[items + 1] <= wanted.stop
        summed = ends_here & scores
        answered = summed | rows.cloze

        # Each item's prompt, and then that with each of its answers where they are needed.
        sequences: list[Ints] = []
        edits: dict[int, Sequence[Edit]] = {}
        for item, with_answers in zip(span, answered.tolist(), strict=True):
            first = len(sequences)
            sequences += [rows.prompts[item], *(rows.answered(item) if with_answers else ())]
            if self.edits and (own := rows.edits_on(item, self.edits, self.part.first_item)):
                edits |= dict.fromkeys(range(first, len(sequences)), own)
        counts = 1 + np.where(answered, rows.choices.sizes[items], 0)  # each item's sequences
        prompts, lengths = np.cumsum(counts) - counts, rows.prompts.sizes[items].repeat(counts)
        scored = np.setdiff1d(np.flatnonzero(summed.repeat(counts)), prompts)

        kept = rows.kept(span)
        inside = (wanted.start <= kept.row) & (kept.row < wanted.stop)
        taps = np.stack([prompts[kept.item - span.start] + 1 + kept.candidate, kept.position], 1)
        return Request(
            sequences=sequences,
            taps=taps[inside],
            pools=kept.row[inside] - wanted.start if rows.pooled else None,
            scored=np.stack([scored, lengths[scored]], 1),
            edits=edits,
            # An item that goes on in the next request is kept whole.
            keep=np.where(ends_here.repeat(counts), self._keep[items].repeat(counts), lengths),
        )

    def _of_contexts(self, rows: PackedRows, wanted: range) -> Request:
        contexts = rows.contexts(wanted)
        places = rows.context_position(wanted.start) + np.arange(len(wanted))
        keep = np.zeros(len(contexts), np.int64)
        if wanted.stop < rows.n_rows:  # a context that goes on in the next request is kept
            keep[-1] = rows.context_position(wanted.stop)
        return Request(
            sequences=contexts,
            taps=np.stack(np.divmod(places, rows.size), 1),
            edits={
                number: [edit.on_prompt(len(ids)) for edit in self.edits]
                for number, ids in enumerate(contexts if self.edits else ())
            },
            keep=keep,
        )

    def _groups(self, size: RequestSize) -> Iterator[range]:
        shard_bytes = self.part.shard_rows * ITEM_BYTES[self.part.dtype]
        group, tokens = range(0), 0
        for shard in self.shards:
            width = sum(math.prod(self.checkpoint.sites.shape(x)) for x in self._sites(shard))
            output_bytes = (len(group) + 1) * width * shard_bytes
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

    def _prefixes_to_keep(self) -> Ints:
        """For each item, how many of its first tokens a later request will share."""
        rows = self.rows
        if rows.every_token:  # a stored token is computed anyway
            return np.zeros(len(rows), np.int64)
        first_rows = [group.start * self.part.shard_rows for group in self.groups]
        requests = np.searchsorted(first_rows, rows.offsets[:-1], side="right")
        return worth_keeping([rows.prompts[item] for item in range(len(rows))], requests)

    def _sites(self, shard: int) -> list[Site]:
        """What to read for a shard: the sites that it lacks, and those for its other results."""
        for_scores = [self.checkpoint.depth] if shard in self.unscored else []
        for_reducers = [self.reducers.all[index].site for index in self._reducing(shard)]
        return in_order([*self.pending.get(shard, ()), *for_scores, *for_reducers])

    def _reducing(self, shard: int) -> list[int]:
        return [index for index, shards in enumerate(self._unreduced) if shard in shards]

    def _continues(self, group: range, shard: int) -> bool:
        same_scores = (shard in self.unscored) == (group.start in self.unscored)
        same_sites = self._sites(shard) == self._sites(group.start)
        return shard == group.stop and same_scores and same_sites

    def _row_range(self, shards: range) -> range:
        first, last = self.part.shard_range(shards[0]), self.part.shard_range(shards[-1])
        return range(first.start, last.stop)

    def _count_tokens(self, shard: int) -> int:
        """About how many tokens a shard computes, with a prefix that its prompts share once."""
        rows, wanted = self.rows, self.part.shard_range(shard)
        if rows.every_token and not rows.pooled:
            return len(wanted)
        prompts = [rows.prompts[item] for item in rows.items_in(wanted)]
        _, shared = sort_by_prefix(prompts)
        return sum(map(len, prompts)) - sum(shared)

    def _commit(self, shard: int, wanted: range) -> ShardCommit:
        own = self.part.shard_range(shard)
        return ShardCommit(
            store=self.part,
            shard=shard,
            rows=slice(own.start - wanted.start, own.stop - wanted.start),
            sites=self.pending.get(shard, []),
            scores=self._scores(own, wanted) if shard in self.unscored else None,
            reductions=[
                ShardReduction(self.reducers, index, self._reduced[index], self.part, shard)
                for index in self._reducing(shard)
            ],
        )

    def _scores(self, own: range, wanted: range) -> ShardScores:
        """For the shard whose rows are `own`, in the request whose rows are `wanted`."""
        rows, head, options = self.rows, self.part.head, None
        # How many items have ended before the request, before the shard, and by its end.
        ended = np.searchsorted(rows.offsets[1:], [wanted.start, own.start, own.stop], side="right")
        before_request, before_shard, by_end = rows.choices.offsets[ended].tolist()
        items = np.arange(*ended[1:])
        n_choices = rows.choices.sizes[items]
        if self._by_logits and head is not None:
            columns = np.arange(n_choices.max(initial=1))
            real = columns < n_choices[:, None]
            answers = np.where(real, rows.choices.offsets[items, None] + columns, 0)
            options = np.searchsorted(head.tokens.numpy(), rows.first_tokens[answers])
            options[~real] = -1
        return ShardScores(
            results=self.scores,
            items=items,
            n_choices=n_choices,
            layer=self.checkpoint.depth,
            summed=slice(before_shard - before_request, by_end - before_request),
            rows=rows.offsets[items + 1] - 1 - own.start,
            options=options,
        )


def _shards_without(results: RowResults) -> set[int]:
    """The shards that lack a reducer's table. Another job's units are not shards."""
    lacking = set(range(results.n_units)) - results.committed()
    if lacking and results.settings.get(UNIT_ROWS):
        raise StoreError(
            f"{results.path} was begun from the stored activations.\nFinish it with the job that "
            "began it, such as `tailrace sae encode`, or delete that folder."
        )
    return lacking
