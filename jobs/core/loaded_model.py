"""The model that users are given: the engine's, and a method whose answer is a `Result`."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tailrace.engine.edits import Edit
from tailrace.engine.model import Model
from tailrace.engine.prompts import Prompt

if TYPE_CHECKING:
    from tailrace.jobs.core.result import Result


class LoadedModel(Model):
    """A language model, to ask directly or to give to jobs. `tailrace.load` makes one."""

    def logit_lens(
        self,
        prompt: Prompt,
        *,
        top: int = 5,
        layers: int | Sequence[int] | None = None,
        edits: Sequence[Edit] = (),
        chat: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> "Result":
        """The tokens that each layer predicts after each position of one prompt.

        The details have layer, position, rank (from 1), token_id, token and probability. The
        summary has each layer's likeliest token at the last position.

        Args:
            prompt: A text, a conversation, or token ids.
            top: How many of the likeliest tokens to list.
            layers: A layer or a list of them. By default 1 to the depth; 0 is the embedding.
            edits: Changes to the activations.
            chat: Send a text as a user's message, and open the assistant's turn.
            chat_template_kwargs: Keywords for the chat template, such as `enable_thinking`.
        """
        # A model loads without pyarrow.
        from tailrace.jobs.core.prompt_lens import prompt_lens

        ids = self._one_prompt(prompt, chat, chat_template_kwargs)
        return prompt_lens(self, ids, sorted(set(self._layers(layers))), top, edits)
