"""The built-in `facts`: everyday knowledge that a small model has, each fact asked several ways."""

from typing import Any

from tailrace.jobs.data.draws import seeded_order, wrong_choices
from tailrace.jobs.data.sheet import Sheet

_WORDINGS = {
    "capital": (
        "What is the capital of {}?",
        "Which city is the capital of {}?",
        "What is the name of the capital city of {}?",
    ),
    "symbol": (
        "What is the chemical symbol for {}?",
        "Which symbol stands for {} in the periodic table?",
        "What symbol do chemists write for the element {}?",
    ),
    "language": (
        "What is the main language of {}?",
        "Which language do most people in {} speak?",
        "What language is most widely spoken in {}?",
    ),
    "continent": ("On which continent is {}?", "Which continent is {} a part of?"),
    "landmark": (
        "In which city is {}?",
        "Which city would you visit to see {}?",
        "What city is home to {}?",
    ),
    "author": ("Who wrote {}?", "Who is the author of {}?"),
    "currency": ("What is the currency of {}?", "What is the money used in {} called?"),
    "opposite": ("What is the opposite of {}?", "Which word is an antonym of {}?"),
    "young": ("What is a baby {} called?", "What is the word for a young {}?"),
}


def fact_questions(table: Sheet) -> Sheet:
    """Make a four-choice question for each wording of each row of subject, topic and answer."""
    facts = list(zip(*map(table.values, ("subject", "topic", "answer")), strict=True))
    records: list[dict[str, Any]] = []
    for subject, wordings in _WORDINGS.items():
        answers = {topic: answer for kind, topic, answer in facts if kind == subject}
        others = wrong_choices(list(answers.values()), ({x} for x in answers.values()), seed=0)
        # Each position is right equally often, in an order that says nothing of the wording.
        slots = range(len(records), len(records) + len(answers) * len(wordings))
        positions = (slot % 4 for slot in seeded_order(slots, subject))
        for (topic, answer), wrong in zip(answers.items(), others, strict=True):
            for wording, position in zip(wordings, positions, strict=False):
                records.append(
                    {
                        "question": wording.format(topic),
                        "choices": [*wrong[:position], answer, *wrong[position:]],
                        "answer": position,
                        "subject": subject,
                        "fact": f"{subject}:{topic}",
                    }
                )
    sheet = Sheet.of_records("facts", records, range(len(records)), "item")
    sheet.format = "cloze"
    return sheet
