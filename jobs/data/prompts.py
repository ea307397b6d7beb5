"""The text of a prompt and of its answers: formats, templates and few-shot examples."""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import islice
from string import ascii_uppercase
from typing import Any

import pyarrow as pa

from tailrace.jobs.core.errors import InputError, excerpt
from tailrace.jobs.data.settings import DataSettings
from tailrace.jobs.data.sheet import MAX_CHARACTERS, RowError, Sheet, as_text, log

PATTERNS = {
    "letters": "Question: {question}\n{choices}\nAnswer:",
    "cloze": "Q: {question}\nA:",
    "text": "{question}",
}
# Only a name is looked up. `str.format` would also reach attributes, and trip on other braces.
_FIELD = re.compile(r"(\{\{|\}\}|\{[^\W\d][^{}]*\})")


def answer_texts(choices: Sequence[str], format: str) -> Sequence[str]:
    """What the model would say for each choice, without the space before it."""
    return ascii_uppercase[: len(choices)] if format == "letters" else choices


def write_prompts(sheet: Sheet, format: str, settings: DataSettings) -> None:
    """Fill the `prompt` column of a standardised sheet."""
    if format != "text" and None in (choices := sheet.columns["choices"]):
        raise sheet.error(
            choices.index(None),
            f"the {format} format needs choices. Add them, name them with --choices-columns, "
            "or pass --format text.",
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


def _fill(sheet: Sheet, template: str, questions: list[str | None]) -> list[Any]:
    parts = _FIELD.split(template)
    if set(parts[1::2]) <= {"{{", "}}"}:
        raise InputError("the template has no {question}, so every prompt would be the same.")
    columns = [
        _field(sheet, part, questions) if index % 2 else [part] * len(sheet)
        for index, part in enumerate(parts)
    ]
    return list(map("".join, zip(*columns, strict=True)))


def _field(sheet: Sheet, field: str, questions: list[str | None]) -> list[str]:
    if field in ("{{", "}}"):
        return [field[0]] * len(sheet)
    if field == "{choices}":
        return sheet.each(_lettered, sheet.columns["choices"])
    name = sheet.find(field[1:-1])
    if field == "{question}" or (field in ("{prompt}", "{text}") and not name):
        values = questions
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


def with_examples(items: pa.Table, examples: pa.Table, format: str, shots: int) -> pa.Table:
    """Put before each prompt the first `shots` examples, of its own subject if both have one."""
    by_subject = all("subject" in table.column_names for table in (items, examples))
    if (
        by_subject
        and len(only := examples["subject"].unique()) == 1
        and only[0] not in items["subject"].unique()
    ):
        log.warning("the examples are all of the subject %r, which no item has.", only[0].as_py())
        by_subject = False
    pools: dict[Any, list[tuple[set[Any], str]]] = defaultdict(list)
    for row, keys in zip(examples.to_pylist(), _identities(examples), strict=True):
        if row["answer"] is not None:
            text = f"{row['prompt']} {answer_texts(row['choices'], format)[row['answer']]}\n\n"
            for subject in {None, row["subject"] if by_subject else None}:
                pools[subject].append((keys, text))
    subjects = items["subject"].to_pylist() if by_subject else [None] * items.num_rows
    prompts, leaks = items["prompt"].to_pylist(), 0
    for index, (subject, keys) in enumerate(zip(subjects, _identities(items), strict=True)):
        if len(pool := pools[subject]) < shots:
            which = "" if subject is None else f" of the subject {excerpt(subject)}"
            raise InputError(
                f"--shots-from has {len(pool)} answered examples{which}, and --shots asks for "
                f"{shots}. Add examples, or ask for fewer."
            )
        # An example that is the item itself, or a paraphrase of it, would give the answer away.
        chosen = list(islice((text for other, text in pool if keys.isdisjoint(other)), shots))
        if len(chosen) < shots:
            chosen, leaks = [text for _, text in pool[:shots]], leaks + 1
        prompts[index] = "".join(chosen) + prompts[index]
    if leaks:
        log.warning("%d items are among their own examples: --shots-from has no spare one.", leaks)
    return items.set_column(0, "prompt", pa.array(prompts, pa.string()))


def _identities(table: pa.Table) -> list[set[Any]]:
    facts = table["fact"].to_pylist() if "fact" in table.column_names else [None] * table.num_rows
    rows = zip(table["prompt"].to_pylist(), table["choices"].to_pylist(), facts, strict=True)
    return [{(prompt, *sorted(choices)), fact} - {None} for prompt, choices, fact in rows]
