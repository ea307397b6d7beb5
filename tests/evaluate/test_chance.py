import numpy as np
import pytest
from scipy import stats

from tailrace.jobs.papers.mechelk.evaluate import chance
from tailrace.jobs.papers.mechelk.evaluate.chance import Shuffler, beats_chance


def test_one_method_on_two_choices_gets_the_p_of_fishers_exact_test():
    truth = np.repeat([0, 1], [25, 15])
    picks = np.repeat([0, 1, 0, 1], [18, 7, 6, 9])
    (p,) = beats_chance(
        np.eye(2)[picks][None], truth, Shuffler([["a", "b"]] * 40, truth, np.arange(40))
    )
    assert p == pytest.approx(stats.fisher_exact([[18, 7], [6, 9]], "greater").pvalue, abs=0.006)


def test_always_picking_the_commonest_position_is_no_better_than_chance():
    truth = np.repeat([0, 1], [90, 10])
    picks = np.eye(2)[np.stack([np.zeros(100, int), truth])]
    habit, perfect = beats_chance(picks, truth, Shuffler([["a", "b"]] * 100, truth, np.arange(100)))
    assert habit > 0.3 and perfect == 1 / (chance.PERMUTATIONS + 1)


def test_guessing_methods_pass_one_time_in_twenty_however_many_they_are():
    """Each fact is asked five times, with its choices in five orders, and gets one guess."""
    rng, groups, passes = np.random.default_rng(0), np.repeat(np.arange(40), 5), []
    for _ in range(200):
        orders = rng.permuted(np.tile(np.arange(3), (200, 1)), axis=1)
        texts = rng.integers(3, size=(10, 40))[:, groups]
        truth, *picks = (orders == texts[..., None]).argmax(2)
        shuffler = Shuffler([list(map(str, order)) for order in orders], truth, groups)
        passes.append(beats_chance(np.eye(3)[picks], truth, shuffler, 199).min() <= chance.LEVEL)
    assert 0.015 <= np.mean(passes) <= 0.09


def test_a_shuffled_answer_is_one_of_its_own_items_choices():
    choices, truth = [list("ab"), list("abcd")] * 10, np.tile([0, 3, 1, 2], 5)
    shuffled = Shuffler(choices, truth, np.arange(20)).draw(50, np.random.default_rng(0))
    assert (shuffled != truth).any()
    for size in (0, 1):
        assert (np.sort(shuffled[:, size::2]) == np.sort(truth[size::2])).all()
