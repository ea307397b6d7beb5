"""The whole study on a CUDA device, against the same on the CPU."""

import numpy as np
import pytest

import tailrace
from tests.capture.questions import questions
from tests.gpus import GPUS

pytestmark = pytest.mark.usefixtures("undrawn")


def run(checkpoint, out, **options):
    text = [item["question"] for item in questions(30, seed=1)]
    models = checkpoint(), checkpoint(seed=1)
    return tailrace.study(*models, questions(24), out, layers="2", tuned_lens=text, **options)


@pytest.mark.parametrize("device", GPUS)
def test_the_study_picks_as_on_the_cpu(checkpoint, tmp_path, device):
    on_cpu, on_gpu = (run(checkpoint, tmp_path / d, device=d).details for d in ("cpu", device))
    for name in (name for name in on_cpu.column_names if "_of_" in name):
        ours, theirs = (np.concatenate(table[name].to_pylist()) for table in (on_gpu, on_cpu))
        assert np.isclose(ours, theirs, atol=1e-4).mean() >= 0.97, name  # a near-tie may differ


@pytest.mark.gpu(count=2)
@pytest.mark.pretend
def test_the_study_keeps_to_its_device(checkpoint, tmp_path):
    from tests.pretend_gpu.counts import counting

    with counting() as counts:
        run(checkpoint, tmp_path, device="cuda:1")
    assert counts.of(device=1) and not counts.of(device=0), counts
