"""A model as users hold it: the questions that it answers directly, with nothing stored."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Literal, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from tailrace.engine.arguments import (
    answer_lists,
    as_plain,
    edit_list,
    flag,
    has_many_prompts,
    is_list,
    is_whole,
    prompt_list,
    require,
)
from tailrace.engine.decode.generation import Decoding, samples_of
from tailrace.engine.edits import Edit
from tailrace.engine.patterns import attention_pattern
from tailrace.engine.prompts import (
    MEAN_FROM,
    ONE_TOKEN_MEAN,
    Answer,
    Prompt,
    PromptEncoder,
    PromptError,
    is_one_prompt,
)
from tailrace.engine.reading import Activations, Reading, reading_of
from tailrace.engine.request import Ints
from tailrace.engine.running import RunningModel
from tailrace.engine.scoring import score_choices
from tailrace.engine.sites import Site
from tailrace.kernels.head import Head
from tailrace.kernels.log_probs import vocabulary_logits

TokenChoice: TypeAlias = str | int | Sequence[int] | Sequence[Sequence[int]]
_TOKENS_WIDENED = 8192  # rows of an unembedding in half precision that are in float32 at a time


class Model(RunningModel):
    """A language model, to ask directly or to give to jobs. `tailrace.load` makes one.

    A prompt is a text, a list of messages, a dict with `messages` and perhaps `tools` and `system`,
    or a list of token ids. Every method turns it into the same ids as `tailrace.capture` does.

    `model.checkpoint.depth` is its number of blocks, `model.checkpoint.d_model` its width, and
    `model.dtype` its precision.
    """

    @property
    def tokenizer(self) -> Any:
        """The transformers tokenizer. For a prompt's ids, use `encode`."""
        return self.checkpoint.tokenizer

    def close(self) -> None:
        """Free the weights. They are read again if the model is run again."""
        vars(self).pop("_head", None)
        super().close()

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
        encoded = self._encoder(chat, chat_template_kwargs).encode(prompt_list(prompts))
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
            edits: Changes to the activations, which are applied to every prompt.
            upcast: Compute in float32, whatever the model's precision.
            chat: Send each text as a user's message, and open the assistant's turn.
            chat_template_kwargs: Keywords for the chat template, such as `enable_thinking`.
        """
        require(pool in (None, "mean"), "pool", pool, '"mean" or None')
        wanted = self._layers(layers)
        sequences = self.encode(texts, chat=chat, chat_template_kwargs=chat_template_kwargs)
        for index, ids in enumerate(sequences if pool else ()):
            if len(ids) <= MEAN_FROM:
                raise PromptError(index, ONE_TOKEN_MEAN)
        positions: list[Sequence[int]] = [
            range(MEAN_FROM if pool else len(ids) - 1, len(ids)) for ids in sequences
        ]
        read = partial(Reading(sequences, positions, pool is not None).sites, self, wanted)
        rows = self._measure(read, edits, sequences, upcast)
        return torch.stack([rows[layer] for layer in wanted])

    def activations(
        self,
        texts: Prompt | Sequence[Prompt],
        sites: Site | Sequence[Site],
        *,
        tokens: TokenChoice = "last",
        edits: Sequence[Edit] = (),
        upcast: bool = False,
        chat: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Activations:
        """Each site's values [rows, ...], one text's rows after another's. Nothing is stored.

        Args:
            texts: A text, a conversation, or a list of prompts.
            sites: Layers, names such as "blocks.*.attn.hook_z", or modules' paths.
            tokens: "last", "all", "assistant", positions such as [-2, -1], or a list of
                positions for each text.
            edits: Changes to the activations. An edited site is read after its edits.
            upcast: Compute in float32, whatever the model's precision.
            chat: Send each text as a user's message, and open the assistant's turn.
            chat_template_kwargs: Keywords for the chat template, such as `enable_thinking`.
        """
        names = self.checkpoint.sites.by_name(sites)
        require(bool(names), "sites", sites, "a site, or a list of them")
        encoder = self._encoder(chat, chat_template_kwargs)
        reading = reading_of(encoder.encode(prompt_list(texts)), tokens)
        read = partial(reading.sites, self, list(names.values()))
        return Activations(names, self._measure(read, edits, reading.prompts, upcast))

    def attention(
        self,
        prompt: Prompt,
        block: int,
        *,
        edits: Sequence[Edit] = (),
        upcast: bool = False,
        chat: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Tensor:
        """One block's attention patterns, float32 [heads, queries, keys].

        Args:
            prompt: A text, a conversation, or token ids.
            block: The block's number, from 0.
            edits: Changes to the activations.
            upcast: Compute in float32, whatever the model's precision.
            chat: Send a text as a user's message, and open the assistant's turn.
            chat_template_kwargs: Keywords for the chat template, such as `enable_thinking`.
        """
        last = self.checkpoint.depth - 1
        require(is_whole(block) and 0 <= block <= last, "block", block, f"one from 0 to {last}")
        ids = self._one_prompt(prompt, chat, chat_template_kwargs)
        pattern = partial(attention_pattern, self, self.checkpoint.sites, ids, int(block))
        return self._measure(lambda *how: {block: pattern(*how)}, edits, [ids], upcast)[block]

    def logits(
        self,
        texts: Prompt | Sequence[Prompt],
        *,
        tokens: TokenChoice = "last",
        edits: Sequence[Edit] = (),
        upcast: bool = False,
        chat: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Tensor:
        """The logits of the token that follows each text, float32 [len(texts), vocabulary].

        Args:
            texts: A text, a conversation, or a list of prompts.
            tokens: As for `activations`. There is a row for each token that it names.
            edits: Changes to the activations.
            upcast: Compute in float32, whatever the model's precision.
            chat: Send each text as a user's message, and open the assistant's turn.
            chat_template_kwargs: Keywords for the chat template, such as `enable_thinking`.
        """
        encoder = self._encoder(chat, chat_template_kwargs)
        reading = reading_of(encoder.encode(prompt_list(texts)), tokens)
        read = partial(reading.logits, self)
        return self._measure(read, edits, reading.prompts, upcast)["logits"]

    def unembed(self, vectors: Tensor, *, norm: bool = True) -> Tensor:
        """The logits of any vectors, float32 [..., vocabulary], computed on the CPU.

        Args:
            vectors: Residuals or directions, [..., d_model].
            norm: Apply the final norm, bias and soft cap, as the model does to its last layer.
                Without them the result is the product with the unembedding, which is linear.
        """
        require(is_list(vectors), "vectors", vectors, "a tensor")
        x = torch.as_tensor(vectors).detach().to("cpu", torch.float32)
        head = self._head if flag("norm", norm) else replace(self._head, bias=None, softcap=None)
        width = self.checkpoint.d_model if norm else head.unembed.shape[1]
        require(x.shape[-1:] == (width,), "the shape of vectors", list(x.shape), f"[..., {width}]")
        rows = head.normalize(x.reshape(-1, width)) if norm else x.reshape(-1, width)
        firsts = range(0, len(head.unembed), _TOKENS_WIDENED)
        parts = [vocabulary_logits(rows, head, slice(n, n + _TOKENS_WIDENED)) for n in firsts]
        return torch.cat(parts, 1).view(*x.shape[:-1], len(head.unembed))

    def score(
        self,
        prompt: Prompt | Sequence[Prompt],
        answers: Sequence[Answer] | Sequence[Sequence[Answer]],
        *,
        edits: Sequence[Edit] = (),
        upcast: bool = False,
        chat: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Tensor:
        """Each answer's summed log-probability: [answers], or [prompts, answers] for many prompts.

        Args:
            prompt: A text, a conversation, token ids, or a list of prompts.
            answers: A list of texts, or such a list for each prompt; a prompt with fewer has -inf
                in the other places. They are used as typed: begin a word with its space. After a
                conversation they are the assistant's final answer, with any thinking closed.
            edits: Changes to the activations. Negative positions count from the prompt's end, and
                "generated" means the answer's tokens.
            upcast: Compute in float32, whatever the model's precision.
            chat: Send a text as a user's message, and open the assistant's turn.
            chat_template_kwargs: Keywords for the chat template, such as `enable_thinking`.
        """
        many = has_many_prompts(prompt)
        prompts = prompt_list(prompt if many else [prompt])
        lists = answer_lists(answers, len(prompts), by_prompt=many)
        encoder = self._encoder(chat, chat_template_kwargs)
        encoded = encoder.encode_choices(prompts, lists, as_typed=True)

        def compute(edits: Sequence[Edit], float32: bool) -> dict[Site, Tensor]:
            questions = ((each.ids, each.answers) for each in encoded)
            scores = score_choices(self, questions, edits=edits, float32=float32)
            return {item: own.float() for item, own in enumerate(scores)}

        sequences = [np.array(each.ids) for each in encoded]
        scores = list(self._measure(compute, edits, sequences, upcast).values())
        return pad_sequence(scores, True, -torch.inf) if many else scores[0]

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
        is_count = is_whole(max_new_tokens) and max_new_tokens >= 0
        require(is_count, "max_new_tokens", max_new_tokens, "a whole number, 0 or more")
        require(is_whole(seed) and abs(seed) < 2**63, "seed", seed, "a whole number")
        encoder = self._encoder(chat, chat_template_kwargs)
        encoded = encoder.encode(prompt_list(prompts), continued=True)
        sequences = [np.array(prompt.ids, np.int64) for prompt in encoded]
        self.checkpoint.check_lengths(sequences, added=max(max_new_tokens - 1, 0))
        edits = edit_list(edits, len(sequences))
        decoding = Decoding(
            max_new_tokens=max(max_new_tokens, 1),
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            stop=stop,
            float32=flag("upcast", upcast) and self.needs_float32(),
            last_in_context=False,
        )
        completions = self.complete(samples_of(sequences, edits, seed), decoding)
        texts = [each.text for each in completions] if max_new_tokens else [""] * len(sequences)
        return texts[0] if is_one_prompt(prompts) else texts

    def _measure(
        self,
        compute: Callable[[Sequence[Edit], bool], dict[Site, Tensor]],
        edits: Sequence[Edit],
        prompts: Sequence[Ints],
        upcast: bool,
    ) -> dict[Site, Tensor]:
        """`compute(edits, float32)`, so that it differs from the unedited value by the edits alone.

        A small edit's effect is taken between two float32 runs. It is then added to the model's
        own unedited value, since that, with its rounding, is what the caller will compare it with.
        """
        edits = edit_list(edits, len(prompts))
        if flag("upcast", upcast):
            return compute(edits, self.needs_float32())
        if not self.blurs(edits, prompts):
            return compute(edits, False)
        own, edited, unedited = compute((), False), compute(edits, True), compute((), True)
        return {name: x.float() + (edited[name] - unedited[name]) for name, x in own.items()}

    @cached_property
    def _head(self) -> Head:
        return self.checkpoint.head()

    def _encoder(self, chat: bool, keywords: Mapping[str, Any] | None) -> PromptEncoder:
        is_dict = keywords is None or isinstance(keywords, Mapping)
        require(is_dict, "chat_template_kwargs", keywords, "a dict")
        chat = flag("chat", chat)
        return PromptEncoder(self.checkpoint, chat=chat, chat_template_kwargs=keywords)

    def _one_prompt(self, prompt: Prompt, chat: bool, keywords: Mapping[str, Any] | None) -> Ints:
        require(not has_many_prompts(prompt), "prompt", prompt, "one text or conversation")
        [encoded] = self._encoder(chat, keywords).encode([prompt])
        return np.array(encoded.ids, np.int64)

    def _layers(self, layers: Any) -> list[int]:
        if layers is None:
            return list(range(1, self.checkpoint.depth + 1))
        listed = as_plain(layers) if is_list(as_plain(layers)) else [as_plain(layers)]
        are_numbers = bool(listed) and all(map(is_whole, listed))
        require(are_numbers, "layers", layers, "a layer's number, or a list of them")
        for layer in listed:
            self.checkpoint.sites.check_layer(layer)
        return list(map(operator.index, listed))
