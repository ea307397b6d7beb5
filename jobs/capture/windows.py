"""A capture's units: for each window of a store, one request and the sink that commits it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import tee

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from tailrace.engine.errors import ModelError
from tailrace.engine.model import Model
from tailrace.engine.request import Ints, Output, Request
from tailrace.engine.tree.prefix_cache import worth_keeping
from tailrace.jobs.capture.rows import RowMap
from tailrace.jobs.core.models import edits_of
from tailrace.jobs.core.runner import run_units
from tailrace.jobs.core.store import Store
from tailrace.kernels.options import project_options
from tailrace.store.results import Results

_SHARD_STEP = 64
_MAX_WINDOW_ROWS, _MAX_WINDOW_BYTES = 4096, 4 << 30


def window_rows(rows: RowMap, bytes_a_row: int) -> int:
    """Little enough to lose in a crash and to hold twice, and enough to fill a device."""
    items = 64 if rows.prompts.sizes.mean() > 1024 else 128 if len(rows) <= 4096 else 256
    size = min(items * rows.n_rows // len(rows), _MAX_WINDOW_ROWS, _MAX_WINDOW_BYTES // bytes_a_row)
    return max(1, size // _SHARD_STEP) * _SHARD_STEP


def fill(
    store: Store, model: Model, rows: RowMap, pending: Mapping[int, list[int]], label: str
) -> None:
    """Compute and commit the `pending` shards, and every score that the store lacks."""
    windows = _Windows(store, model, rows, pending)

    def work(indices: Iterator[int]) -> Iterator[int]:
        asked, answered = tee(indices)
        return (next(answered) for _ in model.run(map(windows.request, asked)))

    everything = range(store.n_windows)
    run_units(
        everything,
        done=set(everything) - pending.keys() - windows.unscored,
        work=work,
        label=label,
        sizes=[len(store.window(index)) for index in everything],
        unit="rows",
        shares=windows.shares,
    )


@dataclass(frozen=True, kw_only=True)
class _Scoring:
    """How to get the scores of the items whose last row is in one window."""

    results: Results
    items: Ints
    choices: Ints  # how many each item has
    layer: int
    # Where every answer is one token, its logit is enough, and the whole vocabulary is not needed.
    rows: Ints  # each item's last token, in the window
    options: Ints | None  # [items, choices]: rows of the store's head, or -1

    def table(self, store: Store, output: Output) -> pa.Table:
        scores: Tensor = torch.empty(0) if output.scores is None else output.scores
        if self.options is not None and store.head is not None and len(self.items):
            options = torch.from_numpy(self.options)
            logits = project_options(output.residuals[self.layer][self.rows], store.head, options)
            scores = logits[options >= 0]
        if not scores.isfinite().all():
            raise ModelError("The model's scores are not finite. Try --dtype float32.")
        offsets = pa.array(np.concatenate([[0], np.cumsum(self.choices)]), pa.int32())
        lists = pa.ListArray.from_arrays(offsets, pa.array(scores.numpy(), pa.float32()))
        return pa.table({"item": pa.array(self.items, pa.int64()), "scores": lists})


@dataclass(frozen=True, kw_only=True)
class _Commit:
    """A window's sink. Each stage calls it with its own layers."""

    store: Store
    window: int
    layers: Sequence[int]
    scoring: _Scoring | None

    def __call__(self, output: Output) -> None:
        residuals = output.residuals
        self.store.write(self.window, {i: residuals[i] for i in self.layers if i in residuals})
        if self.scoring and self.scoring.layer in residuals:
            self.scoring.results.commit(self.window, self.scoring.table(self.store, output))


class _Windows:
    def __init__(
        self, store: Store, model: Model, rows: RowMap, pending: Mapping[int, list[int]]
    ) -> None:
        self.store, self.rows, self.pending = store, rows, pending
        self.depth, self.edits = model.checkpoint.depth, edits_of(store)
        self.shares: dict[int, float] = {}  # how much of each window is computed
        identity = store.identity
        self.unscored: set[int] = set()
        if self.depth in store.layers and rows.choices.sizes.any():
            self.scores = store.results("scores", {})
            self.unscored = set(range(store.n_windows)) - self.scores.committed()
        ends_on_prompt = not (rows.cloze or rows.pooled or identity["tokens"] == "assistant")
        self.by_logits = ends_on_prompt and bool((rows.answers.sizes == 1).all())

    @cached_property
    def keep(self) -> Ints:
        """It sorts every prompt, which a capture with nothing left to do can skip."""
        rows = self.rows
        if self.store.identity["tokens"] == "all":  # a stored token is computed anyway
            return np.zeros(len(rows), np.int64)
        prompts = [rows.prompts[item] for item in range(len(rows))]
        return worth_keeping(prompts, rows.offsets[:-1] // self.store.window_rows)

    def request(self, index: int) -> Request:
        rows, window = self.rows, self.store.window(index)
        span = rows.items_in(window)
        items = np.arange(span.start, span.stop)
        ends_here = rows.offsets[items + 1] <= window.stop
        scoring = self._scoring(items[ends_here], window) if index in self.unscored else None
        summed = ends_here & (scoring is not None and not self.by_logits)
        answered = summed | rows.cloze

        # Each item's prompt, and then that with each of its answers where they are needed.
        sequences: list[Ints] = []
        for item, with_answers in zip(span, answered.tolist(), strict=True):
            sequences += [rows.prompts[item], *(rows.answered(item) if with_answers else ())]
        counts = 1 + rows.choices.sizes[items] * answered
        firsts, lengths = np.cumsum(counts) - counts, rows.prompts.sizes[items].repeat(counts)
        scored = np.setdiff1d(np.flatnonzero(summed.repeat(counts)), firsts)

        kept = rows.kept(span)
        inside = (window.start <= kept.row) & (kept.row < window.stop)
        taps = np.stack([firsts[kept.item - span.start] + 1 + kept.candidate, kept.position], 1)
        layers = self.pending.get(index, [])
        return Request(
            sequences=sequences,
            layers=[*layers, self.depth] if scoring else layers,
            taps=taps[inside],
            pools=kept.row[inside] - window.start if rows.pooled else None,
            scored=np.stack([scored, lengths[scored]], 1),
            edits={
                number: tuple(edit.on_prompt(length) for edit in self.edits)
                for number, length in enumerate(lengths.tolist() if self.edits else ())
            },
            float32=self.store.identity["upcast"],
            keep=np.where(ends_here.repeat(counts), self.keep[items].repeat(counts), lengths),
            sink=_Commit(store=self.store, window=index, layers=layers, scoring=scoring),
            progress=partial(self.shares.__setitem__, index),
        )

    def _scoring(self, items: Ints, window: range) -> _Scoring:
        rows, head, options = self.rows, self.store.head, None
        choices = rows.choices.sizes[items]
        if self.by_logits and head is not None:
            columns = np.arange(choices.max(initial=1))
            real = columns < choices[:, None]
            answers = (rows.choices.offsets[items, None] + columns) * real
            options = np.searchsorted(head.tokens.numpy(), rows.first_tokens[answers])
            options[~real] = -1
        return _Scoring(
            results=self.scores,
            items=items,
            choices=choices,
            layer=self.depth,
            rows=rows.offsets[items + 1] - 1 - window.start,
            options=options,
        )
