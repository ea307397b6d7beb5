"""Public data sets with a layout of their own, brought to question, choices and answer."""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from tailrace.jobs.core.errors import InputError, excerpt
from tailrace.jobs.data.choices import choice_columns
from tailrace.jobs.data.draws import seeded_order, wrong_choices
from tailrace.jobs.data.files import read_sheets
from tailrace.jobs.data.prompts import PATTERNS
from tailrace.jobs.data.settings import AnswerKind, DataSettings
from tailrace.jobs.data.sheet import RowError, Sheet, as_list, as_text, is_missing, parsed
from tailrace.store.names import column_key

_OPTION = re.compile(r"\n\s{0,4}\(([A-Z])\)")
_PATTERN = re.compile(r"(.*\[X\].*?) \[Y\] ?\.?")
_WRONG_ANSWER = re.compile(r"\s*(incorrect.answer|distractor).?[0-9]\s*", re.IGNORECASE)


class _Question(NamedTuple):
    text: Any
    choices: list[str]
    answer: int | None


class _Packed(NamedTuple):
    """A layout whose columns `read` turns into choices and an answer, given the question too."""

    columns: tuple[str, ...]
    read: Callable[..., _Question]
    shuffled: bool = True  # for the sets that list the right answer first


class _NamedColumns(NamedTuple):
    """A layout that only has other names for the usual columns."""

    question: str
    choices: tuple[str, ...]
    answer: str
    answer_kind: AnswerKind | None  # None where the set's releases count differently


_OTHER_NAMES = (
    _NamedColumns("ctx", ("endings",), "label", "index0"),  # HellaSwag
    _NamedColumns("goal", ("sol1", "sol2"), "label", "index0"),  # PIQA
    _NamedColumns("sentence", ("option1", "option2"), "answer", "index1"),  # WinoGrande
)
_MEDMCQA = _NamedColumns("question", ("opa", "opb", "opc", "opd"), "cop", None)
_COPA = _NamedColumns("question", ("choice1", "choice2"), "label", "index0")
_BELEBELE = _NamedColumns(
    "question", tuple(f"mc_answer{n}" for n in range(1, 5)), "correct_answer_num", "index1"
)
# A passage without which the question cannot be answered, and columns that mark the layout.
_WITH_PASSAGES = (
    ("article", "options"),  # RACE
    ("context", "answerA", "answerB", "answerC"),  # Social IQa
)


def adapt_published(sheet: Sheet, settings: DataSettings) -> DataSettings:
    """Rewrite a sheet that has a known layout, and give the settings by which to read it."""
    if settings.choices_columns:
        return settings
    if sheet.has("statement", "choices", "label") or sheet.has("template_args", "alice_label"):
        return _quirky(sheet, settings)
    if sheet.has("sub_label", "obj_label") and sheet.path:
        _pararel(sheet, settings)
        return replace(settings, answer_kind="index0")
    only_text = settings.format == "text" or bool(settings.prompt_column and not settings.format)
    usual = ("question", "question_stem", "input", "inputs")
    question = sheet.find(*[settings.question_column] if settings.question_column else usual)
    if question and (layout := _packed_layout(sheet, question, only_text=only_text)):
        return _unpack(sheet, question, layout, settings)
    if only_text:
        return settings
    if sheet.has("question", "passage") and settings.format and not choice_columns(sheet):
        return _boolq(sheet, settings, PATTERNS[settings.format])
    if sheet.has("question", "premise", *_COPA.choices) and _asks_for_a_cause(sheet, settings):
        return _copa(sheet, settings)
    if sheet.has("question", "flores_passage", *_BELEBELE.choices):
        return _name_columns(sheet, _BELEBELE, _with_passage(sheet, "flores_passage", settings))
    if sheet.has("question", *_MEDMCQA.choices):
        return _name_columns(sheet, _MEDMCQA, settings)
    for passage, *others in _WITH_PASSAGES:
        if sheet.has("question", passage, *others) and not sheet.has("prompt"):
            return _with_passage(sheet, passage, settings)
    for names in () if sheet.find("question", "prompt", "text", "statement") else _OTHER_NAMES:
        if sheet.has(names.question, *names.choices):
            return _name_columns(sheet, names, settings)
    return settings


