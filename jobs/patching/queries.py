"""A query is a prompt and its choices, as tokens. They come from a store, or are typed."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from tailrace.engine.model import Model, Prompt
from tailrace.engine.request import Edit, Ints
from tailrace.engine.settings import ModelSettings
from tailrace.jobs.capture.rows import RowMap, Sequences
from tailrace.jobs.core.common_settings import ModelOrName
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.models import closing_own, model_of, resolve_model
from tailrace.jobs.core.scoring import Line
from tailrace.jobs.core.store import Store
from tailrace.jobs.data.settings import DataSettings
from tailrace.jobs.data.tokens import tokenize
from tailrace.jobs.sae.autoencoder import SAE
from tailrace.jobs.sae.features import Features, find_features
from tailrace.store.schema import dtype_name


@dataclass(eq=False)
class Query:
    sequences: list[Ints]  # the prompt followed by each choice
    start: int  # the prompt's length
    rows: Ints | None = None  # the store's row of each choice's last token
    # By layer, what is known of the unedited residuals, so that no pass computes it again:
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
        """The positions that predict a choice's tokens."""
        return range(self.last, len(self.sequences[choice]) - 1)

    def line(self, choice: int, *edits: Edit, taps: Sequence[int] = (), keep: bool = True) -> Line:
        """The choice, to be scored. With `keep`, the next pass need not compute the prompt."""
        return Line(self.sequences[choice], self.start, edits, taps, self.last * keep)

    def resume(self, choice: int, layer: int) -> tuple[Edit, ...]:
        """An edit that changes nothing, and lets a pass skip the blocks up to `layer`."""
        if layer not in self.scored:
            return ()
        return (Edit(layer=layer, positions=self.span(choice), replace=self.scored[layer][choice]),)


class StoredQueries:
    """A store's items as queries, with the residuals that it holds at the choices' last tokens."""

    def __init__(self, store: Store, model: Model, layers: Sequence[int]) -> None:
        identity = store.identity
        if identity["edits"]:
            raise InputError(
                f"{store.path} was captured with edits, and this job studies the unedited model.\n"
                "Capture the same items without edits."
            )
        if identity["format"] == "text":
            raise InputError(
                f"{store.path} has the text format, so no answers to score.\n"
                "Capture questions that have choices, with --format cloze."
            )
        self.store = store
        self.rows = RowMap.of(store)
        usable = self.rows.cloze and not self.rows.pooled and store.dtype == dtype_name(model.dtype)
        held = [layer for layer in layers if usable and layer in store.layers]
        unfinished = {layer for some in store.pending(held).values() for layer in some}
        self.layers = [layer for layer in held if layer not in unfinished]
        self._features: dict[int, Features | None] = {}

    def bare(self, item: int) -> Query:
        return Query(self.rows.answered(item), len(self.rows.prompts[item]))

    def read(self, items: Sequence[int]) -> list[Query]:
        queries = [self.bare(item) for item in items]
        if self.layers and queries:
            own = [self.rows.answer_rows(item) for item in items]
            for query, numbers in zip(queries, own, strict=True):
                query.rows = numbers
            ends = np.concatenate(own)
            counts = [len(query.choices) for query in queries]
            for layer in self.layers:
                for query, x in zip(
                    queries, self.store.read(layer, ends).split(counts), strict=True
                ):
                    query.ends[layer] = x
        return queries

    def codes(self, layer: int, sae: SAE, queries: Sequence[Query]) -> Tensor | None:
        """[choices of all the queries, n_latents], if `encode_sae` left them in the store."""
        if layer not in self._features:
            self._features[layer] = find_features(self.store, sae) if layer in self.layers else None
        if (found := self._features[layer]) is None:
            return None
        rows = np.concatenate([query.rows for query in queries if query.rows is not None])
        return torch.from_numpy(found.read(rows).toarray())


def typed_query(
    model: Model, prompt: Prompt, choices: Sequence[Prompt], *, chat: bool = False
) -> Query:
    """From texts, tokenised as `cloze` does, or from the token ids of the prompt and of each."""
    if isinstance(choices, str) or len(choices) < 2:
        raise InputError("give a list of two or more choices.")
    if any(isinstance(choice, str) != isinstance(prompt, str) for choice in choices):
        raise InputError("give the prompt and its choices all as text, or all as token ids.")
    if isinstance(prompt, str):
        tokens = tokenize_texts(model, [prompt], [list(map(str, choices))], chat=chat)
        return Query(tokens.answered(0), len(tokens.prompts[0]))
    ids, *answers = model.encode([prompt, *choices])
    return Query([np.concatenate([ids, answer]) for answer in answers], len(ids))


def tokenize_texts(
    model: Model, prompts: Sequence[str], choices: Sequence[Sequence[str]] | None, **chat: Any
) -> Sequences:
    """Each choice follows its prompt after one space, whether or not it was typed with one.

    `chat` has that setting, and perhaps the date for the template.
    """
    bare = [[text.removeprefix(" ") for text in own] for own in choices or [()] * len(prompts)]
    items = pa.table({"prompt": prompts, "choices": pa.array(bare, pa.list_(pa.string()))})
    checkpoint = model.checkpoint
    limits: dict[str, Any] = {"context": checkpoint.context, "vocab_size": checkpoint.vocab_size}
    format = "cloze" if choices else "text"
    return Sequences(tokenize(items, format, DataSettings(**chat), model.tokenizer, **limits))


def choice_index(choices: Sequence[Prompt], answer: int | str, what: str = "answer") -> int:
    texts = [choice.strip() if isinstance(choice, str) else None for choice in choices]
    if isinstance(answer, str) and answer.strip() in texts:
        return texts.index(answer.strip())
    folded = [text and text.casefold() for text in texts]
    if isinstance(answer, str) and folded.count(answer.strip().casefold()) == 1:
        return folded.index(answer.strip().casefold())
    if isinstance(answer, Integral) and 0 <= int(answer) < len(choices):
        return int(answer)
    raise InputError(
        f"the {what} {answer!r} is not among the choices. "
        f"Give its text, or its index from 0 to {len(choices) - 1}."
    )


@contextmanager
def borrowed(
    model: ModelOrName | None, options: Mapping[str, Any], store: Store | None = None
) -> Iterator[Model]:
    """The model to run, checked against `store`. It is closed afterwards unless it came loaded."""
    if store is not None:
        ours = model_of(store, model, ModelSettings(**options))
    else:
        assert model is not None
        ours = resolve_model(model, ModelSettings(**options), None)
    with closing_own(ours, model):
        yield ours
