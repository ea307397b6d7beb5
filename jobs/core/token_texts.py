"""Tokens as text, such that the texts of a sequence's tokens join to the sequence's own."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, Self

import numpy as np

from tailrace.engine.request import Ints

_PART_OF_A_CHARACTER = "\ufffd"
_MOST_JOINED = 16  # tokens, after which bytes that still make no character are shown as they are


class Speller:
    """Gives each token its text.

    Args:
        decode: Turns a list of token ids into text, with any special tokens.
        lead: The id of an ordinary token. Others are decoded after it, since some tokenizers drop
            the space that begins a text.
    """

    def __init__(self, decode: Callable[[list[int]], str], lead: int) -> None:
        self._decode, self._lead = decode, lead
        self._lead_length = len(decode([lead]))
        self._known: dict[tuple[int, ...], str] = {}

    @classmethod
    def of(cls, tokenizer: Any) -> Self:
        """From a tokenizer of transformers."""
        decode = partial(tokenizer.decode, clean_up_tokenization_spaces=False)
        return cls(decode, tokenizer.encode("a", add_special_tokens=False)[-1])

    def alone(self, ids: Iterable[int]) -> list[str]:
        """Each token's text by itself. One that the tokenizer lacks is given as its id."""
        return [self._joined(int(token)) or f"⟨{token}⟩" for token in ids]

    def text(self, ids: Ints) -> list[str]:
        """Each token's share of the text that they make together.

        A character that is split over tokens goes to the one that completes it, so the others may
        have no text.
        """
        distinct, places = np.unique(ids, return_inverse=True)
        pieces = self.alone(distinct.tolist())
        texts: list[str] = np.array(pieces, object)[places].tolist()
        is_partial = np.array([_PART_OF_A_CHARACTER in piece for piece in pieces], bool)[places]
        edges = np.flatnonzero(np.diff(is_partial, prepend=False, append=False))
        for start, stop in edges.reshape(-1, 2).tolist():
            texts[start:stop] = self._shares(ids[start:stop].tolist())
        return texts

    def texts(self, sequences: Sequence[Ints]) -> Ints:
        """An array of the `text` of each of many sequences in turn."""
        parted = [part for ids in sequences for part in (ids, [self._lead])]
        texts = np.array(self.text(np.concatenate([*parted, [self._lead]])), object)
        return np.delete(texts[:-1], np.cumsum([len(ids) + 1 for ids in sequences], dtype=int) - 1)

    def _shares(self, run: list[int]) -> list[str]:
        """The texts of consecutive tokens, each of which holds a part of a character."""
        shares, first, given = [], 0, 0
        for stop in range(1, len(run) + 1):
            text = self._joined(*run[first:stop])
            whole = text.rstrip(_PART_OF_A_CHARACTER)
            # Some tokenizers write one for each byte, so fewer mean that the text itself has one.
            is_whole = whole == text or len(text) < len(self._joined(*run[first : stop - 1]))
            if is_whole or stop == len(run) or stop - first == _MOST_JOINED:
                shares.append(text[given:])
                first, given = stop, 0
            else:
                shares.append(whole[given:])
                given = max(given, len(whole))
        return shares

    def _joined(self, *ids: int) -> str:
        if ids not in self._known:
            self._known[ids] = self._decode([self._lead, *ids])[self._lead_length :]
        return self._known[ids]


def token_label(text: str) -> str:
    """A token's text for a table or a figure, with its spaces and control characters visible."""
    shown = (c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
    return "".join(shown).replace(" ", "␣") or "…"
