"""The options of `cks`."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, Union

from tailrace.engine.settings import ModelSettings
from tailrace.jobs.core.common_settings import ModelOrName
from tailrace.jobs.core.option_types import Natural, Positive
from tailrace.jobs.papers.mechelk.settings import EPSILON, CksMethod, Metric
from tailrace.jobs.patching.settings import PromptSettings, TypedChoices, TypedPrompt

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class CksSettings(PromptSettings, ModelSettings):
    """Which score is differentiated, and along what."""

    model: ModelOrName
    """A hub name, a folder, or a loaded model."""
    prompt: TypedPrompt
    """A text, which is used as typed, or messages, or token ids."""
    choices: TypedChoices
    """Two or more answers. Each follows the prompt after one space."""
    answer: int | str
    """The choice whose score is differentiated: its text, or its index from 0."""
    _: KW_ONLY
    layer: Natural
    """The layer whose residual is moved, at the prompt's last token."""
    directions: Union["Tensor", Sequence[Any]]
    """The directions, as [n, d_model] or [d_model]. Each is scaled to a norm of 1."""
    method: CksMethod = "exact"
    """By the exact gradient, or by a central difference, which runs in float32."""
    metric: Metric = "logprob"
    """What is differentiated: the answer's logprob, its prob, or choice, its log-softmax over the
    choices."""
    epsilon: Positive = EPSILON
    """The step of the central difference."""
