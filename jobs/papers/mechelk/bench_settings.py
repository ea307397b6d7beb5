"""The options of `bench query`."""

from dataclasses import KW_ONLY, dataclass
from typing import Annotated

from tailrace.engine.settings import ModelSettings
from tailrace.jobs.core.common_settings import ModelOrName
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.option_types import Count, Within
from tailrace.jobs.papers.mechelk.settings import MechELKSettings


@dataclass(frozen=True)
class BenchQuerySettings(MechELKSettings, ModelSettings):
    """The queries to time, whose tokens and autoencoders are random."""

    model: ModelOrName
    """A hub name or a folder. For random weights in that shape: Llama-3-8B, Mistral-7B or
    Llama-3-70B."""
    _: KW_ONLY
    prompt_tokens: Count = 32
    """The length of each prompt."""
    answer_tokens: Count = 10
    """The length of each choice."""
    choices: Annotated[int, Within(least=2)] = 4
    """How many choices a query has."""
    latents: Count | None = None
    """The size of each autoencoder. By default 16 × d_model."""
    layer: Count | None = None
    """The layer that is steered, since random weights have no best one. By default half way up."""
    queries: Count | None = None
    """How many queries to time. By default 200 on a GPU and 10 on a CPU."""
    batch: Count | None = None
    """How many queries run at once, for the rate. By default 64 on a GPU and 4 on a CPU."""
    baseline: bool = True
    """Time Algorithm 1 as printed, on eager transformers."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.layers is not None or self.n_layers != 1:
            raise InputError("the benchmark steers one layer. Name it with layer.")
