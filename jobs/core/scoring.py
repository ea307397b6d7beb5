"""Moving to engine/scoring.py."""

from tailrace.engine.model import Model
from tailrace.engine.scoring import GroupOutput as Share
from tailrace.engine.scoring import SequenceRequest as Line
from tailrace.engine.scoring import run_groups

__all__ = ["Line", "Share", "on_gpu", "run_groups"]


def on_gpu(model: Model) -> bool:
    """Whether GPUs do the work, here or on a cluster."""
    return model.placement.device_type() == "cuda"
