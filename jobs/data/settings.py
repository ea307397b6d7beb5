"""The options that say how data is read, and how it becomes prompts."""

import datetime
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, TypeAlias, Union

from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.option_types import Count, Natural, Within
from tailrace.jobs.core.settings import Settings
from tailrace.store.io.location import Location

if TYPE_CHECKING:
    from pyarrow import Table

# A path, a built-in name, strings or dicts, or a table. The reader says what else is wrong.
Data: TypeAlias = Union[Location, Iterable[str | Mapping[str, Any]], "Table", Any]
Format: TypeAlias = Literal["letters", "cloze", "text"]
AnswerKind: TypeAlias = Literal["letter", "index0", "index1", "text"]


@dataclass(frozen=True, kw_only=True)
class FileSettings(Settings):
    """How files are read."""

    delimiter: str | None = None
    """The character between a table's cells. By default it is detected."""
    encoding: str = "utf-8"
    """The encoding of text files, such as cp1252 or utf-16."""
    worksheet: str | None = None
    """The worksheet to read, if a workbook has several."""
    split: str | None = None
    """The split of a data set on the hub. By default its only one, or train."""
    subset: str | None = None
    """Which of its subsets (configurations), if it has several."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.delimiter is not None and (len(self.delimiter) != 1 or self.delimiter in '"\r\n'):
            raise InputError(f"delimiter is {self.delimiter!r}; use one character, such as ';'.")
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding)
        except LookupError:
            raise InputError(
                f"encoding {self.encoding!r} is unknown; use one such as cp1252 or utf-16."
            ) from None


@dataclass(frozen=True, kw_only=True)
class DataSettings(FileSettings):
    """How data becomes prompts."""

    format: Format | None = None
    """How a question and its choices are written. By default letters where items have choices,
    and otherwise text."""
    template: str | None = None
    """A pattern for the prompt, with {question}, {choices} or any column in braces."""
    chat: bool = False
    """Put each prompt in the model's chat template."""
    chat_template_kwargs: Mapping[str, Any] | None = None
    """Keywords for the chat template, such as {"enable_thinking": false}."""
    date: str | datetime.date | None = None
    """The date for a chat template that prints one, such as 2025-01-31. By default today's."""
    sample: Count | None = None
    """Use this many items, drawn by the seed."""
    seed: Annotated[int, Within(least=0, below=2**128)] = 42
    """The seed of the sample and of shuffled choices."""
    shots: Natural = 0
    """Put this many answered examples before each prompt."""
    shots_from: Data | None = None
    """The data that those examples come from."""
    question_column: str | None = None
    """The column that goes into the pattern."""
    prompt_column: str | None = None
    """A column of prompts to use as typed."""
    choices_columns: str | Sequence[str] | None = None
    """A column for each choice, as in A,B,C, or one column of lists."""
    choices: str | Sequence[str] | None = None
    """The same choices for every item, as in False,True, if the data has none."""
    na: Literal["missing", "text"] | None = None
    """Whether a cell that says NA, NaN or NULL is an empty choice or answer, or is that text."""
    answer_column: str | None = None
    """The column of right answers."""
    answer_kind: AnswerKind | None = None
    """What an answer is, if the file leaves it open."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if bool(self.shots) != (self.shots_from is not None):
            raise InputError("--shots and --shots-from go together: how many examples, and whose.")
        if self.question_column and self.prompt_column:
            raise InputError("give --question-column or --prompt-column, not both.")
        if self.choices is not None and self.choices_columns is not None:
            raise InputError("give --choices or --choices-columns, not both.")
        if self.choices is not None and not 2 <= len(self.fixed_choices) <= 26:
            raise InputError(f"choices is {self.choices!r}; give 2 to 26, as in False,True.")
        try:
            datetime.date.fromisoformat(str(self.date or datetime.date.today()))
        except ValueError:
            raise InputError(f"date is {self.date!r}; write it as 2025-01-31.") from None

    def dated(self, earlier: str | None = None) -> Self:
        """Settle the date: the one given, that of an earlier run, or today's."""
        return replace(self, date=str(self.date or earlier or datetime.date.today()))

    @property
    def choice_names(self) -> list[str]:
        """The columns that `choices_columns` names."""
        return _listed(self.choices_columns)

    @property
    def fixed_choices(self) -> list[str]:
        """The texts in `choices`."""
        return _listed(self.choices)


def _listed(texts: str | Sequence[str] | None) -> list[str]:
    if texts is None:
        return []
    return re.split(", *", texts) if isinstance(texts, str) and texts else list(texts)
