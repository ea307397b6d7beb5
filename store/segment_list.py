"""Segments read as one store."""

from tailrace.store.segment import Segment


class SegmentList(Segment):
    """Segments with one numbering of their rows, items and shards."""
