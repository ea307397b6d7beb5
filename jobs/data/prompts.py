"""The text of a prompt and of its answers: formats, templates and few-shot examples."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import islice
from string import ascii_uppercase
from typing import Any

import pyarrow as pa

from tailrace.engine.messages import spaced
from tailrace.jobs.core.errors import InputError, excerpt
from tailrace.jobs.core.splits import Relations
from tailrace.jobs.data.settings import DataSettings
from tailrace.jobs.data.sheet import MAX_CHARACTERS, RowError, Sheet, as_text

PATTERNS = {
    "letters": "Question: {question}\n{choices}\nAnswer:",
    "cloze": "Q: {question}\nA:",
    "text": "{question}",
}
# Only a name is looked up. `str.format` would also reach attributes, and trip on other braces.
_FIELD = re.compile(r"(\{\{|\}\}|\{[^\W\d][^{}]*\})")


def answer_texts(choices: Sequence[str], format: str) -> Sequence[str]:
    """Give what the model would say for each choice, without the space before it."""
    return ascii_uppercase[: len(choices)] if format == "letters" else choices


def write_prompts(sheet: Sheet, format: str, settings: DataSettings) -> None:
    """Fill the `prompt` column of a standardised sheet."""
    if format != "text" and None in (choices := sheet.columns["choices"]):
        raise sheet.error(
            choices.index(None),
            f"the {format} format needs choices. Add them, or name them with --choices-columns. "
            "Statements with no choices are for `capture --format text`, and then `probe`.",
        )
    typed, questions = sheet.values("prompt"), sheet.values("question")
    if sheet.format == "cloze" and format == "letters" and not any(questions):
        typed, questions = questions, typed  # these prompts do not list their choices
    if settings.template:
        texts = [question or text for question, text in zip(questions, typed, strict=True)]
        prompts = _fill(sheet, settings.template, texts)
    elif any(questions):
        filled = _fill(sheet, PATTERNS[format], [question or "" for question in questions])
        prompts = [
            text or (prompt if question else None)
            for text, question, prompt in zip(typed, questions, filled, strict=True)
        ]
    else:
        prompts = typed

    def finish(prompt: str | None, messages: Any, ids: list[int] | None) -> str:
        if (messages or ids) and (settings.template or settings.shots):
            raise RowError("--template and --shots do not apply to messages or token ids.")
        if ids and (settings.chat or format != "text"):
            raise RowError("token ids are used as they are: pass --format text and no --chat.")
        if messages:
            prompt = "\n".join(f"{message['role']}: {message['content']}" for message in messages)
        prompt = prompt or " ".join(map(str, ids or ()))
        if len(prompt) > MAX_CHARACTERS:
            raise RowError(f"the prompt has over {MAX_CHARACTERS:,} characters. Split it.")
        return prompt

    sources = sheet.values("messages"), sheet.values("input_ids")
    sheet.columns["prompt"] = sheet.each(finish, prompts, *sources)


def fill_pattern(items: pa.Table, pattern: str, questions: Sequence[str]) -> list[str]:
    """Write each of `questions` into a pattern, with the other fields from its row of `items`."""
    return _fill(Sheet.of_table("the items", items), pattern, questions)


def _fill(sheet: Sheet, template: str, questions: Sequence[str | None]) -> list[Any]:
    parts = _FIELD.split(template)
    if set(parts[1::2]) <= {"{{", "}}"}:
        raise InputError("the template has no {question}, so every prompt would be the same.")
    columns = [
        _field(sheet, part, questions) if index % 2 else [part] * len(sheet)
        for index, part in enumerate(parts)
    ]
    return list(map("".join, zip(*columns, strict=True)))


def _field(sheet: Sheet, field: str, questions: Sequence[str | None]) -> list[str]:
    if field in ("{{", "}}"):
        return [field[0]] * len(sheet)
    if field == "{choices}":
        return sheet.each(_lettered, sheet.values("choices"))
    name = sheet.find(field[1:-1])
    if field == "{question}" or (field in ("{prompt}", "{text}") and not name):
        values: Sequence[Any] = questions
    elif name and name != "answer":
        values = sheet.values(name)
    else:
        known = dict.fromkeys(["question", "choices", *sheet.columns])
        raise InputError(
            f"the template's {field} is not a field of {sheet.name}. Use one of "
            f"{', '.join(name for name in known if name != 'answer')}; write a brace as {{{{."
        )
    return sheet.each(lambda value: as_text(value, f"the template's {field}"), values)


def _lettered(choices: list[str] | None) -> str:
    if choices is None:
        raise RowError("the template has {choices}, but this item has none.")
    return "\n".join(
        [f"{a}. {choice}" for a, choice in zip(ascii_uppercase, choices, strict=False)]
    )


def with_examples(
    items: pa.Table,
    examples: pa.Table,
    format: str,
    settings: DataSettings,
    locate: Callable[[int], str],
) -> pa.Table:
    """Put before each prompt the first examples that are not related to it.

    They are of the item's own subject, unless it has none or there is only one to choose from.
    """
    example_groups, related = _related_groups(items, examples, settings.template)
    subjects, example_subjects = _subjects(items), _subjects(examples)
    only, *others = set(example_subjects)
    if not others and (only is None or only not in subjects):
        subjects = [None] * len(items)
    pools: dict[Any, list[tuple[int, str]]] = defaultdict(list)  # None has every example
    rows = examples.select(["prompt", "choices", "answer"]).to_pylist()
    for row, subject, group in zip(rows, example_subjects, example_groups, strict=True):
        if row["answer"] is not None:
            answer = spaced(row["prompt"], answer_texts(row["choices"], format)[row["answer"]])
            for pool in {None, subject}:
                pools[pool].append((group, f"{row['prompt']}{answer}\n\n"))
    prompts, shots = items["prompt"].to_pylist(), settings.shots
    for item, subject in enumerate(subjects):
        if len(own := pools[subject]) < shots:
            which = "" if subject is None else f" of the subject {excerpt(subject)}"
            raise InputError(
                f"--shots-from has {len(own)} answered examples{which}, and --shots asks for "
                f"{shots}. Add examples, or ask for fewer."
            )
        unrelated = (text for group, text in own if group not in related[item])
        if len(chosen := list(islice(unrelated, shots))) < shots:
            raise InputError(
                f"{locate(item)}: --shots asks for {shots} examples, and --shots-from has "
                f"{len(chosen)} that are not this item, a copy or a paraphrase, which would give "
                "its answer away. Add examples, or ask for fewer."
            )
        prompts[item] = "".join(chosen) + prompts[item]
    return items.set_column(0, "prompt", pa.array(prompts, pa.string()))


def _related_groups(
    items: pa.Table, examples: pa.Table, template: str | None
) -> tuple[list[int], list[set[int]]]:
    """Give each example's group, and for each item the groups that it is related to."""
    ours, theirs = (Relations.of(table, template=template) for table in (items, examples))
    group_of_key = dict(zip(theirs.keys, theirs.groups[theirs.owners].tolist(), strict=True))
    related = defaultdict(set)
    for key, group in zip(ours.keys, ours.groups[ours.owners].tolist(), strict=True):
        if key in group_of_key:
            related[group].add(group_of_key[key])
    return theirs.groups.tolist(), [related[group] for group in ours.groups.tolist()]


def _subjects(table: pa.Table) -> list[Any]:
    return table["subject"].to_pylist() if "subject" in table.column_names else [None] * len(table)
