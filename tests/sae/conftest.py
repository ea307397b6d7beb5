import os

import numpy as np
import pytest

import tailrace

os.environ |= {"WANDB_MODE": "disabled", "SPARSIFY_DISABLE_TRITON": "1"}


@pytest.fixture(scope="session")
def documents():
    rng = np.random.default_rng(0)
    words = ["".join(rng.choice(list("abcdefghijk"), 3)) for _ in range(30)]
    return [" ".join(rng.choice(words, rng.integers(4, 14))) for _ in range(120)]


@pytest.fixture(scope="session")
def model(checkpoint):
    return tailrace.load(checkpoint(), device="cpu")


@pytest.fixture(scope="module")
def every_token(model, documents, tmp_path_factory):
    path = tmp_path_factory.mktemp("tokens") / "store"
    return tailrace.capture(model, documents, path, layers=[1, 3], tokens="all")
