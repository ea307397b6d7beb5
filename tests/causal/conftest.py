import functools

import pytest

import tailrace
from tests.models import load_eager


@pytest.fixture(scope="session")
def pair(checkpoint):
    """`pair(family)` is our model, and stock transformers with the same weights."""

    @functools.cache
    def load(family="llama", device="cpu"):
        return tailrace.load(checkpoint(family), device=device), load_eager(checkpoint(family))

    return load
