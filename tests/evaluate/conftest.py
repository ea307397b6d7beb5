import pytest

from tailrace.jobs.papers.mechelk.evaluate import report


@pytest.fixture
def undrawn(monkeypatch):
    """Leave out the figures, which take most of a small evaluation's time."""
    monkeypatch.setattr(report, "plots_of", lambda run: ())
