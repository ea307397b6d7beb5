"""Decoy prompts, which each lack one word of a query's prompt."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from torch import Tensor

from tailrace.engine.model import Model
from tailrace.engine.request import Ints
from tailrace.engine.scoring import SequenceRequest, run_groups
from tailrace.jobs.patching.queries import Query

_MOST_TOKENS_PER_WORD = 5  # some scripts have no spaces
_QUERIES_PER_PASS = 8  # each holds the whole vocabulary's logits for every one of its prompts
_LETTER = re.compile(r"[\w\ufffd]")  # a part of a character decodes as U+FFFD


class Word(NamedTuple):
    """A run of a prompt's tokens."""

    start: int
    stop: int
    text: str


@dataclass(frozen=True)
class DecoyPrompts:
    """A query, up to the token at which an answer parts from its best rival."""

    ids: Ints  # the prompt, and the tokens that the two begin with
    answer: int  # the answer's next token
    rivals: list[int]  # the other choices' next tokens, the best choice's first
    words: list[Word]  # each decoy prompt lacks one of them

    @classmethod
    def of(cls, tokenizer: Any, query: Query, choice: int, scores: Tensor, n_words: int) -> Self:
        """Leave out each of the prompt's last `n_words` words. `scores` are the choices' own."""
        own = query.sequences[choice]
        order = scores.argsort(descending=True, stable=True).tolist()
        others = [query.sequences[other] for other in order if other != choice]
        # A choice that begins with the whole of another has no token to set against that one's.
        partings = [(n, ids) for ids in others if (n := _parting(own, ids)) is not None]
        if not partings:
            return cls(own[: query.start], int(own[query.start]), [], [])
        at = partings[0][0]
        rivals = list(dict.fromkeys(int(ids[at]) for n, ids in partings if n == at))
        # A model copies from its prompt, so a choice's own word would be evidence of nothing.
        copied = {_plain(tokenizer, token) for token in (own[at], *rivals)}
        words = [
            word
            for word in _words(tokenizer, own[: query.start], n_words)
            if _plain(tokenizer, own[word.start]) not in copied
        ]
        return cls(own[:at], int(own[at]), rivals, words)

    def requests(self) -> list[SequenceRequest]:
        """Ask for the next token after the prompt, and then after each decoy prompt."""
        decoys = (np.delete(self.ids, slice(word.start, word.stop)) for word in self.words)
        return [SequenceRequest(ids, taps=[len(ids) - 1]) for ids in (self.ids, *decoys)]


def next_token_log_probs(model: Model, queries: Sequence[DecoyPrompts]) -> Iterator[Tensor]:
    """Yield [1 + words, vocabulary] for each. A decoy prompt shares the tree up to its word."""
    for start in range(0, len(queries), _QUERIES_PER_PASS):
        groups = [query.requests() for query in queries[start : start + _QUERIES_PER_PASS]]
        for output in list(run_groups(model, groups, logits=True)):
            assert output.logits is not None
            yield output.logits.log_softmax(-1)


def _parting(one: Ints, other: Ints) -> int | None:
    """Return the first position at which both have a token, and not the same one."""
    shared = min(len(one), len(other))
    return next(iter(np.flatnonzero(one[:shared] != other[:shared]).tolist()), None)


def _plain(tokenizer: Any, token: int) -> str:
    return str(tokenizer.decode([int(token)]).strip().casefold())


def _words(tokenizer: Any, prompt: Ints, most: int) -> list[Word]:
    """Return the last `most` words. Punctuation and a template's own tokens are not words."""
    ids, special, words = prompt.tolist(), set(tokenizer.added_tokens_decoder), list[Word]()
    stop, text = len(ids), ""
    for position in reversed(range(len(ids))):
        before = "" if position == 0 else _text(tokenizer, ids, position - 1, special)
        text = _text(tokenizer, ids, position, special) + text
        is_inside = _LETTER.match(text) and _LETTER.match(before[-1:])
        if is_inside and stop - position < _MOST_TOKENS_PER_WORD:
            continue
        if _LETTER.search(text) and stop - position < len(ids):
            words.append(Word(position, stop, tokenizer.decode(ids[position:stop]).strip()))
        if len(words) == most:
            break
        stop, text = position, ""
    return words[::-1]


def _text(tokenizer: Any, ids: list[int], position: int, special: set[int]) -> str:
    """Return a token's text, with the space that some tokenizers drop from a text's start."""
    if ids[position] in special:
        return " "
    alone, pair = tokenizer.decode([ids[position]]), tokenizer.decode([ids[position]] * 2)
    return " " + alone if pair == f"{alone} {alone}" else str(alone)
