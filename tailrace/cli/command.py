"""Declaring a command. Its arguments are the fields of its job's settings."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from tailrace.jobs.core.settings import Option, options_of

Report: TypeAlias = Mapping[str, Any]
Typed: TypeAlias = dict[str, Any]  # only what the user typed, so each default stays in the job


class Shortened(dict[str, Any]):
    """A report that goes whole into JSON, while people are shown less."""

    def __init__(self, facts: Report, for_people: Report) -> None:
        super().__init__(facts)
        self.for_people = for_people


@dataclass(frozen=True, kw_only=True)
class Flag:
    """How an option is typed, where its declaration leaves that open."""

    metavar: str | tuple[str, ...] | None = None
    """What the help calls its value."""
    type: Any = None
    """The type of what is typed, such as `list[str]` for one word or more."""
    parse: Callable[[str], Any] | None = None
    """Turns each word into a value. It raises `argparse.ArgumentTypeError` to refuse one."""
    repeat: bool = False
    """The flag may be given several times, and the job gets a list."""


@dataclass(frozen=True, kw_only=True)
class Command:
    """A command such as `lens` or `sae train`. `run` imports its job, so that help stays quick."""

    name: str
    summary: str
    run: Callable[[Typed], Report]
    settings: Sequence[type]
    """The job's settings, then dataclasses of what only the command takes. A later field of the
    same name replaces an earlier one."""
    positional: Sequence[str] | None = None
    """The options that are typed with no flag. By default those that Python needs by position."""
    omit: Sequence[str] = ()
    """Options that are for Python alone. Those whose type cannot be typed need no mention."""
    flags: Mapping[str, Flag] = field(default_factory=dict)

    @property
    def options(self) -> dict[str, Option]:
        declared = {option.name: option for kind in self.settings for option in options_of(kind)}
        return {name: option for name, option in declared.items() if name not in self.omit}

    @property
    def positional_names(self) -> Sequence[str]:
        if self.positional is not None:
            return self.positional
        return [name for name, o in self.options.items() if o.required and not o.keyword_only]


def take(typed: Typed, settings: type) -> Typed:
    """Remove from `typed` the options of one group, and return them."""
    names = [option.name for option in options_of(settings)]
    return {name: typed.pop(name) for name in names if name in typed}
