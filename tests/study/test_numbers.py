from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import binomtest

from tailrace.jobs.papers.unlocked.numbers import CHANGE, CHANGE_BEYOND_OWN, OTHER, SAME, Numbers
from tailrace.jobs.papers.unlocked.plots import PLOTS
from tailrace.jobs.papers.unlocked.reading import findings, verdict
from tailrace.jobs.papers.unlocked.sections import study_page
from tests.study.made_up import LAYERS, made_up


def test_every_headline_equals_a_plain_count():
    pair = made_up(probe=0.5)
    numbers, rows = Numbers(pair), pair.table.to_pylist()

    def right(row, role):
        return np.argmax(row[f"scores_of_{role}"]) == row["answer"]

    def hits(rows, place):
        return [row["probe_of_base"][place] == row["answer"] for row in rows]

    def best(rows):
        return max(range(3), key=lambda place: sum(hits(rows, place)))  # never the last layer

    unlocked = [row for row in rows if right(row, "tuned") and not right(row, "base")]
    lost = [row for row in rows if right(row, "base") and not right(row, "tuned")]
    assert (numbers.groups["only_tuned"], numbers.groups["only_base"]) == (len(unlocked), len(lost))
    assert sum(numbers.groups.values()) == 800
    assert numbers.mcnemar == pytest.approx(binomtest(len(lost), len(lost + unlocked)).pvalue)

    scores = numbers.scores["unlocked"]
    held_out = [
        hits([row], best([other for other in unlocked if other["fold"] != row["fold"]]))[0]
        for row in unlocked
    ]
    second = [np.argsort(row["scores_of_base"])[-2] == row["answer"] for row in unlocked]
    assert scores["base", "probe", SAME].value == np.mean(hits(unlocked, best(unlocked)))
    assert scores["base", "probe", OTHER].value == np.mean(held_out)
    assert scores[None, "second_choice"].value == np.mean(second)
    assert scores[None, "avoiding"].value == pytest.approx(1 / 3)
    gap = np.array(held_out, float) - second
    draws = np.random.default_rng(42).integers(len(gap), size=(2000, len(gap)))
    expected = [gap.mean(), *np.percentile(gap[draws].mean(1), [2.5, 97.5])]
    np.testing.assert_allclose(scores["base", "probe", OTHER, "second_choice"][:3], expected)
    second = [np.argsort(row["scores_of_tuned"])[-2] == row["answer"] for row in lost]
    assert numbers.scores["lost"][None, "second_choice"].value == np.mean(second)


def test_no_interval_has_no_width():
    numbers = Numbers(made_up(base=1, tuned=1, probe=1))
    assert not any(
        row["low"] == row["high"] for row in numbers.rows() if row.get("low") is not None
    )
    assert numbers.scores["all"]["base", "own"].text() == "100.0% (99.5% to 100.0%)"


