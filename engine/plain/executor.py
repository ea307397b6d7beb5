"""The plain executor: a request on the model's own forward pass, in length-sorted batches.

Lines are padded on the right, with no mask. A causal model cannot see that padding, whether it
attends, convolves or keeps a state.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import numpy as np
import torch
from torch import Tensor

from tailrace.engine.computing import computing_on
from tailrace.engine.plain.editing import BatchEdits, Donors
from tailrace.engine.plain.forward import Habits, OwnForward
from tailrace.engine.plain.lengths import LengthGroups
from tailrace.engine.plain.plan import Line, LinePlan, cut_batches, plan_lines
from tailrace.engine.request import Ints, Output, Request
from tailrace.engine.resolved import Tokens
from tailrace.engine.sites import Site
from tailrace.kernels.checks import out_of_memory
from tailrace.kernels.tree_attention import to_device

# One more batch costs about as much as this many tokens, since it reads every weight again.
_BATCH_OVERHEAD = {"cpu": 48, "cuda": 512}
# Past this, a batch is slower: transformers' unfused steps fall out of a CPU's cache.
_MOST_TOKENS = {"cpu": 512, "cuda": 1 << 16}


class PlainExecutor:
    """A whole model on one device.

    A batch has `batch_tokens` at most. An output past `output_bytes` is gathered on the host.
    """

    def __init__(
        self, forward: OwnForward, habits: Habits, *, batch_tokens: int, output_bytes: float
    ) -> None:
        self.forward, self.checkpoint, self.device = forward, forward.checkpoint, forward.device
        self.groups = LengthGroups.of(self.checkpoint.config, pads=habits.pads)
        self.batch_tokens = batch_tokens if habits.batches else 1
        self.output_bytes = output_bytes
        forward.stops_early = habits.batches  # that trial also shows that each block runs once
        # For each (precision, with gradients) that has run out of memory, the tokens that fit.
        self.max_tokens: dict[tuple[torch.dtype, bool], int] = {}

    def plan(self, request: Request) -> LinePlan:
        return plan_lines(self.checkpoint, self.forward.dtype, self.groups, request)

    def run(self, plan: LinePlan, progress: Callable[[float], object] | None = None) -> Output:
        """The plan's output. The work is queued, and the device is not waited for."""
        with self.computing():
            donors = self.donors(plan.lines, plan.dtype)
            results = _Results(plan, self)
            ends = np.cumsum([len(line.ids) for line in plan.lines])
            for lines in self._cut(plan, range(len(plan.lines))):
                self._run_within_memory(plan, lines, donors, results)
                if progress is not None:
                    progress(float(ends[lines[-1]] / ends[-1]))
            return results.summed_up()

    def donors(self, lines: Sequence[Line], dtype: torch.dtype) -> list[Donors]:
        """Each line's unedited rows that its edits put elsewhere. They take a pass of their own."""
        wanted = [
            (number, edit.site, edit.edit.donor)
            for number, line in enumerate(lines)
            for edit, _ in line.edits
            if edit.edit.donor is not None
        ]
        found: dict[int, dict[tuple[Site, int], Tensor]] = defaultdict(dict)
        if wanted:
            request = Request(
                sequences=[line.whole for line in lines],
                sites=list({site for _, site, _ in wanted}),
                taps=[(number, position) for number, _, position in wanted],
                float32=dtype == torch.float32,
            )
            unedited = self.run(self.plan(request)).activations
            for tap, (number, site, position) in enumerate(wanted):
                found[number][site, position] = unedited[site][tap].clone()
        return [found[number] for number in range(len(lines))]

    def computing(self) -> AbstractContextManager[None]:
        """The modes that the model must be called in."""
        return computing_on(self.device, "Use shorter prompts, or a narrower --dtype.")

    def _cut(self, plan: LinePlan, lines: range) -> list[range]:
        most = self.batch_tokens
        if plan.gradients:  # every block's activations are kept, and not only one's
            most = 4 * most // max(self.checkpoint.depth, 4)
        fits = self.max_tokens.get((plan.dtype, plan.gradients), most)
        most = min(most, fits, _MOST_TOKENS[self.device.type])
        some = plan.lines[lines.start : lines.stop]
        batches = cut_batches(some, most, _BATCH_OVERHEAD[self.device.type])
        return [lines[batch.start : batch.stop] for batch in batches]

    def _run_within_memory(
        self, plan: LinePlan, lines: range, donors: list[Donors], results: "_Results"
    ) -> None:
        """Run a batch, in smaller pieces if it does not fit."""
        if len(pieces := self._cut(plan, lines)) == 1:
            try:
                _Batch(plan, lines, donors, self.forward).run(results)
                return
            except (RuntimeError, MemoryError) as error:
                if not out_of_memory(error) or len(lines) == 1:
                    raise
            # Only now, since the error held the failed tensors.
            half = len(lines) // 2 * len(plan.lines[lines.start].ids)
            self.max_tokens[plan.dtype, plan.gradients] = half
            pieces = self._cut(plan, lines)
        for piece in pieces:
            self._run_within_memory(plan, piece, donors, results)