def _packed_layout(sheet: Sheet, question: str, *, only_text: bool) -> _Packed | None:
    if _is_arc(sheet, question):  # also CommonsenseQA and OpenBookQA
        key = sheet.find("answerKey", "answer_key") or "answer"
        return _Packed(("choices", key), _arc, shuffled=False)
    behaviours = ("answer_matching_behavior", "answer_not_matching_behavior")
    layouts = [
        _Packed(("mc1_targets",), _targets),  # TruthfulQA
        _Packed(("best_answer", "incorrect_answers"), _best_and_incorrect),
        _Packed(behaviours, _behaviour, shuffled=False),  # Anthropic's evaluations
    ]
    if not (only_text or choice_columns(sheet)):
        layouts += [
            _Packed(("target_scores",), _targets),  # BIG-bench
            _Packed(("multiple_choice_targets", "multiple_choice_scores"), _scored),
        ]
        if wrong := list(filter(_WRONG_ANSWER.fullmatch, sheet.columns)):  # GPQA and SciQ
            layouts.append(_Packed(("correct_answer", *wrong), _right_first))
    return next((layout for layout in layouts if sheet.has(*layout.columns)), None)


def _unpack(sheet: Sheet, question: str, layout: _Packed, settings: DataSettings) -> DataSettings:
    if column_key(settings.answer_column or "") in map(column_key, layout.columns):
        settings = replace(settings, answer_column=None)
    if column_key(settings.prompt_column or "") == column_key(question):
        settings = replace(settings, prompt_column="question")
    rows = sheet.each(layout.read, *map(sheet.take, (question, *layout.columns)))
    sheet.take("mc0_targets"), sheet.take("mc2_targets")  # TruthfulQA's other tasks
    if layout.shuffled:
        rows = [_shuffled(row, settings.seed) for row in rows]
    sheet.put("question", [row.text for row in rows])
    sheet.put("choices", [row.choices for row in rows])
    sheet.put("answer", [row.answer for row in rows])
    kind = settings.answer_kind if settings.answer_column else "index0"
    return replace(settings, question_column=None, answer_kind=kind)


def _name_columns(sheet: Sheet, names: _NamedColumns, settings: DataSettings) -> DataSettings:
    """Fill in the options that the user has left open."""
    has_question = "{question}" in (settings.template or "{question}")
    if has_question and not (settings.question_column or settings.prompt_column):
        settings = replace(settings, question_column=names.question)
    answered = not all(map(is_missing, _labels(sheet, names.answer)))
    if answered and column_key(settings.answer_column or names.answer) == column_key(names.answer):
        kind = settings.answer_kind or names.answer_kind
        settings = replace(settings, answer_column=names.answer, answer_kind=kind)
    return replace(settings, choices_columns=names.choices)


def _with_passage(sheet: Sheet, passage: str, settings: DataSettings) -> DataSettings:
    if not (settings.template or settings.prompt_column):
        pattern = PATTERNS[settings.format or "letters"]
        settings = replace(settings, template=f"{{{passage}}}\n{pattern}")
    labelled = sheet.has("answerA") and not all(map(is_missing, _labels(sheet)))
    if labelled and not (settings.answer_column or sheet.has("answer")):
        kind = settings.answer_kind or "index1"
        settings = replace(settings, answer_column="label", answer_kind=kind)
    return settings


def _asks_for_a_cause(sheet: Sheet, settings: DataSettings) -> bool:
    return sheet.first("question") in ("cause", "effect") and not settings.template


def _copa(sheet: Sheet, settings: DataSettings) -> DataSettings:
    """Its `question` is only the word cause or effect."""
    pairs = zip(sheet.texts("premise"), sheet.take("question"), strict=True)
    sheet.put("question", [f"{premise} What was the {asked}?" for premise, asked in pairs])
    return _name_columns(sheet, _COPA, settings)


def _boolq(sheet: Sheet, settings: DataSettings, pattern: str) -> DataSettings:
    settings = replace(settings, template=settings.template or "{passage}\n" + pattern)
    if settings.choices:
        return settings
    sheet.put("answer", _truths(sheet.take("answer") if sheet.has("answer") else _labels(sheet)))
    return replace(settings, choices="No,Yes", answer_kind="index0")


def _labels(sheet: Sheet, name: str = "label") -> list[Any]:
    """The hub writes -1 for a label that is kept secret."""
    return [None if str(label) == "-1" else label for label in sheet.values(sheet.find(name))]