def test_copies_of_a_question_are_one_piece_of_evidence():
    once = made_up(200)
    thrice = Numbers(replace(once, table=once.table.take(np.arange(600) // 3)))
    assert thrice.mcnemar == pytest.approx(Numbers(once).mcnemar)
    expected = Numbers(once).scores["all"]["base", "own"][:3]
    assert thrice.scores["all"]["base", "own"][:3] == pytest.approx(expected)


def test_a_layer_that_is_lucky_in_one_fold_earns_nothing():
    answer = made_up().answer
    lucky = np.where(np.arange(800)[:, None] % 5 == np.arange(4), 0, 1) + answer[:, None]
    scores = Numbers(made_up(lens_of_base=(lucky % 4).tolist())).scores["all"]
    assert scores["base", "lens", SAME].value == 0.2 and scores["base", "lens", OTHER].value == 0


def test_curves_that_are_compared_use_the_same_items():
    lens = made_up().table["lens_of_base"].to_pylist()
    lens = [None if item % 2 else picks for item, picks in enumerate(lens)]
    numbers = Numbers(made_up(lens_of_base=lens, lens_of_tuned=lens))
    compared = numbers.compared["all"]
    assert {i.n for r in ("lens", "probe") for i in compared.curve("base", r)[1]} == {400}
    assert compared.curve("base", "lens")[0] == LAYERS
    assert numbers.scores["all"].readouts("base") == ["probe"] and numbers.scores["all"].n == 800


SAME_SCORES = {"scores_of_tuned": made_up().table["scores_of_base"]}
NO_LENS = dict.fromkeys(("lens_of_base", "lens_of_tuned"), [None] * 800)


@pytest.mark.parametrize(
    ("settings", "headline", "warning"),
    [
        ({"base": 0.25, "tuned": 0.27, "probe": 0.9}, "Both models are near chance", True),
        ({"tuned": 0.25}, "The tuned model is near chance", True),
        ({"n": 40, "base": 0.3, "tuned": 0.35}, "not clearly better than guessing", True),
        ({"n": 12, "probe": 1}, "too small", True),
        (SAME_SCORES, "No item is unlocked", True),
        ({"base": 0.98, "probe": 1}, "probe changes clearly less than the answers", False),
        ({"base": 0.98, "probe": 0.5}, "probe shows no clear change", False),
        ({"base": 0.98}, "probe is not clearly better than guessing", False),
        ({"fact": np.arange(800) // 20 * (np.arange(800) % 20 == 0), "probe": 1}, "75.", False),
        ({"k": 2, "tuned": 0.9, "probe": 0.9}, "two choices", True),
        ({"probe": 0.36}, "does not show", False),  # above 1/4, and no more than 1/3
        ({"probe": 0.52}, "but not clearly more", False),
        ({"probe": 0.8}, "holds more of", False),
        ({"base": 0.25, "lens": 0.8}, "holds more of", False),
        ({"probe": 0.8, **NO_LENS}, "holds more of", False),
    ],
)
def test_the_reading_claims_only_what_the_intervals_support(settings, headline, warning):
    numbers = Numbers(made_up(**settings))
    assert headline in verdict(numbers).headline and verdict(numbers).warning == warning
    page = study_page([numbers], [])
    assert headline in page and "nan%" not in page and "None" not in page


def test_the_change_in_a_readout_is_a_paired_difference_between_the_models():
    pair = made_up(base=0.98, probe=0.8)
    scores, hits = Numbers(pair).scores["all"], {}
    for role in ("base", "tuned"):  # layer 6 is the best in every fold
        hits[role] = np.array(pair.table[f"probe_of_{role}"].to_pylist())[:, 2] == pair.answer
    change = 1.0 * hits["tuned"] - hits["base"]
    beyond = change - (1.0 * pair.right["tuned"] - pair.right["base"])
    draws = np.random.default_rng(42).integers(800, size=(2000, 800))
    for name, gap in {CHANGE: change, CHANGE_BEYOND_OWN: beyond}.items():
        expected = [gap.mean(), *np.percentile(gap[draws].mean(1), [2.5, 97.5])]
        np.testing.assert_allclose(scores["tuned", "probe", OTHER, name][:3], expected, atol=1e-12)


def test_a_probe_that_falls_with_the_answers_is_not_said_to_hold_up():
    own = made_up(base=0.98).ranked["tuned"][:, :1]
    numbers = Numbers(made_up(base=0.98, probe=0.98, probe_of_tuned=own.repeat(4, 1).tolist()))
    assert "probe is less accurate after tuning" in verdict(numbers).headline
    assert "Nothing is concluded from the unlocked items" in verdict(numbers).text


def test_a_probe_that_has_seen_the_choice_is_never_set_against_the_lens():
    letters, cloze = (Numbers(replace(made_up(probe=0.8), format=f)) for f in ("letters", "cloze"))
    assert "model holds more" in verdict(letters).headline
    assert "shown each choice, the base model recognises more" in verdict(cloze).headline
    assert (
        "model holds more" in verdict(Numbers(replace(made_up(lens=0.8), format="cloze"))).headline
    )

    def mixed(texts):
        return [text for text in texts if "lens" in text.lower() and "probe" in text.lower()]

    def panels(numbers):
        axes = [ax for plot in (PLOTS[0], PLOTS[1], PLOTS[3]) for ax in plot.draw([numbers]).axes]
        return [str([*ax.get_legend_handles_labels()[1], *ax.get_yticklabels()]) for ax in axes]

    assert len(mixed(panels(letters))) == 3 and mixed(lead for lead, _ in findings(letters))
    assert len(panels(cloze)) == 6 and not mixed(panels(cloze))
    assert not mixed(lead for lead, _ in findings(cloze))


def test_a_constant_letter_is_not_taken_for_knowledge():
    """If the tuned model often guesses B, unlocked answers are mostly B, and so is a stuck lens."""
    answer = made_up().answer
    own = np.where(np.arange(800) % 3 == 0, answer, 1), np.where(np.arange(800) % 3, 0, answer)
    tuned, base = (np.eye(4)[picks].tolist() for picks in own)
    numbers = Numbers(
        made_up(scores_of_tuned=tuned, scores_of_base=base, lens_of_base=[[1] * 4] * 800)
    )
    assert numbers.scores["unlocked"]["base", "lens", OTHER].value == 1
    assert "does not show" in verdict(numbers).headline
    assert "100.0% of the unlocked items is B" in verdict(numbers).text
    assert "The tuned model picks B" in findings(numbers)[-1][1]


def test_the_findings_follow_the_curves():
    leads = [lead for lead, _ in findings(Numbers(made_up(probe=0.45)))]
    assert leads[0] == "The tuned model is more accurate."
    assert "to the logit lens at no inner layer and to the probe from layer 6" in leads[1]
    assert "falls short" in leads[2]
    leads = [lead for lead, _ in findings(Numbers(made_up(tuned=0.6)))]
    assert "no clear difference" in leads[0] and "No inner layer" in leads[1]
    assert "not clearly better than guessing" in leads[2]


def test_an_answer_that_shows_only_in_the_middle_is_found():
    answer = made_up().answer
    middle = np.stack([answer + 1, answer, answer, answer + 1], 1) % 4
    leads = [lead for lead, _ in findings(Numbers(made_up(probe_of_base=middle.tolist())))]
    assert "to the probe from layer 4" in leads[1]
