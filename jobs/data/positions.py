"""Where a column's text stands in a prompt, as positions of its tokens."""

import re
from typing import Any

import numpy as np

from tailrace.engine.prompts import Encoded
from tailrace.jobs.core.errors import excerpt
from tailrace.jobs.data.sheet import RowError, as_text, is_missing


def column_positions(encoded: Encoded, kind: str, column: str, value: Any) -> list[int]:
    """The tokens that overlap a value's text, or if `kind` is "last" the last of them.

    Where the text stands both as a word and inside others, as Niger does beside Nigeria, the word
    is meant.
    """
    if encoded.written is None:
        raise RowError(f"{kind}:{column} finds a text in the prompt, and this one is token ids.")
    if is_missing(value):
        raise RowError(f"its {column!r} is empty, so {kind}:{column} finds nothing.")
    text, written = as_text(value, f"its {column!r}").strip(), encoded.written
    literal = re.escape(text)
    starts: list[int] = []
    patterns = [rf"(?<!\w)(?={literal}(?!\w))"]
    if isinstance(value, str):  # a number may have lost digits, as 1.50 does
        patterns.append(f"(?={literal})")
    for pattern in patterns:
        found = (re.finditer(pattern, written.text[part]) for part in written.parts)
        starts = starts or [
            part.start + match.start()
            for part, matches in zip(written.parts, found, strict=True)
            for match in matches
        ]
    if len(starts) != 1:
        stands = f"stands {len(starts)} times" if starts else "is not"
        raise RowError(
            f"its {column!r}, {excerpt(text)}, {stands} in the prompt. For {kind}:{column} it must "
            "stand there once."
        )
    first, stop = np.array(written.offsets[: len(encoded.ids)], np.int64).reshape(-1, 2).T
    positions = np.flatnonzero((first < starts[0] + len(text)) & (stop > starts[0])).tolist()
    if not positions:
        raise RowError(f"the tokenizer drops its {column!r}, {excerpt(text)}.")
    return list(positions[-1:] if kind == "last" else positions)
