"""When a sequence ends, and what its text is then."""

from collections.abc import Sequence

from tailrace.engine.decode.generation import Decoding, StopReason
from tailrace.engine.decode.rows import Row
from tailrace.engine.errors import ModelError
from tailrace.engine.models.checkpoint import Checkpoint

# Tokens that are decoded before a stop string's own: a character has up to four bytes, and some
# tokenizers drop the space that begins a text.
_LEAD_TOKENS = 4


class StopRules:
    """The rules of one generation. Judging a token takes no longer as a sequence grows."""

    def __init__(self, checkpoint: Checkpoint, decoding: Decoding) -> None:
        self.checkpoint, self.decoding = checkpoint, decoding
        ends = checkpoint.stop_tokens if decoding.end_tokens is None else decoding.end_tokens
        self._end_tokens = set(map(int, ends))
        # A token is at least one byte, so a string that the newest one completes lies in these.
        longest = max((len(stop.encode(errors="replace")) for stop in decoding.stop), default=0)
        self._recent_tokens = longest + _LEAD_TOKENS

    def limit(self, index: int, prompt_tokens: int) -> int:
        """The most tokens that may follow the prompt with this number."""
        checkpoint, decoding = self.checkpoint, self.decoding
        checkpoint.check_length(index, prompt_tokens)
        room = checkpoint.context - prompt_tokens
        if not (decoding.last_in_context or decoding.sites):
            room += 1
        if not room:
            raise ModelError(
                f"Prompt {index} fills all {checkpoint.context} tokens of the context of "
                f"{checkpoint.name}, so nothing can follow it. Shorten it."
            )
        return min(int(decoding.max_new_tokens), room)

    def reason(self, row: Row) -> StopReason | None:
        """Why the row ends with its newest token, if it does."""
        if row.ids[-1] in self._end_tokens:
            return "end_token"
        if self.decoding.stop and self._has_stop_string(row):
            return "stop_string"
        if len(row.ids) < row.limit:
            return None
        return "max_new_tokens" if row.limit == self.decoding.max_new_tokens else "context"

    def text(self, row: Row) -> str:
        """A finished row's new text, without what ended it."""
        text = self._new_text(row, row.ids[:-1] if row.stop_reason == "end_token" else row.ids)
        starts = [text.find(stop) for stop in self.decoding.stop if stop in text]
        return text[: min(starts, default=len(text))]

    def _has_stop_string(self, row: Row) -> bool:
        recent = row.ids[-self._recent_tokens :]
        if len(recent) < self._recent_tokens:
            recent = row.prompt[-_LEAD_TOKENS:].tolist() + recent
        # The whole text decides, since what the recent tokens hold may be the prompt's.
        return self._holds_stop(self._decode(recent)) and self._holds_stop(
            self._new_text(row, row.ids)
        )

    def _holds_stop(self, text: str) -> bool:
        return any(stop in text for stop in self.decoding.stop)

    def _new_text(self, row: Row, ids: list[int]) -> str:
        """Decoded with the prompt, since some tokenizers drop the space that begins a text."""
        prompt = row.prompt.tolist()
        return self._decode(prompt + ids)[len(self._decode(prompt)) :]

    def _decode(self, ids: Sequence[int]) -> str:
        text: str = self.checkpoint.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        return text
