import pytest

from tailrace.jobs.core import figures
from tailrace.jobs.papers.mechelk.evaluate import report


@pytest.fixture
def undrawn(monkeypatch):
    """Leave out the figures, which take most of a small evaluation's time."""
    monkeypatch.setattr(report, "plots_of", lambda run: ())


@pytest.fixture(scope="module", autouse=True)
def drawn_once():
    """Render each figure only for the page. The tests of plots cover its PNG and PDF."""
    render = figures.render
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(figures, "render", lambda x, kind: render(x, kind) if kind == "svg" else b"")
        yield