class _Results:
    """A plan's output, while its batches fill it."""

    def __init__(self, plan: LinePlan, executor: PlainExecutor) -> None:
        self.plan, checkpoint = plan, executor.checkpoint
        pooled, n_taps = plan.pools is not None, len(plan.taps.positions)
        rows = n_taps if plan.pools is None else int(plan.pools.max(initial=-1)) + 1
        shapes = {site: (rows, *checkpoint.sites.shape(site)) for site in plan.sites}
        dtype = torch.float32 if pooled else plan.dtype
        n_bytes = sum(map(np.prod, shapes.values())) * (dtype.itemsize + 4 * plan.gradients)
        n_bytes += 4 * plan.logits * n_taps * checkpoint.vocab_size
        self.device = executor.device if n_bytes <= executor.output_bytes else torch.device("cpu")
        like = torch.empty(0, dtype=torch.float32, device=self.device)
        make = like.new_zeros if pooled else like.new_empty
        self.output = Output(
            activations={s: make(shape, dtype=dtype) for s, shape in shapes.items()}
        )
        if plan.gradients:
            self.output.gradients = {site: like.new_zeros(shape) for site, shape in shapes.items()}
        if plan.logits and n_taps:
            self.output.logits = like.new_empty(n_taps, checkpoint.vocab_size)
        self.log_probs = like.new_empty(len(plan.target_tokens))

    def write(self, buffer: Tensor, places: Ints, values: Tensor) -> None:
        buffer.index_copy_(0, to_device(places, self.device), values.detach().to(buffer))

    def add_to_pools(self, site: Site, taps: Ints, values: Tensor) -> None:
        assert self.plan.pools is not None
        buffer, pools = self.output.activations[site], self.plan.pools[taps].astype(np.int64)
        buffer.index_add_(0, to_device(pools, self.device), values.to(buffer))

    def summed_up(self) -> Output:
        """Turn log-probabilities into scores, and pooled sums into means."""
        plan = self.plan
        if plan.pools is not None:
            sizes = to_device(np.bincount(plan.pools).clip(1).astype(np.float32), self.device)
            for sums in self.output.activations.values():
                sums /= sizes.view(-1, *[1] * (sums.ndim - 1))
        if len(plan.score_sizes):
            offsets = to_device(np.append(0, plan.score_sizes.cumsum()), self.device)
            self.output.scores = torch.segment_reduce(
                self.log_probs, "sum", offsets=offsets, unsafe=True
            )
        return self.output


