"""A decoder for any schedule: one request a token, on whatever prefixes the schedule keeps."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from tailrace.engine.decode.generation import Decoding
from tailrace.engine.decode.rows import Row, StepOutput
from tailrace.engine.request import Output, Request
from tailrace.kernels.sampling import draw

_MAX_ROWS = 128


class RequestDecoder:
    """It holds nothing itself. `run` gives the output of one request."""

    def __init__(self, run: Callable[[Request], Output], decoding: Decoding) -> None:
        self.run, self.decoding = run, decoding
        self.max_rows = decoding.max_rows or _MAX_ROWS

    def admits(self, waiting: Sequence[Row]) -> int:
        return len(waiting)

    def start(self, rows: Sequence[Row]) -> StepOutput:
        return self.step(rows)

    def step(self, rows: Sequence[Row]) -> StepOutput:
        sequences = [np.append(row.prompt, row.ids).astype(np.int64) for row in rows]
        request = Request(
            sequences=sequences,
            sites=self.decoding.sites if rows[0].ids else (),
            taps=[(number, -1) for number in range(len(rows))],
            edits={number: row.edits for number, row in enumerate(rows)},
            logits=True,
            float32=self.decoding.float32,
            keep=[len(ids) for ids in sequences],
        )
        output = self.run(request)
        assert output.logits is not None
        seeds, counts = torch.tensor([(row.seed, len(row.ids)) for row in rows]).T
        drawn = draw(output.logits, seeds, counts, self.decoding.sampling)
        return StepOutput(*drawn, output.activations)

    def release(self, rows: Sequence[Row]) -> None:
        pass
