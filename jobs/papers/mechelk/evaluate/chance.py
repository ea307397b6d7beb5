"""Whether a method beats chance: a permutation test, corrected for the number of methods."""

from collections.abc import Sequence

import numpy as np

from tailrace.jobs.core.stats import SEED, Array

PERMUTATIONS, LEVEL = 9999, 0.05
_BLOCK_CELLS = 2**19


class Shuffler:
    """Hands round the positions of the answers, among facts with the same number of choices.

    So a habit of picking the commonest position earns nothing. A fact's paraphrases move as one,
    to the same text, wherever each of them lists it.
    """

    def __init__(self, choices: Sequence[Sequence[str]], truth: Array, groups: Array) -> None:
        facts: dict[object, int] = {}
        first: list[int] = []  # each fact's first item
        self.fact = np.empty(len(truth), int)
        # [items, choices]: where an item has each of the choices of its fact's first item.
        self.places = np.zeros((len(truth), max(map(len, choices))), int)
        for item, own in enumerate(choices):
            key = groups[item], own[truth[item]], *sorted(own)
            if key not in facts:
                facts[key] = len(first)
                first.append(item)
            self.fact[item] = facts[key]
            theirs = np.argsort(choices[first[facts[key]]], kind="stable")
            self.places[item, theirs] = np.argsort(own, kind="stable")
        self.answers, self.sizes = truth[first], np.array([len(choices[item]) for item in first])

    def draw(self, count: int, rng: np.random.Generator) -> Array:
        """Return that many sets of shuffled answers, as [count, items]."""
        shuffled = np.tile(self.answers, (count, 1))
        for size in np.unique(self.sizes):
            shuffled[:, self.sizes == size] = rng.permuted(shuffled[:, self.sizes == size], axis=1)
        return np.asarray(self.places[np.arange(len(self.fact)), shuffled[:, self.fact]])


def beats_chance(
    credits: Array, truth: Array, shuffler: Shuffler, permutations: int = PERMUTATIONS
) -> Array:
    """Return a p-value for each method that allows for all of them.

    `credits` [methods, items, choices] is what a method earns if that choice is the answer. The
    p-value is the share of shuffles in which any method's total stands as far above its own mean,
    in its own standard deviations (Westfall and Young's maximum).
    """
    by_choice, n_choices = credits.reshape(len(credits), -1).T.astype(float), credits.shape[2]

    def totals(answers: Array) -> Array:
        is_answer = answers[:, :, None] == np.arange(n_choices)
        return np.asarray(is_answer.reshape(len(answers), -1) @ by_choice)

    rng, block = np.random.default_rng(SEED), max(1, _BLOCK_CELLS // len(by_choice))
    sizes = (min(block, permutations - start) for start in range(0, permutations, block))
    counts = np.vstack([totals(truth[None]), *(totals(shuffler.draw(n, rng)) for n in sizes)])
    spread = counts.std(0)
    scores = (counts - counts.mean(0)) / np.where(spread > 1e-9, spread, np.inf)
    return np.asarray((scores.max(1)[:, None] >= scores[0] - 1e-9).mean(0))
