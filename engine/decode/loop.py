"""The decode loop: waiting prompts take the places of finished rows, on any decoder.

Nothing here depends on time or on a device. So every stage of a pipeline can run the same loop on
the same input, and they agree on each step.
"""

from collections.abc import Generator, Iterable, Iterator, Sequence
from itertools import islice

import numpy as np
import torch

from tailrace.engine.decode.generation import Completion, Continuation, Decoding
from tailrace.engine.decode.rows import Decoder, Row, StepOutput
from tailrace.engine.decode.stopping import StopRules
from tailrace.engine.models.checkpoint import Checkpoint
from tailrace.engine.precision import require_finite
from tailrace.engine.request import Output
from tailrace.engine.sites import Site

# Prompts take a pass of their own, so they start together, once this share of the rows can.
_LEAST_ADMITTED = 1 / 8
# Results wait for those before them. The input is read at most this many batches past the oldest.
_MOST_BATCHES_AHEAD = 64


def decode(
    decoder: Decoder,
    checkpoint: Checkpoint,
    dtype: torch.dtype,
    continuations: Iterable[Continuation],
    decoding: Decoding,
    first_index: int = 0,
) -> Generator[Completion, None, None]:
    """Each sequence's completion, in the input's order.

    `dtype` is the model's. Where the input is a part of a longer one, `first_index` is its place.
    """
    dtype = torch.float32 if decoding.float32 else dtype
    loop = _Loop(decoder, StopRules(checkpoint, decoding), dtype, continuations, first_index)
    while True:
        if admitted := loop.admit():
            loop.advance(admitted, decoder.start(admitted))
        elif loop.running:
            loop.advance(loop.running, decoder.step(loop.running))
        else:
            return
        yield from loop.finished_in_order()


class _Loop:
    """The rows of one generation: those that wait, those that run, and those that have finished."""

    def __init__(
        self,
        decoder: Decoder,
        rules: StopRules,
        dtype: torch.dtype,
        continuations: Iterable[Continuation],
        first_index: int,
    ) -> None:
        self.decoder, self.rules, self.dtype = decoder, rules, dtype
        self.waiting: list[Row] = []
        self.running: list[Row] = []
        self.finished: dict[int, Completion] = {}
        self._unread = enumerate(continuations, first_index)
        self._n_read = self._n_given = first_index
        self._is_full = False  # the decoder had no room, and no row has finished since
        self._shapes: dict[Site, torch.Size] = {}  # of a row, at the sites that the decoder reads

    def admit(self) -> list[Row]:
        """The rows that start now, which are then among the running ones."""
        max_rows = self.decoder.max_rows
        ahead = self._n_read - self._n_given
        wanted = min(max_rows - len(self.waiting), _MOST_BATCHES_AHEAD * max_rows - ahead)
        read = [self._row(index, each) for index, each in islice(self._unread, wanted)]
        self.waiting += read
        self._n_read += len(read)

        enough = max(1, min(len(self.waiting), int(_LEAST_ADMITTED * len(self.running))))
        candidates = self.waiting[: max_rows - len(self.running)]
        if self._is_full or len(candidates) < enough:
            return []
        count = self.decoder.admits(candidates)
        if count < enough:
            self._is_full = True
            return []
        admitted, self.waiting = self.waiting[:count], self.waiting[count:]
        self.running = self.running + admitted
        return admitted

    def advance(self, rows: Sequence[Row], output: StepOutput) -> None:
        """Give each row its vectors and its next token, and release those that have finished."""
        # A row that had stopped took this step only to be read, so its draw counts for nothing.
        drawing = torch.tensor([row.stop_reason is None for row in rows], device="cpu")
        checked = Output(activations=output.activations, logits=output.log_probs[drawing])
        require_finite(checked, self.dtype)
        if output.activations:
            self._shapes = {site: x.shape[1:] for site, x in output.activations.items()}
            joined = torch.cat([x.reshape(len(rows), -1) for x in output.activations.values()], 1)
            for row, vector in zip(rows, joined.unbind(), strict=True):
                row.vectors.append(vector)

        done = []
        draws = zip(rows, output.tokens.tolist(), output.log_probs.tolist(), strict=True)
        for row, token, log_prob in draws:
            if row.stop_reason is not None:
                done.append(row)
                continue
            row.ids.append(token)
            row.log_probs.append(log_prob)
            row.stop_reason = self.rules.reason(row)
            if row.stop_reason is not None and not self.rules.decoding.sites:
                done.append(row)
        if done:
            self.decoder.release(done)
            self.finished |= {row.index: self._completion(row) for row in done}
            self.running = [row for row in self.running if row.index not in self.finished]
            self._is_full = False

    def finished_in_order(self) -> Iterator[Completion]:
        """The completions that no unfinished sequence comes before."""
        while self._n_given in self.finished:
            self._n_given += 1
            yield self.finished.pop(self._n_given - 1)

    def _row(self, index: int, continuation: Continuation) -> Row:
        prompt = np.asarray(continuation.prompt, np.int64)
        limit = self.rules.limit(index, len(prompt))
        return Row(
            index=index,
            prompt=prompt,
            edits=[edit.on_prompt(len(prompt), index) for edit in continuation.edits],
            seed=(int(continuation.seed) + 2**63) % 2**64 - 2**63,
            limit=limit,
        )

    def _completion(self, row: Row) -> Completion:
        assert row.stop_reason is not None
        activations = {}
        if row.vectors:
            parts = torch.stack(row.vectors).split([s.numel() for s in self._shapes.values()], 1)
            for (site, shape), part in zip(self._shapes.items(), parts, strict=True):
                # Each gets memory of its own, since pickle would write all that a view shares.
                activations[site] = part.reshape(-1, *shape).clone()
        return Completion(
            index=row.index,
            ids=np.array(row.ids, np.int64),
            log_probs=torch.tensor(row.log_probs, dtype=torch.float32, device="cpu"),
            text=self.rules.text(row),
            stop_reason=row.stop_reason,
            activations=activations,
        )
