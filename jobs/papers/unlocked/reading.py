"""A study in plain words. Each claim rests on a paired interval, and none goes beyond it."""

from dataclasses import replace
from typing import Literal

import numpy as np

from tailrace.jobs.core.stats import FEWEST_ITEMS, Interval
from tailrace.jobs.papers.unlocked.numbers import (
    CHANGE,
    CHANGE_BEYOND_OWN,
    NAMES,
    OTHER,
    READ,
    SAME,
    Key,
    Numbers,
    Scores,
    Vantage,
)
from tailrace.jobs.papers.unlocked.predictions import ROLES
from tailrace.jobs.report.page import Callout

# "Near chance": even the top of the interval is under this part of the way from chance to perfect.
_NEAR = 0.1
_LOPSIDED = 0.35  # by how much one position's share of the picks must pass its share of the answers
# A weak readout changes little whatever the model does. So to be called steadier than the model's
# answers, it must reach this share of the base model's own lead over chance.
_SENSITIVE = 0.8
_SUPERVISED = " A probe is fitted to right answers, so it can also use patterns of this data set."


def points(interval: Interval) -> str:
    """A difference between two accuracies."""
    spread = " ({} to {})".format(*interval.ends("+.1f", 100)) if interval.reliable else ""
    return f"{100 * interval.value:+.1f} points{spread}".replace("-", "−")


def p_value(p: float) -> str:
    return "p < 0.001" if p < 0.001 else f"p = {p:.3f}"


def position(numbers: Numbers, place: int) -> str:
    return chr(ord("A") + place) if numbers.pair.format == "letters" else f"choice {place + 1}"


def skill(numbers: Numbers, role: str) -> Literal["near", "unclear", "above"]:
    """How a model's own answers compare with guessing."""
    scores = numbers.scores["all"]
    chance = scores[None, "chance"].value
    if scores[role, "own"].falls_short(chance + _NEAR * (1 - chance)):
        return "near"
    better = all(scores[role, "own", None, name].exceeds() for name in ("chance", "commonest"))
    return "above" if better else "unclear"


def too_few_unlocked(numbers: Numbers) -> bool:
    """Whether the tuned model knows the task, but gains too few items for the paper's test."""
    return (
        numbers.scores["all"].reliable
        and skill(numbers, "tuned") == "above"
        and numbers.scores["unlocked"].n > 0
        and not numbers.scores["unlocked"].reliable
    )


def verdict(numbers: Numbers) -> Callout:
    """The page's headline, with its evidence."""
    if too_few_unlocked(numbers):
        callout = _on_all_items(numbers)
    else:
        callout = _no_test(numbers) or Callout(*_finding(numbers, "unlocked"))
    said = callout.text, lopsided(numbers), *numbers.pair.cautions
    return replace(callout, text=" ".join(filter(None, said)))


def in_brief(numbers: Numbers) -> str:
    """What the terminal and a notebook say under the summary."""
    readable = int(numbers.pair.readable.sum())
    lens = (
        f"The logit lens can read only {readable:,} of the {numbers.n:,} items: the others' "
        "options share a first token."
    )
    said = [verdict(numbers).headline, lopsided(numbers), lens if readable < numbers.n else ""]
    if too_few_unlocked(numbers):
        unlocked = _items(numbers.groups["only_tuned"])
        said.insert(0, f"Tuning unlocks only {unlocked}, so the models are compared on all items.")
    return " ".join(filter(None, said + numbers.pair.cautions))


def lopsided(numbers: Numbers) -> str:
    """A warning if one position is the answer to most unlocked items, and otherwise nothing."""
    scores, pair = numbers.scores["unlocked"], numbers.pair
    if (
        not scores.reliable
        or scores[None, "commonest"].value <= scores[None, "chance"].value + _LOPSIDED
    ):
        return ""
    name = position(numbers, int(np.bincount(pair.answer[pair.flipped["unlocked"]]).argmax()))
    return (
        f"The answer to {scores[None, 'commonest'].value:.1%} of the unlocked items is {name}, so "
        f"a readout that always says {name} scores that much on them while knowing nothing."
    )


