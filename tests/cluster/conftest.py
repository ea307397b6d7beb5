import pytest

import tailrace
from tests.cluster.checks import CAPTURE, DATA


@pytest.fixture(scope="module")
def small_shards():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tailrace.jobs.capture.shards.MAX_SHARD_ROWS", 128)
        yield


@pytest.fixture(scope="module")
def one_device(checkpoint):
    return tailrace.load(checkpoint(), device="cpu")


@pytest.fixture(scope="module")
def expected(one_device, small_shards, tmp_path_factory):
    """The store that one process captures."""
    store = tailrace.capture(one_device, DATA, tmp_path_factory.mktemp("one") / "store", **CAPTURE)
    assert store.n_shards > 16
    return store
