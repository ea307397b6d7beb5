"""Which CUDA devices a test needs, real or pretend."""

import pytest

# Every job runs alone on one device, and on the second of two.
GPUS = [pytest.param(name, marks=pytest.mark.gpu) for name in ("cuda", "cuda:1")]


def gpus_needed(item: pytest.Item) -> int:
    """Two for a test with `cuda:1` among its parameters, or marked `gpu(count=2)`."""
    counts = [marker.kwargs.get("count", 1) for marker in item.iter_markers("gpu")]
    return max([*counts, 2 if "cuda:1" in item.name else 1])