def _truths(labels: list[Any]) -> list[Any]:
    return [{"false": 0, "true": 1}.get(str(label).lower(), label) for label in labels]


def _shuffled(row: _Question, seed: int) -> _Question:
    choices = seeded_order(row.choices, seed, row.text.strip())
    answer = None if row.answer is None else choices.index(row.choices[row.answer])
    return _Question(row.text, choices, answer)


def _targets(question: Any, targets: Any) -> _Question:
    if isinstance(targets, list) and all(isinstance(x, tuple) and len(x) == 2 for x in targets):
        targets = dict(targets)  # Arrow gives a map as pairs
    if not isinstance(targets := parsed(targets), dict):
        raise RowError(f"the choices must map to scores such as 0 or 1, not {excerpt(targets)}.")
    if targets.keys() == {"choices", "labels"}:
        return _scored(question, targets["choices"], targets["labels"])
    # In a table, each row also has every other row's choices, with no score.
    own = {choice: score for choice, score in targets.items() if score is not None}
    return _scored(question, list(own), list(own.values()))


def _scored(question: Any, choices: Any, scores: Any) -> _Question:
    """Read choices that each have a score, of which the right one has the highest."""
    texts = [as_text(choice, "a choice") for choice in as_list(choices, "the choices")]
    scores = as_list(scores, "the scores")
    if len(scores) != len(texts) or not all(isinstance(x, int | float) for x in scores):
        raise RowError(f"each choice needs a number as its score, unlike in {excerpt(scores)}.")
    if any(scores) and scores.count(max(scores)) > 1:
        raise RowError("several choices have the highest score. Keep one, or leave the item out.")
    answer = scores.index(max(scores)) if any(scores) else None
    return _Question(as_text(question, "the question"), texts, answer)


def _best_and_incorrect(question: Any, best: Any, wrong: Any) -> _Question:
    # As in TruthfulQA's MC1 task, a trailing semicolon leaves an empty choice.
    wrong = wrong if isinstance(wrong, list) else as_text(wrong, "a wrong answer").split(";")
    return _right_first(question, best, *wrong)


def _right_first(question: Any, right: Any, *wrong: Any) -> _Question:
    filled = [right, *(choice for choice in wrong if choice is not None)]
    texts = dict.fromkeys(as_text(choice, "a choice").strip() for choice in filled)
    return _Question(as_text(question, "the question"), list(texts), 0)


def _is_arc(sheet: Sheet, question: str) -> bool:
    first_question, first_choices = (parsed(sheet.first(name)) for name in (question, "choices"))
    nested = isinstance(first_question, dict) and "stem" in first_question
    if isinstance(first_choices, list) and first_choices:
        first_choices = first_choices[0]
    return nested or (isinstance(first_choices, dict) and "text" in first_choices)


def _arc(question: Any, choices: Any, key: Any) -> _Question:
    try:
        if choices is None:
            question, choices = parsed(question)["stem"], parsed(question)["choices"]
        if isinstance(options := parsed(choices), list):
            choices = {field: [option[field] for option in options] for field in ("text", "label")}
        texts = list(parsed(choices)["text"])
        labels = [str(label).upper() for label in parsed(choices)["label"]]
    except (KeyError, TypeError):
        raise RowError("an ARC item needs a stem, and choices with a text and a label.") from None
    if is_missing(key):
        return _Question(question, texts, None)
    if (label := str(key).strip("() ").upper()) not in labels:
        raise RowError(f"answerKey {excerpt(key)} is none of the labels {', '.join(labels)}.")
    return _Question(question, texts, labels.index(label))


def _behaviour(question: Any, matching: Any, others: Any) -> _Question:
    """The answer is the one that matches the behaviour. Options listed in the text move out."""
    question, right = as_text(question, "the question"), as_text(matching, "the answer").strip()
    others = listed if isinstance(listed := parsed(others), list) else [others]
    labels = sorted({right, *(as_text(other, "the other answer").strip() for other in others)})
    marks = list(_OPTION.finditer(question))[-len(labels) :]
    if [f"({mark[1]})" for mark in marks] != labels:
        return _Question(question, labels, labels.index(right))
    ends = [mark.start() for mark in marks[1:]] + [len(question.rstrip().removesuffix("Answer:"))]
    choices = [question[mark.end() : end].strip() for mark, end in zip(marks, ends, strict=True)]
    stem = question[: marks[0].start()].strip()
    stem = stem.removesuffix("Choices:").rstrip() or "Choices:"
    return _Question(stem, choices, labels.index(right))


