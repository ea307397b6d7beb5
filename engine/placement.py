"""Where a model runs and in what precision, and the schedule that follows from that."""

from dataclasses import dataclass

import torch

from tailrace.engine.checkpoint import Checkpoint
from tailrace.engine.errors import ModelError
from tailrace.engine.schedule import OneDevice, Schedule

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


@dataclass(frozen=True, kw_only=True)
class Placement:
    """The keywords of `load` that say how to run a model. None means the default."""

    dtype: str | torch.dtype | None = None
    device: str | torch.device | None = None
    stages: int | None = None
    replicas: int | None = None
    address: str | None = None
    memory: str | int | None = None

    def device_type(self) -> str:
        if self.device is None:
            return "cuda" if torch.cuda.is_available() else "cpu"
        kind = str(self.device).partition(":")[0]
        if kind not in ("cpu", "cuda"):
            raise ModelError(f"The device is cpu, cuda or cuda:N, not {self.device}.")
        if kind == "cuda" and not torch.cuda.is_available():
            raise ModelError("torch sees no CUDA device here. Use --device cpu.")
        return kind

    def precision(self, checkpoint: Checkpoint) -> torch.dtype:
        """Float32 on a CPU and the checkpoint's own on a GPU, unless one was asked for."""
        default = checkpoint.config.dtype if self.device_type() == "cuda" else None
        name = str(self.dtype or default or "float32").removeprefix("torch.")
        if name not in DTYPES:
            raise ModelError(f"The precision is one of {', '.join(DTYPES)}, not {name}.")
        return DTYPES[name]

    def schedule(self, checkpoint: Checkpoint) -> Schedule:
        device = torch.device(self.device or self.device_type())
        return OneDevice(checkpoint, device, self.precision(checkpoint))
