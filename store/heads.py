"""A store's head, from those of its segments, which each have their own choices' tokens."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from tailrace.kernels.head import Head
from tailrace.store.schema import is_by_token
from tailrace.store.segment import Segment
from tailrace.store.threads import ahead


def joined_head(segments: Sequence[Segment]) -> Head | None:
    """The final norm, and the unembedding's row for every token that any segment has."""
    first, *others = segments
    wanted = [first, *filter(_has_tokens, others)]
    heads = [head for head in ahead(Segment.read_head, wanted, first.root.files.threads) if head]
    if len(heads) < 2:
        return heads[0] if heads else None
    _, firsts = np.unique(torch.cat([head.tokens for head in heads]).numpy(), return_index=True)
    names = [n for n, value in vars(heads[0]).items() if torch.is_tensor(value) and is_by_token(n)]
    joined = {name: torch.cat([getattr(head, name) for head in heads])[firsts] for name in names}
    return replace(heads[0], **joined)  # type: ignore[arg-type]


def _has_tokens(segment: Segment) -> bool:
    described = segment.layout.head
    return described is not None and described["arrays"]["tokens"]["shape"][0] > 0
