"""Prints docs/reference.md, from docstrings and the options' declarations: `make reference`."""

import inspect
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import tailrace
from tailrace.cli.command import Command, Flag
from tailrace.cli.flags import flag_name, title_of, typable_options
from tailrace.cli.parser import all_commands
from tailrace.cli.reference_classes import introduction, members, public_classes, usage
from tailrace.jobs.core.option_types import describe
from tailrace.jobs.core.settings import Option, options_of

_SHARED_FROM = 3  # a group that this many entries take whole is listed once, at the end
_INTRODUCTION = """\
# Reference

Every function, command, class and option. `help(tailrace.capture)` and `tailrace capture --help`
show the same text. `make reference` writes this page from the docstrings, so make changes there.
The [glossary](glossary.md) defines the terms.

Every command also takes `--json`, which prints one JSON object and nothing else."""


@dataclass(frozen=True)
class _Topic:
    """A public function, a command, or the two together."""

    name: str
    function: Any
    command: Command | None

    @property
    def keywords(self) -> dict[str, Option]:
        return {o.name: o for o in options_of(self.function.settings)} if self.function else {}

    @property
    def typable(self) -> dict[str, Option]:
        return typable_options(self.command) if self.command else {}

    @property
    def options(self) -> list[Option]:
        """A command's own version of a keyword is listed beside that keyword."""
        options = list(dict.fromkeys([*self.keywords.values(), *self.typable.values()]))
        names = [option.name for option in options]
        return sorted(options, key=lambda option: names.index(option.name))

    @property
    def whole_groups(self) -> list[type]:
        """The groups of options that it takes whole, none of them by position."""
        partial = {option.group for option in self.options if not option.keyword_only}
        counts = Counter(option.group for option in self.options)
        return [g for g, n in counts.items() if n == len(_declared(g)) and g not in partial]


def _declared(group: type) -> list[Option]:
    return [option for option in options_of(group) if option.group is group]


def _entries() -> list[_Topic]:
    functions = {name: getattr(tailrace, name) for name in dir(tailrace)}
    for owner in public_classes():
        functions |= {f"{owner.__name__}.{name}": x for name, x in members(owner).items()}
    functions = {name: x for name, x in functions.items() if hasattr(x, "settings")}
    entries = []
    for command in all_commands():
        names = [name for name, x in functions.items() if x.settings in command.settings]
        function = functions.pop(names[0]) if len(names) == 1 else None
        entries.append(_Topic(names[0] if function else command.name, function, command))
    entries += [_Topic(name, function, None) for name, function in functions.items()]
    return sorted(entries, key=lambda entry: entry.name)


def _section(entry: _Topic, shared: list[type]) -> Iterator[str]:
    yield f"### {entry.name}"
    calls = []
    if entry.function:
        leading = [name for name, option in entry.keywords.items() if not option.keyword_only]
        owner = "" if "." in entry.name else "tailrace."
        calls.append(f"`{owner}{entry.name}({', '.join([*leading, '…'])})`")
    if entry.command:
        words = [_positional(entry.command, name) for name in entry.command.positional_names]
        calls.append(f"`{' '.join(['tailrace', entry.command.name, *words])}`")
    yield ", or ".join(calls)
    if entry.function:
        yield inspect.getdoc(entry.function.__wrapped__) or ""
    elif entry.command:
        yield f"{entry.command.summary[0].upper()}{entry.command.summary[1:]}."
    listed = [group for group in entry.whole_groups if group in shared]
    rows = []
    for option in entry.options:
        if option.group not in listed:
            keyword = option.name if option in entry.keywords.values() else None
            flag = flag_name(option) if option in entry.typable.values() else None
            if flag and entry.command and option.name in entry.command.positional_names:
                flag = _positional(entry.command, option.name)
            rows.append(_row(option, keyword, flag))
    if rows:
        yield _table(rows)
    if listed:
        links = [f"[{title_of(g)}](#{_anchor(title_of(g))})" for g in listed]
        yield f"It also takes the options for {'; '.join(links)}."


def _positional(command: Command, name: str) -> str:
    word = str(command.flags.get(name, Flag()).metavar or name.upper())
    return word if command.options[name].required else f"[{word}]"


def _row(option: Option, keyword: str | None, flag: str | None) -> list[str]:
    plain = isinstance(option.default, str | int | float) and option.default is not False
    default = f" Default: `{option.default!r}`." if plain else ""
    names = [f"`{name}`" if name else "" for name in (keyword, flag)]
    return [*names, describe(option.type) or "any value", option.meaning + default]


def _table(rows: list[list[str]]) -> str:
    header = [["Keyword", "Flag", "Value", "Meaning"], ["---"] * 4]
    cells = ([cell.replace("|", r"\|") for cell in row] for row in header + rows)
    return "\n".join(f"| {' | '.join(row)} |" for row in cells)


def _anchor(title: str) -> str:
    return "".join(c for c in title.lower().replace(" ", "-") if c.isalnum() or c in "-_")


def _links(label: str, titles: list[str]) -> str:
    links = (f"[{title.removeprefix('class ')}](#{_anchor(title)})" for title in titles)
    return f"**{label}:** {', '.join(links)}"


def _class_section(kind: type, methods: dict[str, _Topic], shared: list[type]) -> Iterator[str]:
    """`methods` are those whose options are declared as a function's are."""
    yield f"## class {kind.__name__}"
    yield from introduction(kind)
    for name, member in members(kind).items():
        if (title := f"{kind.__name__}.{name}") in methods:
            yield from _section(methods[title], shared)
        else:
            yield f"### {title}"
            yield from usage(title, member)


def page() -> str:
    entries = _entries()
    uses = Counter(group for entry in entries for group in entry.whole_groups)
    shared = [group for group, count in uses.items() if count >= _SHARED_FROM]
    methods = {entry.name: entry for entry in entries if "." in entry.name}
    sections = {e.name: _section(e, shared) for e in entries if e.name not in methods}
    for name in set(dir(tailrace)) - sections.keys():
        if inspect.isfunction(function := getattr(tailrace, name)):  # one with no settings class
            sections[name] = iter([f"### {name}", *usage(f"tailrace.{name}", function)])
    classes = public_classes()
    parts = [
        _INTRODUCTION,
        _links("Functions and commands", sorted(sections)),
        _links("Classes", [f"class {kind.__name__}" for kind in classes]),
        "## Functions and commands",
        *(part for name in sorted(sections) for part in sections[name]),
        *(part for kind in classes for part in _class_section(kind, methods, shared)),
    ]
    parts.append("## Options that several share")
    typable = {option for entry in entries for option in entry.typable.values()}
    for group in shared:
        rows = [_row(o, o.name, flag_name(o) if o in typable else None) for o in _declared(group)]
        parts += [f"### {title_of(group)[0].upper()}{title_of(group)[1:]}", _table(rows)]
    return "\n\n".join(parts)


if __name__ == "__main__":
    print(page())
