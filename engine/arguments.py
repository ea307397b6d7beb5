"""Checks of what users pass to a model's methods."""

import reprlib
from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any

import numpy as np

from tailrace.engine.edits import Edit
from tailrace.engine.errors import ModelError
from tailrace.engine.prompts import Prompt, is_one_prompt


def require(holds: bool, name: str, value: Any, wanted: str) -> None:
    """Refuse an argument, and say what is wanted in its place."""
    if not holds:
        raise ModelError(f"{name} cannot be {reprlib.repr(value)}; use {wanted}.")


def is_whole(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def is_list(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)


def as_plain(value: Any) -> Any:
    """A NumPy or torch value as Python's own, and any other list as a list."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return list(value) if is_list(value) else value


def flag(name: str, value: Any) -> bool:
    is_flag = isinstance(value, Integral | np.bool_) and value in (0, 1)
    require(is_flag, name, value, "True or False")
    return bool(value)


def prompt_list(prompts: Any) -> list[Prompt]:
    """One text or conversation, or a list of prompts, as a list."""
    if is_one_prompt(prompts):
        return [prompts]
    listed = list(prompts) if is_list(prompts) else []
    require(bool(listed), "the prompts", prompts, "a text, a conversation or a list of prompts")
    return listed


def has_many_prompts(prompts: Any) -> bool:
    """Whether this is a list of prompts, where one prompt may also be a list of token ids."""
    if is_one_prompt(prompts) or not isinstance(listed := as_plain(prompts), list):
        return False
    return bool(listed) and (is_one_prompt(listed[0]) or is_list(listed[0]))


def answer_lists(answers: Any, n_prompts: int, *, by_prompt: bool) -> list[list[Any]]:
    """Each prompt's answers, from one list for all or, if `by_prompt` allows, a list for each."""
    listed = list(answers) if is_list(answers) else []
    require(bool(listed), "answers", answers, "a list of texts")
    first = as_plain(listed[0])
    if not (by_prompt and isinstance(first, list)) or (first and is_whole(as_plain(first[0]))):
        return [listed] * n_prompts
    lists = [list(own) if is_list(own) else [] for own in listed]
    wanted = f"one list of texts, or such a list for each of the {n_prompts} prompts"
    require(len(lists) == n_prompts and all(lists), "answers", answers, wanted)
    return lists


def edit_list(edits: Any, n_prompts: int) -> list[Edit]:
    listed: list[Any] = list(edits) if is_list(edits) else [None]
    require(all(isinstance(edit, Edit) for edit in listed), "edits", edits, "a list of Edits")
    for edit in listed:
        edit.check_items(n_prompts)
    return listed
