"""The README and the manual, as examples and links."""

import functools
import re
import shlex
from dataclasses import dataclass
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
NOT_CODE = {"csv", "json", "text", "yaml"}
# Why an example is only parsed. A page can also say `<!-- not run: why -->` above a block.
NOT_RUN = {
    r"^make ": "it installs, or runs the tests themselves",
    r"^(\S*pip |python3? -m (pip|venv) )": "it installs; see test_install.py",
    r"^python3? -m benchmarks|^tailrace bench ": "it is a benchmark",
    r"s3://|gs://|az://|https://|hf://|--address|address=": "it needs a bucket or a cluster",
    r"backend[ =]\W?vllm": "it needs vLLM",
}


@dataclass(frozen=True)
class Example:
    """A Python block, one command of a shell block, or a call in a table's column "Tailrace"."""

    page: Path
    line: int
    language: str
    text: str
    marked: str | None

    def __str__(self):
        return f"{self.page.name}:{self.line}"

    @property
    def words(self):
        return shlex.split(self.text, comments=True)

    @property
    def why_not_run(self):
        reasons = (why for pattern, why in NOT_RUN.items() if re.search(pattern, self.text))
        return self.marked or next(reasons, None)


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text("utf-8"))


def examples(page):
    found, marked = [], None
    for token in tokens(page):
        if token.type in ("fence", "code_block") and token.info not in NOT_CODE:
            assert token.info in ("python", "sh", ""), f"{page.name} has a block of {token.info}"
            first = token.map[0] + 1 + (token.type == "fence")
            if token.info == "python":
                found.append(Example(page, first, "python", token.content, marked))
            else:
                for match in re.finditer(r"(?m)^ *([^#\s](?:.*\\\n)*.*)", token.content):
                    line = first + token.content.count("\n", 0, match.start())
                    found.append(Example(page, line, "sh", match[1].replace("\\\n", ""), marked))
        marker = re.fullmatch(r"<!-- not run: (.+?) -->\s*", token.content, re.DOTALL)
        marked = marker and marker[1]
    return sorted([*found, *calls_in_tables(page)], key=lambda example: example.line)


def calls_in_tables(page):
    """The cells that are all code, in a last column whose heading is "Tailrace"."""
    ours = False
    for line, text in enumerate(page.read_text("utf-8").splitlines(), 1):
        ours = text.startswith("|") and (ours or text.endswith("| Tailrace |"))
        if ours and (cell := re.search(r"\| `([^`]+)` \|$", text)):
            yield Example(page, line, "python", cell[1], None)


def links(page):
    for token in tokens(page):
        if token.type == "html_block":
            yield from re.findall(r'(?:href|src)="(.*?)"', token.content)
        for child in token.children or ():
            if target := child.attrGet("href") or child.attrGet("src"):
                yield target


@functools.cache
def anchors(page):
    """The names that GitHub gives to a page's headings."""
    found = tokens(page)
    titles = (found[i + 1].content for i, token in enumerate(found) if token.type == "heading_open")
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}
