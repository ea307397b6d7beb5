import numpy as np
import pytest
import torch

import tailrace
from tests.capture.questions import questions


@pytest.mark.gpu
def test_the_gpu_gives_the_cpus_scores(checkpoint, tmp_path, monkeypatch):
    store = tailrace.capture(checkpoint(), questions(24), tmp_path / "store", device="cpu")
    scores = [tailrace.lens(store).details["scores"]]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    scores.append(tailrace.lens(store, out=tmp_path / "cpu").details["scores"])
    np.testing.assert_allclose(*(np.concatenate(s.to_pylist()) for s in scores), atol=1e-4)
