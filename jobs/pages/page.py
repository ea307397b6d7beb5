"""A page that is one file: its style, its script and its data.

The data is JSON that the script shows only as text, so prompts and names cannot become markup. The
page's own policy lets it run no other script and make no request.
"""

import base64
import hashlib
import html
import json
from collections.abc import Mapping
from functools import cache
from importlib import resources
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import jinja2

MARK = '<meta name="generator" content="Tailrace view">'  # by which a page of ours is known
_INTEGERS = ("uint8", "int8", "uint16", "int16", "int32")


def render_view(name: str, title: str, data: Mapping[str, Any], scripts: list[str]) -> str:
    """The page whose body is the file `name`.html. NumPy arrays in `data` reach it typed."""
    script = "\n".join(_read(f"{each}.js") for each in ["common", *scripts])
    text = json.dumps(data, default=_packed, separators=(",", ":"), allow_nan=False)
    return render_template(
        "frame.html",
        mark=MARK,
        title="".join(c if c.isprintable() else " " for c in title),
        style=_read("common.css") + _read(f"{name}.css"),
        body=_read(f"{name}.html"),
        data=text.replace("<", r"\u003c"),  # or a text could end the element that holds it
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def in_notebook(page: str, height: int) -> str:
    """A page as a notebook's output. The frame keeps it and the notebook apart."""
    style = f"width:100%;height:{height}px;border:1px solid #dde2e7;border-radius:6px"
    frame = f'title="Tailrace" sandbox="allow-scripts" style="{style}"'
    return f'<div><iframe {frame} srcdoc="{html.escape(page)}"></iframe></div>'


def render_template(name: str, **values: Any) -> str:
    """One of this package's templates, with every value escaped."""
    return _environment().get_template(name).render(**values)


@cache
def _environment() -> "jinja2.Environment":
    import jinja2  # which loading a model does without

    return jinja2.Environment(
        loader=jinja2.FunctionLoader(_read),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )


def _read(name: str) -> str:
    return resources.files("tailrace.jobs.pages").joinpath(name).read_text("utf-8")


def _packed(value: np.ndarray | np.generic) -> Any:
    """An array as the bytes of a typed array: floats in 32 bits, and integers in the fewest."""
    if isinstance(value, np.generic):
        return value.item()
    kind = "float32"
    if value.dtype.kind != "f":
        least, most = int(value.min(initial=0)), int(value.max(initial=0))
        fitting = (x for x in _INTEGERS if np.iinfo(x).min <= least and most <= np.iinfo(x).max)
        kind = next(fitting, "float64")
    packed = value.astype(np.dtype(kind).newbyteorder("<")).tobytes()
    return {"typed": kind.capitalize(), "bytes": base64.b64encode(packed).decode()}
