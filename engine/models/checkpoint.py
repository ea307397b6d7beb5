"""A model's config, tokenizer and weights, each read only when it is asked for."""

import re
from collections.abc import Iterable, Iterator, Sequence, Sized
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tailrace.engine.anatomy.model_sites import ModelSites
from tailrace.engine.errors import ModelError
from tailrace.engine.mixing import Mixing
from tailrace.engine.models.blocks import EmptyBlocks, MixerSurvey, survey_blocks
from tailrace.engine.models.config import context_of, quantization_of, read_config, text_config
from tailrace.engine.models.hub import ModelFiles
from tailrace.engine.models.lora import ADAPTER_CONFIG, Adapter, LowRankUpdates
from tailrace.engine.models.own_head import OwnHead
from tailrace.engine.models.shell import Paths
from tailrace.engine.models.skeleton import computed_buffers, skeleton, tensors_of
from tailrace.engine.models.stored_weights import StoredWeights, dequantising
from tailrace.engine.models.structure import BlockSizes, Structure, measure
from tailrace.engine.models.tokenizer import read_tokenizer
from tailrace.engine.models.weight_files import WeightFiles
from tailrace.engine.settings import IN_MEMORY
from tailrace.kernels.hashing import short_digest
from tailrace.kernels.head import Head

NO_EFFECT_ON_VALUES = {"_name_or_path", "transformers_version", "use_cache"}
_CONFIG, _GENERATION = "config.json", "generation_config.json"
# Tailrace 0.2 capped the logits of these types, though transformers does not.
_ONCE_CAPPED = ("llama", "mistral", "ministral", "qwen2", "qwen3", "gpt_neox", "gpt2")
_ONCE_CAPPED_IN_VLLM = ("mixtral", "qwen2_moe", "qwen3_moe", "olmoe", "gpt_oss")
_STRIP_ROWS = 64
_NOT_PICKLED = ("tokenizer", "skeleton", "empty_blocks", "stored", "_computed", "_empty_tensors")