class _Batch:
    """Some lines of a plan, padded to the first one's length. If it fails, it can be run again."""

    def __init__(
        self, plan: LinePlan, lines: range, donors: list[Donors], forward: OwnForward
    ) -> None:
        self.plan, self.forward, self.device = plan, forward, forward.device
        self.lines, self._first = plan.lines[lines.start : lines.stop], lines.start
        self.width = len(self.lines[0].ids)
        ids = np.empty((len(lines), self.width), np.int64)
        for row, line in zip(ids, self.lines, strict=True):
            # Not the padding token, which some models look for.
            row[: len(line.ids)], row[len(line.ids) :] = line.ids, line.ids[-1]
        self.ids = to_device(ids, self.device)
        starts = range(0, ids.size, self.width)
        edits = [line.edits for line in self.lines]
        self.edits = BatchEdits(edits, starts, donors[lines.start : lines.stop])
        self.taps, self.tap_rows = self._find(plan.taps)
        self.targets, self.target_rows = self._find(plan.targets)
        self._tap_rows = to_device(self.tap_rows, self.device)
        self._sites = set(plan.sites if len(self.taps) else ())
        self._to_pool: dict[Site, Tensor] = {}  # a sum cannot be written twice, so these wait
        self._nudges: dict[Site, Tensor] = {}  # zeros that are added to a site, for its gradient

    def run(self, results: _Results) -> None:
        self._results, plan = results, self.plan
        sites = self._sites | self.edits.sites
        logit_rows = self.tap_rows if plan.logits else self.tap_rows[:0]
        if len(rows := np.union1d(logit_rows, self.target_rows)):
            with torch.set_grad_enabled(plan.gradients):
                self._predict(sites, rows, logit_rows)
        elif self._sites:
            self.forward.read(self.ids, sites, self._visit, plan.dtype)
        if plan.gradients:
            self._blank_below_edits()
        for site, values in self._to_pool.items():
            results.add_to_pools(site, self.taps, values)

    def _find(self, places: Tokens) -> tuple[Ints, Ints]:
        """Which of these places lie in the batch, and at which of its flattened rows."""
        lines = places.sequences - self._first
        found = np.flatnonzero((lines >= 0) & (lines < len(self.lines)))
        return found, lines[found] * self.width + places.positions[found]

    def _visit(self, site: Site, rows: Tensor) -> Tensor:
        rows, results = self.edits.apply(site, rows), self._results
        if site not in self._sites:
            return rows
        read = rows.index_select(0, self._tap_rows)
        if self.plan.pools is None:
            results.write(results.output.activations[site], self.taps, read)
        else:
            self._to_pool[site] = read
        if not torch.is_grad_enabled():
            return rows
        self._nudges[site] = torch.zeros_like(read, requires_grad=True)
        return rows.index_add(0, self._tap_rows, self._nudges[site])

    def _predict(self, sites: set[Site], rows: Ints, logit_rows: Ints) -> None:
        """Run the whole model, with its head at `rows`, which ascend."""
        results, done, scores = self._results, 0, []
        logit_places, target_places = (
            rows.searchsorted(logit_rows),
            rows.searchsorted(self.target_rows),
        )
        on_device = to_device(rows, self.device)
        for logits in self.forward.logits(self.ids, sites, self._visit, self.plan.dtype, on_device):
            part = range(done, done := done + len(logits))
            if len(here := _inside(logit_places, part)):
                assert results.output.logits is not None
                sources = to_device(logit_places[here] - part.start, self.device)
                results.write(results.output.logits, self.taps[here], logits[sources])
            if len(here := _inside(target_places, part)):
                tokens = self.plan.target_tokens[self.targets[here]]
                pairs = to_device(np.stack([target_places[here] - part.start, tokens]), self.device)
                scores.append(logits[pairs[0], pairs[1]] - logits.logsumexp(-1)[pairs[0]])
                results.write(results.log_probs, self.targets[here], scores[-1])
        if self._nudges and scores and (total := torch.cat(scores).sum()).requires_grad:
            nudges = list(self._nudges.values())
            gradients = torch.autograd.grad(total, nudges, materialize_grads=True)
            for site, gradient in zip(self._nudges, gradients, strict=True):
                results.write(results.output.gradients[site], self.taps, gradient)

    def _blank_below_edits(self) -> None:
        """An edited sequence has no gradient below its edits' layer, as on the tree."""
        layer_of = self.forward.checkpoint.sites.layer
        lowest = [
            min((layer_of(x.edit.site) for x in line.edits), default=0) for line in self.lines
        ]
        at_taps = np.array(lowest)[self.tap_rows // self.width]
        for site, buffer in self._results.output.gradients.items():
            if len(below := self.taps[at_taps > layer_of(site)]):
                buffer.index_fill_(0, to_device(below, buffer.device), torch.nan)


def _inside(values: Ints, part: range) -> Ints:
    return np.flatnonzero((values >= part.start) & (values < part.stop))
