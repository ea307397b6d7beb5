"""A transformers model that the caller already holds. It is neither copied nor changed.

The tree runs new modules round the caller's own tensors. That is right only for a model which is
what its config builds, so any other runs as a copy of its own modules, on the plain executor.
"""

import copy
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn

from tailrace.engine.errors import ModelError
from tailrace.engine.models.checkpoint import NO_EFFECT_ON_VALUES, Checkpoint
from tailrace.engine.models.config import text_config
from tailrace.engine.models.departures import (
    LiveLora,
    departure,
    foreign_hooks,
    plain_name,
    use_trained_copies,
)
from tailrace.engine.models.hub import ModelFiles
from tailrace.engine.models.lora import Adapter, LowRankUpdates
from tailrace.engine.models.skeleton import configs_of, skeleton, tensors_of
from tailrace.engine.models.tokenizer import read_tokenizer
from tailrace.engine.settings import IN_MEMORY
from tailrace.kernels.hashing import sha256, short_digest

_HASHED_BYTES = 1 << 26  # at a time, which is all that a GPU's weights take on the host


class InMemory(Checkpoint):
    """A causal language model of transformers, or a PEFT model round one."""

    in_memory = True

    def __init__(
        self, model: Any, tokenizer: Any = None, adapter: str | Path | None = None
    ) -> None:
        given = _unwrapped(model)
        # Its modules as they are now: a later hook, or a switch of adapter, is the caller's alone.
        self.model = _copy_of(given, Tensor.detach, "eager")
        use_trained_copies(self.model)
        self._given_modules = list(given.modules())
        self._given_wrappers = list(LiveLora(given).wrappers.values())
        self.name = f"{type(self.model).__name__}{IN_MEMORY}"
        self.revision, self._given, self._given_tokenizer = None, given, _checked(tokenizer)
        self.whole_config = copy.deepcopy(self.model.config)
        self.config = text_config(self.whole_config, self.name)
        self.dtype: torch.dtype = self.model.get_input_embeddings().weight.dtype
        self.device: torch.device = self.model.get_input_embeddings().weight.device
        self._tensors = {plain_name(name): x for name, x in tensors_of(self.model)}
        if empty := [name for name, x in self._tensors.items() if x.is_meta]:
            raise ModelError(
                f"{empty[0]} of {self.name} is on the meta device, as an offloaded weight is.\n"
                "Load the model by its name or folder, with memory= if it must be streamed."
            )
        self._lora = LiveLora(self.model)
        self._stamp = self._stamp_now()
        self.adapter = Adapter(adapter) if adapter else None
        if self.adapter and self._lora.wrappers:
            raise ModelError(f"{self.name} has an adapter, and {adapter} would be a second.")
        if self.adapter:
            self.adapter.attach(self.name, self.whole_config, self.structure)

    def with_adapter(self, adapter: str | Path) -> Checkpoint:
        self.require_unchanged()
        return InMemory(self._given, self.tokenizer, adapter)

    def __getstate__(self) -> NoReturn:
        raise ModelError(
            f"{self.name} has no files, so a worker in another process cannot open it.\n"
            "Run it in this process, or save it with save_pretrained and load that folder."
        )

    def empty_model(self, attention: str | None = None) -> Any:
        if self._departure is None:
            return skeleton(self.whole_config, attention, model_class=type(self.model))
        model = _copy_of(self.model, lambda x: x.detach().to("meta"), attention or "eager")
        for module in model.modules():
            if vars(module).pop("_hf_hook", None):  # accelerate's, which moves tensors to a device
                del module.forward
        model.always_float32 = set()
        return model.float()

    def copy_of_modules(self, device: torch.device, dtype: torch.dtype, attention: str) -> Any:
        """The model with modules and a config of its own, round the same tensors.

        Only another device or precision than the model's makes copies of those.
        """
        self.require_unchanged()

        def placed(x: Tensor) -> Tensor:
            converts = dtype != self.dtype and x.dtype == self.dtype and isinstance(x, nn.Parameter)
            x = x.detach().to(dtype) if converts else x.detach()
            return x if device == self.device else x.to(device)

        model = _copy_of(self.model, placed, attention)
        # RWKV's first pass divides these weights in place, so they alone must be our own.
        if not getattr(model.base_model, "layers_are_rescaled", True):
            for block in model.get_submodule(self.paths.blocks):
                for each in (block.attention.output, block.feed_forward.value):
                    each.weight = nn.Parameter(each.weight.clone(), requires_grad=False)
        return model

    @cached_property
    def whole_only(self) -> str | None:
        return self._departure or self._survey.fault

    @property
    def updates(self) -> LowRankUpdates:
        return self.adapter or self._lora

    @cached_property
    def tokenizer(self) -> Any:
        """A copy of the one that was given, or else that of the model's origin."""
        if self._given_tokenizer is not None:
            return copy.deepcopy(self._given_tokenizer)
        if not self.model.name_or_path:
            raise ModelError(f"{self.name} has no tokenizer. Give load one, as tokenizer=.")
        return read_tokenizer(ModelFiles(self.model.name_or_path, None, marker="config.json"))

    @cached_property
    def stop_tokens(self) -> set[int]:
        sources = self.tokenizer, self.config, getattr(self.model, "generation_config", None)
        ends = [getattr(source, "eos_token_id", None) for source in sources]
        return {int(end) for some in ends if some is not None for end in np.atleast_1d(some)}

    @property
    def fingerprints(self) -> dict[str, str | None]:
        """Hashes of the tensors and settings, which are checked to be still the model's."""
        fingerprints, sums = self._hashed
        self.require_unchanged()
        # A write through `.data`, as some optimisers and many scripts make, leaves no other trace.
        if self._sums() != sums:
            raise self._changed()
        return fingerprints

    def download(self) -> NoReturn:
        raise ModelError(
            f"{self.name} has no files, which vLLM needs. Save it with save_pretrained first."
        )

    def require_unchanged(self) -> None:
        """Refuse a model that has been trained, moved or merged with its adapter since `load`."""
        if self._stamp_now() != self._stamp:
            raise self._changed()

    def tensor(self, name: str, shape: Iterable[int], like: Tensor) -> Tensor:
        return self._tensors[plain_name(name)].detach().to(like)

    def rows(self, name: str, ids: list[int]) -> Tensor:
        return self._tensors[plain_name(name)].detach()[ids].cpu()

    def holder(self, name: str) -> str:
        return self._holders[id(self._tensors[plain_name(name)])]

    def stored_key(self, name: str) -> str:
        return self.holder(name)

    @cached_property
    def _computed(self) -> dict[str, Tensor]:
        return dict(self.model.named_buffers(remove_duplicate=False))

    @contextmanager
    def _opened(self, name: str) -> Iterator[Tensor]:
        yield self._tensors[plain_name(name)].detach()

    @cached_property
    def _empty_tensors(self) -> dict[str, Tensor]:
        return {plain_name(name): x for name, x in tensors_of(self.skeleton)}

    @cached_property
    def _holders(self) -> dict[int, str]:
        return {id(x): name for name, x in reversed(self._tensors.items())}

    @cached_property
    def _departure(self) -> str | None:
        return departure(self.model, self.whole_config, self._lora)

    def _stamp_now(self) -> list[Any]:
        """What changes when a weight is replaced or written to, and costs no read of a large one.

        The head's vectors are read: the engine has copies of them, which a write through `.data`
        would leave behind.
        """
        form, bias = self.structure.head, f"{self.paths.unembedding}.bias"
        names = [plain_name(name) for name in (form.weight, form.bias, bias) if name]
        weights = (x for module in self._given_modules for x in module._parameters.values())
        return [
            [(x.data_ptr(), x.is_inference() or x._version) for x in weights if x is not None],
            [module.merged for module in self._given_wrappers],
            [_checksum(self._tensors[name].detach()) for name in names if name in self._tensors],
        ]

    def _stored_tensors(self) -> dict[str, Tensor]:
        """What saving the model would write, a tied tensor once."""
        tensors = self.model.state_dict(keep_vars=True).items()
        first = {id(x): (name, x.detach()) for name, x in reversed(tensors) if torch.is_tensor(x)}
        return dict(sorted(first.values(), key=lambda item: item[0]))

    def _sums(self) -> list[int]:
        """A checksum of each tensor, which takes one read of it where it lies."""
        return list(map(_checksum, self._stored_tensors().values()))

    @cached_property
    def _hashed(self) -> tuple[dict[str, str | None], list[int]]:
        tensors = self._stored_tensors()
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            hashes = list(pool.map(_content_hash, tensors.values()))
        settings = self.whole_config.to_dict()
        settings = {key: str(settings[key]) for key in settings.keys() - NO_EFFECT_ON_VALUES}
        hooks = [(path, _name_of(hook)) for path, hook in foreign_hooks(self.model)]
        scales = self._lora.settings()
        live = short_digest(scales) if scales else None  # its factors are among the weights
        fingerprints: dict[str, str | None] = {
            "weights": short_digest(dict(zip(tensors, hashes, strict=True))),
            "config": short_digest([settings, self._departure, hooks]),
            "adapter": self.adapter.fingerprint if self.adapter else live,
        }
        return fingerprints, self._sums()

    def _changed(self) -> ModelError:
        return ModelError(
            f"{self.name} has changed since it was given to tailrace.load. Load it again."
        )


