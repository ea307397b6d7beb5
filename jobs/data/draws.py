"""Choices in a seeded order that no version of Python or NumPy changes."""

import random
from collections.abc import Iterable, Sequence
from typing import TypeVar

from tailrace.kernels.hashing import sha256

T = TypeVar("T")


def seeded_order(values: Iterable[T], *key: int | str) -> list[T]:
    """Shuffle by `key` and the values alone, so the order is the same in any file or sample."""
    return sorted(values, key=lambda value: sha256(ascii((key, value)).encode()))


def wrong_choices(answers: Sequence[str], true: Iterable[set[str]], seed: int) -> list[list[str]]:
    """Draw for each set of true answers three of the other `answers`, or as many as there are.

    Each is drawn as often as it is right, so that a choice's text alone says little.
    """
    draw = random.Random(seed).random  # the one method whose sequence Python promises to keep
    distinct, drawn = len(set(answers)), []
    for excluded in true:
        wrong: list[str] = []
        while len(wrong) < min(3, distinct - len(excluded)):
            answer = answers[int(draw() * len(answers))]
            if answer not in excluded and answer not in wrong:
                wrong.append(answer)
        drawn.append(wrong)
    return drawn
