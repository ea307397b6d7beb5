"""A query is a prompt and its choices, as token ids. They come from a store, or are typed."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

from tailrace.engine.edits import Edit
from tailrace.engine.model import Model
from tailrace.engine.prompts import Encoded, PromptError
from tailrace.engine.request import Ints
from tailrace.engine.scoring import SequenceRequest
from tailrace.jobs.capture.rows import RowMap
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.store import Store
from tailrace.jobs.data.tokens import encoder_of
from tailrace.jobs.patching.settings import PromptSettings, TypedChoices, TypedPrompt
from tailrace.jobs.sae.autoencoder import SAE
from tailrace.jobs.sae.features import Features, find_features
from tailrace.store.schema import dtype_name

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_PLAIN = PromptSettings()


@dataclass(eq=False)
class Query:
    """A prompt with its choices, and whatever is known of their unedited residuals."""

    sequences: list[Ints]  # the prompt followed by each choice
    start: int  # the prompt's length
    rows: Ints | None = None  # the store's row of each choice's last token
    # By layer, so that no pass computes them again:
    ends: dict[int, Tensor] = field(default_factory=dict)  # [choices, d_model] at each last token
    scored: dict[int, Sequence[Tensor]] = field(default_factory=dict)  # each choice's `span`

    @property
    def last(self) -> int:
        """The prompt's last position, where MechELK makes every edit."""
        return self.start - 1

    @property
    def choices(self) -> range:
        return range(len(self.sequences))

    def span(self, choice: int) -> range:
        """Return the positions that predict a choice's tokens."""
        return range(self.last, len(self.sequences[choice]) - 1)

    def line(
        self, choice: int, *edits: Edit, taps: Sequence[int] = (), keep: bool = True
    ) -> SequenceRequest:
        """Ask for a choice's score. With `keep`, the prompt stays in the KV cache."""
        kept = self.last if keep else 0
        return SequenceRequest(self.sequences[choice], self.start, edits, taps, kept)

    def resume(self, choice: int, layer: int) -> tuple[Edit, ...]:
        """Return an edit that changes nothing, and lets a pass skip the blocks up to `layer`."""
        if layer not in self.scored:
            return ()
        return (Edit(layer=layer, positions=self.span(choice), replace=self.scored[layer][choice]),)


class StoredQueries:
    """A store's items as queries, with the residuals that it holds at the choices' last tokens."""

    def __init__(self, store: Store, model: Model, layers: Sequence[int]) -> None:
        require_queries(store)
        self.store = store
        self.rows = RowMap.of(store)
        usable = self.rows.cloze and not self.rows.pooled and store.dtype == dtype_name(model.dtype)
        held = [layer for layer in layers if usable and layer in store.layers]
        unfinished = {layer for some in store.pending(held).values() for layer in some}
        self.layers = [layer for layer in held if layer not in unfinished]
        self._features: dict[int, Features | None] = {}

    @property
    def longest(self) -> int:
        """The most tokens that any choice has."""
        return int(self.rows.answers.sizes.max())

    def item_bytes(self, vectors_per_choice: int) -> int:
        """Return the memory that an item takes, with that many float32 vectors for each choice."""
        return int(self.rows.choices.sizes.max()) * vectors_per_choice * self.store.d_model * 4

    def bare(self, item: int) -> Query:
        """Return the item's query, with no residuals."""
        return Query(self.rows.answered(item), len(self.rows.prompts[item]))

    def read(self, items: Sequence[int]) -> list[Query]:
        """Return the items' queries, with the residuals that the store has."""
        queries = [self.bare(item) for item in items]
        if not (self.layers and queries):
            return queries
        rows = [self.rows.answer_rows(item) for item in items]
        for query, own in zip(queries, rows, strict=True):
            query.rows = own
        for layer in self.layers:
            ends = self.store.read(layer, np.concatenate(rows)).split(list(map(len, rows)))
            for query, x in zip(queries, ends, strict=True):
                query.ends[layer] = x
        return queries

    def codes(self, layer: int, sae: SAE, queries: Sequence[Query]) -> "csr_array | None":
        """Read [choices of all the queries, n_latents], if `encode_sae` left them in the store."""
        if layer not in self._features:
            self._features[layer] = find_features(self.store, sae) if layer in self.layers else None
        if (found := self._features[layer]) is None:
            return None
        rows = np.concatenate([q.rows for q in queries if q.rows is not None])
        return found.read(rows)


def require_queries(store: Store) -> None:
    """Refuse a store that has no choices to score, or that is not of the unedited model."""
    if store.identity["edits"]:
        raise InputError(
            f"{store.path} was captured with edits, and this job studies the unedited model.\n"
            "Capture the same items without edits."
        )
    if store.identity["format"] == "text":
        raise InputError(
            f"{store.path} has the text format, so no answers to score.\n"
            "Capture questions that have choices, with --format cloze."
        )


def typed_query(
    model: Model, prompt: TypedPrompt, choices: TypedChoices, settings: PromptSettings = _PLAIN
) -> Query:
    """Tokenise a prompt and its choices as a `cloze` capture would. Token ids pass through."""
    if isinstance(choices, str) or len(choices) < 2:
        raise InputError("give a list of two or more choices.")
    (encoded,) = encode_typed(model, [prompt], [choices], settings)
    return Query(encoded.sequences(), len(encoded.ids))


def encode_typed(
    model: Model,
    prompts: Sequence[TypedPrompt],
    choices: Sequence[TypedChoices],
    settings: PromptSettings,
    name: str = "the query",
) -> list[Encoded]:
    """Tokenise each prompt and its choices. `name` is a refused one's, with {} for its index."""
    try:
        return encoder_of(vars(settings), model.checkpoint).encode_choices(prompts, choices)
    except PromptError as error:
        raise InputError(f"{name.format(error.index)}: {error.cause}") from None


def choice_index(choices: TypedChoices, answer: int | str, what: str = "answer") -> int:
    """Find the choice that an index or a text names. Spaces and case count only if they must."""
    if not isinstance(answer, str):
        if 0 <= operator.index(answer) < len(choices):
            return operator.index(answer)
    else:
        for plain in (str, str.strip, lambda text: text.strip().casefold()):
            texts = [plain(choice) if isinstance(choice, str) else None for choice in choices]
            if texts.count(plain(answer)) == 1:
                return texts.index(plain(answer))
            if plain(answer) in texts:
                raise InputError(f"the {what} {answer!r} is several choices. Give its index.")
    raise InputError(
        f"the {what} {answer!r} is not among the choices. "
        f"Give its text, or its index from 0 to {len(choices) - 1}."
    )
