"""What a fitted probe reads, and whether a store offers that."""

from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np

from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.fingerprints import NamesModel, require_same_model
from tailrace.jobs.core.items import label_columns, n_choices
from tailrace.jobs.core.spans import Spans
from tailrace.jobs.core.stats import Array
from tailrace.jobs.core.store import Store
from tailrace.jobs.probe.centring import require_several_items, require_unsorted
from tailrace.jobs.probe.conditions import kept_labels
from tailrace.jobs.probe.labels import Label
from tailrace.jobs.probe.settings import MethodName, Pool
from tailrace.jobs.probe.vectors import Codes, Vectors, means_include_first_token, stored_pool
from tailrace.store.names import find_column
from tailrace.store.segment import site_words

# What an item's last stored token is the last of.
Ending: TypeAlias = Literal["text", "transcript", "assistant"]

_OTHER_WEIGHTS = "If that is meant, pass other_weights=True (--other-weights)."


@dataclass(frozen=True, kw_only=True)
class ProbeReading:
    """All that a probe is, besides its layer, its weights and its training items.

    It is saved as JSON. The defaults are what Tailrace 0.2, which did not save them, went by.
    """

    label: Label
    pool: Pool
    d_model: int
    model: str
    origin: dict[str, Any]  # the model's fingerprints
    saes: dict[str, str] | None = None  # by layer, the autoencoders whose features it reads
    group: str | None = None
    ending: Ending | None = None
    first_token: bool = True  # whether its means include a prompt's first token
    method: MethodName = "logistic"
    center: bool = False
    window: int | None = None  # of an attention probe

    @property
    def title(self) -> str:
        """What the probe is, to begin a result's title."""
        kind = "" if self.method == "logistic" else f" ({self.method})"
        return f"{'Centred probe' if self.center else 'Probe'}{kind} for {self.label.name!r}"

    def check_model(self, model: NamesModel, d_model: int, other_weights: bool) -> None:
        if d_model != self.d_model:
            raise InputError(
                f"the probe reads vectors of {self.d_model}, and these have {d_model}."
            )
        if not other_weights:
            require_same_model(self.origin, model, "the probe", _OTHER_WEIGHTS)

    def vectors(
        self,
        store: Store,
        kept: Array,
        codes: Codes | None,
        pool: Pool | None,
        *,
        per_token: bool = False,
    ) -> Vectors:
        """A vector for each `kept` item or choice or, for an attention probe, for each token.

        `pool` is what the user asked for.
        """
        for layer, code in (codes or {}).items():
            if code.sae != (self.saes or {}).get(str(layer)):
                raise InputError(
                    f"the probe does not read the features that {store.path} has at "
                    f"{site_words(layer)}. Encode both stores with the same autoencoder."
                )
        by_candidate = self.label.kind == "candidate"
        if self.label.of_choices and (store.identity["format"] == "cloze") != by_candidate:
            format = "cloze" if by_candidate else "letters"
            raise InputError(
                f"this probe picks answers in {format}; capture with --format {format}."
            )
        spans = Spans.of(store, candidates=by_candidate)
        spans = spans[kept[spans.item]]
        if self.label.of_choices:
            spans = spans[n_choices(label_columns(store))[spans.item] > 0]
        if not len(spans):
            raise InputError(f"{store.path} has no choices for this probe to pick from.")
        vectors = Vectors(store, spans, self._pool(store, pool, per_token), codes)
        vectors = vectors if self.window else vectors.pooled()
        if self.center:
            require_several_items(vectors)
            require_unsorted(self.label, store, kept)
        keeps_first = self.first_token and self.pool != "last"
        return vectors if keeps_first else vectors.without_first_tokens()

    def truth(self, vectors: Vectors) -> Array:
        """The label of each item of their store; NaN if it has none, or is not among them."""
        store, label = vectors.store, self.label
        if not find_column(store.columns, label.name):
            return np.full(store.n_items, np.nan)
        scored = np.bincount(vectors.spans.item, minlength=store.n_items) > 0
        return label.truth(kept_labels(store, label.name, scored))

    def notes(self, vectors: Vectors) -> list[str]:
        """Which of an item's tokens were scored, where that is not plain."""
        store = vectors.store
        if self.window:
            return [f"Each item's score is that of its highest window of {self.window} tokens."]
        if vectors.pool != ("mean" if self.pool == "none" else self.pool):
            return [f"It was fitted with pool {self.pool}, and scores with pool {vectors.pool}."]
        plain = self.label.of_choices or (stored_pool(store) and ending_of(store) == "text")
        if vectors.pool == "last" and not plain:
            return ["Each item is scored at its last stored token only."]
        return []

    def _pool(self, store: Store, asked: Pool | None, per_token: bool) -> Pool:
        if self.window:
            if asked:
                raise InputError("an attention probe has its own pooling. Leave out the pool.")
            return require_tokens(store)
        if stored := require_pool(store, asked):
            of_all = stored == "mean" and store.identity["tokens"] == "all" and self.pool != "last"
            if of_all and means_include_first_token(store) != self.first_token:
                older = "probe was fitted on" if self.first_token else f"store {store.path} has"
                raise InputError(
                    f"the {older} means that include the first token, as Tailrace 0.2 made them, "
                    "and the other leaves it out.\nCapture both again, and fit the probe again."
                )
            return stored
        one_token = self.pool == "last" and not self.label.of_choices
        if one_token and asked is None and ending_of(store) not in ("text", self.ending):
            if per_token:  # every token is asked for, so the summary is of them all
                return "mean"
            raise InputError(
                f"the probe was fitted on last tokens, and {store.path} has many tokens of each "
                "transcript. Say which to score: their mean, or only the last.\n"
                "Pass pool= to apply (--pool), or test_pool= to probe (--test-pool)."
            )
        return asked or self.pool


def require_pool(store: Store, asked: Pool | None) -> Pool | None:
    """How the store was pooled, or None if it has each token. It must allow what was `asked`."""
    stored = stored_pool(store)
    if stored and asked not in (None, stored):
        raise InputError(
            f"pool {asked} needs a store of tokens, and {store.path} has only the {stored} vector "
            "of each item.\nCapture with --tokens all and no --pool."
        )
    return stored


def require_tokens(store: Store) -> Pool:
    """The pool of an attention probe, if the store has tokens for it to choose among."""
    if stored := stored_pool(store):
        raise InputError(
            f"an attention probe chooses among an item's tokens, and {store.path} has only the "
            f"{stored} vector of each.\nCapture with --tokens all or assistant, and no --pool."
        )
    return "none"


def ending_of(store: Store) -> Ending:
    if store.identity["tokens"] in ("assistant", "generated"):
        return "assistant"
    if "messages" not in store.columns:
        return "text"
    logs = (
        part.read_items(columns=["messages"])
        for part in store.parts()
        if "messages" in part.columns
    )
    return "transcript" if any(log["messages"].null_count < len(log) for log in logs) else "text"
