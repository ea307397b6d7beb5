"""The options that say how data becomes prompts: one for each field of DataSettings."""

import argparse
import re
from typing import get_args

from tailrace.jobs.data.settings import AnswerKind, Format


def add_data_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("prompts").add_argument
    add(
        "--format",
        choices=get_args(Format),
        help="default: letters where items have choices, else text",
    )
    add(
        "--template",
        type=_unescape,
        help=r"a pattern with {question}, {choices} or any column; \n is a line break",
    )
    add("--chat", action="store_true", help="put each prompt in the model's chat template")
    add("--date", metavar="2025-01-31", help="for a chat template that prints one (default: today)")
    add("--sample", type=int, metavar="N", help="use N items, drawn by the seed")
    add("--seed", type=int, metavar="N", help="for the sample and shuffled choices (default: 42)")
    add("--shots", type=int, metavar="N", help="put N answered examples before each prompt")
    add("--shots-from", metavar="DATA", help="where the examples come from")

    group = parser.add_argument_group("reading files")
    add = group.add_argument
    add("--question-column", metavar="NAME", help="the column that goes into the pattern")
    add("--prompt-column", metavar="NAME", help="a column of prompts to use as typed")
    add("--choices-columns", metavar="A,B", help="a column for each choice, or one of lists")
    add("--answer-column", metavar="NAME", help="the column of right answers")
    add(
        "--answer-kind",
        choices=get_args(AnswerKind),
        help="what an answer is, if the file leaves it open",
    )
    add_file_options(group)


def add_file_options(parser: argparse._ActionsContainer) -> None:
    """Those that any table or corpus may need."""
    add = parser.add_argument
    add("--delimiter", type=_unescape, metavar="CHAR", help="between cells (default: detected)")
    add("--encoding", metavar="NAME", help="of text files (default: utf-8)")


def _unescape(text: str) -> str:
    r"""A shell passes \n and \t on as two characters. \\ is a backslash."""
    return re.sub(r"\\([nt\\])", lambda match: {"n": "\n", "t": "\t"}.get(match[1], "\\"), text)
