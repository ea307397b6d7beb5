"""The one road from text or messages to token ids. Every entry point of Tailrace takes it."""

import datetime
import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tailrace.engine.chat.render import ChatTemplate, Follows, Rendered
from tailrace.engine.errors import ModelError
from tailrace.engine.messages import Conversation, is_message, spaced
from tailrace.engine.models.checkpoint import Checkpoint
from tailrace.engine.request import Ints

Ids: TypeAlias = list[int]
# A text, a list of messages, a dict of messages with their tools and system prompt, or token ids.
Prompt: TypeAlias = str | Sequence[Mapping[str, Any]] | Mapping[str, Any] | Sequence[int] | Ints
Answer: TypeAlias = str | Sequence[int] | Ints

BATCH_CHARACTERS = 1 << 19  # the tokenizer holds about a hundred bytes a token while it works
TEMPLATE_ROLE = "template"
# A mean of a prompt's tokens begins at this position. The first token is an attention sink, whose
# norm is often a hundred times the others'.
MEAN_FROM = 1
ONE_TOKEN_MEAN = (
    "it has one token, and a mean leaves out the first, whose norm would swamp it. "
    "Put a start token or other text before it."
)


class PromptError(ModelError):
    """One of several prompts is refused. A caller that knows its file and line can name them."""

    def __init__(self, index: int, cause: str) -> None:
        super().__init__(index, cause)
        self.index, self.cause = index, cause

    def __str__(self) -> str:
        return f"Prompt {self.index}: {self.cause}"


class Written(NamedTuple):
    """A prompt's text as the model reads it, and where each token lies in it."""

    text: str
    offsets: list[tuple[int, int]]  # each token's first character, and the one after its last
    parts: list[slice]  # the user's own text: all of it, or a conversation's messages


@dataclass(slots=True)
class Encoded:
    """A prompt's token ids, and those that each of its answers adds."""

    ids: Ids
    answers: list[Ids] = field(default_factory=list)
    # For a conversation, each token's role and its message's index: "template" and -1 if none.
    roles: list[str] | None = None
    turns: list[int] | None = None
    written: Written | None = None  # from an encoder `with_offsets`, unless it was token ids

    def sequences(self) -> list[Ints]:
        """The prompt followed by each answer."""
        return [np.array(self.ids + answer, np.int64) for answer in self.answers]


@dataclass(slots=True)
class _Draft:
    """A prompt on its way to tokens."""

    encoded: Encoded
    text: str | None = None  # None for token ids
    rendered: Rendered | None = None  # for a conversation