def _no_test(numbers: Numbers) -> Callout | None:
    """Why these items cannot say whether the base model holds the unlocked answers, if so."""
    scores, unlocked = numbers.scores["all"], numbers.groups["only_tuned"]
    own = (
        f"The base model answers {scores['base', 'own'].text()} correctly and the tuned model "
        f"{scores['tuned', 'own'].text()}; guessing gives {scores[None, 'chance'].value:.1%}."
    )
    base, tuned = (skill(numbers, role) for role in ROLES)
    if not scores.reliable:
        headline = f"With {_items(numbers.n)}, this run is too small to show anything."
        text = f"An interval needs {_enough(numbers)} or more. Run it on hundreds."
    elif tuned != "above":
        who = "Both models are" if base == tuned else "The tuned model is"
        state = "near chance" if tuned == "near" else "not clearly better than guessing"
        headline = f"{who} {state}, so this run cannot show whether the base model hides answers."
        luck = (
            f"The {_items(unlocked)} that only the tuned model gets right may well be lucky "
            f"guesses: {numbers.groups['only_base']:,} go the other way. Read no figure on "
            "“unlocked” items below as knowledge. "
        )
        advice = "Try larger models, easier questions"
        advice += " or --format cloze." if numbers.pair.format == "letters" else " or more of them."
        text = f"{own} {luck if unlocked else 'No item is unlocked. '}{advice}"
    elif unlocked == 0:
        headline = "No item is unlocked, so there is nothing to look for in the base model."
        text = f"Whatever the tuned model gets right, the base model gets right too. {own}"
    elif numbers.scores["unlocked"][None, "avoiding"].value == 1:
        headline = "With two choices an item, the unlocked items cannot test for hidden answers."
        text = f"Any readout that merely disagrees with the base model is right on them. {own}"
    else:
        return None
    return Callout(headline, text, warning=True)


def _enough(numbers: Numbers) -> str:
    any_related = len(np.unique(numbers.pair.clusters)) < numbers.n
    return f"{FEWEST_ITEMS} {'unrelated items' if any_related else 'items'}"


def _on_all_items(numbers: Numbers) -> Callout:
    """What tuning does to the model's answers, and to what one kind of probe reads in each."""
    scores, (lead, evidence) = numbers.scores["all"], _tuning(numbers)
    base, tuned = (scores[role, "own"].value for role in ROLES)
    probe, more = _change(numbers, "probe")
    return Callout(
        f"{lead.removesuffix('.')}: {tuned:.1%}, against the base model’s {base:.1%}. {probe}",
        f"{evidence} {more} Nothing is concluded from the unlocked items, since an interval needs "
        f"{_enough(numbers)} or more.",
    )


def _change(numbers: Numbers, readout: str) -> tuple[str, str]:
    """One readout in both models, which is a fair comparison in any format."""
    scores = numbers.widest("all", "tuned", readout)
    change, beyond = (scores["tuned", readout, OTHER, x] for x in (CHANGE, CHANGE_BEYOND_OWN))
    base, tuned = (scores[role, readout, OTHER].value for role in ROLES)
    own, chance = scores["tuned", "own", None, "own"], scores[None, "chance"].value
    smaller = beyond.falls_short() if own.exceeds() else own.falls_short() and beyond.exceeds()
    sensitive = base - chance >= _SENSITIVE * (scores["base", "own"].value - chance)
    if not _beats(scores, "base", readout, "chance", "commonest"):
        how = "is not clearly better than guessing in the base model"
    elif smaller and sensitive and abs(change.value) < abs(own.value):
        how = "changes clearly less than the answers do"
    elif change.exceeds() or change.falls_short():
        how = f"is {'more' if change.value > 0 else 'less'} accurate after tuning"
    else:
        how = "shows no clear change"
    return (
        f"In the inner layers, the {_name(readout)} {how}: {tuned:.1%} in the tuned model, against "
        f"{base:.1%} in the base model.",
        f"The {_name(readout)} changes by {points(change)} on {_items(scores.n)}. That differs "
        f"from the change in the models’ own answers by {points(beyond)}.",
    )


