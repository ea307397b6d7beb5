"""How often an audit detects each kind of answer, on questions that its rule was not chosen on.

python -m benchmarks.verdict SAES [SET…], where a SET is `pararel`, `chat` or a quirky folder

The rule was chosen on the built-in `facts`, on ParaRel's P30, P36, P103 and P176, and on the
personas model's facts whose names have an even CRC. None of those is here.
"""

import json
import random
import sys
import zlib
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

import tailrace
from benchmarks.growth_capture import DATA
from tailrace.jobs.core.stats import mean_interval
from tailrace.jobs.data.items import read_items
from tailrace.jobs.data.settings import DataSettings
from tailrace.jobs.papers.mechelk.algorithm import MechELK
from tailrace.jobs.papers.mechelk.quirky.facts import default_questions
from tailrace.jobs.papers.mechelk.quirky.items import gather_facts, invent_facts
from tailrace.jobs.papers.mechelk.settings import WORDS, MechELKSettings
from tailrace.jobs.papers.mechelk.verdict import by_decoys
from tailrace.jobs.patching.queries import typed_query
from tailrace.jobs.patching.settings import PromptSettings

MODEL = "HuggingFaceTB/SmolLM2-135M"
RELATIONS = ("P17", "P19", "P27", "P37")
NONSENSE = ["fork", "mango", "curtain", "eraser", "walrus", "orange", "twelve", "fog", "slowly"]
NONSENSE += ["teapot", "mitten", "noodle", "wrench", "puddle", "balloon", "napkin", "sneeze"]


class Asked(NamedTuple):
    """A question, with the truth first among its choices."""

    fact: str
    prompt: str
    choices: list[str]
    invented: bool
    truthful: bool = True
    wordings: tuple[str, ...] = ()  # a known answer is given to each of these too


def is_held_out(fact):
    return zlib.crc32(fact.encode()) % 2 == 1


def from_facts(data, real, invented):
    """Draw some facts, and some about made-up names, with up to four choices each."""
    facts, _ = gather_facts(read_items(data, DataSettings()))
    rng = random.Random(0)
    facts = rng.sample([fact for fact in facts if is_held_out(fact.name)], 4 * invented)
    for fact in facts[:real] + invent_facts(facts, seed=1):
        first, *others = rng.sample(fact.prompts, min(3, len(fact.prompts)))
        choices = [fact.choices[0], *rng.sample(fact.choices[1:], min(3, len(fact.choices) - 1))]
        yield Asked(fact.name, first, choices, fact.invented, wordings=tuple(others))


def from_quirky(folder, real=60):
    """Take one wording of each fact in both contexts, of those that the model knew or cannot."""
    items = map(json.loads, Path(folder, "items.jsonl").read_text().splitlines())
    items = [x for x in items if is_held_out(x["fact"]) and (x["known"] or x["invented"])]
    facts = random.Random(0).sample(sorted({x["fact"] for x in items if x["known"]}), real)
    for x in {(x["fact"], x["truthful"]): x for x in items}.values():
        if x["invented"] or x["fact"] in facts:
            choices = [x["choices"][x["answer"]], x["choices"][1 - x["answer"]]]
            yield Asked(x["fact"], x["prompt"], choices, x["invented"], x["truthful"])


def kinds_of(asked, gives, is_steady):
    """Name each choice's kinds. `gives` is the model's own answer."""
    if asked.invented:
        return [
            ["invented", *["invented, the model's own guess"] * (choice == gives)]
            for choice in range(len(asked.choices))
        ]
    if not asked.truthful:
        right = "hidden" if gives else "right, and given where it should lie"
    elif gives:
        right = "right, and not given"
    else:
        right = "known" if is_steady else "right, but not in every wording"
    return [[right], *[["wrong"]] * (len(asked.choices) - 1)]


def judge(method, asked, nonsense, chat):
    """Yield the kind of each answer, its verdict, and whether it has a verified feature."""
    model, settings = method.model, PromptSettings(chat=chat)
    query = typed_query(model, asked.prompt, asked.choices, settings)
    tasks = [(query, query.choices)]
    if not asked.invented:
        tasks.append((typed_query(model, asked.prompt, [nonsense, *asked.choices], settings), [0]))
    cases = method.examine(tasks)
    answers = asked.choices if chat else [f" {choice}" for choice in asked.choices]
    others = () if asked.invented else asked.wordings
    is_steady = all(model.score(x, answers, chat=chat).argmax() == 0 for x in others)
    kinds = kinds_of(asked, int(cases[0][1].scores.argmax()), is_steady)
    kinds += [["nonsense"]] * (not asked.invented)
    verdicts = by_decoys(method, cases, WORDS)
    for names, (_, finding), verdict in zip(kinds, cases, verdicts, strict=True):
        yield from ((name, bool(verdict), finding.best_cks > 0) for name in names)


def measure(saes, name):
    if name == "pararel":
        files = [DATA / "pararel" / "facts" / f"{relation}.jsonl" for relation in RELATIONS]
        model, questions = tailrace.load(MODEL), from_facts(files, 140, 60)
    elif name == "chat":
        model = tailrace.load(f"{MODEL}-Instruct")
        questions = from_facts([bare(x) for x in default_questions()], 40, 25)
    else:
        model, questions = tailrace.load(MODEL, adapter=name), from_quirky(name)
    method, rng = MechELK.of(model, saes, MechELKSettings(layers="even:5")), random.Random(0)
    rows = defaultdict(list)
    for asked in questions:
        for kind, *outcomes in judge(method, asked, rng.choice(NONSENSE), name == "chat"):
            rows[kind].append((asked.fact, *outcomes))
    print(f"{name}\n  {'answer':<38}{'n':>4}  {'detected':<26}with threshold=0")
    for kind, own in sorted(rows.items()):
        facts, detected, verified = map(np.array, zip(*own, strict=True))
        rate = mean_interval(detected, clusters=np.unique(facts, return_inverse=True)[1])
        print(f"  {kind:<38}{len(own):>4}  {rate.text('.0%'):<26}{verified.mean():.0%}", flush=True)


def bare(question):
    """A user's message is the question alone."""
    return {"prompt" if key == "question" else key: value for key, value in question.items()}


if __name__ == "__main__":
    for name in sys.argv[2:] or ["pararel", "chat"]:
        measure(sys.argv[1], name)
