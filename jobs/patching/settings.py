"""The options of `patch`, and of every job that takes typed prompts."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, Union

from tailrace.engine.settings import ModelSettings
from tailrace.jobs.core.common_settings import ModelOrName, StoreModelSettings, StoreOrPath
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.option_types import Layers
from tailrace.jobs.core.settings import Settings
from tailrace.jobs.data.settings import Data, FileSettings
from tailrace.store.io.location import Location

if TYPE_CHECKING:
    import numpy as np

# A text, messages or token ids. The tokenizer's road says what else is wrong with one.
TypedPrompt: TypeAlias = Union[str, Sequence[Any], Mapping[str, Any], "np.ndarray"]
TypedChoices: TypeAlias = Sequence[Any]  # each a text or token ids
Positions: TypeAlias = str | int | Sequence[int]


@dataclass(frozen=True, kw_only=True)
class PromptSettings(Settings):
    """How typed prompts reach the model."""

    chat: bool = False
    """Put each prompt in the model's chat template."""
    chat_template_kwargs: Mapping[str, Any] | None = None
    """Keywords for the chat template, such as {"enable_thinking": false}."""


@dataclass(frozen=True)
class PatchSettings(PromptSettings, FileSettings, StoreModelSettings, ModelSettings):
    """What to patch."""

    source: StoreOrPath | ModelOrName
    """A store of questions, or with pairs, a model."""
    _: KW_ONLY
    donor: str | None = None
    """Patch each position of the store's prompts from the text in this column."""
    pairs: Data | None = None
    """Data with the columns clean, corrupted, answer and perhaps wrong."""
    positions: Positions | None = None
    """The positions to patch: all (the default), last, or numbers such as 3,4. Negative ones count
    from the end, as in --positions=-2,-1."""
    layers: Layers | None = None
    """The layers to patch: even:10, 3,7,11 or 4-8. By default all of them."""
    method: Literal["exact", "gradient"] = "exact"
    """Run every patch exactly, or estimate them all from one gradient (attribution patching)."""
    upcast: bool = True
    """Run pairs in float32, which most of their edits need if they are not to be blurred."""
    out: Location | None = None
    """Save the results in this folder, and not in the store's results/. Those of pairs are saved
    only if it is given."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.pairs is not None and (self.donor is not None or self.model is not None):
            raise InputError("pairs go with a model, and a donor column with a store. Give one.")
        if not self.has_donor_prompts and (self.positions is not None or not self.upcast):
            raise InputError(
                "positions and upcast need a donor prompt: give --donor COLUMN or --pairs FILE."
            )
        ignored = self.given(PromptSettings) + self.given(FileSettings)
        if self.pairs is None and ignored:
            raise InputError(
                f"{ignored[0]} is for pairs. A store's prompts stay as they were captured."
            )

    @property
    def has_donor_prompts(self) -> bool:
        """Whether the donors are other prompts, and not each prompt with its answer."""
        return self.pairs is not None or self.donor is not None
