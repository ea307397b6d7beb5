"""What the pretend device was asked to do, by source line. It can be imported without one."""

import inspect
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

Kind: TypeAlias = Literal["launch", "replay", "recording", "wait", "pinned copy", "pageable copy"]
COMPUTE_STREAM = 0  # each device's default stream


class Action(NamedTuple):
    kind: Kind
    what: str  # the operation, the reason for a wait, or a copy's direction
    device: int
    stream: int
    line: str  # the innermost line of Tailrace that led to it


@dataclass
class Counts:
    """A launch is one outside any graph. A wait for an event has the stream that recorded it."""

    actions: Counter[Action] = field(default_factory=Counter)

    def of(self, kind: Kind | None = None, **match: object) -> "Counts":
        """Only the actions of this kind, and whose other fields match, such as `stream=0`."""
        match |= {"kind": kind} if kind else {}
        kept = {a: n for a, n in self.actions.items() if match.items() <= a._asdict().items()}
        return Counts(Counter(kept))

    def __len__(self) -> int:
        return self.actions.total()

    def __repr__(self) -> str:
        return "".join(
            f"\n{n:5} × {a.kind} ({a.what}) on cuda:{a.device}, stream {a.stream}, at {a.line}"
            for a, n in self.actions.most_common(40)
        )


_open: list[Counts] = []


@contextmanager
def counting() -> Iterator[Counts]:
    """Count what every thread does inside: `assert len(counts.of("wait")) <= 4, counts`."""
    _open.append(counts := Counts())
    try:
        yield counts
    finally:
        _open[:] = [other for other in _open if other is not counts]


def note(kind: Kind, what: str, device: int, stream: int) -> None:
    for counts in _open:
        counts.actions[Action(kind, what, device, stream, source_line())] += 1


def source_line() -> str:
    frame = inspect.currentframe()
    while frame:
        if (module := frame.f_globals.get("__name__") or "").startswith("tailrace."):
            return f"{module.removeprefix('tailrace.')}:{frame.f_lineno}"
        frame = frame.f_back
    return "a line outside Tailrace"
