"""What a store records of how it was made. docs/store.md describes the stored form."""

from collections.abc import Sequence
from typing import Any, Literal, NotRequired, TypedDict


class Fingerprints(TypedDict):
    """Hashes of a model's contents, so that a copy in another place has the same ones."""

    weights: str
    config: str
    adapter: str | None


class Identity(Fingerprints):
    """Everything that decides the stored values. It is covered by the store's checksum."""

    token_ids: str  # a hash of every item's token ids
    format: str  # how items became prompts: text, letters or cloze
    tokens: str  # which of a sequence's tokens are kept, such as last, all or assistant
    pool: Literal["mean"] | None
    edits: str | None  # a hash of the provenance's edits
    dtype: str  # the model's precision
    upcast: bool  # whether it ran in float32 all the same
    backend: Literal["native", "vllm"]
    mean_from: NotRequired[int]  # the first position in a mean of all tokens; 0 if it is absent
    pack: NotRequired[int]  # the tokens of a context into which documents were joined
    generation: NotRequired[dict[str, Any]]  # how its text was sampled, and each condition's edits


class StoredEdit(TypedDict, total=False):
    """An edit's keywords as JSON, exactly: every float32 is a float64.

    It has `layer`, `add`, `replace` and `donor`, or else `site` and its one operation. A function
    or a large value is a dict with its hash.
    """

    layer: int
    site: list[int | str]
    positions: Any
    heads: Sequence[int]
    neurons: Sequence[int]
    add: Any
    replace: Any
    scale: float
    project_out: Any
    fn: dict[str, str]
    donor: int | None


class Provenance(TypedDict):
    """Where the model and the data came from. A user may edit it, as when the model has moved."""

    model: str
    revision: str | None  # the commit, for a model from the hub
    adapter: str | None
    family: str
    depth: int
    data: str | None
    seed: int
    sample: int | None
    shots: int
    template: str | None
    chat: bool
    date: str | None  # the day that a chat template was told it is
    edits: list[StoredEdit]
    versions: dict[str, str]  # of the packages
    executor: NotRequired[str]  # tree, plain or vllm, as the capture began
    executor_reason: NotRequired[str | None]  # a clause that follows "because"
    chat_template_kwargs: NotRequired[dict[str, Any] | None]
