import pytest

import tailrace
from tests.browser import chromium
from tests.sae.test_sites import random_sae
from tests.view.reading import ITEMS, Z


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture(scope="session")
def model(checkpoint):
    return tailrace.load(checkpoint(), device="cpu")


@pytest.fixture(scope="module")
def store(model, tmp_path_factory):
    """One for each module, since a page shows the results that tests have stored."""
    folder = tmp_path_factory.mktemp("viewed")
    return tailrace.capture(model, ITEMS, folder, sites=[Z, 2, 4], tokens="all")


@pytest.fixture(scope="module")
def probe(store):
    return tailrace.probe(store, layers=2, pca=8, device="cpu").probe()


@pytest.fixture(scope="session")
def sae():
    return random_sae(48, layer=2, k=5)
