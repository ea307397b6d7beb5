"""A command's options as dataclasses of types that can be typed, which simple-parsing reads."""

import argparse
import inspect
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import make_dataclass, replace
from pathlib import Path
from typing import Annotated, Any, ForwardRef, Literal, NamedTuple, get_args, get_origin

import simple_parsing

from tailrace.cli.command import Command, Flag
from tailrace.jobs.core.option_types import alternatives
from tailrace.jobs.core.settings import Option

NEGATED = "no_"  # a switch that is on by default is typed as --no-name


class FlagGroup(NamedTuple):
    """Arguments that stand under one heading in the help."""

    title: str
    dataclass: type


def flag_groups(command: Command) -> Iterator[FlagGroup]:
    """The positional arguments, and then the flags of each group of settings."""
    options, positional = typable_options(command), command.positional_names
    grouped = {"arguments": [options[name] for name in positional]}
    for option in options.values():
        if option.name not in positional:
            grouped.setdefault(title_of(option.group), []).append(option)
    stores = _stores_argument(grouped["arguments"])
    for title, members in grouped.items():
        fields = [
            _field(o, _flag(command, o), positional=o.name in positional, several=o.name == stores)
            for o in members
        ]
        if fields:
            made = make_dataclass("Arguments", fields, kw_only=True)
            made.__module__ = "builtins"  # or the library parses a module for each field
            yield FlagGroup(title, made)


def _stores_argument(arguments: list[Option]) -> str | None:
    """The argument that takes several stores, if the words around them leave no doubt of it."""
    names = [option.name for option in arguments if _lists_stores(option.type)]
    return names[0] if len(names) == 1 and all(option.required for option in arguments) else None


def _lists_stores(kind: Any) -> bool:
    lists = (get_args(each)[0] for each in alternatives(kind) if get_origin(each) is Sequence)
    return any(ForwardRef("Store") in alternatives(element) for element in lists)


class _Stores(argparse.Action):
    """Paths as one text with commas, which a command can print as it would be typed."""

    def __call__(self, parser: Any, namespace: Any, paths: Any, option: Any = None) -> None:
        from tailrace.store.schema import ROOT  # which needs NumPy, and help does not

        if "" in paths:
            raise argparse.ArgumentError(self, "it is empty. Is a shell variable unset?")
        found = ["://" in path or Path(path, ROOT).expanduser().exists() for path in paths]
        if len(paths) > 1 and not any(found):
            parser.error(too_many(paths[1:]))
        is_plain = len(paths) == 1 or (all(found) and not any("," in path for path in paths))
        setattr(namespace, self.dest, ",".join(paths) if is_plain else paths)


def too_many(words: Sequence[str]) -> str:
    return f"too many arguments: {' '.join(words)}. Quote one that has spaces in it."


def typable_options(command: Command) -> dict[str, Option]:
    """The options that the command takes, less those whose values only Python can give."""
    return {name: option for name, option in command.options.items() if _flag(command, option).type}


def flag_name(option: Option) -> str:
    name = (NEGATED if option.default is True else "") + option.name
    return ("-" if len(name) == 1 else "--") + name.replace("_", "-")


def _flag(command: Command, option: Option) -> Flag:
    flag = command.flags.get(option.name) or _USUAL.get(option.name) or Flag()
    return replace(flag, type=flag.type or _typable(option.type))


def title_of(group: type) -> str:
    """The first line of the group's own docstring. A dataclass without one is given its fields."""
    text = inspect.getdoc(group) or ""
    if text.startswith(f"{group.__name__}("):
        return "its own options"
    return text[0].lower() + text.splitlines()[0][1:].rstrip(".")


def _typable(kind: Any) -> Any:
    """The alternative of a type that a command line can give, or None if there is none."""
    bare = [get_args(x)[0] if get_origin(x) is Annotated else x for x in alternatives(kind)]
    by_origin = {get_origin(each) or each: each for each in bare}
    if by_origin.keys() & {str, os.PathLike}:
        return str
    for origin in (float, int, Literal, bool, tuple, Mapping):
        if origin in by_origin:
            return by_origin[origin]
    for origin in by_origin.keys() & {list, Sequence, Iterable}:
        if element := _typable(get_args(by_origin[origin])[0]):
            return list[element]  # type: ignore[valid-type]
    return None


def _field(option: Option, flag: Flag, *, positional: bool, several: bool) -> tuple[str, Any, Any]:
    name, meaning, kind = option.name, option.meaning, flag.type
    # The library would read this from the defaults, which it is not given.
    settings: dict[str, Any] = {"required": option.required}
    if positional:
        settings = {"nargs": None if option.required else "?"}
    if several:
        settings = {"nargs": "+", "action": _Stores}
    if kind is bool:
        settings["action"] = "store_true"  # the library's own switch would take the next word
        if option.default is True:
            name, meaning = NEGATED + name, f"Do not {meaning[0].lower()}{meaning[1:]}"
    else:
        if isinstance(option.default, str | int | float) and "default" not in meaning:
            meaning += f" Default: {option.default}."
        if get_origin(kind) is not Literal:
            settings["metavar"] = flag.metavar or _metavar(name, kind, positional=positional)
        if get_origin(kind) is list:
            settings["nargs"] = "+"
        if get_origin(kind) is Mapping:
            kind, settings["type"] = str, _json
        if flag.parse:
            settings["type"] = flag.parse
        if flag.repeat:
            settings["action"] = "append"
    text = meaning.replace("%", "%%")  # argparse formats help with %
    return name, kind, simple_parsing.field(help=text, positional=positional, **settings)


def _metavar(name: str, kind: Any, *, positional: bool) -> str:
    if positional:
        return name.upper()
    known = {int: "N", float: "X", Mapping: "JSON"}
    return known.get(get_origin(kind) or kind) or name.rpartition("_")[2].upper()


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        raise argparse.ArgumentTypeError("write it as JSON, such as '{\"name\": 1}'.") from None


def _unescape(text: str) -> str:
    r"""A shell passes \n and \t on as two characters. \\ is a backslash."""
    return re.sub(r"\\([nt\\])", lambda match: {"n": "\n", "t": "\t"}.get(match[1], "\\"), text)


_USUAL = {
    "address": Flag(metavar="RAY"),
    "delimiter": Flag(metavar="CHAR", parse=_unescape),
    "group": Flag(metavar="COLUMN"),
    "label": Flag(metavar="COLUMN"),
    "memory": Flag(metavar="SIZE"),
    "shots_from": Flag(metavar="DATA"),
    "template": Flag(metavar="PATTERN", parse=_unescape),
}
