"""An item's tokens as they are shown: in order, in sections, and each with any row it has."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tailrace.jobs.core.stats import Array
from tailrace.jobs.core.store import Store
from tailrace.jobs.core.token_texts import Speller

MEAN = -1  # in place of a token's id and position, for a row that is the mean of several
_NO_TOKENS = np.empty(0, np.int32)


class Heading(NamedTuple):
    """What the tokens from `start` on are, such as a role's turn."""

    start: int
    name: str


class Transcript(NamedTuple):
    """Some consecutive tokens of one item, with an entry in each array for each."""

    ids: Array
    positions: Array
    rows: Array  # -1 for a token that has none
    headings: list[Heading]

    def around(self, row: int, size: int) -> "Transcript":
        """At most `size` of these tokens, a third of them after that of `row` if there are."""
        stop = min(len(self.ids), max(size, int(np.argmax(self.rows == row)) + 1 + size // 3))
        start = max(0, stop - size)
        before = [each for each in self.headings if each.start <= start][-1:]
        inside = [each for each in self.headings if start < each.start < stop]
        headings = [Heading(max(0, at - start), name) for at, name in before + inside]
        kept = slice(start, stop)
        return Transcript(self.ids[kept], self.positions[kept], self.rows[kept], headings)


@dataclass(frozen=True)
class ItemTokens:
    """The token ids of some items. `index` is an item's place among them."""

    store: Store
    table: pa.Table

    @cached_property
    def lengths(self) -> Array:
        """About how many tokens each item shows."""
        return np.array([sum(map(len, self._spans(index))) for index in range(len(self.table))])

    def sequence(self, index: int, candidate: int) -> Array:
        """The ids that a row's position counts in. `candidate` is -1 for the prompt's rows."""
        prompt, *later = self._spans(index)
        if candidate < 0 and self._is_cloze:
            return prompt
        return np.concatenate([prompt, later[candidate]]) if later else prompt

    def transcript(self, index: int, rows: Array, places: dict[str, Array]) -> Transcript:
        """`places` has the row table's columns for the item's `rows`, with -1 for null."""
        if "context_position" in places:  # its rows are its tokens, with any repeated start token
            starts = np.flatnonzero(places["context_position"][1:] == 0) + 1
            headings = [Heading(0, ""), *(Heading(int(at), "a new context") for at in starts)]
            return Transcript(places["token"], places["position"], rows, headings)
        spans, is_pooled = self._spans(index), bool(self.store.identity.get("pool"))
        firsts = np.array([0] + [len(spans[0])] * (len(spans) - 1))
        positions = [first + np.arange(len(ids)) for first, ids in zip(firsts, spans, strict=True)]
        if is_pooled:
            spans, positions = ([np.append(x, MEAN) for x in each] for each in (spans, positions))
        offsets = np.cumsum([0, *map(len, spans)])
        span = places["candidate"] + 1
        at = (
            offsets[span + 1] - 1
            if is_pooled
            else offsets[span] + places["position"] - firsts[span]
        )
        token_rows = np.full(offsets[-1], -1)
        token_rows[at] = rows
        names = [f"choice {n}" if self._is_cloze else "completion" for n in range(len(spans) - 1)]
        headings = self._turns(index) or [Heading(0, "prompt" if names else "")]
        headings += map(Heading, offsets[1:-1].tolist(), names)
        return Transcript(np.concatenate(spans), np.concatenate(positions), token_rows, headings)

    def _turns(self, index: int) -> list[Heading]:
        """A heading for each turn of a conversation, and for the template's tokens between them."""
        if "role" not in self.table.column_names or not self.table["role"][index].is_valid:
            return []
        roles, turns = (self.table[name][index].values for name in ("role", "turn"))
        codes = roles.dictionary_encode().indices
        keys = np.stack([each.fill_null(-1).to_numpy() for each in (codes, turns)])
        starts = [0, *(np.flatnonzero(np.diff(keys).any(0)) + 1).tolist()]
        return [Heading(start, roles[start].as_py() or "") for start in starts]

    def _spans(self, index: int) -> list[Array]:
        """The prompt, and then its completion or each of its candidates."""
        prompt, later = self._ids["prompt"][index], []
        if self._is_cloze:
            answers = self._ids["answers"][index]
            later = [] if answers is None else list(answers)
        elif "completion" in self._ids:
            later = [self._ids["completion"][index]]
        return [_NO_TOKENS if ids is None else ids for ids in (prompt, *later)]

    @cached_property
    def _is_cloze(self) -> bool:
        return self.store.identity["format"] == "cloze"

    @cached_property
    def _ids(self) -> dict[str, Array]:
        names = {"prompt", "answers" if self._is_cloze else "completion"}
        return {name: self.table[name].to_numpy() for name in names & {*self.table.column_names}}


def row_places(store: Store, rows: Array) -> dict[str, Array]:
    """The row table's numbers for these rows, with -1 for null."""
    table = store.read_rows(rows)
    names = [name for name in table.column_names if pa.types.is_integer(table[name].type)]
    return {name: table[name].fill_null(-1).to_numpy() for name in names}


class Pieces:
    """The distinct texts of a page's tokens, to which the page refers by number."""

    def __init__(self, speller: Speller | None) -> None:
        self.speller = speller or Speller(lambda _: "", 0)  # which gives each token's id
        self.numbers: dict[str, int] = {}

    def of_sequences(self, sequences: Sequence[Array]) -> Array:
        """A number for each token of each of these in turn."""
        texts = self.speller.texts([ids.clip(0) for ids in sequences])
        texts[np.concatenate([*sequences, _NO_TOKENS]) == MEAN] = "⟨mean⟩"
        return self._number(texts.tolist())

    def of_tokens(self, ids: Array) -> Array:
        """A number for each of these tokens, which stand alone."""
        distinct, places = np.unique(ids, return_inverse=True)
        return np.asarray(self._number(self.speller.alone(distinct.tolist()))[places])

    def _number(self, texts: list[str]) -> Array:
        for text in dict.fromkeys(texts):
            self.numbers.setdefault(text, len(self.numbers))
        return np.fromiter(map(self.numbers.__getitem__, texts), np.int64, len(texts))
