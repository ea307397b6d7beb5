"""The study's page: what comes in which order, and its tables."""

from collections.abc import Sequence
from pathlib import PurePath

import numpy as np

from tailrace.jobs.papers.unlocked import reading
from tailrace.jobs.papers.unlocked.numbers import BASELINES, NAMES, OTHER, READ, SAME, Key, Numbers
from tailrace.jobs.papers.unlocked.predictions import FILE, ROLES
from tailrace.jobs.report.page import (
    Block,
    Folded,
    Picture,
    Points,
    Section,
    Table,
    Tiles,
    render_page,
)

TITLE = "What does tuning change, and were its answers already in the base model?"
_EXAMPLES, _PROMPT_CHARS, _CHOICE_CHARS = 10, 400, 120
_TERMS = (
    ("Own answer:", "the choice to which the model gives the highest summed log-probability."),
    ("Unlocked:", "items on which the tuned model’s own answer is right and the base’s is wrong."),
    (
        "Logit lens:",
        "a layer’s residual at the prompt’s last token, put through the model’s final norm and "
        "the unembedding of each option’s first token. Where options have several tokens, even "
        "the last layer can differ from the own answer. A tuned lens first applies an affine map "
        "that was trained on other text.",
    ),
    (
        "Probe:",
        "standardising, PCA to 256 and logistic regression, all fitted inside each of five folds "
        "and scored out of fold. In the cloze format it reads the prompt with each choice after "
        "it, and picks the one that looks most right. It has then seen the answer and a lens has "
        "not, so the two are never drawn in one panel.",
    ),
    (
        "Best layer:",
        "the most accurate before the last. Picked on other folds, each fold is scored at the "
        "layer that did best on the rest, so a lucky layer earns nothing. Each readout has its own "
        "interval, which makes no allowance for the other readouts.",
    ),
    (
        "Source:",
        "the design is from Ephraiem Sarabamoun’s “RL-Unlocked MMLU Answers Are Only Partially "
        f"Latent in the Base Model”. The report command rebuilds this page from {FILE} alone, and "
        "numbers.csv holds every metric.",
    ),
)


def study_page(pairs: Sequence[Numbers], pictures: Sequence[Picture]) -> str:
    names = [f"{numbers.pair.name}: " if len(pairs) > 1 else "" for numbers in pairs]
    sections = [
        Section(name.removesuffix(": "), _overview(numbers))
        for name, numbers in zip(names, pairs, strict=True)
    ]
    sections.append(Section("Figures", pictures))
    for name, numbers in zip(names, pairs, strict=True):
        sections.append(Section(f"{name}Where the models differ", _unlocked(numbers)))
        sections.append(Section(f"{name}All items", _all_items(numbers)))
    sections.append(Section("How this was measured", [Points(_TERMS), _sources(pairs)]))
    return render_page(TITLE, "; ".join(map(_describe, pairs)), sections)


def _describe(numbers: Numbers) -> str:
    pair = numbers.pair
    data = f" from {'/'.join(PurePath(pair.data).parts[-2:])}" if pair.data else ""
    return f"{pair.name}, on {numbers.n:,} items{data} in the {pair.format} format"


def _overview(numbers: Numbers) -> list[Block]:
    scores, groups = numbers.scores["all"], numbers.groups
    tiles = [
        (
            f"{role.capitalize()} model",
            f"{own.value:.1%}",
            " to ".join(own.ends()) if own.reliable else f"of only {own.n:,}",
        )
        for role in ROLES
        for own in [scores[role, "own"]]
    ]
    tiles.append(("Chance", f"{scores[None, 'chance'].value:.1%}", f"on {numbers.n:,} items"))
    tiles.append(
        ("Unlocked", f"{groups['only_tuned']:,}", f"{groups['only_base']:,} go the other way")
    )
    return [reading.verdict(numbers), Tiles(tiles), Points(reading.findings(numbers))]


def _unlocked(numbers: Numbers) -> list[Block]:
    groups = numbers.groups
    flips = Table(
        ["", "Tuned right", "Tuned wrong"],
        [
            ["Base right", f"{groups['both_right']:,}", f"{groups['only_base']:,}"],
            ["Base wrong", f"{groups['only_tuned']:,} (unlocked)", f"{groups['both_wrong']:,}"],
        ],
        f"Who is right. McNemar’s exact test of gains against losses: "
        f"{reading.p_value(numbers.mcnemar)}.",
    )
    blocks: list[Block] = [flips]
    blocks += _flipped(numbers, "unlocked") if groups["only_tuned"] else ["No item is unlocked."]
    if groups["only_base"]:
        title = "The reverse: reading the tuned model on the items that it loses"
        blocks.append(Folded(title, _flipped(numbers, "lost")))
    return blocks


def _flipped(numbers: Numbers, items: str) -> list[Block]:
    caption = f"Reading the {READ[items]} model on the {items} items, at its best inner layer."
    best = _best(numbers, items, [READ[items]], caption)
    return [best, _margins(numbers, items), _examples(numbers, items)]


