"""The options of a capture."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from tailrace.engine.settings import ModelSettings
from tailrace.jobs.core.common_settings import ModelOrName
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.option_types import Layers
from tailrace.jobs.core.settings import Settings
from tailrace.jobs.data.settings import Data, DataSettings
from tailrace.store.io.location import Location

if TYPE_CHECKING:
    from tailrace.engine.edits import Edit


@dataclass(frozen=True, kw_only=True)
class KeepSettings(Settings):
    """What a capture keeps."""

    layers: Layers = "all"
    """The layers to store: all (1 to the depth), even:10, 3,7,11 or 4-8."""
    tokens: Literal["last", "all", "assistant"] | None = None
    """The tokens of each prompt to store. By default the last, or all when pooling."""
    pool: Literal["mean"] | None = None
    """Store the mean of those tokens. A mean of all leaves out the first, which would swamp it."""
    compression: Literal["zstd", "lz4"] | None = None
    """Compress the stored vectors. It gains about a fifth, and slows reading."""
    edits: Sequence["Edit"] = ()
    """Changes that are applied to every item before its residuals are read."""
    upcast: bool = False
    """Compute and store in float32, whatever the weights' precision. A small edit needs it, and
    so does the capture without that edit."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.settle("tokens", self.tokens or ("all" if self.pool else "last"))
        if self.pool and self.tokens == "last":
            raise InputError(
                "the last token alone cannot be pooled. Use --tokens all or assistant."
            )


@dataclass(frozen=True)
class CaptureSettings(KeepSettings, DataSettings, ModelSettings):
    """What to capture, and where."""

    model: ModelOrName
    """A hub name, a folder, or a loaded model."""
    data: Data
    """A file, a folder, mmlu, truthfulqa or facts. In Python, also a list or a table."""
    path: Location
    """The store to make or resume: a folder or s3://…"""
