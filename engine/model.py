"""A model as users hold it: a checkpoint, and a schedule that runs requests through it."""

import operator
import os
import reprlib
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import fields
from functools import cached_property, partial
from numbers import Integral
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor

from tailrace.engine.decode.by_requests import RequestDecoder
from tailrace.engine.decode.generation import Completion, Continuation, Decoding, samples_of
from tailrace.engine.decode.loop import decode
from tailrace.engine.edits import Edit
from tailrace.engine.errors import ModelError
from tailrace.engine.models.checkpoint import Checkpoint
from tailrace.engine.parallel.placement import Placement
from tailrace.engine.parallel.schedule import Schedule
from tailrace.engine.precision import SMALL_EDIT, require_finite, smallest_edit
from tailrace.engine.prompts import (
    MEAN_FROM,
    ONE_TOKEN_MEAN,
    Answer,
    Prompt,
    PromptEncoder,
    PromptError,
    is_one_prompt,
)
from tailrace.engine.request import Ints, Output, Request
from tailrace.engine.scoring import score_choices
from tailrace.engine.settings import ModelSettings
from tailrace.engine.tree.prefix_cache import worth_keeping
from tailrace.engine.vllm.settings import VllmSettings

_PROMPTS_PER_REQUEST = 512


class Model:
    """A language model, to ask directly or to give to jobs. `tailrace.load` makes one.

    A prompt is a text, a list of messages, a dict with `messages` and perhaps `tools` and `system`,
    or a list of token ids. Every method turns it into the same ids as `tailrace.capture` does.
    """

    def __init__(
        self, checkpoint: Checkpoint, placement: Placement, vllm: VllmSettings | None = None
    ) -> None:
        self.checkpoint, self.placement, self.vllm = checkpoint, placement, vllm
        self.backend: Literal["native", "vllm"] = "vllm" if vllm else "native"
        self.dtype = placement.precision(checkpoint)

    @classmethod
    def named(cls, name: str | os.PathLike[str] | Checkpoint, settings: ModelSettings) -> Self:
        """The model of a hub name or a folder. Its weights are read when it is first run."""
        backend = settings.backend or "native"
        vllm = VllmSettings.of(backend, settings.tensor_parallel, settings.vllm_options)
        placement = Placement(**{f.name: getattr(settings, f.name) for f in fields(Placement)})
        if not isinstance(name, Checkpoint):
            adapter = os.fspath(settings.adapter) if settings.adapter else None
            name = Checkpoint(os.fspath(name), settings.revision, adapter)
        return cls(name, placement, vllm)

    def __repr__(self) -> str:
        shape = f"{self.checkpoint.depth} blocks of {self.checkpoint.d_model}"
        return f"<tailrace model {self.checkpoint.name}: {shape}, {self.dtype}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @cached_property
    def schedule(self) -> Schedule:
        """What runs requests on the devices. Asking for it loads the weights."""
        return (
            self.vllm.schedule(self.checkpoint, self.placement)
            if self.vllm
            else self.placement.schedule(self.checkpoint)
        )

    @property
    def tokenizer(self) -> Any:
        """The transformers tokenizer. For a prompt's ids, use `encode`."""
        return self.checkpoint.tokenizer

    def close(self) -> None:
        """Free the weights. They are read again if the model is run again."""
        if schedule := vars(self).pop("schedule", None):
            schedule.close()
            torch.cuda.empty_cache()  # or no other process could use the memory

    def run(self, requests: Iterable[Request]) -> Generator[Output, None, None]:
        """Each request's output, in order. A schedule may read some requests ahead."""
        if self.checkpoint.in_memory:
            self.checkpoint.require_unchanged()
        with closing(self.schedule.run(requests)) as outputs:
            for output in outputs:
                require_finite(output, self.dtype)
                yield output

    def run_one(self, request: Request) -> Output:
        """The output of one request."""
        (output,) = self.run([request])
        return output

    def complete(
        self, continuations: Iterable[Continuation], decoding: Decoding
    ) -> Generator[Completion, None, None]:
        """Each sequence's new tokens, in order. The input is read only as it is needed."""
        decoder = RequestDecoder(self.run_one, decoding)
        yield from decode(decoder, self.checkpoint, self.dtype, continuations, decoding)

    def encode(
        self,
        prompts: Prompt | Sequence[Prompt],
        *,
        chat: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[Ints]:
        """The token ids of each prompt.

        Args:
            prompts: A text, a conversation, or a list of prompts.
            chat: Send each text as a user's message, and open the assistant's turn.
            chat_template_kwargs: Keywords for the chat template, such as `enable_thinking`.
        """
        encoded = self._encoder(chat, chat_template_kwargs).encode(_prompt_list(prompts))
        return [np.array(prompt.ids, np.int64) for prompt in encoded]

    def residuals(
        self,
        texts: Prompt | Sequence[Prompt],
        layers: int | Sequence[int] | None = None,
        *,
        pool: Literal["mean"] | None = None,
        edits: Sequence[Edit] = (),
        upcast: bool = False,
        chat: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Tensor:
        """The last token's residuals, [len(layers), len(texts), d_model]. Nothing is stored.

        Args:
            texts: A text, a conversation, or a list of prompts.
            layers: A layer or a list of them. By default 1 to the depth; 0 is the embedding.
            pool: With "mean", give the float32 mean of every token but the first.
            edits: Changes to the residual stream, which are applied to every prompt.
            upcast: Compute in float32, whatever the model's precision.
            chat: Send each text as a user's message, and open the assistant's turn.
            chat_template_kwargs: Keywords for the chat template, such as `enable_thinking`.
        """
        _require(pool in (None, "mean"), "pool", pool, '"mean" or None')
        wanted = self._layers(layers)
        sequences = self.encode(texts, chat=chat, chat_template_kwargs=chat_template_kwargs)
        for index, ids in enumerate(sequences if pool else ()):
            if len(ids) <= MEAN_FROM:
                raise PromptError(index, ONE_TOKEN_MEAN)
        compute = partial(self._residuals, sequences, wanted, pooled=pool is not None)
        return self._measure(compute, _edit_list(edits), sequences, upcast)

    def score(
        self,
        prompt: Prompt,
        answers: Sequence[Answer],
        *,
        edits: Sequence[Edit] = (),
        upcast: bool = False,
        chat: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Tensor:
        """Each answer's summed log-probability after a prompt, [len(answers)].

        Args:
            prompt: A text, a conversation, or token ids.
            answers: A list of texts, which are used as typed: begin a word with its space. After
                a conversation they are the assistant's final answer, with any thinking closed.
            edits: Changes to the residual stream. Negative positions count from the prompt's end.
            upcast: Compute in float32, whatever the model's precision.
            chat: Send a text as a user's message, and open the assistant's turn.
            chat_template_kwargs: Keywords for the chat template, such as `enable_thinking`.
        """
        listed = list(answers) if _is_list(answers) else []
        _require(bool(listed), "answers", answers, "a list of texts")
        encoder = self._encoder(chat, chat_template_kwargs)
        [encoded] = encoder.encode_choices([prompt], [listed], as_typed=True)

        def compute(edits: Sequence[Edit], float32: bool) -> Tensor:
            question = encoded.ids, encoded.answers
            [scores] = score_choices(self, [question], edits=edits, float32=float32)
            return scores.float()

        return self._measure(compute, _edit_list(edits), [np.array(encoded.ids)], upcast)

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        *,
        max_new_tokens: int = 32,
        edits: Sequence[Edit] = (),
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        stop: str | Sequence[str] = (),
        seed: int = 0,
        upcast: bool = False,
        chat: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> str | list[str]:
        """The text that follows a prompt, or a list with that of each of a list of prompts.

        Args:
            prompts: A text, a conversation, or a list of prompts. A conversation gets the
                assistant's next turn or, if it ends with one, the rest of that turn.
            max_new_tokens: Stop after this many tokens, if no end token comes first.
            edits: Changes to the activations. With positions="all" they steer new tokens too, and
                with "generated" only those.
            temperature: At 0, take the likeliest token. Above it, sample.
            top_k: Sample among this many of the likeliest tokens.
            top_p: Of those, sample among the fewest whose probability comes to this.
            stop: A text, or a list of them. The new text ends before the first that it holds.
            seed: The seed of the sampling. A prompt's sample does not depend on the other
                prompts, and a prompt that is listed again gets another.
            upcast: Compute in float32, whatever the model's precision.
            chat: Send each text as a user's message, and open the assistant's turn.
            chat_template_kwargs: Keywords for the chat template, such as `enable_thinking`.
        """
        is_count = _is_whole(max_new_tokens) and max_new_tokens >= 0
        _require(is_count, "max_new_tokens", max_new_tokens, "a whole number, 0 or more")
        _require(_is_whole(seed) and abs(seed) < 2**63, "seed", seed, "a whole number")
        encoder = self._encoder(chat, chat_template_kwargs)
        encoded = encoder.encode(_prompt_list(prompts), continued=True)
        sequences = [np.array(prompt.ids, np.int64) for prompt in encoded]
        self.checkpoint.check_lengths(sequences, added=max(max_new_tokens - 1, 0))
        edits = _edit_list(edits)
        for edit in edits:
            edit.check_items(len(sequences))
        decoding = Decoding(
            max_new_tokens=max(max_new_tokens, 1),
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            stop=stop,
            float32=_flag("upcast", upcast) and self.needs_float32(),
            last_in_context=False,
        )
        completions = self.complete(samples_of(sequences, edits, seed), decoding)
        texts = [each.text for each in completions] if max_new_tokens else [""] * len(sequences)
        return texts[0] if is_one_prompt(prompts) else texts

    def needs_float32(self, edit_size: float = 0.0) -> bool:
        """Whether the model's precision would blur an edit's effect. Every job asks here.

        Where it would, the edited run and its baseline must both be computed in float32.

        Args:
            edit_size: The edit's norm, as a share of the residual's. The default stands for
                anything that is too fine for half precision, such as a finite difference.
        """
        return self.dtype != torch.float32 and edit_size < SMALL_EDIT

    def blurs(self, edits: Sequence[Edit], prompts: Sequence[Ints]) -> bool:
        """Whether one of `edits` needs float32, as measured on some of these prompts' token ids."""
        if not edits or not self.needs_float32():
            return False
        for edit in edits:
            self.checkpoint.check_edit(edit, min(map(len, prompts)))
        return self.needs_float32(smallest_edit(self.run, edits, prompts))

    def _measure(
        self,
        compute: Callable[[Sequence[Edit], bool], Tensor],
        edits: Sequence[Edit],
        prompts: Sequence[Ints],
        upcast: bool,
    ) -> Tensor:
        """`compute(edits, float32)`, so that it differs from the unedited value by the edits alone.

        A small edit's effect is taken between two float32 runs. It is then added to the model's
        own unedited value, since that, with its rounding, is what the caller will compare it with.
        """
        if _flag("upcast", upcast):
            return compute(edits, self.needs_float32())
        if not self.blurs(edits, prompts):
            return compute(edits, False)
        return compute((), False).float() + (compute(edits, True) - compute((), True))

    def _residuals(
        self,
        sequences: list[Ints],
        layers: list[int],
        edits: Sequence[Edit],
        float32: bool,
        *,
        pooled: bool,
    ) -> Tensor:
        keep = worth_keeping(sequences, np.arange(len(sequences)) // _PROMPTS_PER_REQUEST)

        def request(part: slice) -> Request:
            some = sequences[part]
            taps = [
                (index, position)
                for index, ids in enumerate(some)
                for position in range(MEAN_FROM if pooled else len(ids) - 1, len(ids))
            ]
            return Request(
                sequences=some,
                sites=layers,
                taps=taps,
                pools=np.array(taps)[:, 0] if pooled else None,
                edits=dict.fromkeys(range(len(some)), edits),
                float32=float32,
                keep=None if pooled else keep[part],  # a pooled token is computed anyway
            )

        shape = len(layers), len(sequences), self.checkpoint.d_model
        result = torch.empty(shape, dtype=torch.float32 if float32 or pooled else self.dtype)
        parts = _parts(sequences)
        for part, output in zip(parts, self.run(map(request, parts)), strict=True):
            for layer, rows in zip(layers, result, strict=True):
                rows[part] = output.activations[layer]
        return result

    def _encoder(self, chat: bool, keywords: Mapping[str, Any] | None) -> PromptEncoder:
        is_dict = keywords is None or isinstance(keywords, Mapping)
        _require(is_dict, "chat_template_kwargs", keywords, "a dict")
        chat = _flag("chat", chat)
        return PromptEncoder(self.checkpoint, chat=chat, chat_template_kwargs=keywords)

    def _layers(self, layers: Any) -> list[int]:
        if layers is None:
            return list(range(1, self.checkpoint.depth + 1))
        layers = layers.tolist() if hasattr(layers, "tolist") else layers
        listed = list(layers) if _is_list(layers) else [layers]
        are_numbers = bool(listed) and all(map(_is_whole, listed))
        _require(are_numbers, "layers", layers, "a layer's number, or a list of them")
        for layer in listed:
            self.checkpoint.check_layer(layer)
        return list(map(operator.index, listed))


def _parts(sequences: Sequence[Ints]) -> list[slice]:
    starts = range(0, len(sequences), _PROMPTS_PER_REQUEST)
    return [slice(start, start + _PROMPTS_PER_REQUEST) for start in starts]


def _prompt_list(prompts: Any) -> list[Prompt]:
    if is_one_prompt(prompts):
        return [prompts]
    listed = list(prompts) if _is_list(prompts) else []
    _require(bool(listed), "the prompts", prompts, "a text, a conversation or a list of prompts")
    return listed


def _edit_list(edits: Any) -> list[Edit]:
    listed: list[Any] = list(edits) if _is_list(edits) else [None]
    _require(all(isinstance(edit, Edit) for edit in listed), "edits", edits, "a list of Edits")
    return listed


def _flag(name: str, value: Any) -> bool:
    _require(
        isinstance(value, Integral | np.bool_) and value in (0, 1), name, value, "True or False"
    )
    return bool(value)


def _is_whole(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _is_list(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)


def _require(holds: bool, name: str, value: Any, wanted: str) -> None:
    if not holds:
        raise ModelError(f"{name} cannot be {reprlib.repr(value)}; use {wanted}.")
