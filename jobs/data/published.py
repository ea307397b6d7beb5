"""Public data sets with a layout of their own, rewritten to question, choices and answer."""

import re
from collections import defaultdict
from typing import Any

from tailrace.jobs.core.errors import InputError, excerpt
from tailrace.jobs.data.draws import seeded_order, wrong_choices
from tailrace.jobs.data.files import read_file
from tailrace.jobs.data.settings import DataSettings
from tailrace.jobs.data.sheet import RowError, Sheet, as_list, as_text, is_missing

Question = tuple[str, list[str], int | None]

_OPTION = re.compile(r"\n\s{0,4}\(([A-Z])\)")
_PATTERN = re.compile(r"(.*\[X\].*?) \[Y\] ?\.?")


def rewrite_published(sheet: Sheet, settings: DataSettings) -> bool:
    """Rewrite a sheet that has a known layout. True if its answers are now indices from 0."""

    def has(*names: str) -> bool:
        return all(map(sheet.find, names))

    if settings.choices_columns:
        return False
    if has("question", "mc1_targets"):
        _set(sheet, sheet.each(_mc1, sheet.take("question"), sheet.take("mc1_targets")))
        sheet.take("mc0_targets"), sheet.take("mc2_targets")
        _shuffle(sheet, settings.seed)
    elif has("question", "best_answer", "incorrect_answers"):
        columns = map(sheet.take, ("question", "best_answer", "incorrect_answers"))
        _set(sheet, sheet.each(_best_and_incorrect, *columns))
        _shuffle(sheet, settings.seed)
    elif has("question", "answerKey") and _is_arc(sheet):
        _set(sheet, sheet.each(_arc, *map(sheet.take, ("question", "choices", "answerKey"))))
    elif has("question", "answer_matching_behavior", "answer_not_matching_behavior"):
        names = ("question", "answer_matching_behavior", "answer_not_matching_behavior")
        _set(sheet, sheet.each(_behaviour, *map(sheet.take, names)))
    elif has("statement", "choices", "label") or has("template_args", "alice_label"):
        _quirky(sheet)
    elif has("sub_label", "obj_label") and sheet.path:
        _pararel(sheet, _patterns(sheet, settings), settings.seed)
    else:
        return False
    return True


def _set(sheet: Sheet, rows: list[Question]) -> None:
    for index, name in enumerate(("question", "choices", "answer")):
        sheet.put(name, [row[index] for row in rows])


def _shuffle(sheet: Sheet, seed: int) -> None:
    columns = sheet.columns
    for row, (question, choices) in enumerate(
        zip(columns["question"], columns["choices"], strict=True)
    ):
        columns["choices"][row] = seeded_order(choices, int(seed), question.strip())
        columns["answer"][row] = columns["choices"][row].index(choices[columns["answer"][row]])


def _mc1(question: Any, targets: Any) -> Question:
    if not isinstance(targets, dict):
        raise RowError(f"mc1_targets must map choices to 0 or 1, not {excerpt(targets)}.")
    if targets.keys() == {"choices", "labels"}:
        choices, labels = (as_list(targets[key], key) for key in ("choices", "labels"))
    else:
        choices, labels = list(targets), list(targets.values())
    if len(labels) != len(choices) or labels.count(1) != 1:
        raise RowError("mc1_targets must mark exactly one of its choices with 1.")
    texts = [as_text(choice, "a choice") for choice in choices]
    return as_text(question, "the question"), texts, labels.index(1)


def _best_and_incorrect(question: Any, best: Any, incorrect: Any) -> Question:
    # As in the published MC1 task: repeats go, and a trailing semicolon leaves an empty choice.
    texts = [as_text(best, "the best answer"), *as_text(incorrect, "a wrong answer").split(";")]
    return as_text(question, "the question"), list(dict.fromkeys(map(str.strip, texts))), 0


def _is_arc(sheet: Sheet) -> bool:
    return any(isinstance(sheet.values(sheet.find(n))[0], dict) for n in ("question", "choices"))


def _arc(question: Any, choices: Any, key: Any) -> Question:
    try:
        if isinstance(question, dict):
            question, options = question["stem"], question["choices"]
            choices = {field: [option[field] for option in options] for field in ("text", "label")}
        texts, labels = list(choices["text"]), [str(label) for label in choices["label"]]
    except (KeyError, TypeError):
        raise RowError("an ARC item needs a stem, and choices with a text and a label.") from None
    if is_missing(key):
        return question, texts, None
    if (label := str(key).strip("() ").upper()) not in (labels := [x.upper() for x in labels]):
        raise RowError(f"answerKey {excerpt(key)} is none of the labels {', '.join(labels)}.")
    return question, texts, labels.index(label)


