"""Checks that the settings of every job share."""

import difflib
import inspect
import math
from collections.abc import Callable, Iterable
from dataclasses import fields
from numbers import Integral, Real
from typing import Any

from tailrace.jobs.core.errors import InputError


def check_keywords(
    function: str, options: Iterable[str], known: Iterable[str], *others: Callable[..., Any]
) -> None:
    """Refuse a keyword that is not `known`. The nearest of those, or of `others`', is suggested."""
    known = list(known)
    named = [name for other in others for name in inspect.signature(other).parameters]
    for name in sorted(set(options).difference(known)):
        near = difflib.get_close_matches(name, [*known, *named], n=1)
        advice = f" Did you mean {near[0]!r}?" if near else ""
        raise TypeError(f"{function}() has no keyword {name!r}.{advice}")


def field_names(*kinds: Any) -> list[str]:
    """The fields of these dataclasses."""
    return [field.name for kind in kinds for field in fields(kind)]


def whole_number(name: str, value: Any, least: int, below: int = 2**63) -> int:
    """`value` as a plain int, which JSON can hold."""
    if isinstance(value, bool) or not (isinstance(value, Integral) and least <= int(value) < below):
        raise InputError(f"{name} is {value!r}; use a whole number, {least} or more.")
    return int(value)


def positive_number(name: str, value: Any) -> None:
    if not (isinstance(value, Real) and 0 < float(value) < math.inf):
        raise InputError(f"{name} is {value!r}; use a number above 0.")
