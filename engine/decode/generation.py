"""What a generation asks of a model, and what it gets back. All of it is plain, picklable data."""

import reprlib
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any, Literal, TypeAlias

import numpy as np
from torch import Tensor

from tailrace.engine.edits import Edit
from tailrace.engine.errors import ModelError
from tailrace.engine.request import Ints
from tailrace.engine.sites import Site
from tailrace.kernels.hashing import sha256
from tailrace.kernels.sampling import Sampling

# An end token; a stop string; `max_new_tokens`; the model's context. Of two, the first is given.
StopReason: TypeAlias = Literal["end_token", "stop_string", "max_new_tokens", "context"]


@dataclass(frozen=True, kw_only=True)
class Decoding:
    """What every sequence of one generation has in common. A bad value is refused."""

    max_new_tokens: int = 32
    """The most tokens that a sequence gains. An end token counts."""
    temperature: float = 0.0
    """At 0, take the likeliest token. Above it, sample."""
    top_k: int | None = None
    """Sample among this many of the likeliest tokens."""
    top_p: float = 1.0
    """Of those, sample among the fewest whose probability, after temperature, comes to this."""
    end_tokens: Collection[int] | None = None
    """The ids that end a sequence. By default those that the model names."""
    stop: Sequence[str] = ()
    """Strings that end a sequence once its new text holds one, in however many tokens."""
    sites: Sequence[Site] = ()
    """Canonical sites to read at each new token's own position, after any edits."""
    float32: bool = False
    """Compute in float32, whatever the weights' precision."""
    last_in_context: bool = True
    """Whether the last token must fit in the context too, as it must to be read or scored."""
    max_rows: int | None = None
    """The most sequences that one device runs at once. By default, as many as are of any use."""

    def __post_init__(self) -> None:
        count = "a whole number, 1 or more"
        self._require("max_new_tokens", _is_count(self.max_new_tokens), count)
        self._require("top_k", self.top_k is None or _is_count(self.top_k), count)
        self._require("max_rows", self.max_rows is None or _is_count(self.max_rows), count)
        is_scale = isinstance(self.temperature, Real) and self.temperature >= 0
        self._require("temperature", is_scale, "a number, 0 or more")
        is_share = isinstance(self.top_p, Real) and 0 < self.top_p <= 1
        self._require("top_p", is_share, "a number above 0, and 1 at most")
        strings = [self.stop] if isinstance(self.stop, str) else self.stop
        are_strings = isinstance(strings, Collection) and all(map(_is_text, strings))
        self._require("stop", are_strings, "a text that is not empty, or a list of them")
        object.__setattr__(self, "stop", tuple(strings))

    @property
    def sampling(self) -> Sampling:
        top_k = None if self.top_k is None else int(self.top_k)
        return Sampling(float(self.temperature), top_k, float(self.top_p))

    def _require(self, name: str, holds: bool, wanted: str) -> None:
        if not holds:
            raise ModelError(f"{name} cannot be {reprlib.repr(getattr(self, name))}; use {wanted}.")


@dataclass(frozen=True, kw_only=True)
class Continuation:
    """One sequence to write. Samples and conditions of one prompt are several, side by side."""

    prompt: Ints | Sequence[int]
    """The prompt's token ids."""
    edits: Sequence[Edit] = ()
    """Its edits, in order. Sequences share edited work where they have the same `Edit` objects."""
    seed: int = 0
    """It alone decides the random numbers. `sequence_seed` makes one."""


@dataclass(kw_only=True)
class Completion:
    """What one sequence gained. It has at least one token."""

    index: int
    """The place of its `Continuation` in the input."""
    ids: Ints
    """The new tokens, [tokens], with the end token or the one that completed a stop string."""
    log_probs: Tensor
    """Each one's float32 log-probability under the edited model, before temperature and cuts."""
    text: str
    """The new text, up to but not including an end token or a stop string."""
    stop_reason: StopReason
    activations: dict[Site, Tensor] = field(default_factory=dict)
    """By site, [tokens, *its shape] on the CPU: each token's vector at its own position."""


def sequence_seed(seed: int, prompt: Ints | Sequence[int], sample: int = 0) -> int:
    """The seed of one sample of a prompt, from a whole run's `seed`. It has 63 bits."""
    hashed = sha256(f"{int(seed)} {int(sample)} ".encode(), np.asarray(prompt, "<i8").tobytes())
    return int(hashed[:16], 16) >> 1


def samples_of(prompts: Sequence[Ints], edits: Sequence[Edit], seed: int) -> Iterator[Continuation]:
    """Each prompt's continuation. One that is listed again gets its next sample."""
    seen: Counter[bytes] = Counter()
    for prompt in prompts:
        own_seed = sequence_seed(seed, prompt, seen[prompt.tobytes()])
        seen[prompt.tobytes()] += 1
        yield Continuation(prompt=prompt, edits=edits, seed=own_seed)


def _is_count(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 1


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and bool(value)
