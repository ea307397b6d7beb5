"""The model that users are given: the engine's, and the methods whose answers can be drawn."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from tailrace.engine.edits import Edit
from tailrace.engine.model import Model
from tailrace.engine.prompts import Prompt
from tailrace.jobs.core.attention_patterns import AttentionPatterns
from tailrace.jobs.core.token_texts import Speller

if TYPE_CHECKING:
    from tailrace.jobs.core.common_settings import StoreOrPath
    from tailrace.jobs.core.lens_grid import TopTokens
    from tailrace.jobs.core.result import Result


class LoadedModel(Model):
    """A language model, to ask directly or to give to jobs. `tailrace.load` makes one."""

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

        A notebook shows the tensor as a picture of each head, and its `plot()` draws them.

        Args:
            prompt: A text, a conversation, or token ids.
            block: The block's number, from 0.
            edits: Changes to the activations.
            upcast: Compute in float32, whatever the model's precision.
            chat: Send a text as a user's message, and open the assistant's turn.
            chat_template_kwargs: Keywords for the chat template, such as `enable_thinking`.
        """
        ids = self._one_prompt(prompt, chat, chat_template_kwargs)
        weights = super().attention(ids.tolist(), block, edits=edits, upcast=upcast)
        return AttentionPatterns.of(weights, Speller.of(self.tokenizer).text(ids), int(block))

    def logit_lens(
        self,
        prompt: Prompt,
        *,
        top: int = 5,
        layers: int | Sequence[int] | None = None,
        tuned: "StoreOrPath | Result | None" = None,
        edits: Sequence[Edit] = (),
        chat: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> "TopTokens":
        """The tokens that each layer predicts after each position of one prompt.

        The details have layer, position, rank (from 1), token_id, token and probability. The
        summary has each layer's likeliest token at the last position.

        Args:
            prompt: A text, a conversation, or token ids.
            top: How many of the likeliest tokens to list.
            layers: A layer or a list of them. By default 1 to the depth; 0 is the embedding.
                With a tuned lens, by default those that it has and the last.
            tuned: A tuned lens: what `train_lens` returned, its path, or the store it was given.
            edits: Changes to the activations.
            chat: Send a text as a user's message, and open the assistant's turn.
            chat_template_kwargs: Keywords for the chat template, such as `enable_thinking`.
        """
        # A model loads without pyarrow.
        from tailrace.jobs.core.prompt_lens import prompt_lens

        ids = self._one_prompt(prompt, chat, chat_template_kwargs)
        asked = None if layers is None else sorted(set(self._layers(layers)))
        return prompt_lens(self, ids, self._head, top=top, layers=asked, tuned=tuned, edits=edits)
