"""The options of a capture."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from tailrace.engine.settings import ModelSettings
from tailrace.jobs.core.common_settings import ModelOrName
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.option_types import Layers, Within
from tailrace.jobs.core.settings import Settings
from tailrace.jobs.data.settings import Data, DataSettings
from tailrace.store.io.location import Location

if TYPE_CHECKING:
    from tailrace.engine.edits import Edit

_NAMED_TOKENS = re.compile(r"last|all|assistant|(last|span):.+", re.DOTALL)
_POSITIONS = re.compile(r"-?[0-9]{1,9}(,-?[0-9]{1,9})*")


@dataclass(frozen=True, kw_only=True)
class KeepSettings(Settings):
    """What a capture keeps."""

    layers: Layers = "all"
    """The layers to store: all (1 to the depth), even:10, 3,7,11 or 4-8."""
    tokens: str | int | Sequence[int] | None = None
    """The tokens of each prompt to store: last, all, assistant, positions such as 0,-1, or
    last:COLUMN or span:COLUMN for where that column's text stands. By default the last, or all
    when pooling or packing."""
    pool: Literal["mean"] | None = None
    """Store the mean of those tokens. A mean of all leaves out the first, which would swamp it."""
    compression: Literal["zstd", "lz4"] | None = None
    """Compress the stored vectors. It gains about a fifth, and slows reading."""
    edits: Sequence["Edit"] = ()
    """Changes that are applied to every item before its activations are read."""
    upcast: bool = False
    """Compute and store in float32, whatever the weights' precision. A small edit needs it, and
    so does the capture without that edit."""

    def __post_init__(self) -> None:
        super().__post_init__()
        usual = "all" if self.pool else "last"
        self.settle("tokens", usual if self.tokens is None else _spelled(self.tokens))
        if self.pool and self.tokens == "last":
            raise InputError(
                "the last token alone cannot be pooled. Use --tokens all or assistant."
            )


@dataclass(frozen=True, kw_only=True)
class ContentSettings(KeepSettings):
    """Which sites a capture keeps, and in what contexts."""

    layers: Layers | None = None  # type: ignore[assignment]
    """The layers to store: all (1 to the depth), even:10, 3,7,11 or 4-8. By default all; but none
    beside sites, autoencoders or probes, and the store's own when appending."""
    sites: str | int | Sequence[str | int] | None = None
    """Other sites to store, such as blocks.9.attn.hook_z,blocks.*.hook_mlp_out or a module's
    path."""
    pack: Annotated[int, Within(least=2)] | None = None
    """Join the documents, and cut them into contexts of this many tokens."""

    def __post_init__(self) -> None:
        if self.pack is not None and self.tokens is None:
            self.settle("tokens", "all")
        super().__post_init__()
        if self.pack and (self.tokens != "all" or self.pool):
            raise InputError("--pack stores every token. Leave out --tokens and --pool.")
        if self.pack and any(edit.positions != "all" for edit in self.edits):
            raise InputError('a packed context is no one prompt, so edits need positions="all".')


@dataclass(frozen=True)
class CaptureSettings(ContentSettings, DataSettings, ModelSettings):
    """What to capture, and where."""

    model: ModelOrName
    """A hub name, a folder, or a loaded model."""
    data: Data
    """A file, a folder, a pattern, hf://datasets/owner/name, mmlu, truthfulqa or facts.
    In Python, also a list, a table or a data set."""
    path: Location
    """The store to make or resume: a folder or s3://…"""
    _: KW_ONLY
    append: bool = False
    """Add these items to those that the store has, with its tokens, pooling and packing. The same
    call again adds nothing."""
    saes: Location | Any = None
    """Autoencoders to apply as the model runs. Their codes are kept, and not what they read."""
    probes: Location | Any = None
    """Saved probes to apply as the model runs. Their scores are kept, and not what they read."""

    def __post_init__(self) -> None:
        self.settle("_tokens_are_open", self.tokens is None and not (self.pack or self.pool))
        super().__post_init__()

    def following(self, identity: Mapping[str, Any]) -> Self:
        """The same, with the rows that were left open as a store of this identity has them."""
        changes = {}
        if vars(self)["_tokens_are_open"] and identity["tokens"] != "generated":
            changes["tokens"] = identity["tokens"]
        if changes.get("tokens", self.tokens) == identity["tokens"] and not (
            self.pack or self.pool
        ):
            changes |= {"pool": identity["pool"], "pack": identity.get("pack")}
        if self.format is None and identity["format"] != "text":
            changes["format"] = identity["format"]
        return replace(self, **changes)


def _spelled(tokens: Any) -> str:
    """The one spelling of a choice of tokens, which a store's identity records."""
    if isinstance(tokens, str) and _NAMED_TOKENS.fullmatch(tokens):
        return tokens
    listed = tokens.tolist() if hasattr(tokens, "tolist") else tokens
    text = ",".join(map(str, [listed] if isinstance(listed, str | int) else listed))
    if not _POSITIONS.fullmatch(text := text.replace(" ", "")):
        raise InputError(
            f"tokens is {tokens!r}; use last, all or assistant, positions such as -2,-1, "
            "last:COLUMN or span:COLUMN."
        )
    positions = sorted(set(map(int, text.split(","))))
    return "last" if positions == [-1] else ",".join(map(str, positions))
