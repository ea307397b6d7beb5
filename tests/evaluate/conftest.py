import pytest

from tailrace.jobs.core import figures


@pytest.fixture(scope="module", autouse=True)
def drawn_once():
    """Render each figure only for the page. The tests of plots cover its PNG and PDF."""
    render = figures.render
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(figures, "render", lambda x, kind: render(x, kind) if kind == "svg" else b"")
        yield
