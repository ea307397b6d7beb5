import functools
from unittest import mock

import pytest

import tailrace
from tests import models
from tests.models import load_eager

_SMALL = {"hidden_size": 48, "intermediate_size": 40, "num_hidden_layers": 3}
_SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2}
# Experts; and norms only after the parts, one of which spans all the queries.
_MORE_FAMILIES = {
    "mixtral": _SMALL | {"num_local_experts": 3},
    "olmo2": _SMALL | {"num_key_value_heads": 4},
}


@pytest.fixture(scope="session")
def pair(checkpoint, tmp_path_factory):
    """`pair(family)` is our model, and stock transformers with the same weights."""

    @functools.cache
    def save(family):
        """Not through `checkpoint`, whose models of these names other tests share."""
        with mock.patch.dict(models.FAMILIES, _MORE_FAMILIES):
            return models.save_model(tmp_path_factory.mktemp(family), family)

    @functools.cache
    def load(family="llama", device="cpu", executor=None):
        folder = save(family) if family in _MORE_FAMILIES else checkpoint(family)
        return tailrace.load(folder, device=device, executor=executor), load_eager(folder)

    return load
