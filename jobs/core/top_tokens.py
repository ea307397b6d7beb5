"""The likeliest tokens after each of some residuals, over the whole vocabulary.

The logits are made a block at a time, and reduced while the block is still in the cache.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tailrace.jobs.core.stats import Array, require_finite
from tailrace.kernels.head import Head
from tailrace.kernels.log_probs import vocabulary_logits
from tailrace.kernels.precision import full_float32

_BLOCK = {"cpu": (384, 4096), "cuda": (2048, 32768)}  # rows and tokens
_ROWS_PER_PASS = 4096  # over the unembedding, which may have to be widened or copied each time
_GROUP = 16  # tokens that are ruled out together, by the largest of their logits


class Likeliest(NamedTuple):
    """The likeliest tokens of each row, the first being the most likely."""

    ids: Array  # int32 [..., top]
    probabilities: Array  # float32 [..., top]


@torch.no_grad()
@full_float32()
def likeliest(
    x: Tensor,
    head: Head,
    top: int,
    device: torch.device,
    translate: Callable[[Tensor], Tensor] | None = None,
) -> Likeliest:
    """The `top` tokens of residuals `x` [rows, d_model] on the CPU, computed on `device`.

    `head` has every token, and `translate` is a tuned lens's map.
    """
    # Prompts that share a prefix have equal rows there, and those are unembedded once.
    keys = x.contiguous().view(torch.uint8).numpy().view(f"V{x.shape[1] * x.itemsize}").ravel()
    _, firsts, places = np.unique(keys, return_index=True, return_inverse=True)
    norm, found = head.of_rows(slice(0)).to(device), []
    for rows in x[firsts].split(_ROWS_PER_PASS):
        rows = rows.to(device)
        found.append(_top(norm.normalize(translate(rows) if translate else rows), head, top))
    ids, probabilities = (
        torch.cat(each).cpu().numpy()[places] for each in zip(*found, strict=True)
    )
    require_finite(probabilities, "a probability of the lens")
    return Likeliest(ids.astype(np.int32), probabilities)


def _top(normed: Tensor, head: Head, top: int) -> tuple[Tensor, Tensor]:
    """The ids and the probabilities [rows, top]."""
    height, width = _BLOCK[normed.device.type]
    starts = range(0, len(head.unembed), width)
    best = normed.new_full((len(normed), top), -torch.inf)
    ids = torch.zeros_like(best, dtype=torch.int64)
    peaks, sums = normed.new_empty(2, len(starts), len(normed))
    for index, start in enumerate(starts):
        some = head.of_rows(slice(start, start + width)).to(normed.device)
        for first in range(0, len(normed), height):
            rows = slice(first, first + height)
            logits = vocabulary_logits(normed[rows], some)
            values, columns = _contenders(logits, top)
            peaks[index, rows] = peak = values.amax(1)
            merged = torch.cat([best[rows], values], 1).topk(top)
            ids[rows] = torch.cat([ids[rows], columns + start], 1).gather(1, merged.indices)
            best[rows] = merged.values
            sums[index, rows] = logits.sub_(peak[:, None]).exp_().sum(1)
    total = (sums * (peaks - best[:, 0]).exp()).sum(0)
    return ids, (best - best[:, :1]).exp() / total[:, None]


def _contenders(logits: Tensor, top: int) -> tuple[Tensor, Tensor]:
    """Some of each row's logits, among which are its `top` largest, and their columns.

    `topk` takes about as long as the product does. But the largest logits lie in the groups with
    the largest maxima, and a maximum is quick.
    """
    n_groups, rest = divmod(logits.shape[1], _GROUP)
    if rest or n_groups <= top:
        values, columns = logits.topk(min(top, logits.shape[1]))
        return values, columns
    groups = logits.view(-1, _GROUP, n_groups).amax(1).topk(top, sorted=False).indices
    members = n_groups * torch.arange(_GROUP, device=logits.device)
    columns = (groups[:, :, None] + members).flatten(1)
    return logits.gather(1, columns), columns
