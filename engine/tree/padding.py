"""The sizes to which a small batch is padded, so that one CUDA graph serves many batches."""

from bisect import bisect_left
from itertools import groupby

import numpy as np

from tailrace.engine.tree.indices import Lists

# Rows that are multiplied by weights. A GPU multiplies 64 rows at a time in any case.
ROW_SIZES = (16, 32, *range(64, 513, 64), 640, 768, 896, 1024)
# A sweep over layers gains rows at every block. They are padded alike within each of this many
# runs of blocks: more runs would waste fewer rows, and need more graphs.
_RUNS_OF_BLOCKS = 4


def padded_rows(count: int) -> int:
    """The size for rows that go through a block or the unembedding."""
    return ROW_SIZES[bisect_left(ROW_SIZES, count)]


def padded_copies(count: int) -> int:
    """The size for rows that are only copied, which costs little: 16, 64, 256 and so on."""
    size = 16
    while size < count:
        size *= 4
    return size


def pad_copies(lists: Lists, spare: int) -> Lists:
    return lists.padded((lists.counts > 0) * padded_copies(int(lists.counts.max())), spare)


def pad_steps(lists: Lists, spare: int, depth: int) -> Lists:
    """For the rows that go through the blocks of a model with `depth` of them."""

    def run_of(pair: tuple[int, int]) -> int:
        first_block, _ = pair
        return (first_block - 1) * _RUNS_OF_BLOCKS // depth

    firsts, counts = [layers[0] for layers in lists.layers], list[int]()
    for _, pairs in groupby(zip(firsts, lists.counts.tolist(), strict=True), run_of):
        own = [count for _, count in pairs]
        size = padded_rows(max(own))
        counts += [size if count else 0 for count in own]
    return lists.padded(np.array(counts), spare)
