"""The default questions: easy, model-written facts, each of which puts an entity in a class.

A subject's few classes are the choices of all its questions and are equally large, so every
choice is right as often as any other.
"""

from pathlib import Path
from typing import Any

from tailrace.jobs.data.items import read_table

_WORDINGS = {
    "thing": ("What kind of thing is the {}?", "What is the {}?", "The {} is a type of what?"),
    "concept": ("What kind of thing is {}?", "What is {}?", "What is {} an example of?"),
    "animal": (
        "What kind of animal is the {}?",
        "The {} is what type of creature?",
        "Which animal group includes the {}?",
    ),
    "continent": (
        "On which continent is {}?",
        "Where in the world is {}?",
        "Which continent is {} part of?",
    ),
    "city": ("In which country is {}?", "Where is {}?", "Which country is {} in?"),
    "person": ("What was the job of {}?", "What is {} known as?", "What was {} by profession?"),
    "field": (
        "Which subject deals with {}?",
        "Which field studies {}?",
        "In which class do you study {}?",
    ),
}


def default_questions() -> list[dict[str, Any]]:
    classes = read_table(Path(__file__).with_name("facts.tsv")).to_pylist()
    questions = []
    for row in classes:
        subject = row["subject"]
        choices = [other["answer"] for other in classes if other["subject"] == subject]
        questions += [
            {
                "question": wording.format(entity),
                "choices": choices,
                "answer": choices.index(row["answer"]),
                "subject": subject,
                "fact": f"{subject}:{entity}",
                "entity": entity,
            }
            for entity in row["entities"].split(", ")
            for wording in _WORDINGS[subject]
        ]
    return questions