def _all_items(numbers: Numbers) -> list[Block]:
    blocks: list[Block] = [" ".join(numbers.pair.notes)] if numbers.pair.notes else []
    blocks.append(_best(numbers, "all", ROLES, "Each readout at its best inner layer."))
    if numbers.scores["base_right"].n:
        caption = "The same on the items that the base model gets right: what a readout can reach."
        blocks.append(_best(numbers, "base_right", ["base"], caption))
    blocks.append(Folded("Accuracy at each layer", [_layers(numbers, role) for role in ROLES]))
    blocks.append(Folded("How often each position is picked", [_shares(numbers, r) for r in ROLES]))
    return blocks


def _named(numbers: Numbers, readout: str) -> str:
    when = numbers.when(readout)
    return f"{NAMES[readout]} ({when})" if when else NAMES[readout]


def _best(numbers: Numbers, items: str, roles: Sequence[str], caption: str) -> Table:
    rows = []
    for role in roles:
        for readout in [*numbers.compared[items].readouts(role), "shuffled"]:
            scores = numbers.widest(items, role, readout)
            whose = f", {role} model" if len(roles) > 1 else ""
            row = [_named(numbers, readout) + whose, f"{scores.n:,}"]
            for where in (OTHER, SAME):
                layers = scores.picked[Key(role, readout, where)]
                row += [scores[role, readout, where].text(), ", ".join(map(str, layers))]
            rows.append(row)
    header = [
        "Readout",
        "Items",
        "Picked on other folds",
        "Layers",
        "As the paper picks it",
        "Layer",
    ]
    return Table(header, rows, caption)


def _margins(numbers: Numbers, items: str) -> Table:
    scores, role = numbers.compared[items], READ[items]
    readouts = scores.readouts(role) if scores.reliable else []
    rivals = {name: scores[None, name] for name in BASELINES}
    rivals["shuffled"] = scores[role, "shuffled", OTHER]
    rows = [
        [NAMES[name], f"{rival.value:.1%}"]
        + [reading.points(scores[role, readout, OTHER, name]) for readout in readouts]
        for name, rival in rivals.items()
    ]
    return Table(
        ["Baseline", "Accuracy", *(f"{_named(numbers, r)} minus it" for r in readouts)],
        rows,
        f"The baselines, on the same {scores.n:,} {items} items. K is an item’s number of choices.",
    )


def _layers(numbers: Numbers, role: str) -> Table:
    scores = numbers.compared["all"]
    readouts = [*scores.readouts(role), "shuffled"]
    rows = [
        [layer, *(scores[role, readout, layer].text() for readout in readouts)]
        for layer in numbers.pair.sources[role].layers
    ]
    caption = f"The {role} model, on {scores.n:,} items. Own answer: {scores[role, 'own'].text()}."
    return Table(["Layer", *(_named(numbers, readout) for readout in readouts)], rows, caption)


def _shares(numbers: Numbers, role: str) -> Table:
    pair = numbers.pair
    labelled = [("Right answer", numbers.shares(role, "answer")[0])]
    labelled.append((NAMES["own"], numbers.shares(role, "own")[0]))
    for readout in numbers.compared["all"].readouts(role):
        each = zip(pair.sources[role].layers, numbers.shares(role, readout), strict=True)
        labelled += [(f"{NAMES[readout]}, layer {layer}", shares) for layer, shares in each]
    places = [reading.position(numbers, i).capitalize() for i in range(pair.n_choices.max())]
    rows = [[name, *(f"{share:.1%}" for share in shares)] for name, shares in labelled]
    return Table(["", *places], rows, f"The {role} model.")


def _examples(numbers: Numbers, items: str) -> Folded:
    pair, role = numbers.pair, READ[items]
    chosen = np.flatnonzero(pair.flipped[items])[:_EXAMPLES]
    rows = []
    for index, item in zip(chosen, pair.table.take(chosen).to_pylist(), strict=True):
        prompt = item["prompt"]
        right, said = (item["choices"][i] for i in (item["answer"], pair.ranked[role][index, 0]))
        shown = prompt if len(prompt) <= _PROMPT_CHARS else "…" + prompt[-_PROMPT_CHARS:]
        rows.append([shown, right[:_CHOICE_CHARS], said[:_CHOICE_CHARS], item["item"]])
    table = Table(["Prompt", "Right answer", f"The {role} model’s", "Item"], rows, labels=3)
    return Folded(f"The first {len(rows)} of the {items} items", [table])


def _sources(pairs: Sequence[Numbers]) -> Table:
    rows = [
        [
            source.name + (f" with {source.adapter}" if source.adapter else ""),
            role,
            (source.revision or "")[:12],
            source.dtype,
            f"{len(source.layers)} of {source.depth}",
            source.fingerprint[:12],
        ]
        for numbers in pairs
        for role, source in numbers.pair.sources.items()
    ]
    return Table(["Model", "Role", "Revision", "Precision", "Layers read", "Store"], rows)
