"""A model's config, tokenizer and weights, each read only when it is asked for."""

import copy
from collections.abc import Iterable, Sequence, Sized
from functools import cached_property
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tailrace.engine.edits import Edit
from tailrace.engine.errors import ModelError
from tailrace.engine.models.families import BACKENDS, Family, check_family, check_supported
from tailrace.engine.models.hub import ModelFiles
from tailrace.engine.models.lora import ADAPTER_CONFIG, Adapter
from tailrace.engine.models.tokenizer import read_tokenizer
from tailrace.engine.models.weight_files import WeightFiles
from tailrace.kernels.hashing import short_digest
from tailrace.kernels.head import Head

_CONFIG, _GENERATION = "config.json", "generation_config.json"
_UNEMBEDDINGS = ("lm_head", "embed_out")
_NO_EFFECT_ON_VALUES = {"_name_or_path", "transformers_version", "use_cache"}
# With these, transformers takes some settings from another file, or others for some blocks.
_INDIRECT_SETTINGS = ("configuration_files", "per_layer_config")


class Checkpoint:
    """A hub name or a folder. One that `backend` cannot run is refused.

    A pickle of it holds no weights, only their hashes: a worker reads the same files or refuses.
    """

    def __init__(
        self,
        name: str | Path,
        revision: str | None = None,
        adapter: str | Path | None = None,
        backend: str = "native",
    ) -> None:
        self.files = ModelFiles(name, revision, marker=_CONFIG)
        self.name, self.revision = self.files.name, self.files.revision
        self.weights = WeightFiles(self.files)
        whole = self._read_config(backend)
        self._model_type = whole.model_type
        self.config = _text_config(whole)
        check_supported(self.name, self.config, backend)
        self.adapter = self._find_adapter(adapter)
        if self.adapter:
            self.adapter.attach(self.name, whole)

    def _read_config(self, backend: str) -> Any:
        """transformers' own reading of the config, which may differ from what the file says."""
        from transformers import AutoConfig

        stated = self.files.json(_CONFIG)
        kind = str(stated.get("model_type", "nameless"))
        check_family(self.name, "gemma3_text" if kind == "gemma3" else kind, backend)
        for setting in _INDIRECT_SETTINGS:
            if stated.get(setting) or (stated.get("text_config") or {}).get(setting):
                raise ModelError(f"{self.name} sets {setting}, which is not supported.")
        with self.files.unchanged(_CONFIG) as path:
            try:
                return AutoConfig.from_pretrained(path.parent, trust_remote_code=False)
            except Exception as error:  # its validators' errors share no other class
                reason = " ".join(str(error).split())
                message = f"transformers cannot read {_CONFIG} of {self.name}: {reason}"
                raise ModelError(message) from error

    def _find_adapter(self, given: str | Path | None) -> Adapter | None:
        """The one that is given, or that lies beside the weights, where transformers applies it."""
        adapter = Adapter(given) if given else None
        if not self.files.optional(ADAPTER_CONFIG):
            return adapter
        if not self.files.local:
            base = self.files.json(ADAPTER_CONFIG).get("base_model_name_or_path")
            raise ModelError(
                f"{self.name} has both weights and an adapter. transformers would load {base} with "
                f"that adapter: to do so, load {base} with adapter={self.name!r} (--adapter).\n"
                "To use its own weights, download them to a folder without the adapter's files."
            )
        if adapter and adapter.name != self.name:
            raise ModelError(
                f"{self.name} has an adapter beside its weights, which transformers applies, and "
                f"{adapter.name} would be a second.\nMerge the first, or move its {ADAPTER_CONFIG}."
            )
        return adapter or Adapter(self.name)

    def __getstate__(self) -> dict[str, Any]:
        _ = self.fingerprints  # now, so that the copy is held to the files that are here
        return {key: value for key, value in vars(self).items() if key != "tokenizer"}

    # These are cached, since a config's attributes are slow to read.

    @cached_property
    def family(self) -> Family:
        return BACKENDS["vllm"][self.config.model_type]

    @cached_property
    def depth(self) -> int:
        """The number of blocks, which is also the last layer."""
        return int(self.config.num_hidden_layers)

    @cached_property
    def d_model(self) -> int:
        return int(self.config.hidden_size)

    @cached_property
    def context(self) -> int:
        """The most tokens that a sequence may have."""
        return int(self.config.max_position_embeddings)

    @cached_property
    def vocab_size(self) -> int:
        return int(self.config.vocab_size)

    @cached_property
    def key_shape(self) -> tuple[int, int]:
        """The shape of a token's keys in one block's KV cache, [kv_heads, d_head]."""
        heads = self.config.num_attention_heads
        if self.config.model_type in ("gpt2", "gpt_neox"):  # their blocks ignore the keys below
            return heads, self.d_model // heads
        d_head = getattr(self.config, "head_dim", None) or self.d_model // heads
        return getattr(self.config, "num_key_value_heads", None) or heads, d_head

    @cached_property
    def tokenizer(self) -> Any:
        """The adapter's tokenizer and chat template where it has them, or else the model's."""
        return read_tokenizer(self.files, self.adapter.files if self.adapter else None)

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
        # Where transformers departs from the file, so does this: Tailrace 0.2 followed the file,
        # and its stores of such a model must not be added to.
        stated = self.files.json(_CONFIG) | {"model_type": self._model_type}
        if stated.get("final_logit_softcapping") and not self.family.caps_logits:
            del stated["final_logit_softcapping"]
        return {
            "weights": self.weights.fingerprint,
            "config": short_digest({k: stated[k] for k in stated.keys() - _NO_EFFECT_ON_VALUES}),
            "adapter": self.adapter.fingerprint if self.adapter else None,
        }

    def download(self) -> Path:
        """The folder that holds the config and every weight, for a loader that is not ours.

        Call `require_unchanged` once that loader has read them.
        """
        self.weights.download()
        self.require_unchanged()
        return self.files.path(_CONFIG).parent

    def require_unchanged(self) -> None:
        """Refuse a folder whose config or weights have changed since this was made."""
        self.files.require_unchanged(_CONFIG)
        self.weights.require_unchanged()

    def check_length(self, prompt: int, tokens: int) -> None:
        """Refuse the prompt with this number if it is empty or longer than the context."""
        if not 0 < tokens <= self.context:
            raise ModelError(
                f"Prompt {prompt} has {tokens} tokens, but {self.name} takes 1 to {self.context}."
            )

    def check_lengths(self, sequences: Sequence[Sized], added: int = 0) -> None:
        """As `check_length`, for each sequence once `added` tokens follow it."""
        for index, sequence in enumerate(sequences):
            if not 0 < len(sequence) + added <= self.context:
                self.check_length(index, len(sequence) + added)

    def check_layer(self, layer: int) -> None:
        if not (isinstance(layer, Integral) and 0 <= layer <= self.depth):
            raise ModelError(f"There is no layer {layer!r}: {self.name} has 0 to {self.depth}.")

    def check_edit(self, edit: Edit, tokens: int) -> None:
        """Refuse an edit that does not fit this model, or a sequence of this many tokens."""
        self.check_layer(edit.layer)
        edit.resolve(tokens)
        if edit.vector is not None and edit.vector.shape[-1] != self.d_model:
            raise ModelError(f"An edit to {self.name} needs a vector of {self.d_model} numbers.")
        if not 0 <= (edit.donor or 0) < tokens:
            raise ModelError(f"The donor position {edit.donor} is not among {tokens} tokens.")

    def tensor(self, name: str, shape: Iterable[int], like: Tensor) -> Tensor:
        """A weight, by its name inside the base model, with the device and type of `like`."""
        return self.read_into(name, like.new_empty(tuple(shape)))

    def read_into(self, name: str, out: Tensor) -> Tensor:
        """Copy a weight into `out`, which has its shape. The file's pages are then let go."""
        with self.weights.open(self._stored_name(name)) as (file, key):
            return out.copy_(self._checked(key, file.view(key), out.shape))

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
            softcap=self.config.final_logit_softcapping if family.caps_logits else None,
        )

    @property
    def unembedding_name(self) -> str:
        """As in transformers, an unembedding that is stored is used even if the config ties it."""
        tied = (self.family.embedding,) if self.config.tie_word_embeddings else ()
        for module in (*_UNEMBEDDINGS, *tied):
            stored = {name for name in self.weights.places if name.startswith(f"{module}.")}
            if others := sorted(stored - {f"{module}.weight"}):
                raise ModelError(
                    f"{self.name} has {others[0]}, so its logits cannot be read from plain rows. "
                    f"Use a checkpoint whose {module} is not quantised and has no bias."
                )
            if stored:
                return stored.pop()
        return f"{_UNEMBEDDINGS[0]}.weight"

    def rows(self, name: str, ids: list[int]) -> Tensor:
        """Some tokens' rows [len(ids), d_model] of the embedding or the unembedding, as stored."""
        with self.weights.open(self._stored_name(name)) as (file, key):
            table = self._checked(key, file.view(key), (self.vocab_size, self.d_model))
            return table[ids]  # it is mapped, so only these rows are read

    def _stored_name(self, name: str) -> str:
        """Tied weights are stored once, under the name of either."""
        is_embedding = name == f"{self.family.embedding}.weight"
        if is_embedding and name not in self.weights.places and self.config.tie_word_embeddings:
            return self.unembedding_name
        return name

    def _checked(self, key: str, weight: Tensor, shape: Iterable[int]) -> Tensor:
        if not weight.is_floating_point():  # its scales lie elsewhere
            raise ModelError(f"{key} of {self.name} is quantised. Use --backend vllm.")
        if weight.shape != tuple(shape):
            raise ModelError(
                f"{key} of {self.name} has shape {tuple(weight.shape)}, "
                f"but its config.json gives {tuple(shape)}."
            )
        return weight


def _text_config(whole: Any) -> Any:
    """The language model's config, with what a multimodal model decides for it."""
    is_multimodal = whole.model_type == "gemma3"
    config = copy.deepcopy(whole.text_config if is_multimodal else whole)
    if is_multimodal:
        config.dtype = config.dtype or whole.dtype
        config.tie_word_embeddings = getattr(whole, "tie_word_embeddings", True)
        config.final_logit_softcapping = None  # Gemma 3 applies it only when it reads text alone
    quantization = (getattr(part, "quantization_config", None) for part in (whole, config))
    config.quantization_config = next(filter(None, quantization), None)
    return config