class PromptEncoder:
    """Token ids for a checkpoint's prompts. The tokenizer is read only once a text needs it.

    A plain text gets the tokenizer's start token once, and no end token, so that its last row is
    that of its own last token. A conversation gets only its template's special tokens.
    With `chat`, a text is sent as a user's message. `date` is the day that a template is told it
    is, and `chat_template_kwargs` are the template's own keywords. With `any_length`, a prompt may
    be longer than the model's context.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        *,
        chat: bool = False,
        date: str | datetime.date | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        with_offsets: bool = False,
        any_length: bool = False,
    ) -> None:
        self.with_offsets, self.any_length = with_offsets, any_length
        self.checkpoint, self.chat, self.date = checkpoint, chat, date
        self.keywords = dict(chat_template_kwargs or {})

    def encode(self, prompts: Sequence[Prompt], *, continued: bool = False) -> list[Encoded]:
        """The prompts alone. With `continued`, the model is to write what follows them."""
        return self._checked(self._drafts(prompts, "turn" if continued else None))

    def encode_choices(
        self,
        prompts: Sequence[Prompt],
        choices: Sequence[Sequence[Answer]],
        *,
        as_typed: bool = False,
    ) -> list[Encoded]:
        """Each prompt as it is before an answer, and the tokens that each of its choices adds.

        Those come from tokenising prompt + choice. A choice follows a plain prompt after one
        space, whether or not it was typed with one; `as_typed` adds none.
        """
        drafts = self._drafts(prompts, "answer")
        texts: list[list[str]] = []
        for index, (draft, own) in enumerate(zip(drafts, choices, strict=True)):
            try:
                texts.append(self._answer_texts(draft, own, as_typed))
            except ModelError as error:
                raise PromptError(index, str(error)) from None
        spaceless = [not "".join(own)[:1].isspace() for own in texts]
        self._split_line_breaks(list(compress(drafts, spaceless)))
        wholes = self._tokenize(
            f"{draft.text}{text}" for draft, own in zip(drafts, texts, strict=True) for text in own
        )
        for index, (draft, own) in enumerate(zip(drafts, texts, strict=True)):
            for text in own:
                whole = self._in_context(draft, next(wholes))
                if not text and not as_typed and self._tokenizer.eos_token_id is not None:
                    # The model gives an empty answer by ending its text.
                    whole = [*draft.encoded.ids, self._tokenizer.eos_token_id]
                draft.encoded.answers.append(_added(index, draft.encoded.ids, whole, text))
        return self._checked(drafts)

    def documents(self, texts: Iterable[str]) -> Iterator[Ids]:
        """Plain texts of any length, read a batch at a time."""
        return map(self._started, self._tokenize(texts))

    def continuation(self, text: str) -> Ids:
        """A text's tokens after other text. Alone, SentencePiece would put a space before it."""
        for anchor in ("\n", "a"):
            before, whole = self._tokenize([anchor, anchor + text])
            if whole[: len(before)] == before:
                return whole[len(before) :]
        return next(self._tokenize([text]))

    @cached_property
    def start_ids(self) -> Ids:
        """The special tokens that the tokenizer puts before a text."""
        probe = self._tokenizer("a 1", return_special_tokens_mask=True, verbose=False)
        ids, special = probe["input_ids"], probe["special_tokens_mask"]
        return list(ids[: special.index(0)] if 0 in special else ids[:1])

    # Text to ids

    @cached_property
    def _tokenizer(self) -> Any:
        tokenizer = self.checkpoint.tokenizer
        tokenizer("", verbose=False)  # this clears any truncation or padding that was left set
        return tokenizer

    @cached_property
    def _backend(self) -> Any:
        """The tokenizers library's own object. Calling it through transformers costs twice."""
        return getattr(self._tokenizer, "backend_tokenizer", None)

    def _tokenize(self, texts: Iterable[str]) -> Iterator[Ids]:
        """Each text's ids, with no special token that the text does not spell."""
        for batch in _batches(texts):
            if self._backend is None:
                yield from self._tokenizer(batch, add_special_tokens=False)["input_ids"]
            else:
                for encoding in self._backend.encode_batch_fast(batch, add_special_tokens=False):
                    yield encoding.ids

    def _started(self, ids: Ids) -> Ids:
        start = self.start_ids
        return ids if ids[: len(start)] == start else start + ids

    # Prompts

    @cached_property
    def _template(self) -> ChatTemplate:
        date = datetime.date.fromisoformat(str(self.date or datetime.date.today()))
        return ChatTemplate(self._tokenizer, date, self.keywords)

    def _drafts(self, prompts: Sequence[Prompt], follows: Follows | None) -> list[_Draft]:
        """The prompts with their own ids. `follows` is None if they are only to be read."""
        if any(map(is_one_prompt, prompts)):
            _ = self._tokenizer  # or a fault in its files would be blamed on a prompt
        drafts = []
        for index, prompt in enumerate(prompts):
            try:
                drafts.append(self._draft(prompt, follows))
            except ModelError as error:
                raise PromptError(index, str(error)) from None
        plain = [draft for draft in drafts if draft.text is not None and not draft.rendered]
        if not self.with_offsets:
            for draft, ids in zip(plain, self.documents(str(d.text) for d in plain), strict=True):
                draft.encoded.ids = ids
        self._encode_with_offsets(
            [d for d in drafts if d.rendered or (self.with_offsets and d.text is not None)]
        )
        return drafts

    def _encode_with_offsets(self, drafts: list[_Draft]) -> None:
        if drafts and self._backend is None:
            raise ModelError("finding a text's tokens needs a tokenizer with a tokenizer.json.")
        encodings = (
            encoding
            for batch in _batches(str(draft.text) for draft in drafts)
            for encoding in self._backend.encode_batch(batch, add_special_tokens=False)
        )
        for draft, encoding in zip(drafts, encodings, strict=True):
            encoded, text, offsets = draft.encoded, str(draft.text), encoding.offsets
            encoded.ids, parts = self._in_context(draft, encoding.ids), [slice(0, len(text))]
            if draft.rendered:
                encoded.roles, encoded.turns = _token_turns(draft.rendered, offsets)
                parts = [slice(span.start, span.stop) for span in draft.rendered.spans]
            if self.with_offsets:
                start = [(0, 0)] * (len(encoded.ids) - len(offsets))
                encoded.written = Written(text, start + offsets, parts)

    def _draft(self, prompt: Any, follows: Follows | None) -> _Draft:
        if isinstance(prompt, str) and self.chat:
            conversation = Conversation([{"role": "user", "content": _valid(prompt)}])
        elif isinstance(prompt, Mapping) or _is_message_list(prompt):
            conversation = Conversation.of(prompt)
        elif self.keywords:
            raise ModelError("chat_template_kwargs would be ignored. Pass chat, or give messages.")
        elif isinstance(prompt, str):
            return _Draft(Encoded([]), _valid(prompt))
        else:
            ids = _token_ids(prompt)
            if self.chat:
                raise ModelError("token ids are used as they are, so chat would be ignored.")
            return _Draft(Encoded(ids))
        if follows is None:  # a transcript ends where it ends, unless `chat` asks for a reply
            awaits_reply = self.chat and conversation.messages[-1]["role"] != "assistant"
            follows = "turn" if awaits_reply else "nothing"
        rendered = self._template.render(conversation, follows)
        if self._backend is None:
            raise ModelError("finding the turns needs a tokenizer with a tokenizer.json.")
        return _Draft(Encoded([]), _valid(rendered.text), rendered)

    # Answers

    def _answer_texts(self, draft: _Draft, choices: Sequence[Answer], as_typed: bool) -> list[str]:
        """The text that each choice adds. Choices that are token ids go straight to the draft."""
        texts = [_valid(choice) for choice in choices if isinstance(choice, str)]
        if len(texts) != (0 if draft.text is None else len(choices)):
            raise ModelError("give the prompt and its answers all as text, or all as token ids.")
        if draft.text is None:
            draft.encoded.answers = [_token_ids(choice) for choice in choices]
            return []
        gap = draft.rendered.gap if draft.rendered else None
        if gap is not None:
            bare = texts if as_typed else map(_without_space, texts)
            texts = [spaced("", text) if gap else text for text in bare]
        elif not as_typed:
            texts = [spaced(draft.text, text) for text in texts]
        # In training a space was part of the next word. Only a typed answer that does not merge
        # with it, such as a digit, can follow one.
        spaces_meet = any(not as_typed or text.startswith(" ") for text in texts)
        if draft.text.endswith(" ") and gap is None and spaces_meet:
            raise ModelError(
                "the prompt ends in a space, which belongs to the answer that follows it. "
                "End the prompt without one."
            )
        if self._supplies_space and self._ends_in_added_token(draft):
            texts = list(map(_without_space, texts))
        return texts

    def _in_context(self, draft: _Draft, ids: Ids) -> Ids:
        """The ids of a text that begins with the draft's, with the start token if it gets one."""
        return ids if draft.rendered else self._started(ids)

    def _split_line_breaks(self, drafts: list[_Draft]) -> None:
        """Give the line breaks that end each prompt the tokens that they have before a word.

        GPT-2's rules make one token of two line breaks at the end of a text, and two before a word.
        """
        drafts = [d for d in drafts if d.text and d.text[-1] == "\n" and d.text[-2:].isspace()]
        word = self.continuation("A") if drafts else []
        wholes = self._tokenize(f"{draft.text}A" for draft in drafts)
        for draft, whole in zip(drafts, wholes, strict=True):
            if word and whole[-len(word) :] == word:
                encoded = draft.encoded
                encoded.ids = self._in_context(draft, whole[: -len(word)])
                if encoded.roles and encoded.turns:
                    size = len(encoded.ids)
                    encoded.roles = (encoded.roles + encoded.roles[-1:] * size)[:size]
                    encoded.turns = (encoded.turns + encoded.turns[-1:] * size)[:size]

    @cached_property
    def _supplies_space(self) -> bool:
        """Whether text after a special token gets a space, as in Llama 2, even if it has one."""
        normalizer = self._backend and self._backend.normalizer
        return bool(normalizer) and normalizer.normalize_str(" a") in ("▁▁a", "  a")

    def _ends_in_added_token(self, draft: _Draft) -> bool:
        token = self._added_tokens.get(draft.encoded.ids[-1]) if draft.encoded.ids else None
        return token is not None and not token.normalized

    @cached_property
    def _added_tokens(self) -> dict[int, Any]:
        return dict(self._tokenizer.added_tokens_decoder)

    # Limits

    def _checked(self, drafts: list[_Draft]) -> list[Encoded]:
        context, vocab_size = self.checkpoint.context, self.checkpoint.vocab_size
        for index, draft in enumerate(drafts):
            ids, answers = draft.encoded.ids, draft.encoded.answers
            if not ids or not all(answers):
                raise PromptError(index, f"{'an answer' if ids else 'the prompt'} has no tokens.")
            length = len(ids) + max(map(len, answers), default=0)
            if length > context and not self.any_length:
                raise PromptError(
                    index,
                    f"it has {length:,} tokens{' with its answer' if answers else ''}, and the "
                    f"model's context is {context:,}. Shorten it or leave it out.",
                )
            if (highest := max(map(max, [ids, *answers]))) >= vocab_size:
                raise PromptError(
                    index,
                    f"token id {highest} is outside the model's vocabulary, which has token ids "
                    f"from 0 to {vocab_size - 1:,}.",
                )
        return [draft.encoded for draft in drafts]


