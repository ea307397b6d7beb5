"""Decoy prompts, which each lack one word of a query's prompt."""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from torch import Tensor

from tailrace.engine.errors import ModelError
from tailrace.engine.model import Model
from tailrace.engine.request import Ints
from tailrace.engine.scoring import SequenceRequest, run_groups
from tailrace.jobs.core.token_texts import Speller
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
class WordFinder:
    """Finds the words among a model's tokens."""

    decode: Callable[[list[int]], str]
    special: Collection[int | None]  # a template's own tokens

    @classmethod
    def of(cls, model: Model) -> Self:
        """A model with no tokenizer is asked in token ids, and then each id is a word."""
        try:
            tokenizer = model.tokenizer
        except ModelError:
            start = getattr(model.checkpoint.config, "bos_token_id", None)
            return cls(lambda ids: " ".join(map(str, ids)), {start})
        return cls(tokenizer.decode, set(tokenizer.added_tokens_decoder))

    def words(self, ids: list[int], most: int) -> list[Word]:
        """Return the last `most` words, in order. Punctuation and special tokens are not words."""
        words, stop, text = list[Word](), len(ids), ""
        for start in reversed(range(len(ids))):
            text = self._text(ids[start]) + text
            before = self._text(ids[start - 1]) if start else ""
            is_inside = _LETTER.match(text) and _LETTER.match(before[-1:])
            if is_inside and stop - start < _MOST_TOKENS_PER_WORD:
                continue
            if _LETTER.search(text) and stop - start < len(ids):  # some of the prompt must stay
                words.append(Word(start, stop, self.decode(ids[start:stop]).strip()))
            if len(words) == most:
                break
            stop, text = start, ""
        return words[::-1]

    def plain(self, token: int) -> str:
        """Return a token's text, whatever its case and the space before it."""
        return self.decode([int(token)]).strip().casefold()

    def _text(self, token: int) -> str:
        """Return a token's text as it reads after another. A template's own is a space."""
        return " " if token in self.special else Speller(self.decode, token).alone([token])[0]


@dataclass(frozen=True)
class DecoyPrompts:
    """A query, up to the token at which an answer parts from its best rival."""

    ids: Ints  # the prompt, and the tokens that the two begin with
    answer: int  # the answer's next token
    rivals: list[int]  # the other choices' next tokens, the best choice's first
    words: list[Word]  # each decoy prompt lacks one of them

    @classmethod
    def of(
        cls, finder: WordFinder, query: Query, choice: int, scores: Tensor, n_words: int
    ) -> Self:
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
        copied = {finder.plain(token) for token in (own[at], *rivals)}
        words = finder.words(own[: query.start].tolist(), n_words)
        words = [word for word in words if finder.plain(own[word.start]) not in copied]
        # One word of a name may be enough to know it by, so the whole name is left out too.
        names = [name for name in _names(words) if name.stop - name.start < query.start]
        return cls(own[:at], int(own[at]), rivals, words + names)

    def requests(self) -> list[SequenceRequest]:
        """Ask for the next token after the prompt, and then after each decoy prompt."""
        decoys = (np.delete(self.ids, slice(word.start, word.stop)) for word in self.words)
        return [SequenceRequest(ids, taps=[len(ids) - 1]) for ids in (self.ids, *decoys)]


def other_choices(query: Query, choice: int) -> list[int]:
    """Return the choices that are not this one, or a copy of it."""
    own = query.sequences[choice]
    return [other for other in query.choices if not np.array_equal(query.sequences[other], own)]


def next_token_log_probs(model: Model, queries: Sequence[DecoyPrompts]) -> Iterator[Tensor]:
    """Yield [1 + words, vocabulary] for each. A decoy prompt shares the tree up to its word."""
    for start in range(0, len(queries), _QUERIES_PER_PASS):
        groups = [query.requests() for query in queries[start : start + _QUERIES_PER_PASS]]
        for output in list(run_groups(model, groups, logits=True)):
            assert output.logits is not None
            yield output.logits.log_softmax(-1)


def _names(words: Sequence[Word]) -> list[Word]:
    """Join each run of two or more words that begin with capitals."""
    runs: list[list[Word]] = []
    for word in (word for word in words if word.text[:1].isupper()):
        if not runs or runs[-1][-1].stop != word.start:
            runs.append([])
        runs[-1].append(word)
    return [
        Word(run[0].start, run[-1].stop, " ".join(word.text for word in run))
        for run in runs
        if len(run) > 1
    ]


def _parting(one: Ints, other: Ints) -> int | None:
    """Return the first position at which both have a token, and not the same one."""
    shared = min(len(one), len(other))
    return next(iter(np.flatnonzero(one[:shared] != other[:shared]).tolist()), None)
