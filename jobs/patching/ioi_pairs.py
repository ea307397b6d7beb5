"""The built-in pairs for indirect object identification (Wang et al. 2022), from our templates.

A prompt names two people and then one of them again, the subject. The other is the answer.
"""

from collections import Counter
from collections.abc import Callable

import numpy as np

IOI_NAMES = ("ioi", "ioi/abc")
N_PAIRS = 240

# {one} and {two} are the subject and the indirect object, in either order.
_TEMPLATES = (
    "When {one} and {two} stopped at the {place}, {subject} gave a {thing} to",
    "When {one} and {two} arrived at the {place}, {subject} handed a {thing} to",
    "After {one} and {two} left the {place}, {subject} gave the {thing} to",
    "While {one} and {two} were waiting at the {place}, {subject} passed a {thing} to",
    "Yesterday, {one} and {two} met at the {place}. {subject} gave a {thing} to",
    "Later, {one} and {two} walked to the {place}. {subject} offered a {thing} to",
    "That day, {one} and {two} were talking in the {place}, and {subject} gave a {thing} to",
    "As {one} and {two} were leaving the {place}, {subject} wanted to give a {thing} to",
    "Once {one} and {two} had found a {thing} in the {place}, {subject} gave it to",
    "On Monday, {one} and {two} spent an hour at the {place}. {subject} then gave a {thing} to",
)
# Many, since the logit difference depends more on the names than on the template.
_PEOPLE = (
    "Aaron", "Adam", "Alex", "Alice", "Allison", "Amanda", "Amber", "Amy", "Andrea", "Angela",
    "Anna", "Ashley", "Brandon", "Brian", "Brittany", "Caleb", "Carlos", "Caroline", "Chloe",
    "Christina", "Claire", "Cody", "Connor", "Daniel", "Danielle", "David", "Derek", "Diana",
    "Dylan", "Elena", "Emily", "Emma", "Eric", "Erin", "Ethan", "Evan", "Grace", "Hannah",
    "Heather", "Holly", "Ian", "Isaac", "Jacob", "Jared", "Jason", "Jenna", "Jeremy", "Jessica",
    "Joel", "Julia", "Justin", "Karen", "Katie", "Keith", "Kevin", "Kyle", "Laura", "Lauren",
    "Leah", "Liam", "Logan", "Lucas", "Lucy", "Marcus", "Mary", "Megan", "Melissa", "Michelle",
    "Molly", "Monica", "Natalie", "Nathan", "Nicole", "Noah", "Olivia", "Owen", "Patrick",
    "Rachel", "Rebecca", "Ryan", "Samantha", "Sarah", "Sean", "Seth", "Sophie", "Stephanie",
    "Tara", "Tiffany", "Todd", "Travis", "Trevor", "Tyler", "Vanessa", "Victor", "Wendy", "Zach",
)  # fmt: skip
_PLACES = (
    "store", "park", "office", "library", "station", "market", "garden", "school", "museum",
    "hotel",
)  # fmt: skip
_THINGS = (
    "book", "drink", "ring", "letter", "ticket", "ball", "key", "gift", "pen", "coin",
)  # fmt: skip


def ioi_rows(name: str, count_tokens: Callable[[str], int]) -> list[dict[str, str]]:
    """Return the rows of `ioi` or of `ioi/abc`, which have the same clean prompts.

    In `ioi` the corrupted prompt repeats the other person, so the two differ from the second
    subject on. In `ioi/abc` it has three new people, as in the paper. All the names have equally
    many tokens, by `count_tokens`, so that a pair's prompts line up.
    """
    lengths = {person: count_tokens(f" {person}") for person in _PEOPLE}
    [(usual, _)] = Counter(lengths.values()).most_common(1)
    people = [person for person in _PEOPLE if lengths[person] == usual]
    rng, rows = np.random.default_rng(0), []
    for index in range(N_PAIRS):
        subject, other, *strangers = rng.choice(people, 5, replace=False).tolist()
        fill = _TEMPLATES[index // 2 % len(_TEMPLATES)].format
        clean = {"place": rng.choice(_PLACES), "thing": rng.choice(_THINGS), "subject": subject}
        clean["one"], clean["two"] = (subject, other) if index % 2 else (other, subject)
        changed = {"subject": other}
        if name == "ioi/abc":
            changed = dict(zip(("one", "two", "subject"), strangers, strict=True))
        prompts = {"clean": fill(**clean), "corrupted": fill(**clean | changed)}
        rows.append(prompts | {"answer": other, "wrong": subject})
    return rows
