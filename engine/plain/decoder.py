"""Generation on the plain executor, with transformers' own cache.

That cache cannot take new rows, so prompts start together, once those before them have finished.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np
import torch
from torch import Tensor

from tailrace.engine.decode.by_requests import RequestDecoder
from tailrace.engine.decode.generation import Decoding
from tailrace.engine.decode.rows import Row, StepOutput
from tailrace.engine.plain.editing import BatchEdits
from tailrace.engine.plain.executor import PlainExecutor
from tailrace.engine.plain.plan import Line, PlacedEdit, place_edits, within
from tailrace.engine.sites import Site
from tailrace.kernels.checks import out_of_memory
from tailrace.kernels.sampling import draw
from tailrace.kernels.tree_attention import to_device

# What a model's cache was measured to get right: prompts that are padded on the left, only prompts
# of one length, or nothing. With "none", every step runs the whole sequence.
Caching: TypeAlias = Literal["padded", "unpadded", "none"]

_MAX_ROWS = {"cpu": 64, "cuda": 256}
_BATCHES_PER_START = 4  # the prompts that start together have at most this many batches' tokens
_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")


class PlainDecoder:
    """The rows that start together are sorted into cohorts, each of which is one batch.

    Their prompts and all that they may gain come to `cache_tokens` at most.
    """

    def __init__(
        self, executor: PlainExecutor, decoding: Decoding, caching: Caching, cache_tokens: int
    ) -> None:
        self.executor, self.decoding, self.caching = executor, decoding, caching
        self.cache_tokens = cache_tokens
        self.max_rows = decoding.max_rows or _MAX_ROWS[executor.device.type]
        self._cohorts: list[_Cohort] = []
        self._uncached: list[Row] = []
        self._recompute = RequestDecoder(lambda r: executor.run(executor.plan(r)).cpu(), decoding)

    def admits(self, waiting: Sequence[Row]) -> int:
        if self._cohorts or self._uncached:
            return 0
        counts = np.arange(1, len(waiting) + 1)
        prompts = counts * np.maximum.accumulate([len(row.prompt) for row in waiting])
        wholes = prompts + counts * self.decoding.max_new_tokens
        most = _BATCHES_PER_START * self.executor.batch_tokens
        return max(1, int(np.count_nonzero((prompts <= most) & (wholes <= self.cache_tokens))))

    def start(self, rows: Sequence[Row]) -> StepOutput:
        alike = defaultdict(list)
        for row in rows:
            alike[self._cohort_of(row)].append(row)
        self._uncached = alike.pop(None, [])
        with self.executor.computing():
            parts = [part for some in alike.values() for part in self._start(some)]
        if self._uncached:
            parts.append(self._recompute.start(self._uncached))
        return self._in_order(parts, rows)

    def step(self, rows: Sequence[Row]) -> StepOutput:
        with self.executor.computing():
            parts = [cohort.step() for cohort in self._cohorts]
        if self._uncached:
            parts.append(self._recompute.step(self._uncached))
        return self._in_order(parts, rows)

    def release(self, rows: Sequence[Row]) -> None:
        gone = set(rows)
        with self.executor.computing():
            for cohort in self._cohorts:
                cohort.release(gone)
        self._cohorts = [cohort for cohort in self._cohorts if cohort.rows]
        self._uncached = [row for row in self._uncached if row not in gone]

    def _cohort_of(self, row: Row) -> Hashable:
        """None for a row whose cache would go stale, as its rotary angles change on its way."""
        groups, length = self.executor.groups, len(row.prompt)
        if self.caching == "none" or groups.group(length) != groups.group(length + row.limit):
            return None
        return groups.group(length), length if self.caching == "unpadded" else 0

    def _start(self, rows: list[Row]) -> list[StepOutput]:
        """Start these rows as one cohort, or as several if their prompts do not fit together."""
        try:
            cohort = _Cohort(self.executor, self.decoding, rows)
            output = cohort.start()
        except (RuntimeError, MemoryError) as error:
            if not out_of_memory(error) or len(rows) == 1:
                raise
        else:
            self._cohorts.append(cohort)
            return [output]
        return self._start(rows[: len(rows) // 2]) + self._start(rows[len(rows) // 2 :])

    def _in_order(self, parts: list[StepOutput], rows: Sequence[Row]) -> StepOutput:
        """One output for `rows`, from that of each cohort and then that of the uncached rows."""
        if len(parts) == 1:
            return parts[0]
        made = [*(row for cohort in self._cohorts for row in cohort.rows), *self._uncached]
        places = {row: place for place, row in enumerate(made)}
        order = [places[row] for row in rows]
        return StepOutput(
            torch.cat([part.tokens for part in parts])[order],
            torch.cat([part.log_probs for part in parts])[order],
            {
                s: torch.cat([part.activations[s] for part in parts])[order]
                for s in parts[0].activations
            },
        )


class _Cohort:
    """Rows that share one of transformers' caches. Their prompts are padded on the left."""

    def __init__(self, executor: PlainExecutor, decoding: Decoding, rows: list[Row]) -> None:
        self.executor, self.decoding, self.device = executor, decoding, executor.device
        self.dtype = torch.float32 if decoding.float32 else executor.forward.dtype
        self.rows = rows  # that are running
        self._slots = rows  # that the cache holds: some caches cannot drop a row that has finished
        self._cache: dict[str, Any] = {}
        self._mask: Tensor | None = None  # [slots, tokens], where there is padding
        checkpoint, lines = executor.checkpoint, []
        self._steering: dict[Row, list[PlacedEdit]] = {}  # the edits of each new token
        for row in rows:
            length = len(row.prompt)
            edits = place_edits(checkpoint.sites.bind(row.edits), length + 1, length + 1)
            lines.append(Line(row.prompt, edits, 0, row.prompt))
            self._steering[row] = within(edits, range(length, length + 1))
        self._donors = dict(zip(rows, executor.donors(lines, self.dtype), strict=True))
        self._prompt_edits = [within(line.edits, range(len(line.ids))) for line in lines]
        self._step_edits = self._edits_of_a_step()

    def start(self) -> StepOutput:
        """Run the prompts."""
        lengths = np.array([len(row.prompt) for row in self.rows])
        width = int(lengths.max())
        ids = np.stack(
            [np.pad(row.prompt, (width - len(row.prompt), 0), "edge") for row in self.rows]
        )
        positions = np.arange(width) - (width - lengths)[:, None]
        if lengths.min() < width:
            self._mask = to_device((positions >= 0).astype(np.int64), self.device)
        starts = width * np.arange(1, len(lengths) + 1) - lengths
        edits = BatchEdits(self._prompt_edits, starts.tolist(), list(self._donors.values()))
        return self._run(ids, positions.clip(0), edits, ())

    def step(self) -> StepOutput:
        """Run each row's newest token."""
        if self._mask is not None:
            self._mask = torch.nn.functional.pad(self._mask, (0, 1), value=1)
        ids = np.array([row.ids[-1:] for row in self._slots], np.int64)
        positions = np.array([[row.position] for row in self._slots], np.int64)
        return self._run(ids, positions, self._step_edits, self.decoding.sites)

    def release(self, gone: set[Row]) -> None:
        if gone.isdisjoint(self.rows):
            return
        self.rows = [row for row in self.rows if row not in gone]
        (cache,) = self._cache.values()
        if self.rows and hasattr(cache, "reorder_cache"):
            kept = self._running_slots()
            cache.reorder_cache(kept)
            self._mask = None if self._mask is None else self._mask[kept]
            self._slots = self.rows
            self._step_edits = self._edits_of_a_step()

    def _running_slots(self) -> Tensor:
        running = set(self.rows)
        return to_device(np.flatnonzero([row in running for row in self._slots]), self.device)

    def _edits_of_a_step(self) -> BatchEdits:
        steering = [self._steering[row] for row in self._slots]
        return BatchEdits(steering, range(len(steering)), [self._donors[x] for x in self._slots])

    def _run(
        self, ids: np.ndarray, positions: np.ndarray, edits: BatchEdits, sites: Sequence[Site]
    ) -> StepOutput:
        forward, read = self.executor.forward, {}

        def visit(site: Site, rows: Tensor) -> Tensor:
            rows = edits.apply(site, rows)
            if site in sites:
                read[site] = rows.to(self.dtype, copy=True)
            return rows

        inputs = {"use_cache": True, **self._cache}
        if self._mask is not None:
            inputs["attention_mask"] = self._mask
        if self._mask is not None or forward.has_rotary:
            inputs["position_ids"] = to_device(positions, self.device)
        logits, output = forward.next_logits(
            to_device(ids, self.device), {*sites, *edits.sites}, visit, self.dtype, **inputs
        )
        name = next(name for name in _CACHE_NAMES if name in output)
        self._cache = {name: output[name]}
        running = slice(None) if len(self.rows) == len(self._slots) else self._running_slots()
        draws = np.array([[row.seed for row in self.rows], [len(row.ids) for row in self.rows]])
        seeds, counts = to_device(draws, self.device)
        tokens, log_probs = draw(logits[running], seeds, counts, self.decoding.sampling)
        activations = {site: read[site][running].cpu() for site in sites}
        return StepOutput(tokens.cpu(), log_probs.cpu(), activations)
