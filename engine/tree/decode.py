"""Free text from a model, with or without edits: one request a token, on the prefix cache."""

from collections.abc import Callable, Collection, Sequence

import numpy as np
import torch
from torch import Tensor

from tailrace.engine.edits import Edit
from tailrace.engine.request import Ints, Output, Request


def continue_prompts(
    run: Callable[[Request], Output],
    prompts: Sequence[Ints],
    edits: Sequence[Edit],
    *,
    max_new_tokens: int,
    stop_tokens: Collection[int],
    temperature: float,
    generator: torch.Generator,
    float32: bool,
) -> list[list[int]]:
    """The tokens that follow each prompt, up to but not including a stop token."""
    tied = [[edit.on_prompt(len(prompt)) for edit in edits] for prompt in prompts]
    added: list[list[int]] = [[] for _ in prompts]
    unfinished = list(range(len(prompts)))
    for step in range(max_new_tokens):
        sequences = [np.append(prompts[i], added[i]).astype(np.int64) for i in unfinished]
        request = Request(
            sequences=sequences,
            taps=[(row, -1) for row in range(len(unfinished))],
            edits={row: tied[i] for row, i in enumerate(unfinished)},
            logits=True,
            float32=float32,
            keep=[len(ids) for ids in sequences] if step + 1 < max_new_tokens else None,
        )
        logits = run(request).logits
        assert logits is not None
        tokens = dict(zip(unfinished, _sample(logits, temperature, generator), strict=True))
        unfinished = [i for i in unfinished if tokens[i] not in stop_tokens]
        for i in unfinished:
            added[i].append(tokens[i])
        if not unfinished:
            break
    return added


def _sample(logits: Tensor, temperature: float, generator: torch.Generator) -> list[int]:
    """A token for each row of `logits` [rows, vocab_size]: at temperature 0, the likeliest."""
    if temperature == 0:
        return logits.argmax(-1).tolist()
    probabilities = (logits / temperature).softmax(-1)
    return torch.multinomial(probabilities, 1, generator=generator)[:, 0].tolist()
