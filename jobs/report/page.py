"""A report as one HTML page that needs no other file, no network and no script.

Every string given here is shown as text, so prompts and names cannot become markup.
"""

import base64
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from typing import TypeAlias

import jinja2


@dataclass(frozen=True)
class Table:
    """The first `labels` columns hold words, the rest numbers. Rows in `strong` stand out."""

    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    caption: str = ""
    labels: int = 1
    strong: Sequence[int] = ()


@dataclass(frozen=True)
class Picture:
    """`svg` is from `figures.render`. Pictures that follow each other sit side by side."""

    svg: bytes
    title: str
    caption: str = ""

    @property
    def url(self) -> str:
        return "data:image/svg+xml;base64," + base64.b64encode(self.svg).decode()


@dataclass(frozen=True)
class Callout:
    """What the reader must not miss. `warning` marks a result that cannot be relied on."""

    headline: str
    text: str = ""
    warning: bool = False


@dataclass(frozen=True)
class Tiles:
    """Headline metrics, each a label, a value and a line of small print."""

    tiles: Sequence[tuple[str, str, str]]


@dataclass(frozen=True)
class Points:
    """A list, each entry a lead in bold and the text that follows it."""

    points: Sequence[tuple[str, str]]


@dataclass(frozen=True)
class Folded:
    """Blocks that stay hidden until the reader opens them."""

    title: str
    blocks: Sequence["Block"]


Block: TypeAlias = str | Table | Picture | Callout | Tiles | Points | Folded  # str: a paragraph


@dataclass(frozen=True)
class Section:
    title: str
    blocks: Sequence[Block]


def render_page(title: str, subtitle: str, sections: Sequence[Section]) -> str:
    files = resources.files("tailrace.jobs.report")
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["kind"] = lambda block: type(block).__name__
    template = environment.from_string(files.joinpath("page.html").read_text("utf-8"))
    style = files.joinpath("page.css").read_text("utf-8")
    return template.render(title=title, subtitle=subtitle, sections=sections, style=style)