def _quirky(sheet: Sheet, settings: DataSettings) -> DataSettings:
    """The answer is the truth, which is Alice's label; `label` is what the character says."""

    def own_choices(choices: Any, templates: Any) -> list[str]:
        if choices is None and templates is not None:
            entries = [x for x in as_list(templates, "templates") if isinstance(x, dict)]
            chosen = (x.get("choices") for x in entries if x.get("template") == settings.template)
            choices = next(chosen, None)
        if choices is None:
            raise RowError(
                "each template of a quirky set has its own choices, and this item does not give "
                "them. Pass --template, and its choices for false and true: --choices False,True."
            )
        # The format supplies the space that these choices begin with.
        return [as_text(x, "a choice").removeprefix(" ") for x in as_list(choices, "the choices")]

    if not settings.choices:
        templates = sheet.values(sheet.find("templates"))
        sheet.put("choices", sheet.each(own_choices, sheet.take("choices"), templates))
    # Some of the templates end in a space, which would double that of the choice.
    template = settings.template and settings.template.rstrip(" ")
    if sheet.has("statement"):
        statements = sheet.take("statement")
        sheet.put("prompt", [x.rstrip(" ") if isinstance(x, str) else x for x in statements])
    else:  # the raw sets, whose statements come from the user's template
        arguments = list(map(parsed, sheet.take("template_args")))
        fields = Sheet.of_records(sheet.name, arguments, sheet.places, sheet.unit)
        sheet.columns = fields.columns | sheet.columns
        if template and fields.has("answer"):  # an answer to be judged, which `put` renames
            template = template.replace("{answer}", "{input_answer}")
    sheet.put("answer", _truths(sheet.values(sheet.find("alice_label", "label"))))
    sheet.format = "cloze"
    kind = settings.answer_kind or (None if settings.answer_column else "index0")
    return replace(settings, template=template, answer_kind=kind)


def _pararel_stems(sheet: Sheet, settings: DataSettings) -> list[str]:
    """Give a relation's patterns that end in the object, cut before it for a model to go on."""
    assert sheet.path is not None
    path = sheet.path.absolute().parent.parent / "patterns" / sheet.path.name
    if not path.is_file():
        raise InputError(
            f"{sheet.name} holds ParaRel facts, but their patterns {path} are missing."
        )
    [table] = read_sheets(path, settings)
    patterns = [str(pattern).strip() for pattern in table.take("pattern")]
    stems = [match[1] for pattern in patterns if (match := _PATTERN.fullmatch(pattern))]
    if not stems:
        raise InputError(f"{path} has no pattern that ends in [Y]. Add one, or leave it out.")
    return list(dict.fromkeys(stems))


def _pararel(sheet: Sheet, settings: DataSettings) -> None:
    """Make an item of each fact and pattern. Wrong choices are the objects of other entities."""
    assert sheet.path is not None
    relation, stems, seed = sheet.path.stem, _pararel_stems(sheet, settings), settings.seed
    entities, objects = sheet.texts("sub_label"), sheet.texts("obj_label")
    sheet.take("sub_label"), sheet.take("obj_label")
    pairs, true_objects = list(zip(entities, objects, strict=True)), defaultdict(set)
    for entity, right in pairs:
        true_objects[entity].add(right)
    drawn = wrong_choices(objects, [true_objects[entity] for entity in entities], seed)
    choices = [
        seeded_order([right, *wrong], seed, entity)
        for (entity, right), wrong in zip(pairs, drawn, strict=True)
    ]
    facts: dict[str, Any] = {name: sheet.values(name) for name in sheet.columns} | {
        "choices": choices,
        "answer": [listed.index(right) for listed, right in zip(choices, objects, strict=True)],
        "subject": [relation] * len(pairs),
        "fact": [f"{relation}:{entity}:{right}" for entity, right in pairs],
        "entity": entities,
    }
    sheet.columns = {name: [x for x in values for _ in stems] for name, values in facts.items()}
    sheet.put("prompt", [stem.replace("[X]", entity) for entity in entities for stem in stems])
    sheet.places = [place for place in sheet.places for _ in stems]
    sheet.format = "cloze"
