import csv
from dataclasses import replace

from tailrace.jobs.papers.unlocked.report import write_report
from tests.browser import HOSTILE, opened
from tests.study.made_up import made_up


def test_hostile_text_stays_text_and_the_page_fits_a_phone(tmp_path):
    pair = made_up(200, prompt=["x" * 300 + HOSTILE] * 200, choices=[[HOSTILE] * 4] * 200)
    names = {
        "base": "_$\\x$ <img src=x onerror=alert(3)>--><svg>\x07\uffff\udc80",
        "tuned": HOSTILE + "y" * 200,
    }
    sources = {role: replace(source, name=names[role]) for role, source in pair.sources.items()}
    pair = replace(pair, sources=sources, data="=1+1" + HOSTILE, notes=[HOSTILE])
    with opened(write_report([pair], tmp_path, overwrite=False).path) as page:
        page.get_by_text("The first 10 of the unlocked items").click()
        assert page.get_by_role("cell", name=HOSTILE, exact=True).count() == 20
        assert HOSTILE + "y" * 200 in page.inner_text("main")
        assert page.locator("img").count() == 6
    # A spreadsheet runs a cell that begins with one of these, unless it is a number.
    with (tmp_path / "numbers.csv").open() as file:
        cells = {cell for row in csv.reader(file) for cell in row}
    assert all(float(cell) <= 0 for cell in cells if cell.startswith(tuple("=+-@\t\r")))
