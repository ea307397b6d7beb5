import pytest

from tailrace.jobs.core import figures


@pytest.fixture
def undrawn(monkeypatch):
    """Drawing is most of a small study's time."""
    monkeypatch.setattr(figures, "render", lambda *_: b"")
