"""Free text from a model, with or without edits: one request a token, on the prefix cache."""

from collections.abc import Callable, Collection, Sequence

import numpy as np
import torch

from tailrace.engine.request import Edit, Ints, Output, Request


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
    going = list(range(len(prompts)))
    for step in range(max_new_tokens):
        sequences = [np.append(prompts[i], added[i]).astype(np.int64) for i in going]
        request = Request(
            sequences=sequences,
            taps=[(row, -1) for row in range(len(going))],
            edits={row: tied[i] for row, i in enumerate(going)},
            logits=True,
            float32=float32,
            keep=[len(ids) for ids in sequences] if step + 1 < max_new_tokens else None,
        )
        logits = run(request).logits
        assert logits is not None
        if temperature:
            weights = (logits / temperature).softmax(-1)
            tokens = torch.multinomial(weights, 1, generator=generator)[:, 0]
        else:
            tokens = logits.argmax(-1)
        chosen = {i: t for i, t in zip(going, tokens.tolist(), strict=True) if t not in stop_tokens}
        for i, token in chosen.items():
            added[i].append(token)
        if not (going := list(chosen)):
            break
    return added
