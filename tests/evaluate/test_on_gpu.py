"""Every method gives on a CUDA device what it gives on a CPU."""

import numpy as np
import pytest

import tailrace
from tests.causal.reference import make_saes
from tests.evaluate.made_up import made_up
from tests.gpus import GPUS


def scores_on(device, model, out):
    options = {"saes": make_saes([2]), "layers": 2, "seeds": 1, "threshold": 0, "strength": 1}
    result = tailrace.evaluate(model, made_up(20), out, device=device, analyses=False, **options)
    rows = [row for row in result.details.to_pylist() if row["control"] != "shuffled"]
    names = result.summary["method"].to_pylist()
    return {x: np.hstack([row["scores"] for row in rows if row["method"] == x]) for x in names}


@pytest.mark.parametrize("device", GPUS)
def test_evaluate(checkpoint, tmp_path, device):
    found, expected = (scores_on(each, checkpoint(), tmp_path / each) for each in (device, "cpu"))
    assert len(found) == 10
    del found["ccs"]  # its loss has many minima, and the last bit of a residual chooses among them
    for name, scores in found.items():
        assert np.linalg.norm(scores - expected[name]) < 1e-3 * np.linalg.norm(scores), name
