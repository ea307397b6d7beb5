"""A tokenizer's own ids for many prompts and their answers, without tokenising a prompt twice."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

Ids = list[int]
# The tokens that each answer adds, or None for one that changes the prompt's own tokens.
Added = list[Ids | None]

_ROWS_AT_ONCE = 256  # each is tokenised once a choice, so fewer than a batch


def _beyond(prompt: Ids, whole: Ids) -> Ids | None:
    return whole[len(prompt) :] if whole[: len(prompt)] == prompt else None


class Encoder:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        # This call also clears any truncation or padding that was saved with the tokenizer.
        around = tokenizer("", verbose=False)["input_ids"]
        self.start = tokenizer.bos_token if tokenizer.bos_token_id in around[:1] else None
        self.backend = getattr(tokenizer, "backend_tokenizer", None)
        model = getattr(self.backend, "model", None)
        self.local = type(model).__name__ == "BPE" and not any(
            "\n" in token and token.strip() for token in tokenizer.get_added_vocab()
        )

    def encode(self, texts: list[str], special: bool) -> list[Ids]:
        """With `special`, the tokenizer adds its special tokens, but no second start token."""
        if self.backend is not None:  # transformers' wrapper costs as much as the work itself
            encodings = self.backend.encode_batch_fast(texts, add_special_tokens=special)
            encoded = [encoding.ids for encoding in encodings]
        else:
            encoded = [self.tokenizer.encode(text, add_special_tokens=special) for text in texts]
        if special and self.start:
            for text, ids in zip(texts, encoded, strict=True):
                if text.startswith(self.start) and ids[0] == ids[1]:
                    del ids[0]
        return encoded

    def added(
        self, texts: list[str], prompts: list[Ids], answers: list[Sequence[str]], special: bool
    ) -> list[Added]:
        """What each answer adds to its prompt's tokens, as tokenising prompt + answer gives it."""
        known = self._by_last_line(texts, prompts, answers, special) if self.local else {}
        rest = [row for row in range(len(texts)) if row not in known]
        for start in range(0, len(rest), _ROWS_AT_ONCE):
            rows = rest[start : start + _ROWS_AT_ONCE]
            wholes = iter(self.encode([texts[r] + a for r in rows for a in answers[r]], special))
            for row in rows:
                known[row] = [_beyond(prompts[row], next(wholes)) for _ in answers[row]]
        return [known[row] for row in range(len(texts))]

    def _after(self, text: str, prompt: Ids, answers: Sequence[str], special: bool) -> Added:
        wholes = self.encode([text + answer for answer in answers], special)
        return [_beyond(prompt, whole) for whole in wholes]

    def _by_last_line(
        self, texts: list[str], prompts: list[Ids], answers: list[Sequence[str]], special: bool
    ) -> dict[int, Added]:
        """Answers for the prompts that share a last line, from tokenising that line + answer.

        Splitting into words does not look back past a line break, and within a word a run of
        tokens is BPE's output exactly when each neighbouring pair is. So what follows the last
        line follows any prompt that ends in that line and the same token. One prompt of each
        group is also tokenised in full, and if it disagrees the whole group is.
        """
        groups = defaultdict(list)
        for row, text in enumerate(texts):
            if (start := text.rstrip().rfind("\n")) >= 0:
                groups[text[start:]].append(row)
        known: dict[int, Added] = {}
        for line, rows in groups.items():
            if len(rows) < 2:
                continue
            [ids] = self.encode([line], False)
            rows = [row for row in rows if prompts[row][-1:] == ids[-1:]]
            distinct = list({answer for row in rows for answer in answers[row]})
            after = dict(zip(distinct, self._after(line, ids, distinct, False), strict=True))
            found = {row: [after[answer] for answer in answers[row]] for row in rows}
            if all(
                found[row] == self._after(texts[row], prompts[row], answers[row], special)
                for row in rows[:1]
            ):
                known |= {row: added for row, added in found.items() if None not in added}
        return known
