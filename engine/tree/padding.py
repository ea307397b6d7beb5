"""The sizes to which a small batch is padded, so that one CUDA graph serves many batches.

Each size that can vary multiplies the graphs that real queries need. So only the rows that are
multiplied by weights are fitted closely, and all else is rounded up a long way.
"""

from bisect import bisect_left

import numpy as np

from tailrace.engine.tree.indices import MoveLists

MOST_ROWS = 1024
# Under 64 rows, a GPU waits for the weights however few there are.
_MULTIPLIED_ROWS = (64, 128, 192, 256, 320, 384, 448, 512, 640, 768, 896, MOST_ROWS)
_ROW_STEP = 32


def padded_rows(count: int) -> int:
    """The size for rows that go through a block or the unembedding."""
    return _MULTIPLIED_ROWS[bisect_left(_MULTIPLIED_ROWS, count)]


def padded_keys(count: int) -> int:
    """The size for a whole tree, which is what attention reads: 128, 256, 512 or 1,024."""
    return max(128, 1 << (count - 1).bit_length())


def padded_copies(count: int) -> int:
    """The size for rows that are only copied: 64, 256, 1,024 and so on."""
    size = 64
    while size < count:
        size *= 4
    return size


def pad_copies(lists: MoveLists, spare: int) -> MoveLists:
    size = padded_copies(max(lists.counts.tolist()))
    return lists.padded(np.sign(lists.counts) * size, spare)


def pad_steps(lists: MoveLists, spare: int) -> MoveLists:
    """For the rows that go through each run of blocks.

    A sweep over layers gains as many rows at every block. Its sizes lie on a line from the first
    run's to the last's, so those two name the graph. Other batches have one size throughout.
    """
    used = lists.counts.nonzero()[0]
    counts = lists.counts[used]
    first, last = padded_rows(counts.item(0)), padded_rows(counts.item(-1))
    line = first + (last - first) * np.arange(len(used)) // max(1, len(used) - 1)
    line += -line % _ROW_STEP
    sizes = np.zeros(len(lists.counts), np.int64)
    sizes[used] = line if (counts <= line).all() else padded_rows(counts.max().item())
    return lists.padded(sizes, spare)
