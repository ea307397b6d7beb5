"""Splits and decoys that follow from a seed and the prompts, and never from an answer."""

import numpy as np
import pyarrow as pa

from tailrace.jobs.core.stats import Array
from tailrace.kernels.hashing import sha256


def prompt_draws(items: pa.Table, seed: int) -> Array:
    """A random number for each item, from the seed and its prompt alone."""
    texts = (f"{seed}:{prompt}".encode() for prompt in items["prompt"].to_pylist())
    return np.array([int(sha256(text)[:14], 16) for text in texts])


def draw_share(share: float, groups: Array, draws: Array) -> Array:
    """A mask of whole groups, never all, with that share of the items. Shares are nested.

    Groups are taken in the order of their lowest draw.
    """
    members = np.unique(groups, return_inverse=True)[1]
    lowest = np.full(members.max() + 1, draws.max())
    np.minimum.at(lowest, members, draws)
    order = np.argsort(lowest, kind="stable")
    count = np.searchsorted(np.cumsum(np.bincount(members)[order]), round(share * len(members)))
    return np.isin(members, order[: min(count + 1, len(order) - 1)])


def with_decoys(truth: Array, counts: Array, draws: Array) -> Array:
    """Each item's right answer and a random wrong one among its `counts` choices, as [items, 2]."""
    return np.stack([truth, (truth + 1 + draws % (counts - 1)) % counts], 1)
