import pytest

from tests.evaluate.conftest import undrawn  # noqa: F401


@pytest.fixture(autouse=True)
def without_figures(undrawn):  # noqa: F811
    """No test here looks at an evaluation's figures, which would take most of its time."""
