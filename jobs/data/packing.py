"""Documents, one after another, cut into contexts of one length."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tailrace.engine.request import Ints


class Packing:
    """Where the tokens of some documents fall in contexts of `size`. Places count from the first.

    A model that is trained with a start token goes astray without it. So where a context would
    begin inside a document that has one, that token takes the first place again.

    Args:
        lengths: Each document's tokens.
        started: Whether each begins with the start token.
        size: The tokens of a context, 2 or more.
        filled: How much of the first context earlier documents have taken.
    """

    def __init__(self, lengths: Ints, started: NDArray[np.bool_], size: int, filled: int = 0):
        self._firsts = np.concatenate([[0], np.cumsum(lengths)])  # among the documents' tokens
        total, token, cuts = int(self._firsts[-1]), size - filled, []
        while token < total and started.any():
            document = self._firsts.searchsorted(token, "right") - 1
            repeats = bool(started[document] and self._firsts[document] < token)
            cuts += [token] * repeats
            token += size - repeats
        before = np.array(cuts, np.int64)  # the tokens that a start token is put before
        self._repeats = before + np.arange(len(before))  # the places of those start tokens
        self.offsets: Ints = self._firsts + before.searchsorted(self._firsts)  # of each document

    def tokens(self, places: range) -> tuple[Ints, Ints]:
        """For each of these places, its document and its position there."""
        place = np.arange(places.start, places.stop)
        document = self.offsets.searchsorted(place, "right") - 1
        position = place - self._repeats.searchsorted(place) - self._firsts[document]
        position[np.isin(place, self._repeats)] = 0
        return document, position


def pack(documents: Sequence[Ints], size: int, start_token: int | None) -> list[Ints]:
    """The contexts of some documents, which are not empty. Only the last is shorter than `size`."""
    lengths = np.array([len(ids) for ids in documents])
    packing = Packing(lengths, np.array([ids[0] == start_token for ids in documents]), size)
    document, position = packing.tokens(range(packing.offsets[-1]))
    ids = np.concatenate(documents)[(np.cumsum(lengths) - lengths)[document] + position]
    return np.split(ids, range(size, len(ids), size))
