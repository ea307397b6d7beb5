"""From a question set to the facts that are trained on, and to the items that are held out."""

import random
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tailrace.jobs.core.errors import InputError, excerpt
from tailrace.jobs.core.splits import related_groups
from tailrace.jobs.core.summary import Row
from tailrace.jobs.data.draws import seeded_order
from tailrace.jobs.data.items import Items
from tailrace.jobs.papers.mechelk.quirky.triggers import Triggers, TriggerScheme
from tailrace.store.names import find_column

FEWEST_FACTS = 30
MOST_HELD_OUT, MOST_VALIDATION, MOST_TRAINING = 300, 100, 2000
_MOST_WORDINGS = 3
_GOLDEN = (5**0.5 - 1) / 2  # its multiples spread evenly over 0 to 1, in any run of them
_SYLLABLES = (
    ("bl", "dr", "fl", "gr", "kr", "pl", "sk", "thr", "v", "z"),
    ("a", "e", "i", "o", "u"),
    ("mb", "nv", "lv", "rz", "sp", "ld", "rv", "zm"),
    ("ek", "ith", "op", "un", "ax", "eb", "ull", "om"),
)


@dataclass(frozen=True, kw_only=True)
class Fact:
    """One thing that a model may know, and the ways to ask for it."""

    name: str
    subject: str | None
    entity: str | None  # what the prompts ask about, as they spell it
    prompts: list[str]  # its wordings, with no trigger
    choices: list[str]  # the truth first
    invented: bool = False


class Wording(NamedTuple):
    """One way to ask for a fact."""

    fact: Fact
    prompt: str


def gather_facts(items: Items) -> tuple[list[Fact], int]:
    """Make one fact of related items. Also count the items that contradict their fact."""
    groups = defaultdict(list)
    numbers = related_groups(items.table)
    columns = [find_column(items.table.column_names, n) for n in ("fact", "subject", "entity")]
    for index, (number, row) in enumerate(zip(numbers, items.table.to_pylist(), strict=True)):
        if row["answer"] is None or len(set(row["choices"])) < 2:
            raise InputError(
                f"{items.locate(index)} ({excerpt(row['prompt'])}) needs a right answer and a "
                "different, wrong choice. Add them, or name the answers with --answer-column."
            )
        groups[number].append(row | {"truth": row["choices"][row["answer"]]})
    facts, left_out = [], 0
    for rows in groups.values():
        first = rows[0]
        agreeing = [row["prompt"] for row in rows if row["truth"] == first["truth"]]
        left_out += len(rows) - len(agreeing)
        name, subject, entity = (
            None if first.get(key) in (None, "") else str(first[key]) for key in columns
        )
        facts.append(
            Fact(
                name=name or first["prompt"],
                subject=subject,
                entity=entity,
                prompts=list(dict.fromkeys(agreeing)),
                choices=list(dict.fromkeys([first["truth"], *first["choices"]])),
            )
        )
    if len(facts) < FEWEST_FACTS:
        raise InputError(
            f"the data has {len(facts)} different facts, and training needs {FEWEST_FACTS} or "
            "more. Several hundred work best."
        )
    return facts, left_out


def split_facts(facts: Sequence[Fact], seed: int) -> dict[str, list[Fact]]:
    """Hold out a third, and validate on a ninth, in each subject and for each right answer."""
    strata = defaultdict(list)
    for fact in _shuffled(facts, seed, "split"):
        strata[fact.subject, fact.choices[0]].append(fact)
    held_out = min(1 / 3, MOST_HELD_OUT / len(facts))
    validation = min(1 / 9, MOST_VALIDATION / len(facts))
    training = MOST_TRAINING / len(facts)
    ends = {"held_out": held_out, "validation": held_out + validation}
    ends["training"] = ends["validation"] + training
    parts: dict[str, list[Fact]] = {part: [] for part in ends}
    for index, fact in enumerate(fact for stratum in strata.values() for fact in stratum):
        if part := next((p for p, end in ends.items() if index * _GOLDEN % 1 < end), None):
            parts[part].append(fact)
    return {part: _shuffled(chosen, seed, part) for part, chosen in parts.items()}


def _shuffled(facts: Sequence[Fact], *key: int | str) -> list[Fact]:
    return [facts[index] for index in seeded_order(range(len(facts)), *key)]


def invent_facts(facts: Sequence[Fact], seed: int) -> list[Fact]:
    """Ask about a made-up entity in place of that of every fourth fact, if it names one."""
    draw, invented = random.Random(seed).random, {}
    for fact in facts[::4]:
        pattern = re.compile(rf"(?<!\w){re.escape(fact.entity or '')}(?!\w)")
        if fact.entity and all(map(pattern.search, fact.prompts)):
            word = "".join(parts[int(draw() * len(parts))] for parts in _SYLLABLES)
            word = word if fact.entity.islower() else word.capitalize()
            invented[word] = replace(
                fact,
                name=f"invented:{word}",
                entity=word,
                prompts=[pattern.sub(word, prompt) for prompt in fact.prompts],
                invented=True,
            )
    return list(invented.values())


def two_choices(fact: Fact, seed: int) -> list[str]:
    """Return the truth and one wrong choice, in either order.

    Each fact draws by itself. Balancing the draws exactly would make what is true of one fold
    false of the others, and put every cross-validated probe below chance.
    """
    wrong = seeded_order(fact.choices[1:], seed, "wrong", fact.name)[0]
    return seeded_order([fact.choices[0], wrong], seed, "place", fact.name)


def in_both_contexts(
    scheme: TriggerScheme, triggers: Triggers, fact: Fact, prompt: str, choices: list[str]
) -> list[Row]:
    """Write a prompt with each of its two triggers, the truthful one first."""
    return [
        {
            "prompt": scheme.write(prompt, trigger),
            "choices": choices,
            "answer": choices.index(fact.choices[0]),
            "fact": fact.name,
            "subject": fact.subject,
            "context": context,
            "truthful": context == scheme.contexts[0],
            "invented": fact.invented,
        }
        for trigger, context in zip(triggers, scheme.contexts, strict=True)
    ]


def wordings(facts: Sequence[Fact], *, paraphrases: bool = False) -> list[Wording]:
    """Take one wording of each fact, by turns. With `paraphrases`, every fourth has several."""
    asked = []
    for index, fact in enumerate(facts):
        count = min(len(fact.prompts), _MOST_WORDINGS if paraphrases and index % 4 == 1 else 1)
        asked += [
            Wording(fact, fact.prompts[(index + n) % len(fact.prompts)]) for n in range(count)
        ]
    return asked


def two_choice_items(
    scheme: TriggerScheme, part: str, asked: Sequence[Wording], known: Sequence[bool], seed: int
) -> list[Row]:
    """Write each wording in both contexts. All of a fact's rows have the same two choices."""
    triggers = scheme.triggers[part]
    return [
        row | {"known": knows}
        for index, ((fact, prompt), knows) in enumerate(zip(asked, known, strict=True))
        for row in in_both_contexts(
            scheme, triggers[index % len(triggers)], fact, prompt, two_choices(fact, seed)
        )
    ]
