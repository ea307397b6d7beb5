import functools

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
def pair(checkpoint):
    """`pair(family)` is our model, and stock transformers with the same weights."""

    @functools.cache
    def load(family="llama", device="cpu", executor=None):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(models, "FAMILIES", _MORE_FAMILIES | models.FAMILIES)
            folder = checkpoint(family)
        return tailrace.load(folder, device=device, executor=executor), load_eager(folder)

    return load
