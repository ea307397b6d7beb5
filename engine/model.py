"""A model as users hold it: a checkpoint, and a schedule that runs requests through it."""

import os
from collections.abc import Generator, Iterable, Sequence
from dataclasses import fields
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from tailrace.engine.errors import ModelError
from tailrace.engine.models.checkpoint import Checkpoint
from tailrace.engine.models.families import check_supported
from tailrace.engine.parallel.placement import Placement
from tailrace.engine.parallel.schedule import Schedule
from tailrace.engine.request import Edit, Ints, Output, Request
from tailrace.engine.settings import ModelSettings
from tailrace.engine.tree.decode import continue_prompts
from tailrace.engine.tree.prefix_cache import worth_keeping
from tailrace.engine.vllm.settings import VllmSettings

Prompt = str | Sequence[int] | Ints
LOAD_KEYWORDS = tuple(field.name for field in fields(ModelSettings))

_PROMPTS_A_REQUEST = 512
# Half precision adds an error of 1 to 2% of a residual's length on the way through a model. An edit
# under this share of that length would have its effect blurred by a tenth or more.
SMALL_EDIT = 0.25


class Model:
    """Its weights are read when it is first run, or by `load`."""

    def __init__(
        self, checkpoint: Checkpoint, placement: Placement, vllm: VllmSettings | None = None
    ) -> None:
        self.checkpoint, self.placement, self.vllm = checkpoint, placement, vllm
        self.backend = "vllm" if vllm else "native"
        check_supported(checkpoint.name, checkpoint.config, self.backend)
        self.dtype = placement.precision(checkpoint)

    @classmethod
    def named(cls, name: str | os.PathLike[str] | Checkpoint, settings: ModelSettings) -> Self:
        backend = settings.backend or "native"
        vllm = VllmSettings.of(backend, settings.tensor_parallel, settings.vllm_options)
        placement = Placement(**{f.name: getattr(settings, f.name) for f in fields(Placement)})
        if not isinstance(name, Checkpoint):
            adapter = os.fspath(settings.adapter) if settings.adapter else None
            name = Checkpoint(os.fspath(name), settings.revision, adapter, backend)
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
        return (
            self.vllm.schedule(self.checkpoint, self.placement)
            if self.vllm
            else self.placement.schedule(self.checkpoint)
        )

    @property
    def tokenizer(self) -> Any:
        return self.checkpoint.tokenizer

    def close(self) -> None:
        """Free the weights. They are read again if the model is run again."""
        if schedule := vars(self).pop("schedule", None):
            schedule.close()
            torch.cuda.empty_cache()  # or no other process could use the memory

    def run(self, requests: Iterable[Request]) -> Generator[Output, None, None]:
        """Each request's output, in order. A schedule may read some requests ahead."""
        return self.schedule.run(requests)

    def run_one(self, request: Request) -> Output:
        (output,) = self.run([request])
        return output

    def encode(self, prompts: Prompt | Sequence[Prompt]) -> list[Ints]:
        """Token ids for texts, with the tokenizer's special tokens. Ids pass through."""
        items: list[Any] = [prompts] if isinstance(prompts, str) else list(prompts)
        texts = [item for item in items if isinstance(item, str)]
        encoded = iter(self.tokenizer(texts, verbose=False)["input_ids"] if texts else ())
        ids = [np.asarray(next(encoded) if isinstance(i, str) else i, np.int64) for i in items]
        if not ids or any(sequence.ndim != 1 for sequence in ids):
            raise ModelError("Give a list of prompts, each a text or a list of token ids.")
        self.checkpoint.check_lengths(ids)
        return ids

    def residuals(
        self,
        texts: Prompt | Sequence[Prompt],
        layers: int | Sequence[int] | None = None,
        *,
        edits: Sequence[Edit] = (),
    ) -> Tensor:
        """The last token's residuals, [len(layers), len(texts), d_model]. Nothing is stored."""
        if layers is None:
            layers = range(1, self.checkpoint.depth + 1)
        wanted = np.atleast_1d(layers).tolist()
        for layer in wanted or [None]:
            self.checkpoint.check_layer(layer)
        sequences = self.encode(texts)
        float32 = self.needs_float32(edits, sequences[0])
        keep = worth_keeping(sequences, np.arange(len(sequences)) // _PROMPTS_A_REQUEST)

        def request(start: int) -> Request:
            part = sequences[start : start + _PROMPTS_A_REQUEST]
            return Request(
                sequences=part,
                layers=wanted,
                taps=[(index, -1) for index in range(len(part))],
                edits=dict.fromkeys(range(len(part)), edits),
                float32=float32,
                keep=keep[start : start + len(part)],
            )

        starts = range(0, len(sequences), _PROMPTS_A_REQUEST)
        shape = len(wanted), len(sequences), self.checkpoint.d_model
        result = torch.empty(shape, dtype=torch.float32 if float32 else self.dtype)
        for start, output in zip(starts, self.run(map(request, starts)), strict=True):
            for layer, rows in zip(wanted, result, strict=True):
                rows[start : start + _PROMPTS_A_REQUEST] = output.residuals[layer]
        return result

    def score(self, prompt: str, answers: Sequence[str], *, edits: Sequence[Edit] = ()) -> Tensor:
        """Each answer's summed log-probability after `prompt`. Answers are used as typed."""
        if isinstance(answers, str):  # which would be scored a character at a time
            raise ModelError("Give the answers as a list of texts.")
        (ids,) = self.encode([prompt])
        sequences = self.encode([prompt + answer for answer in answers])
        for answer, sequence in zip(answers, sequences, strict=True):
            if len(sequence) <= len(ids) or not np.array_equal(sequence[: len(ids)], ids):
                raise ModelError(
                    f"{answer!r} does not add whole tokens to the prompt. "
                    "End the prompt without a space, and begin each answer with one."
                )
        request = Request(
            sequences=sequences,
            scored=[(index, len(ids)) for index in range(len(sequences))],
            edits=dict.fromkeys(range(len(answers)), tuple(e.on_prompt(len(ids)) for e in edits)),
            float32=self.needs_float32(edits, ids),
        )
        scores = self.run_one(request).scores
        assert scores is not None
        return scores

    def generate(
        self,
        prompts: str | Sequence[Prompt],
        *,
        max_new_tokens: int = 32,
        edits: Sequence[Edit] = (),
        temperature: float = 0.0,
        seed: int = 0,
    ) -> str | list[str]:
        """The text that follows a prompt, or each of a list. At temperature 0 it is greedy."""
        if max_new_tokens < 0 or temperature < 0:
            raise ModelError("max_new_tokens and temperature cannot be negative.")
        sequences = self.encode(prompts)
        self.checkpoint.check_lengths(sequences, added=max(max_new_tokens - 1, 0))
        follow = partial(
            continue_prompts,
            self.run_one,
            edits=edits,
            max_new_tokens=max_new_tokens,
            stop_tokens=self.checkpoint.stop_tokens,
            temperature=temperature,
            generator=torch.Generator().manual_seed(seed),
            float32=self.needs_float32(edits, sequences[0]),
        )
        starts = range(0, len(sequences), _PROMPTS_A_REQUEST)
        added = [ids for i in starts for ids in follow(sequences[i : i + _PROMPTS_A_REQUEST])]
        # Decoded with the prompt, since some tokenizers drop the space that begins a text.
        decode = self.tokenizer.decode
        texts = [
            decode([*ids, *new])[len(decode(ids)) :]
            for ids, new in zip(sequences, added, strict=True)
        ]
        return texts[0] if isinstance(prompts, str) else texts

    def needs_float32(self, edits: Sequence[Edit], prompt: Ints) -> bool:
        """Whether rounding would blur one of these edits, judged by the residuals of one prompt."""
        if self.dtype == torch.float32 or not edits:
            return False
        for edit in edits:
            self.checkpoint.check_edit(edit, len(prompt))
        taps = [(0, position) for position in range(len(prompt))]
        request = Request(sequences=[prompt], layers=[edit.layer for edit in edits], taps=taps)
        residuals = self.run_one(request).residuals
        for edit in edits:
            here = residuals[edit.layer][list(edit.resolve(len(prompt)))].float()
            vector = residuals[edit.layer][edit.donor] if edit.vector is None else edit.vector
            change = vector - here if edit.add is None else vector
            # The median, since the first token's residual is often a hundred times the others'.
            if 0 < (change.norm(dim=-1) / here.norm(dim=-1)).median() < SMALL_EDIT:
                return True
        return False
