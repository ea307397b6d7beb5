import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

from tailrace.jobs.study.report import write_report
from tests.study.made_up import made_up

HOSTILE = "<script>alert(1)</script><img src=x onerror=alert(2)>\"'{{ 7*7 }} $\\frac$ 日本"
QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_hostile_text_stays_text_and_the_page_fits_a_phone(tmp_path):
    pair = made_up(200, prompt=["x" * 300 + HOSTILE] * 200, choices=[[HOSTILE] * 4] * 200)
    names = {
        "base": "_$\\x$ <img src=x onerror=alert(3)>--><svg>\x07",
        "tuned": HOSTILE + "y" * 200,
    }
    sources = {role: replace(source, name=names[role]) for role, source in pair.sources.items()}
    pair = replace(pair, sources=sources, data=HOSTILE, notes=[HOSTILE])
    url = Path(write_report([pair], tmp_path, overwrite=False).path).as_uri()

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
        page, requests, events = browser.new_page(), [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("dialog", lambda dialog: events.append(dialog.message) or dialog.dismiss())
        page.on("console", lambda message: events.append(message.text))
        page.goto(url)
        page.get_by_text("The first 10 of the unlocked items").click()
        assert page.get_by_role("cell", name=HOSTILE, exact=True).count() == 20
        assert HOSTILE + "y" * 200 in page.inner_text("main")
        assert page.locator("script, svg").count() == 0
        drawn = page.evaluate("[...document.images].map(image => image.naturalWidth > 0)")
        assert drawn == [True] * 6
        for width in (1280, 360):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") == width
        browser.close()
    assert [each for each in requests if not each.startswith("data:")] == [url] and not events
