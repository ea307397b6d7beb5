"""A page in a real browser."""

import shutil
from contextlib import contextmanager, nullcontext
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

HOSTILE = "<script>alert(1)</script><img src=x onerror=alert(2)>\"'{{ 7*7 }} $\\frac$ 日本"
QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]


@contextmanager
def chromium():
    """A browser that can reach no host."""
    if not (program := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=QUIET)
        yield browser
        browser.close()


@contextmanager
def opened(path, browser=None, *, scripts=0):
    """The page. On leaving, it must have drawn its pictures, fetched nothing, and fit.

    It may have only its own `scripts`, and those may not have failed.
    """
    url = Path(path).as_uri()
    with nullcontext(browser) if browser else chromium() as browser, browser.new_page() as page:
        requests, events = [], []
        page.set_default_timeout(10_000)
        page.on("request", lambda request: requests.append(request.url))
        page.on("dialog", lambda dialog: events.append(dialog.message) or dialog.dismiss())
        page.on("console", lambda message: events.append(message.text))
        page.on("pageerror", lambda error: events.append(error.stack))
        page.goto(url)
        assert not events
        yield page
        assert page.locator("script, svg").count() == scripts
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        for width in (1280, 360):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") == width
    assert [each for each in requests if not each.startswith("data:")] == [url] and not events
