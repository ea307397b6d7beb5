import functools

import pytest

from tests.plain.making import save_twin


@pytest.fixture(scope="session")
def twin(tmp_path_factory):
    """`twin(model_type)` is the folder of a tiny random model."""
    return functools.cache(lambda kind: save_twin(tmp_path_factory.mktemp(kind), kind))
