"""A model's config, tokenizer and weights, each read only when it is asked for."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property
from numbers import Integral
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from tailrace.engine.errors import ModelError
from tailrace.engine.models.families import BACKENDS, Family, check_family, check_supported
from tailrace.engine.models.hub import Files, open_tensors
from tailrace.engine.models.lora import Adapter
from tailrace.engine.request import Edit
from tailrace.kernels.hashing import short_digest
from tailrace.kernels.head import Head

R = TypeVar("R")

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_GENERATION = "generation_config.json"
_WRAPPERS = re.compile(r"^((base_model|model|language_model|transformer|gpt_neox)\.)+")
_UNEMBEDDINGS = ("lm_head", "embed_out")
_NO_EFFECT_ON_VALUES = {"_name_or_path", "transformers_version", "use_cache"}


class Checkpoint:
    """A hub name or a folder. Cheap to make and to pickle. One that `backend` lacks is refused."""

    def __init__(
        self,
        name: str | Path,
        revision: str | None = None,
        adapter: str | Path | None = None,
        backend: str = "native",
    ) -> None:
        self.files = Files(name, revision, marker="config.json")
        self.name, self.revision = self.files.name, self.files.revision
        self.adapter = Adapter(adapter, rename=_bare) if adapter else None
        self.config = self._read_config(backend)

    def _read_config(self, backend: str) -> Any:
        from transformers import CONFIG_MAPPING

        settings = self.files.json("config.json")
        kind = settings.get("model_type", "nameless")
        check_family(self.name, "gemma3_text" if kind == "gemma3" else kind, backend)
        whole = CONFIG_MAPPING[kind].from_dict(settings)
        config = whole.text_config if kind == "gemma3" else whole
        config.dtype = config.dtype or whole.dtype
        config.quantization_config = settings.get("quantization_config")
        check_supported(self.name, config, backend)
        return config

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "tokenizer"}

    @property
    def family(self) -> Family:
        return BACKENDS["vllm"][self.config.model_type]

    @property
    def depth(self) -> int:
        return int(self.config.num_hidden_layers)

    @property
    def d_model(self) -> int:
        return int(self.config.hidden_size)

    @property
    def context(self) -> int:
        return int(self.config.max_position_embeddings)

    @property
    def vocab_size(self) -> int:
        return int(self.config.vocab_size)

    @property
    def key_shape(self) -> tuple[int, int]:
        """A token's keys in one block: [kv_heads, d_head]."""
        heads = self.config.num_attention_heads
        d_head = getattr(self.config, "head_dim", None) or self.d_model // heads
        return getattr(self.config, "num_key_value_heads", None) or heads, d_head

    @cached_property
    def tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        # Without its files, transformers may build an empty tokenizer and say nothing.
        if not self.files.first("tokenizer.json", "tokenizer.model", "vocab.json"):
            raise ModelError(f"{self.name} has no tokenizer. Save one there with save_pretrained.")
        # Never for half of a tokenizer, which would load and give other ids.
        whole = self.files.optional("tokenizer_config.json") is not None
        offline = self.files.local or (whole and not self.files.is_online)
        try:
            return AutoTokenizer.from_pretrained(
                self.name, revision=self.revision, trust_remote_code=False, local_files_only=offline
            )
        except ValueError as error:
            reason = str(error).strip().partition("\n")[0]
            raise ModelError(
                f"The tokenizer of {self.name} cannot be read: {reason}\n"
                "It must be one that transformers has, since a model's own code is never run."
            ) from error

    @cached_property
    def stop_tokens(self) -> set[int]:
        """A tuned model often names the end of its turn in generation_config.json alone."""
        ends = [self.tokenizer.eos_token_id, self.config.eos_token_id]
        if self.files.optional(_GENERATION):
            ends.append(self.files.json(_GENERATION).get("eos_token_id"))
        return {int(end) for some in ends if some is not None for end in np.atleast_1d(some)}

    @cached_property
    def fingerprints(self) -> dict[str, str | None]:
        """Hashes of the contents, so a copy in another place has the same ones."""
        hashes = self._each_weight_file(self.files.sha256)
        config = self.files.json("config.json")
        return {
            "weights": short_digest(hashes),
            "config": short_digest({k: config[k] for k in config.keys() - _NO_EFFECT_ON_VALUES}),
            "adapter": self.adapter.fingerprint if self.adapter else None,
        }

    def download(self) -> Path:
        """The folder that holds the config and every weight, for a loader that is not ours."""
        self._each_weight_file(self.files.path)
        return self.files.path("config.json").parent

    def check_length(self, prompt: int, tokens: int) -> None:
        if not 0 < tokens <= self.context:
            raise ModelError(
                f"Prompt {prompt} has {tokens} tokens, but {self.name} takes 1 to {self.context}."
            )

    def check_lengths(self, sequences: Sequence[Sized], added: int = 0) -> None:
        context = self.context  # a config's attributes are slow to read
        for index, sequence in enumerate(sequences):
            if not 0 < len(sequence) + added <= context:
                self.check_length(index, len(sequence) + added)

    def check_layer(self, layer: int) -> None:
        if not (isinstance(layer, Integral) and 0 <= layer <= self.depth):
            raise ModelError(f"There is no layer {layer!r}: {self.name} has 0 to {self.depth}.")

    def check_edit(self, edit: Edit, tokens: int) -> None:
        self.check_layer(edit.layer)
        edit.resolve(tokens)
        if edit.vector is not None and edit.vector.shape[-1] != self.d_model:
            raise ModelError(f"An edit to {self.name} needs a vector of {self.d_model} numbers.")
        if not 0 <= (edit.donor or 0) < tokens:
            raise ModelError(f"The donor position {edit.donor} is not among {tokens} tokens.")

    def tensor(self, name: str, shape: Iterable[int], like: Tensor) -> Tensor:
        """A weight, by its name inside the base model, with the device and type of `like`."""
        with self._open(name) as (file, key):
            weight: Tensor = file.get_tensor(key)
            if weight.itemsize < 2 or not weight.is_floating_point():  # its scales lie elsewhere
                raise ModelError(f"{self.name} is quantised ({weight.dtype}). Use --backend vllm.")
            if weight.shape != tuple(shape):
                raise ModelError(
                    f"{key} of {self.name} has shape {tuple(weight.shape)}, "
                    f"but its config.json gives {tuple(shape)}."
                )
            return weight.to(like, copy=True)  # a copy, so that the file's pages are let go

    def head(self, tokens: Iterable[int] | None = None) -> Head:
        """The final norm and the unembedding's rows for `tokens`, or all of them, on the CPU."""
        family, like = self.family, torch.empty(0)
        ids = list(range(self.vocab_size)) if tokens is None else sorted(set(map(int, tokens)))
        if ids and not 0 <= ids[0] <= ids[-1] < self.vocab_size:
            raise ModelError(f"{self.name} has token ids from 0 to {self.vocab_size - 1} only.")

        def norm(part: str) -> Tensor:
            return self.tensor(f"{family.final_norm}.{part}", [self.d_model], like)

        return Head(
            norm=family.norm,
            eps=getattr(self.config, family.eps),
            norm_weight=norm("weight") + family.norm_offset,
            norm_bias=norm("bias") if family.norm == "layer" else None,
            tokens=torch.tensor(ids, dtype=torch.int64),
            unembed=self.rows(self.unembedding_name, ids),
            softcap=getattr(self.config, "final_logit_softcapping", None),
        )

    @property
    def unembedding_name(self) -> str:
        tied = (self.family.embedding,) if self.config.tie_word_embeddings else ()
        for module in (*_UNEMBEDDINGS, *tied):
            stored = {name for name in self._locations if name.startswith(f"{module}.")}
            if others := sorted(stored - {f"{module}.weight"}):
                raise ModelError(
                    f"{self.name} has {others[0]}, so its logits cannot be read from plain rows. "
                    f"Use a checkpoint whose {module} is not quantised and has no bias."
                )
            if stored:
                return stored.pop()
        return f"{_UNEMBEDDINGS[0]}.weight"

    def rows(self, name: str, ids: list[int]) -> Tensor:
        with self._open(name) as (file, key):
            rows: Tensor = file.get_tensor(key)[ids]  # mapped, so only these rows are read
            return rows

    @cached_property
    def _weight_files(self) -> list[str]:
        return sorted({filename for filename, _ in self._locations.values()})

    @cached_property
    def _locations(self) -> dict[str, tuple[str, str]]:
        """Each weight's file, and its key in that file."""
        if self.files.first(_WEIGHTS, _INDEX) == _INDEX:
            files = self.files.json(_INDEX)["weight_map"]
        else:
            with open_tensors(self.files, _WEIGHTS) as file:
                files = dict.fromkeys(file.keys(), _WEIGHTS)
        return {_bare(key): (filename, key) for key, filename in files.items()}

    @contextmanager
    def _open(self, name: str) -> Iterator[tuple[Any, str]]:
        if name not in self._locations:
            raise ModelError(f"{self.name} has no weight {name}. Is it a whole language model?")
        filename, key = self._locations[name]
        with open_tensors(self.files, filename) as file:
            yield file, key

    def _each_weight_file(self, function: Callable[[str], R]) -> list[R]:
        pool = ThreadPoolExecutor(8)
        try:
            return list(pool.map(function, self._weight_files))
        finally:  # a file can take minutes, which Ctrl-C must not wait for
            pool.shutdown(wait=False, cancel_futures=True)


def _bare(key: str) -> str:
    """A weight's name without the wrappers, which depend on the class that saved it."""
    return _WRAPPERS.sub("", key)
