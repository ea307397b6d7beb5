"""The types that options have, and checking a value against one."""

import math
import operator
import os
import types
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass
from numbers import Real
from typing import Annotated, Any, ForwardRef, Literal, TypeAlias, Union, get_args, get_origin


class WrongType(Exception):
    """A value is not of the type that it was checked against."""


@dataclass(frozen=True, kw_only=True)
class Within:
    """The range of a number, as in `Annotated[int, Within(least=2)]`. Every bound is optional."""

    least: float | None = None
    above: float | None = None
    most: float | None = None
    below: float | None = None

    def __contains__(self, number: float) -> bool:
        return (
            (self.least is None or number >= self.least)
            and (self.above is None or number > self.above)
            and (self.most is None or number <= self.most)
            and (self.below is None or number < self.below)
        )

    def __str__(self) -> str:
        texts = {
            "least": "{} or more",
            "above": "above {}",
            "most": "at most {}",
            "below": "below {}",
        }
        bounds = {name: x for name, x in vars(self).items() if x is not None and x != math.inf}
        return " and ".join(texts[name].format(f"{x:,}") for name, x in bounds.items())


Count: TypeAlias = Annotated[int, Within(least=1)]
Natural: TypeAlias = Annotated[int, Within(least=0)]
Seed: TypeAlias = Annotated[int, Within(least=0, below=2**32)]
Positive: TypeAlias = Annotated[float, Within(above=0, below=math.inf)]
Share: TypeAlias = Annotated[float, Within(above=0, below=1)]
Layers: TypeAlias = str | int | Iterable[int]

_WORDS: dict[Any, str] = {
    bool: "True or False",
    int: "a whole number",
    float: "a number",
    str: "a text",
    os.PathLike: "a path",
    Iterable: "a list",
    Sequence: "a list",
    Mapping: "a dict",
    Callable: "a function",
}


def alternatives(kind: Any) -> list[Any]:
    """The members of a union, or else the type itself."""
    return list(get_args(kind)) if get_origin(kind) in (Union, types.UnionType) else [kind]


def convert(value: Any, kind: Any) -> Any:
    """`value` as the first alternative that it fits. NumPy's numbers become plain ones for JSON."""
    for alternative in alternatives(kind):
        try:
            return _convert(value, alternative)
        except WrongType:
            continue
    raise WrongType


def describe(kind: Any) -> str:
    """What a value of this type is, in words that follow "use"."""
    words = list(dict.fromkeys(word for each in alternatives(kind) for word in _words(each)))
    last = ", or " if any("," in word for word in words) else " or "
    return last.join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def _convert(value: Any, kind: Any) -> Any:
    origin, arguments = get_origin(kind) or kind, get_args(kind)
    if origin is Annotated:
        value = convert(value, arguments[0])
        fits = all(value in bounds for bounds in arguments[1:] if isinstance(bounds, Within))
    elif origin is Literal:
        fits = any(isinstance(value, type(choice)) and value == choice for choice in arguments)
    elif origin in (bool, int, float):
        return _number(value, origin)
    elif origin in (Iterable, Sequence):
        fits = isinstance(value, Iterable) and not isinstance(value, str | bytes)
        if origin is Sequence:  # which an array is not, to Python
            fits = fits and isinstance(value, Sized) and not isinstance(value, Mapping)
            for element in value if fits and isinstance(value, list | tuple) else ():
                convert(element, arguments[0])
    elif name := _quoted_name(kind):  # its module may not be imported, so it goes by name
        fits = any(base.__name__ == name for base in type(value).__mro__)
    else:
        fits = kind is Any or isinstance(value, origin)
    if not fits:
        raise WrongType
    return value


def _number(value: Any, kind: type) -> Any:
    is_flag = type(value).__name__ == "bool"  # Python's or NumPy's
    if kind is bool and (is_flag or (isinstance(value, int) and value in (0, 1))):
        return bool(value)
    if kind is float and isinstance(value, Real) and not is_flag and not math.isnan(value):
        return float(value)
    if kind is int and not is_flag:
        try:
            return operator.index(value)
        except TypeError:
            raise WrongType from None
    raise WrongType


def _words(kind: Any) -> list[str]:
    origin, arguments = get_origin(kind) or kind, get_args(kind)
    if origin is Annotated:
        bounds = [str(each) for each in arguments[1:] if isinstance(each, Within)]
        return [", ".join([describe(arguments[0]), *bounds])]
    if origin is Literal:
        return list(map(str, arguments))
    if origin in (types.NoneType, Any):
        return []
    if origin is Sequence and (name := _quoted_name(arguments[0])):
        return [f"a list of {name}s"]
    if origin in _WORDS:
        return [_WORDS[origin]]
    name = _quoted_name(kind) or origin.__name__
    return [f"{'an' if name.startswith(('A', 'E', 'I', 'O', 'U', 'SAE')) else 'a'} {name}"]


def _quoted_name(kind: Any) -> str | None:
    text = kind.__forward_arg__ if isinstance(kind, ForwardRef) else kind
    return text.rpartition(".")[2] if isinstance(text, str) else None


def listed(value: Any) -> list[Any]:
    """An option that is one path or value, several or None, as a list."""
    if value is None:
        return []
    return list(value) if isinstance(value, Sequence) and not isinstance(value, str) else [value]