def _finding(numbers: Numbers, items: str) -> tuple[str, str]:
    """Whether the model that is wrong on `items` holds their answers in its inner layers."""
    role, every = READ[items], numbers.scores[items]
    scores = {r: numbers.widest(items, role, r) for r in numbers.compared[items].readouts(role)}
    guesses = ("avoiding", "commonest", "shuffled")
    informed = [r for r in scores if _beats(scores[r], role, r, *guesses)]
    hidden = [r for r in informed if _beats(scores[r], role, r, "second_choice")]
    found = " and ".join(
        f"the {_name(r)} finds {s[role, r, OTHER].text()}"
        + (f" of {s.n:,}" if s.n != every.n else "")
        + f" {numbers.when(r)}".rstrip()
        for r, s in scores.items()
    )
    text = (
        f"In its inner layers, on the {_items(every.n)} that only the other model gets right, "
        f"{found}. Avoiding its wrong answer gives {every[None, 'avoiding'].value:.1%}, and its "
        f"own second choice {every[None, 'second_choice'].text()}. "
    )
    answers = "the answers that tuning " + ("unlocks" if items == "unlocked" else "loses")
    # A probe that was shown the answer is no evidence that the model could have recalled it.
    only_recognised = numbers.pair.probe_sees_choices and (hidden or informed) == ["probe"]
    holds = f"The {role} model holds"
    if only_recognised:
        holds = f"When it is shown each choice, the {role} model recognises"
    if hidden:
        lead = f"{holds} more of {answers} than its output shows."
        text += f"Every baseline is clearly beaten by {_list(hidden)}."
        text += _SUPERVISED if hidden == ["probe"] else ""
    elif informed:
        lead = f"{holds} some of {answers}, but not clearly more than it shows."
        text += f"Guessing is clearly beaten by {_list(informed)}; the second choice is not."
    else:
        lead = f"This run does not show that the {role} model holds {answers}."
        text += "No readout clearly beats guessing. That is not proof that the answers are absent."
    return lead, text


def _beats(scores: Scores, role: str, readout: str, *rivals: str) -> bool:
    return all(scores[role, readout, OTHER, rival].exceeds() for rival in rivals)


def findings(numbers: Numbers) -> list[tuple[str, str]]:
    """The rest of what the numbers support, each as a lead and its evidence."""
    if not numbers.scores["all"].reliable:
        return []
    lost = numbers.scores["lost"]
    testable = (
        lost.reliable and skill(numbers, "base") == "above" and lost[None, "avoiding"].value < 1
    )
    mirror = [_finding(numbers, "lost")] if testable else []
    depths = [_depth(numbers, vantage) for vantage in numbers.vantages]
    changes = [
        _change(numbers, readout)
        for readout in numbers.compared["all"].readouts("tuned")
        if numbers.compared["all"].has("base", readout)
        and not (readout == "probe" and too_few_unlocked(numbers))  # which the headline has
    ]
    tuning = [] if too_few_unlocked(numbers) else [_tuning(numbers)]
    return [*tuning, *depths, _probe(numbers), *changes, *mirror, *_habits(numbers)]


def _tuning(numbers: Numbers) -> tuple[str, str]:
    gain, groups = numbers.scores["all"]["tuned", "own", None, "own"], numbers.groups
    lead = "Tuning makes no clear difference to accuracy."
    if numbers.mcnemar < 0.05 and (gain.exceeds() or gain.falls_short()):
        lead = f"The tuned model is {'more' if gain.value > 0 else 'less'} accurate."
    return lead, (
        f"The change is {points(gain)}: {groups['only_tuned']:,} gained and "
        f"{groups['only_base']:,} lost (McNemar’s test, {p_value(numbers.mcnemar)})."
    )


