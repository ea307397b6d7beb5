"""Options, each declared once: as a field of a frozen dataclass, with a docstring under it.

From that declaration come the check of its value, the public function's signature and docstring,
the command's flag and the reference page. A module of settings imports neither torch nor NumPy, so
that `tailrace --help` stays quick: it names their classes in quotes, as in `Union[str, "Tensor"]`.
"""

import ast
import difflib
import functools
import inspect
import sys
import textwrap
from collections.abc import Callable, Iterable
from dataclasses import MISSING, dataclass, field, fields
from itertools import pairwise
from typing import Any, Concatenate, ParamSpec, TypeVar

from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.option_types import WrongType, convert, describe

P = ParamSpec("P")
R = TypeVar("R")
S = TypeVar("S")
T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Checks each field against its type. A subclass adds checks that span fields.

    Groups of options combine by inheritance, so each `__post_init__` first calls the one above it.
    """

    def __post_init__(self) -> None:
        for option in options_of(type(self)):
            if (value := getattr(self, option.name)) is option.default:
                continue
            try:
                self.settle(option.name, convert(value, option.type))
            except WrongType:
                # The engine's groups stand below this module, and name an error of their own.
                error = InputError if issubclass(option.group, Settings) else option.group.error
                shown = textwrap.shorten(repr(value), 60, placeholder=" …")
                raise error(f"{option.name} is {shown}; use {describe(option.type)}.") from None

    def settle(self, name: str, value: Any) -> None:
        """Set a field from `__post_init__`, such as a default that depends on other fields."""
        object.__setattr__(self, name, value)

    def part(self, kind: type[S], /, **changes: Any) -> S:
        """Settings of another kind, from the fields that it shares with these and `changes`."""
        ours = {option.name for option in options_of(type(self))}
        shared = [option.name for option in options_of(kind) if option.name in ours]
        return kind(**{name: getattr(self, name) for name in shared} | changes)

    def given(self, kind: type) -> list[str]:
        """Those fields of the group `kind` that are not at their defaults."""
        return [
            option.name
            for option in options_of(kind)
            if (value := getattr(self, option.name)) is not option.default
            and not (isinstance(value, str | int | float | tuple) and value == option.default)
        ]


@dataclass(frozen=True, kw_only=True)
class Option:
    """What a field declares."""

    name: str
    type: Any = field(compare=False)
    default: Any = field(compare=False)  # MISSING if it must be given
    keyword_only: bool
    meaning: str
    group: Any  # the class that declares it

    @property
    def required(self) -> bool:
        return self.default is MISSING


def options_of(kind: Any) -> list[Option]:
    """The fields of a settings class: the positional ones, its own, and then each group's."""
    return _options_of(kind)


@functools.cache
def _options_of(kind: Any) -> list[Option]:
    options = []
    for declared in fields(kind):
        group = next(c for c in kind.__mro__ if declared.name in inspect.get_annotations(c))
        options.append(
            Option(
                name=declared.name,
                type=declared.type,
                default=declared.default,
                keyword_only=bool(declared.kw_only),
                meaning=_docstrings(group.__module__).get((group.__name__, declared.name), ""),
                group=group,
            )
        )
    positional = [option for option in options if not option.keyword_only]
    keywords = [option for option in options if option.keyword_only]
    return positional + sorted(keywords, key=lambda option: kind.__mro__.index(option.group))


def public(kind: Callable[P, S]) -> Callable[[Callable[[S], R]], Callable[P, R]]:
    """Give a function of one settings object the arguments of that object's class."""

    def decorate(function: Callable[[S], R]) -> Callable[P, R]:
        @functools.wraps(function)
        def call(*arguments: P.args, **keywords: P.kwargs) -> R:
            return function(_build(kind, function.__name__, arguments, keywords))

        _document(call, function, kind, [])
        return call

    return decorate


def public_method(
    kind: Callable[P, S],
) -> Callable[[Callable[[T, S], R]], Callable[Concatenate[T, P], R]]:
    """As `public`, for a method."""

    def decorate(method: Callable[[T, S], R]) -> Callable[Concatenate[T, P], R]:
        @functools.wraps(method)
        def call(self: T, /, *arguments: P.args, **keywords: P.kwargs) -> R:
            return method(self, _build(kind, method.__name__, arguments, keywords))

        _document(
            call, method, kind, [inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)]
        )
        return call

    return decorate


def nearest(word: str, known: Iterable[str]) -> str | None:
    """The known name that `word` may be a slip for."""
    return next(iter(difflib.get_close_matches(word, list(known), n=1)), None)


def _build(kind: Callable[..., S], name: str, arguments: Any, keywords: Any) -> S:
    known = [option.name for option in options_of(kind)]
    for keyword in sorted(keywords.keys() - set(known)):
        advice = f" Did you mean {near!r}?" if (near := nearest(keyword, known)) else ""
        raise TypeError(f"{name}() has no keyword {keyword!r}.{advice}")
    try:
        _signature(kind).bind(*arguments, **keywords)
    except TypeError as error:
        raise TypeError(f"{name}(): {error}.") from None
    return kind(*arguments, **keywords)


@functools.cache
def _signature(kind: Any) -> inspect.Signature:
    declared = inspect.signature(kind).parameters
    return inspect.Signature([declared[option.name] for option in options_of(kind)])


def _document(
    wrapper: Any, function: Callable[..., Any], kind: Any, leading: list[inspect.Parameter]
) -> None:
    returned = inspect.signature(function).return_annotation
    parameters = [*leading, *_signature(kind).parameters.values()]
    lines = [
        textwrap.fill(
            f"{o.name}: {o.meaning}", 88, initial_indent=" " * 4, subsequent_indent=" " * 8
        )
        for o in options_of(kind)
    ]
    wrapper.settings = kind
    wrapper.__signature__ = inspect.Signature(parameters, return_annotation=returned)
    wrapper.__annotations__ = {o.name: o.type for o in options_of(kind)} | {"return": returned}
    wrapper.__doc__ = "\n".join([inspect.getdoc(function) or "", "", "Args:", *lines])


@functools.cache
def _docstrings(module: str) -> dict[tuple[str, str], str]:
    """The text under each field, by class and name. Python keeps it only in the source."""
    found = {}
    for node in ast.parse(inspect.getsource(sys.modules[module])).body:
        for statement, below in pairwise(node.body if isinstance(node, ast.ClassDef) else ()):
            match node, statement, below:
                case (
                    ast.ClassDef(name=owner),
                    ast.AnnAssign(target=ast.Name(id=name)),
                    ast.Expr(value=ast.Constant(value=str(text))),
                ):
                    found[owner, name] = " ".join(text.split())
    return found
