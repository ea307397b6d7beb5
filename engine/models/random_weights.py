"""Models with random weights: to time a device with no download, and as a control."""

import math
import string
import zlib
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tailrace.engine.errors import ModelError
from tailrace.engine.models.checkpoint import Checkpoint
from tailrace.engine.models.skeleton import skeleton
from tailrace.engine.models.weight_files import bare_name
from tailrace.kernels.hashing import short_digest

_ROW_SHIFT = 61
# A larger matrix of an untrained model is drawn quickly, or 70B weights would take ten minutes.
_MOST_INDEPENDENT_DRAWS = 1 << 25
_8B = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
    "dtype": "bfloat16",
}
SHAPES: dict[str, dict[str, Any]] = {
    "Llama-3-8B": _8B,
    "Mistral-7B": {**_8B, "model_type": "mistral", "vocab_size": 32768, "sliding_window": None},
    "Llama-3-70B": {
        **_8B,
        "hidden_size": 8192,
        "intermediate_size": 28672,
        "num_hidden_layers": 80,
        "num_attention_heads": 64,
    },
}


class RandomCheckpoint(Checkpoint):
    """One of `SHAPES`, with any of its config's values replaced.

    Its weights are the same on every device. Its tokenizer has a token for each of `words`.
    """

    def __init__(self, shape: str, **overrides: Any) -> None:
        from transformers import AutoConfig

        if shape not in SHAPES:
            raise ModelError(f"There is no shape {shape}. Choose from {', '.join(SHAPES)}.")
        self.name, self.revision, self.adapter = f"{shape} (random weights)", None, None
        settings = {**SHAPES[shape], **overrides}
        self.whole_config = self.config = AutoConfig.for_model(**settings)
        self.fingerprints = {"weights": "random", "config": short_digest(settings), "adapter": None}

    @cached_property
    def words(self) -> list[str]:
        """The vocabulary, by id: a start token, one for unknown words, A to Z, then w28, w29…"""
        named = ["<s>", "<unk>", *string.ascii_uppercase]
        return named + [f"w{index}" for index in range(len(named), self.vocab_size)]

    @cached_property
    def tokenizer(self) -> Any:
        from tokenizers import Tokenizer, models, pre_tokenizers, processors
        from transformers import PreTrainedTokenizerFast

        ids = {word: index for index, word in enumerate(self.words)}
        tokenizer = Tokenizer(models.WordLevel(ids, unk_token="<unk>"))
        tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
        start = [("<s>", ids["<s>"])]
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=start)
        return PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>")

    def texts(self, lengths: Iterable[int], seed: int = 0) -> list[str]:
        """Random texts of these many words. Each gets one more token, the start token."""
        rng, words = np.random.default_rng(seed), np.array(self.words[2:], object)
        return [" ".join(words[rng.integers(len(words), size=length)]) for length in lengths]

    def holder(self, name: str) -> str:
        return self._tied_to(name)[0]

    def read_into(self, name: str, out: Tensor) -> Tensor:
        return out.copy_(_draw_quickly(bare_name(name), out.shape, out))

    def rows(self, name: str, ids: list[int]) -> Tensor:
        return _draw_quickly(bare_name(self.holder(name)), self.shape_of(name), torch.empty(0))[ids]


class Untrained(Checkpoint):
    """A model's config and tokenizer, with random weights that are the same on every device."""

    def __init__(self, trained: Checkpoint) -> None:
        self.trained, self.config, self.whole_config = trained, trained.config, trained.whole_config
        self.name, self.revision, self.adapter = f"{trained.name} (random weights)", None, None
        self.fingerprints = trained.fingerprints | {"weights": "random", "adapter": None}
        if max(x.numel() for x in trained.skeleton.parameters()) > _MOST_INDEPENDENT_DRAWS:
            # Tailrace 0.2 drew every matrix independently, and its stores must not be added to.
            self.fingerprints["config"] = short_digest([self.fingerprints["config"], _ROW_SHIFT])

    @property
    def tokenizer(self) -> Any:
        return self.trained.tokenizer

    @property
    def stop_tokens(self) -> set[int]:
        return self.trained.stop_tokens

    @property
    def whole_only(self) -> str | None:
        return self._survey.fault  # its weights are never quantised

    def empty_model(self, attention: str | None = None) -> Any:
        return skeleton(self.whole_config, attention, model_class=type(self.trained.skeleton))

    def holder(self, name: str) -> str:
        return self.trained.holder(name) if self._is_table(name) else name

    def read_into(self, name: str, out: Tensor) -> Tensor:
        if not out.is_floating_point():  # a table of indices, which nothing trains
            return self.trained.read_into(name, out)
        return out.copy_(self._drawn(name, out.shape, out))

    def rows(self, name: str, ids: list[int]) -> Tensor:
        return self._drawn(name, self.shape_of(name), torch.empty(0))[ids]

    def _drawn(self, name: str, shape: tuple[int, ...], like: Tensor) -> Tensor:
        if self._is_table(name):
            name = self.trained.stored_key(name)  # so that tied tables are equal
        if math.prod(shape) > _MOST_INDEPENDENT_DRAWS:
            return _draw_quickly(bare_name(name), shape, like)
        return _draw(bare_name(name), shape, shape[-1] if len(shape) > 1 else None).to(like)

    def _is_table(self, name: str) -> bool:
        return name in (f"{self.paths.embedding}.weight", f"{self.paths.unembedding}.weight")


def _draw(name: str, shape: tuple[int, ...], fan_in: int | None) -> Tensor:
    """A matrix's values, or with no `fan_in` a norm's. They are drawn on the CPU, since a GPU's
    generator gives others, and rounded to bfloat16, so that every precision holds the same."""
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    values = torch.empty(shape, dtype=torch.float32)
    if fan_in is None:
        return values.uniform_(0.5, 1.5, generator=generator).bfloat16()
    return values.normal_(std=fan_in**-0.5, generator=generator).bfloat16()


def _draw_quickly(name: str, shape: tuple[int, ...], like: Tensor) -> Tensor:
    """A matrix's rows overlap in one short random run, since 8B draws would take a CPU a minute.

    Shifted copies of white noise are as nearly orthogonal as independent draws. The result is a
    view, on the device and type of `like`.
    """
    if len(shape) <= 1:
        return _draw(name, shape, fan_in=None).to(like)
    rows, columns = math.prod(shape[:-1]), shape[-1]
    run = _draw(name, ((rows - 1) * _ROW_SHIFT + columns,), fan_in=columns)
    return run.to(like).as_strided((rows, columns), (_ROW_SHIFT, 1)).view(shape)