def is_one_prompt(value: Any) -> bool:
    """Whether this is one text or conversation, as against a list of prompts."""
    return isinstance(value, str | Mapping) or _is_message_list(value)


def _is_message_list(value: Any) -> bool:
    # pandas holds the lists of a Parquet file as arrays.
    is_list = isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim == 1)
    return is_list and len(value) > 0 and is_message(value[0])


def _token_ids(value: Any) -> Ids:
    ids = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(ids, list | tuple | range):
        ids = [each.item() if hasattr(each, "item") else each for each in ids]
        if set(map(type, ids)) <= {int} and min(ids, default=0) >= 0:
            return ids
    raise ModelError(
        f"{reprlib.repr(value)} is not a text, a list of messages or a list of token ids. "
        "Give a list of prompts, each one of those."
    )


def _valid(text: str) -> str:
    """JSON can spell half of a surrogate pair, which the tokenizer refuses without saying why."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ModelError(f"it has {text[error.start]!r}, which is not a character.") from None
    return text


def _without_space(text: str) -> str:
    """Without the space before its first word. An indentation stays."""
    return text[1:] if text[:1] == " " and not text[1:2].isspace() else text


def _batches(texts: Iterable[str]) -> Iterator[list[str]]:
    batch, size = [], 0
    for text in texts:
        batch.append(text)
        size += len(text) + 128  # even an empty text costs that much
        if size >= BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _added(index: int, prompt: Ids, whole: Ids, answer: str) -> Ids:
    """The tokens that an answer adds to its prompt's."""
    if len(whole) <= len(prompt) or whole[: len(prompt)] != prompt:
        raise PromptError(
            index,
            f"the answer {reprlib.repr(answer)} does not add whole tokens to the prompt, so it "
            "cannot be scored. End the prompt without a space, and begin each answer with one.",
        )
    return whole[len(prompt) :]


def _token_turns(rendered: Rendered, offsets: list[tuple[int, int]]) -> tuple[list[str], list[int]]:
    """Each token's role and turn: those of the message whose text it overlaps."""
    owners = np.full(len(rendered.text) + 1, -1, np.int32)
    for span in rendered.spans:
        owners[span.start : span.stop] = span.turn
    starts, stops = np.array(offsets, np.int64).reshape(-1, 2).T
    # Some tokenizers trim spaces from offsets, which leaves a space's token empty, at its end.
    of_last = owners[stops - 1]
    turns = np.where(of_last >= 0, of_last, owners[np.minimum(starts, stops - 1)])
    roles = [*rendered.roles, TEMPLATE_ROLE]
    numbers = np.where(turns >= 0, turns + rendered.first_turn, -1)
    return [roles[turn] for turn in turns.tolist()], numbers.tolist()
