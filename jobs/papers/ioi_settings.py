"""The options of `ioi`."""

from dataclasses import KW_ONLY, dataclass

from tailrace.engine.settings import ModelSettings
from tailrace.jobs.core.common_settings import ModelOrName
from tailrace.jobs.core.option_types import Count
from tailrace.jobs.core.settings import Settings
from tailrace.store.io.location import Location


@dataclass(frozen=True)
class IoiSettings(Settings, ModelSettings):
    """What is reproduced."""

    model: ModelOrName
    """A hub name, a folder or a loaded model. The paper's is gpt2."""
    _: KW_ONLY
    sample: Count = 32
    """How many pairs are path patched. The logit difference is measured on all 240."""
    out: Location | None = None
    """Save the results in this folder, so that the same call resumes."""