def _unwrapped(model: Any) -> Any:
    """The transformers model inside torch.compile's, a data-parallel or PEFT's wrapper."""
    from transformers import PreTrainedModel

    model = getattr(model, "_orig_mod", model)
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        model = model.module
    if hasattr(model, "get_base_model"):
        if model.active_peft_config.is_prompt_learning:
            raise ModelError("A PEFT model that adds learned tokens to prompts is not supported.")
        model = model.get_base_model()
    if not isinstance(model, PreTrainedModel) or model.get_output_embeddings() is None:
        raise ModelError(
            f"A {type(model).__name__} is not a causal language model of transformers. Give a "
            "hub name, a folder, or what AutoModelForCausalLM.from_pretrained returns."
        )
    return model


def _checked(tokenizer: Any) -> Any:
    """The tokenizer, which may have come inside a multimodal model's processor."""
    from transformers import PreTrainedTokenizerBase, ProcessorMixin

    if isinstance(tokenizer, ProcessorMixin):
        tokenizer = getattr(tokenizer, "tokenizer", tokenizer)
    if tokenizer is not None and not isinstance(tokenizer, PreTrainedTokenizerBase):
        raise ModelError(
            f"tokenizer is a {type(tokenizer).__name__}. "
            "Give what AutoTokenizer.from_pretrained returns."
        )
    return tokenizer


