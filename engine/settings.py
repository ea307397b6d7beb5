"""The options that say which model to run, and how. This module imports no torch."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal, TypeAlias, Union

from tailrace.engine.errors import ModelError

if TYPE_CHECKING:
    import torch

DType: TypeAlias = Union[Literal["float32", "bfloat16", "float16"], "torch.dtype"]
Device: TypeAlias = Union[str, "torch.device"]
IN_MEMORY = " (in memory)"  # how the name of a model that has no files ends


@dataclass(frozen=True, kw_only=True)
class PlacementSettings:
    """Where the model runs."""

    error: ClassVar[type[Exception]] = ModelError

    dtype: DType | None = None
    """The precision. By default float32 on a CPU, and the checkpoint's own on a GPU."""
    device: Device | None = None
    """cpu, cuda or cuda:N. By default every visible GPU, or else the CPU."""
    stages: int | None = None
    """Split the model over this many devices. By default the fewest that hold it."""
    replicas: int | None = None
    """Share the work among this many copies of the model. By default all that fit."""
    address: str | None = None
    """The Ray cluster to run on."""
    memory: str | int | None = None
    """The most that one device may hold, such as 8GiB. A larger model is streamed."""
    executor: Literal["tree", "plain"] | None = None
    """tree shares work among prompts; plain is the model's own forward pass. By default the tree,
    if it passes a check against that pass."""


@dataclass(frozen=True, kw_only=True)
class ModelSettings(PlacementSettings):
    """Which model runs."""

    revision: str | None = None
    """A branch, tag or commit on the hub."""
    adapter: str | os.PathLike[str] | None = None
    """A LoRA adapter: a folder or a hub name."""
    backend: Literal["native", "vllm"] | None = None
    """What runs the model. By default native, Tailrace's own engine."""
    tensor_parallel: int | None = None
    """With vllm: split each block over this many devices."""
    vllm_options: Mapping[str, Any] | None = None
    """With vllm: its settings of speed and memory, such as {"max_num_seqs": 64}."""
