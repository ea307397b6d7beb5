"""A chunk of a generation in vLLM, which samples it. The stop rules are Tailrace's own."""

from typing import Any

import numpy as np
import torch

from tailrace.engine.decode.generation import Completion
from tailrace.engine.decode.rows import Row
from tailrace.engine.decode.stopping import StopRules
from tailrace.engine.models.checkpoint import Checkpoint
from tailrace.engine.parallel.chunks import SequenceChunk
from tailrace.engine.request import Output, Request


class Writing:
    """The rows of one chunk, as vLLM gives them their tokens."""

    def __init__(self, checkpoint: Checkpoint, chunk: SequenceChunk) -> None:
        self.decoding, self.rules = chunk.decoding, StopRules(checkpoint, chunk.decoding)
        self.rows = [
            Row(
                index=index,
                prompt=np.asarray(continuation.prompt, np.int64),
                edits=(),
                seed=int(continuation.seed) % 2**63,
                limit=self.rules.limit(index, len(continuation.prompt)),
            )
            for index, continuation in enumerate(chunk.continuations, chunk.first_index)
        ]

    def sampling(self, row: Row) -> Any:
        """vLLM's `SamplingParams`. Its log-probabilities are those before temperature and cuts."""
        from vllm import SamplingParams

        temperature, top_k, top_p = self.decoding.sampling
        return SamplingParams(
            max_tokens=row.limit,
            temperature=temperature,
            top_k=top_k or 0,
            top_p=top_p,
            seed=row.seed,
            logprobs=0,
            ignore_eos=True,
            detokenize=False,
        )

    def follow(self, row: Row, written: Any) -> None:
        """Give `row` the new tokens of vLLM's `CompletionOutput`, as far as one that ends it."""
        while row.stop_reason is None and len(row.ids) < len(written.token_ids):
            token = written.token_ids[len(row.ids)]
            row.log_probs.append(written.logprobs[len(row.ids)][token].logprob)
            row.ids.append(token)
            row.stop_reason = self.rules.reason(row)

    def reading(self, rows: list[Row]) -> Request:
        """The request for the wanted layers at each new token of these finished rows."""
        return Request(
            sequences=[np.append(row.prompt, row.ids) for row in rows],
            sites=self.decoding.sites,
            taps=[
                (n, len(row.prompt) + k) for n, row in enumerate(rows) for k in range(len(row.ids))
            ],
        )

    def completions(self, rows: list[Row], read: Output) -> list[Completion]:
        """`read` is the answer to `reading(rows)`, or empty."""
        sizes = [len(row.ids) for row in rows]
        parts = {site: values.split(sizes) for site, values in read.activations.items()}
        completions = []
        for number, row in enumerate(rows):
            assert row.stop_reason is not None
            completion = Completion(
                index=row.index,
                ids=np.array(row.ids, np.int64),
                log_probs=torch.tensor(row.log_probs, dtype=torch.float32),
                text=self.rules.text(row),
                stop_reason=row.stop_reason,
                activations={site: own[number].clone() for site, own in parts.items()},
            )
            completions.append(completion)
        return completions