def _copy_of(model: Any, convert: Callable[[Tensor], Tensor], attention: str) -> Any:
    """New modules and configs, frozen and for inference, round each tensor as `convert` gives it.

    The caller's hooks are kept as they are, and so are tensors of a quantiser's own type.
    """
    memo: dict[int, Any] = {id(hook): hook for _, hook in foreign_hooks(model)}
    for module in model.modules():
        memo |= {id(x): x for x in vars(module).values() if isinstance(x, Tensor)}
    for _, x in tensors_of(model):
        if type(x) is nn.Parameter:
            memo[id(x)] = nn.Parameter(convert(x), requires_grad=False)
        else:
            memo[id(x)] = convert(x) if type(x) is Tensor else x
    copied = copy.deepcopy(model, memo).eval()
    for config in configs_of(copied):
        config._attn_implementation_internal = attention
    return copied


def _bytes_of(x: Tensor) -> Tensor:
    return x.reshape(-1).view(torch.uint8)


def _checksum(x: Tensor) -> int:
    data = _bytes_of(x)
    return int((data.view(torch.int64) if _is_aligned(data) else data).sum())


def _is_aligned(data: Tensor) -> bool:
    return len(data) % 8 == 0 and data.storage_offset() % 8 == 0


def _content_hash(x: Tensor) -> list[Any]:
    parts = [sha256(part.cpu().numpy()) for part in _bytes_of(x).split(_HASHED_BYTES)]
    return [str(x.dtype), list(x.shape), parts]


def _name_of(hook: Any) -> str:
    return str(getattr(hook, "__qualname__", type(hook).__qualname__))
