"""An adapter that is trained on a CUDA device answers as one that is trained on a CPU."""

import numpy as np
import pytest

import tailrace
from tests.gpus import GPUS

DATA = [{"question": f"e{n}", "choices": ["A", "B"], "answer": n % 2} for n in range(60)]


@pytest.mark.parametrize("device", GPUS)
@pytest.mark.parametrize(
    "recipe",
    [{"data": DATA}, {"data": DATA, "recipe": "transcript", "turns": 3}],
    ids=["personas", "transcript"],
)
def test_quirky(checkpoint, tmp_path, device, recipe):
    options = {"steps": 2, "batch": 2, "rank": 2, "stop_at": 1, "lr": 0.01, **recipe}
    found, expected = (
        tailrace.quirky(checkpoint(), tmp_path / each, device=each, **options).details["scores"]
        for each in (device, "cpu")
    )
    np.testing.assert_allclose(found.to_pylist(), expected.to_pylist(), rtol=1e-3)
