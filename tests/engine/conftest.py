import functools

import pytest

import tailrace
from tailrace.engine.models.twin import twin_config, twin_model
from tests.models import FAMILIES, load_eager, make_tokenizer


@pytest.fixture(scope="session")
def pair(checkpoint, tmp_path_factory):
    """`pair(family, executor)` is our model of any type, and the same on eager transformers."""

    @functools.cache
    def folder(family):
        if family in FAMILIES:
            return checkpoint(family)
        made = tmp_path_factory.mktemp(family)
        twin_model(twin_config(family)).save_pretrained(made)
        make_tokenizer().save_pretrained(made)
        return made

    @functools.cache
    def make(family="llama", executor=None, device="cpu"):
        model = tailrace.load(folder(family), executor=executor, device=device)
        return model, load_eager(folder(family))

    return make