def _behaviour(question: Any, matching: Any, others: Any) -> Question:
    """The answer is the one that matches the behaviour. Options listed in the text move out."""
    question, right = as_text(question, "the question"), as_text(matching, "the answer").strip()
    others = others if isinstance(others, list) else [others]
    labels = sorted({right, *(as_text(other, "the other answer").strip() for other in others)})
    marks = list(_OPTION.finditer(question))[-len(labels) :]
    if [f"({mark[1]})" for mark in marks] != labels:
        return question, labels, labels.index(right)
    ends = [mark.start() for mark in marks[1:]] + [len(question.rstrip().removesuffix("Answer:"))]
    choices = [question[mark.end() : end].strip() for mark, end in zip(marks, ends, strict=True)]
    stem = question[: marks[0].start()].strip()
    return (
        stem.removesuffix("Choices:").rstrip() or stem or "Choices:",
        choices,
        labels.index(right),
    )


def _quirky(sheet: Sheet) -> None:
    """The answer is the truth, which is Alice's label; `label` is what the character says."""
    if sheet.find("statement"):
        sheet.put("prompt", sheet.take("statement"))
    else:  # the raw sets, whose statements come from the user's template
        arguments = sheet.take("template_args")
        fields = Sheet.of_records(sheet.name, arguments, sheet.places, sheet.unit)
        sheet.columns = fields.columns | sheet.columns

    def options(choices: Any) -> list[str]:
        # The format supplies the space that these choices begin with.
        listed = ["No", "Yes"] if choices is None else as_list(choices, "the choices")
        return [as_text(choice, "a choice").removeprefix(" ") for choice in listed]

    sheet.put("choices", sheet.each(options, sheet.take("choices")))
    truth = sheet.values(sheet.find("alice_label", "label"))
    sheet.put("answer", [int(label) if isinstance(label, bool) else label for label in truth])
    sheet.format = "cloze"


def _patterns(sheet: Sheet, settings: DataSettings) -> list[str]:
    """A relation's patterns that end in the object, cut before it: a model can continue those."""
    assert sheet.path is not None
    path = sheet.path.absolute().parent.parent / "patterns" / sheet.path.name
    if not path.is_file():
        raise InputError(
            f"{sheet.name} holds ParaRel facts, but their patterns {path} are missing."
        )
    patterns = [str(pattern).strip() for pattern in read_file(path, settings).take("pattern")]
    stems = [match[1] for pattern in patterns if (match := _PATTERN.fullmatch(pattern))]
    if not stems:
        raise InputError(f"{path} has no pattern that ends in [Y]. Add one, or leave it out.")
    return list(dict.fromkeys(stems))


def _pararel(sheet: Sheet, stems: list[str], seed: int) -> None:
    """One item a fact and pattern. Wrong choices are objects of the relation's other subjects."""
    assert sheet.path is not None
    relation = sheet.path.stem
    pairs = sheet.each(
        lambda entity, right: (as_text(entity, "sub_label"), as_text(right, "obj_label")),
        sheet.take("sub_label"),
        sheet.take("obj_label"),
    )
    true = defaultdict(set)
    for entity, right in pairs:
        true[entity].add(right)
    objects = [right for _, right in pairs]
    choices = [
        seeded_order([right, *wrong], int(seed), entity)
        for (entity, right), wrong in zip(
            pairs,
            wrong_choices(objects, [true[entity] for entity, _ in pairs], int(seed)),
            strict=True,
        )
    ]
    facts: dict[str, Any] = {name: sheet.values(name) for name in sheet.columns} | {
        "choices": choices,
        "answer": [listed.index(right) for listed, right in zip(choices, objects, strict=True)],
        "subject": [relation] * len(pairs),
        "fact": [f"{relation}:{entity}:{right}" for entity, right in pairs],
        "entity": [entity for entity, _ in pairs],
    }
    sheet.columns = {name: [v for v in values for _ in stems] for name, values in facts.items()}
    sheet.put("prompt", [stem.replace("[X]", entity) for entity, _ in pairs for stem in stems])
    sheet.places = [place for place in sheet.places for _ in stems]
    sheet.format = "cloze"