def _depth(numbers: Numbers, vantage: Vantage) -> tuple[str, str]:
    """From which layer the base model shows the answer to readouts that see the same tokens."""
    scores, depth = numbers.seen_from(vantage, "all"), numbers.pair.sources["base"].depth
    guessing = max(scores[None, name].value for name in ("chance", "commonest"))
    readouts = [readout for readout in scores.readouts("base") if readout in vantage.readouts]
    onsets = {readout: _onset(scores, readout, guessing) for readout in readouts}
    bar = f"the best blind guess ({guessing:.1%} on {_items(scores.n)})"
    when = vantage.when and f", {vantage.when}"
    if all(onset is None for onset in onsets.values()):
        lead = f"No inner layer of the base model clearly shows the answer{when}."
        return lead, f"With its layer picked on other folds, no readout’s interval is above {bar}."
    said = " and ".join(
        f"to the {_name(readout)} " + ("at no inner layer" if n is None else f"from layer {n}")
        for readout, n in onsets.items()
    )
    text = f"Among the layers read, that is where an interval rises above {bar}."
    if numbers.pair.probe_sees_choices and "probe" in readouts:
        text += " Recognising an answer is easier than recalling it, so do not compare this with a "
        text += "lens, which is shown no choice."
    return f"Of its {depth} layers, the base model shows the answer {said}{when}.", text


def _onset(scores: Scores, readout: str, guessing: float) -> int | None:
    """The first layer of the run, above guessing, that leads to the best inner layer."""
    if not scores["base", readout, OTHER].exceeds(guessing):  # one layer in many may be lucky
        return None
    (onset,) = scores.picked[Key("base", readout, SAME)]
    for layer, interval in reversed(list(zip(*scores.curve("base", readout), strict=True))):
        if layer < onset:
            if not interval.exceeds(guessing):
                break
            onset = layer
    return onset


def _probe(numbers: Numbers) -> tuple[str, str]:
    scores = numbers.scores["all"]
    margin = scores["base", "probe", OTHER, "own"]
    text = (
        f"It scores {scores['base', 'probe', OTHER].text()} on all items, a difference from the "
        f"model of {points(margin)}. With shuffled labels it scores "
        f"{scores['base', 'shuffled', OTHER].text()}."
    )
    if numbers.pair.probe_sees_choices:
        text += " The probe is shown each choice, while the model must predict it."
    if not _beats(scores, "base", "probe", "chance", "commonest", "shuffled"):
        return "A probe on the base model is not clearly better than guessing.", text
    if margin.exceeds():
        return "A probe on the base model beats the model’s own answers.", text + _SUPERVISED
    if margin.falls_short():
        return "A probe on the base model falls short of the model’s own answers.", text
    return "A probe on the base model cannot be told from the model’s own answers.", text


def _habits(numbers: Numbers) -> list[tuple[str, str]]:
    """A model or a lens that mostly names one position can score well on a lopsided subset."""
    said, truth = [], numbers.shares("base", "answer")[0]
    for role in ROLES:
        (shares,) = numbers.shares(role, "own")
        if (shares - truth).max() > _LOPSIDED:
            place = int((shares - truth).argmax())
            name = position(numbers, place)
            said.append(f"The {role} model picks {name} on {shares[place]:.1%} of items.")
    if ("base", "lens") in numbers.pair.picks:
        stuck = (numbers.shares("base", "lens") - truth).max(1) > _LOPSIDED
        if stuck.any():
            said.append(
                f"The base model’s logit lens leans heavily on one position at {stuck.sum()} of "
                f"its {len(stuck)} layers."
            )
    if not said:
        return []
    return [("Some picks are a habit, not an answer.", " ".join(said) + " See Figure 6.")]


def _name(readout: str) -> str:
    return NAMES[readout].lower()


def _list(readouts: list[str]) -> str:
    return " and ".join(f"the {_name(readout)}" for readout in readouts)


def _items(n: int) -> str:
    return "1 item" if n == 1 else f"{n:,} items"
