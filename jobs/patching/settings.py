"""The options of `patch`, and of every job that takes typed prompts."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, Union

from tailrace.engine.settings import ModelSettings
from tailrace.jobs.core.common_settings import ModelOrName, StoreModelSettings, StoreOrPath
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.option_types import Count, Layers, Seed
from tailrace.jobs.core.settings import Settings
from tailrace.jobs.data.settings import Data, FileSettings
from tailrace.store.io.location import Location

if TYPE_CHECKING:
    import numpy as np

# A text, messages or token ids. The tokenizer's road says what else is wrong with one.
TypedPrompt: TypeAlias = Union[str, Sequence[Any], Mapping[str, Any], "np.ndarray"]
TypedChoices: TypeAlias = Sequence[Any]  # each a text or token ids
Positions: TypeAlias = str | int | Sequence[int]
MetricName: TypeAlias = Literal["logit_diff", "logprob", "prob", "prob_diff", "kl"]

ABLATIONS = ("mean", "zero")
_DONORS_OF_PAIRS = ("clean", "corrupted", *ABLATIONS)


@dataclass(frozen=True, kw_only=True)
class PromptSettings(Settings):
    """How typed prompts reach the model."""

    chat: bool = False
    """Put each prompt in the model's chat template."""
    chat_template_kwargs: Mapping[str, Any] | None = None
    """Keywords for the chat template, such as {"enable_thinking": false}."""


@dataclass(frozen=True, kw_only=True)
class PairSettings(PromptSettings, FileSettings):
    """Which pairs are used."""

    sample: Count | None = None
    """Use this many of the pairs, drawn at random."""
    seed: Seed = 42
    """The seed of the sample."""


@dataclass(frozen=True, kw_only=True)
class MetricSettings(Settings):
    """What is measured."""

    metric: MetricName | None = None
    """The answer's log-probability or probability, either of them less the wrong answer's, or the
    KL divergence from the clean run. By default logit_diff, or logprob with no wrong answer."""
    upcast: bool = True
    """Run pairs in float32, which most of their edits need if they are not to be blurred."""


@dataclass(frozen=True)
class PatchSettings(MetricSettings, PairSettings, StoreModelSettings, ModelSettings):
    """What to patch."""

    source: StoreOrPath | ModelOrName
    """A store of questions, or with pairs, a model."""
    _: KW_ONLY
    pairs: Data | None = None
    """Data with the columns clean, corrupted, answer and perhaps wrong, or the built-in ioi."""
    site: str | None = None
    """What is patched: head, attn_out, mlp_out, neuron, or a site such as blocks.*.attn.hook_v. By
    default the residual stream."""
    donor: str | None = None
    """Where the values come from. With pairs: clean (the default), or corrupted, which patches the
    clean run. With a store: a column of prompts. With either, mean or zero ablates."""
    positions: Positions | None = None
    """The positions to patch one by one: each, last, or numbers such as 3,4. Negative ones count
    from the end, as in --positions=-2,-1. By default a site is patched at all positions at once,
    and the residual stream at each."""
    layers: Layers | None = None
    """The layers of the residual stream to patch: even:10, 3,7,11 or 4-8. By default all."""
    blocks: Layers | None = None
    """With a site, the blocks to patch, from 0: 9, 7,9 or 7-10. By default all."""
    neurons: Sequence[int] | None = None
    """With the site neuron, those to patch in each block. By default all."""
    method: Literal["exact", "gradient"] = "exact"
    """Run every patch exactly, or estimate them all from one gradient (attribution patching)."""
    out: Location | None = None
    """Save the results in this folder, and not in the store's results/. Those of pairs are saved
    only if it is given."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.pairs is not None:
            self._check_pairs()
        elif ignored := self.given(PairSettings):
            raise InputError(
                f"{ignored[0]} is for pairs. A store's prompts stay as they were captured."
            )
        by_position = self.positions is not None or self.site is not None
        if not self.has_donor and (by_position or self.given(MetricSettings)):
            raise InputError(
                "positions, site, metric and upcast need a donor: give --donor COLUMN or "
                "--pairs FILE."
            )
        if self.site is None and self.blocks is not None:
            raise InputError("blocks go with a site. For the residual stream, give layers.")
        if self.site is not None and self.layers is not None:
            raise InputError("layers are of the residual stream. With a site, give blocks, from 0.")
        if self.neurons is not None and self.site != "neuron":
            raise InputError("neurons go with --site neuron.")
        if self.metric == "kl" and self.method == "gradient":
            raise InputError("attribution patching follows an answer's score. For kl, use exact.")

    def _check_pairs(self) -> None:
        if self.model is not None or self.donor not in (None, *_DONORS_OF_PAIRS):
            raise InputError(
                "pairs go with a model, and a donor column with a store. Give one.\n"
                f"The donor of pairs is one of {', '.join(_DONORS_OF_PAIRS)}."
            )

    @property
    def has_donor(self) -> bool:
        """Whether this is other than MechELK's sweep, whose donor is the prompt with its answer."""
        return self.pairs is not None or self.donor is not None
