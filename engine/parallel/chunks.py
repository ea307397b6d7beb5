"""A generation cut into chunks, each of which one replica writes from start to end."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import numpy as np

from tailrace.engine.decode.generation import Completion, Continuation, Decoding

# Several times what runs at once, so that the last rows of a chunk are a small share of its time.
CHUNK_SEQUENCES = 1024


class SequenceChunk(NamedTuple):
    """Consecutive sequences of a generation."""

    continuations: list[Continuation]
    decoding: Decoding
    first_index: int


def cut_chunks(
    continuations: Iterable[Continuation], decoding: Decoding, n_replicas: int
) -> Iterator[SequenceChunk]:
    """Even chunks, at least one for each replica. The input is read a round of them ahead."""
    unread, index = iter(continuations), 0
    while some := list(islice(unread, n_replicas * CHUNK_SEQUENCES)):
        size, start = -(-len(some) // n_replicas), 0
        while start < len(some):
            stop = _between_prompts(some, start + size, start + size + size // 2)
            yield SequenceChunk(some[start:stop], decoding, index + start)
            start = stop
        index += len(some)


def merge_completions(parts: Sequence[Completion]) -> Completion:
    """One completion from each stage's, which differ only in the sites that they hold."""
    activations = {site: x for part in parts for site, x in part.activations.items()}
    return replace(parts[-1], activations=activations)


def _between_prompts(some: list[Continuation], least: int, most: int) -> int:
    """Where to cut, so that a prompt's samples and conditions stay together and share its work."""
    for cut in range(least, most + 1):
        if cut >= len(some) or not np.array_equal(some[cut - 1].prompt, some[cut].prompt):
            return min(cut, len(some))
    return least