class Checkpoint:
    """A causal language model, by its hub name or its folder.

    Its tensors have the names that they have in transformers' own model, however they are stored.
    A pickle of it holds no weights, only their hashes: a worker reads the same files or refuses.
    """

    in_memory = False  # whether its tensors are the caller's own, and so must never be copied

    def __init__(
        self,
        name: str | Path,
        revision: str | None = None,
        adapter: str | Path | None = None,
    ) -> None:
        if str(name).endswith(IN_MEMORY):
            raise ModelError(
                f"{name} has no files, so it cannot be opened by its name.\nIn Python, pass "
                "model=tailrace.load(hf_model, tokenizer=tokenizer), with the same weights."
            )
        self.files = ModelFiles(name, revision, marker=_CONFIG)
        self.name, self.revision = self.files.name, self.files.revision
        self.weights = WeightFiles(self.files)
        self.whole_config = read_config(self.files)
        self.config = text_config(self.whole_config, self.name)
        self.adapter = self._find_adapter(adapter)
        if self.adapter:
            self.adapter.attach(self.name, self.whole_config, self.structure)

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

    def with_adapter(self, adapter: str | Path) -> "Checkpoint":
        """The same weights with this adapter, in place of any that was given before."""
        return Checkpoint(self.name, self.revision, adapter)

    def __getstate__(self) -> dict[str, Any]:
        _ = self.fingerprints  # now, so that the copy is held to the files that are here
        return {key: value for key, value in vars(self).items() if key not in _NOT_PICKLED}

    @cached_property
    def skeleton(self) -> Any:
        """transformers' own model on the meta device. It is built once: copy it to change it."""
        return self.empty_model()

    def empty_model(self, attention: str | None = None) -> Any:
        """A new skeleton, whose `attn_implementation` is `attention` or else eager."""
        return skeleton(self.whole_config, attention)

    @cached_property
    def structure(self) -> Structure:
        """What running the model's own code shows of it. No weight is read."""
        return measure(self.skeleton, self.name)

    @property
    def paths(self) -> Paths:
        return self.structure.paths

    @property
    def block_sizes(self) -> list[BlockSizes]:
        return self.structure.blocks

    @cached_property
    def empty_blocks(self) -> EmptyBlocks:
        return EmptyBlocks(self.skeleton, self.structure)

    @property
    def mixings(self) -> dict[int, tuple[Mixing, ...]]:
        """How the block of each layer mixes tokens, with the sizes of what it keeps of them."""
        return self._survey.mixings

    @cached_property
    def _survey(self) -> MixerSurvey:
        return survey_blocks(self.empty_blocks)

    @cached_property
    def sites(self) -> ModelSites:
        """The places at which this model can be read and edited."""
        return ModelSites(self)

    @cached_property
    def depth(self) -> int:
        """The number of blocks, which is also the last layer."""
        return len(self.block_sizes)

    @cached_property
    def d_model(self) -> int:
        """The numbers in a token's residual. Where that is several streams, they lie end to end."""
        return int(np.prod(self.structure.residual.row_shape))

    @cached_property
    def context(self) -> int:
        """The most tokens that a sequence may have."""
        return context_of(self.config)

    @cached_property
    def vocab_size(self) -> int:
        return self.structure.vocab_size

    @cached_property
    def embedding_weights(self) -> int:
        """How many weights the modules before the first block hold."""
        modules = map(self.skeleton.get_submodule, set(self.structure.before_blocks))
        return sum(x.numel() for module in modules for x in module.parameters(recurse=False))

    @cached_property
    def unembedding_weights(self) -> int:
        return self.shape_of(f"{self.paths.unembedding}.weight").numel()

    @cached_property
    def tied(self) -> bool:
        """Whether the config makes one table of the embedding and the unembedding."""
        return f"{self.paths.embedding}.weight" in self._tied_to(f"{self.paths.unembedding}.weight")

    @property
    def updates(self) -> LowRankUpdates | None:
        """What a LoRA adapter adds to the blocks' linear maps."""
        return self.adapter

    @cached_property
    def whole_only(self) -> str | None:
        """Why only transformers' whole model can run this, and not blocks that are read singly."""
        quantization = quantization_of(self.whole_config)
        if quantization and not dequantising(quantization):
            method = quantization.get("quant_method", "bitsandbytes")
            return f"transformers undoes {method} quantisation only in a whole model"
        return self._survey.fault

    @cached_property
    def tokenizer(self) -> Any:
        """The adapter's tokenizer and chat template where it has them, or else the model's."""
        return read_tokenizer(self.files, self.adapter.files if self.adapter else None)

    @cached_property
    def stop_tokens(self) -> set[int]:
        """A tuned model often names the end of its turn in generation_config.json alone."""
        ends = [self.tokenizer.eos_token_id, getattr(self.config, "eos_token_id", None)]
        if self.files.optional(_GENERATION):
            ends.append(self.files.json(_GENERATION).get("eos_token_id"))
        return {int(end) for some in ends if some is not None for end in np.atleast_1d(some)}

    @cached_property
    def fingerprints(self) -> dict[str, str | None]:
        """Hashes of the contents, so a copy in another place has the same ones."""
        # Where transformers departs from the file, so does this: Tailrace 0.2 followed the file,
        # and its stores of such a model must not be added to.
        stated = self.files.json(_CONFIG) | {"model_type": self.whole_config.model_type}
        once_capped = self.config.model_type in (*_ONCE_CAPPED, *_ONCE_CAPPED_IN_VLLM)
        if stated.get("final_logit_softcapping") and once_capped:
            del stated["final_logit_softcapping"]
        return {
            "weights": self.weights.fingerprint,
            "config": short_digest({k: stated[k] for k in stated.keys() - NO_EFFECT_ON_VALUES}),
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

    def shape_of(self, name: str) -> torch.Size:
        return self._empty_tensors[name].shape

    def tensor(self, name: str, shape: Iterable[int], like: Tensor) -> Tensor:
        """A weight, with the device and type of `like`."""
        return self.read_into(name, like.new_empty(tuple(shape)))

    def read_into(self, name: str, out: Tensor) -> Tensor:
        """Copy a weight into `out`, which has its shape. The file's pages are then let go."""
        with self._opened(name) as weight:
            if out.is_contiguous() or not out.is_cpu:
                return out.copy_(weight)
            # A transposing copy, as of GPT-2's maps, is far faster in strips that fit a cache.
            for strip, rows in zip(out.split(_STRIP_ROWS), weight.split(_STRIP_ROWS), strict=True):
                strip.copy_(rows)
            return out

    def rows(self, name: str, ids: list[int]) -> Tensor:
        """Some rows of a table, such as the embedding or the unembedding, as stored."""
        with self._opened(name) as table:
            return table[ids]  # it is mapped, so only these rows are read

    def filled(self, name: str, like: Tensor) -> Tensor:
        """Any parameter or buffer, stored or computed, as a model in the type of `like` has it."""
        like = like.new_empty(0, dtype=self.dtype_of(name, like.dtype))
        path, _, own_name = name.rpartition(".")
        if own_name in self.skeleton.get_submodule(path)._non_persistent_buffers_set:
            return self._computed[name].to(like, copy=True)
        return self.tensor(name, self.shape_of(name), like)

    def dtype_of(self, name: str, dtype: torch.dtype) -> torch.dtype:
        """A tensor's type in a model of `dtype`. Some, such as a router's, stay in float32."""
        if not (empty := self._empty_tensors[name]).is_floating_point():
            return empty.dtype
        patterns = (each.replace("*", ".*") for each in self.skeleton._get_dtype_plan(dtype))
        is_kept = name in self.skeleton.always_float32 or any(re.search(p, name) for p in patterns)
        return torch.float32 if is_kept else dtype

    def holder(self, name: str) -> str:
        """The name under which a tensor is stored. Tied weights are stored once, under either.

        As in transformers, a weight that is stored is used even if the config ties it.
        """
        if name in self.stored:
            return name
        return next((other for other in self._tied_to(name) if other in self.stored), name)

    def stored_key(self, name: str) -> str:
        """A tensor's key in the files."""
        return self.stored.first_key(self.holder(name))

    def head(self, tokens: Iterable[int] | None = None) -> Head:
        """The final norm and the unembedding's rows for `tokens`, or all of them, on the CPU."""
        ids = list(range(self.vocab_size)) if tokens is None else sorted(set(map(int, tokens)))
        if ids and not 0 <= ids[0] <= ids[-1] < self.vocab_size:
            raise ModelError(f"{self.name} has token ids from 0 to {self.vocab_size - 1} only.")
        head = self._head_without_rows(torch.tensor(ids, dtype=torch.int64, device="cpu"))
        return replace(head, unembed=self.rows(f"{self.paths.unembedding}.weight", ids))

    def whole_head(self, unembed: Tensor, device: torch.device) -> Head:
        """The head of every token on `device`, round an unembedding that is already there."""
        head = self._head_without_rows(torch.arange(self.vocab_size, device="cpu"))
        return replace(head.to(device), unembed=unembed)

    def _head_without_rows(self, tokens: Tensor) -> Head:
        form, like = self.structure.head, torch.empty(0, dtype=torch.float32, device="cpu")
        weight = self.filled(form.weight, like) if form.weight else like.new_ones(self.d_model)
        bias_name = f"{self.paths.unembedding}.bias"
        has_bias = bias_name in self._empty_tensors
        return replace(
            form.norm_alone(weight, self.filled(form.bias, like) if form.bias else None),
            tokens=tokens,
            bias=self.filled(bias_name, like)[tokens] * form.scale if has_bias else None,
            own=OwnHead(self) if form.norm == "own" else None,
        )

    @cached_property
    def stored(self) -> StoredWeights:
        return StoredWeights(self.weights, self.skeleton, quantization_of(self.whole_config))

    @cached_property
    def _empty_tensors(self) -> dict[str, Tensor]:
        return dict(tensors_of(self.skeleton))

    def _tied_to(self, name: str) -> list[str]:
        """The names that are one tensor with `name` in the model, that name among them."""
        empty = self._empty_tensors[name]
        return [other for other, tensor in self._empty_tensors.items() if tensor is empty]

    @cached_property
    def _computed(self) -> dict[str, Tensor]:
        return computed_buffers(self.skeleton, self.structure.towers)

    @contextmanager
    def _opened(self, name: str) -> Iterator[Tensor]:
        empty = self._empty_tensors[name]
        with self.stored.open(self.holder(name)) as weight:
            is_float = weight.is_floating_point() and weight.itemsize > 1
            if empty.is_floating_point() and not is_float:  # its scales lie elsewhere
                raise ModelError(
                    f"{name} of {self.name} is quantised, and transformers cannot undo that for "
                    "this weight alone.\nUse a checkpoint in which it is not quantised."
                )
            if weight.shape != empty.shape:
                raise ModelError(
                    f"{name} of {self.name} has shape {tuple(weight.shape)}, "
                    f"but its config.json gives {tuple(empty.shape)}."
                )
            yield weight
