"""The command line's grammar, its help, and what it says to a slip of the keys."""

import argparse
import importlib
import re
import sys
import textwrap
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, NoReturn

import simple_parsing
from simple_parsing.wrappers import DataclassWrapper

from tailrace import __version__
from tailrace.cli.command import Command, Report, Typed
from tailrace.cli.flags import NEGATED, flag_groups, too_many
from tailrace.cli.output import printable
from tailrace.jobs.core.settings import nearest

# The headings of the help, each with the modules whose `COMMANDS` stand under it.
HEADINGS = {
    "stores": ("capture", "generate", "plan", "stores"),
    "readouts": ("readouts", "view"),
    "circuits": ("circuit",),
    "base against tuned": ("study",),
    "autoencoders and elicitation": ("sae", "causal", "evaluate", "quirky"),
    "this machine": ("doctor", "bench"),
}
# The first words of the commands that have two.
_FAMILIES = {
    "sae": "train sparse autoencoders, and store and inspect their features",
    "bench": "time Tailrace on this machine",
}
_START = """\
`tailrace COMMAND --help` gives a command's options. To begin:
  tailrace capture HuggingFaceTB/SmolLM2-135M facts runs/base --layers even:10
  tailrace lens runs/base"""


class ParsedCommand(NamedTuple):
    run: Callable[[Typed], Report]
    typed: Typed
    as_json: bool


def parse(argv: Sequence[str]) -> ParsedCommand:
    """What a command line asks for. Help, or a slip, ends in `SystemExit`."""
    parsed = vars(make_parser().parse_args(argv))
    run, as_json = parsed.pop("run"), parsed.pop("json", False)
    typed = {}
    for group in parsed.values():
        for name, value in group.items():
            typed[name.removeprefix(NEGATED)] = False if name.startswith(NEGATED) else value
    return ParsedCommand(run, typed, as_json)


def all_commands() -> list[Command]:
    return [command for heading in HEADINGS for command in _commands_under(heading)]


def _commands_under(heading: str) -> list[Command]:
    modules = [importlib.import_module(f"tailrace.cli.{name}") for name in HEADINGS[heading]]
    return [command for module in modules for command in module.COMMANDS]


def make_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="tailrace",
        usage="%(prog)s COMMAND ... [options]",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        epilog=_START,
    )
    parser.add_argument("--version", action="version", version=f"tailrace {__version__}")
    top = parser.add_subparsers(required=True, metavar="COMMAND", help=argparse.SUPPRESS)
    families = {"": top}
    for family, text in _FAMILIES.items():
        above = top.add_parser(family, description=text)
        families[family] = above.add_subparsers(required=True, metavar="COMMAND")
    lines = ["Capture a language model's residuals once, then study them from the store."]
    for heading in HEADINGS:
        summaries = {}
        for command in _commands_under(heading):
            family, _, word = command.name.rpartition(" ")
            families[family].add_parser(word, help=command.summary, command=command)
            summaries[family or word] = _FAMILIES.get(family, command.summary)
        lines.append(f"\n{heading}:")
        for name, summary in summaries.items():
            lines.append(textwrap.fill(f"  {name:<13}{summary}", 79, subsequent_indent=" " * 15))
    parser.description = "\n".join(lines)
    return parser


class _Formatter(argparse.HelpFormatter):
    def __init__(self, prog: str) -> None:
        super().__init__(prog, max_help_position=28)

    def add_usage(
        self, usage: str | None, actions: Iterable[argparse.Action], groups: Any, prefix: Any = None
    ) -> None:
        """Only what must be typed: thirty options would bury it."""
        needed = [action for action in actions if action.required or not action.option_strings]
        rest = argparse.Action([], "options", nargs="?")
        super().add_usage(usage, [*needed, rest], (), prefix)


class _Titled(DataclassWrapper[Any]):
    """A group of flags under our own heading, not its dataclass's name."""

    title: str = ""
    description: Any = None


class _Parser(simple_parsing.ArgumentParser):
    def __init__(self, command: Command | None = None, **options: Any) -> None:
        usual: dict[str, Any] = {"formatter_class": _Formatter, "allow_abbrev": False}
        dashes = simple_parsing.DashVariant.DASH
        super().__init__(add_option_string_dash_variants=dashes, **usual | options)
        # argparse takes only a lone negative number for a value, and -2,-1 for an option.
        self._negative_number_matcher = re.compile(r"-\.?\d")
        self.command = command
        if command:
            self.description = command.summary
            self.add_argument("--json", action="store_true", help="Print one JSON object.")
            self.set_defaults(run=command.run)

    def _add_flags(self, command: Command) -> None:
        for index, group in enumerate(flag_groups(command)):
            added: Any = self.add_arguments(
                group.dataclass,
                dest=f"group{index}",
                default=argparse.SUPPRESS,  # which gives a dict of what was typed
                dataclass_wrapper_class=_Titled,
            )
            added.title = group.title

    def add_subparsers(self, **options: Any) -> Any:
        return super().add_subparsers(prog=self.prog, **options)  # or it is the whole usage line

    def parse_known_args(self, args: Any = None, namespace: Any = None, *_: Any) -> Any:
        """What is left over is refused by the command itself, which knows its options."""
        known = self._option_string_actions
        if self.command:  # only the command that is run has its options read
            self._add_flags(self.command)
        elif not args:
            self.print_help(sys.stderr)
            self.exit(2)
        elif (first := args[0].partition("=")[0]).startswith("-") and first not in known:
            self.error(f"there is no option {first} here. A command's options come after it.")
        parsed, extra = super().parse_known_args(args, namespace)
        for word in extra:
            if word.startswith("-"):
                option = word.partition("=")[0]
                self.error(f"there is no option {option}.{_suggestion(option, known)}")
        if extra:
            self.error(too_many(extra))
        return parsed, extra

    def _check_value(self, action: argparse.Action, value: Any) -> None:
        if action.nargs == argparse.PARSER and action.choices and value not in action.choices:
            self.error(f"there is no command {value!r}.{_suggestion(value, action.choices)}")
        if value == "" and action.nargs is None:  # `--adapter "$UNSET"` must not mean no adapter
            raise argparse.ArgumentError(action, "it is empty. Is a shell variable unset?")
        super()._check_value(action, value)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {printable(message)}\nSee `{self.prog} --help`.\n")


def _suggestion(word: str, known: Iterable[str]) -> str:
    bare = {name.lstrip("-"): name for name in known}  # the dashes would make all options alike
    found = nearest(word.lstrip("-").lower(), bare)
    return f" Did you mean {bare[found]}?" if found else ""
