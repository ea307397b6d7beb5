"""Transformers' own whole model for a checkpoint, and the filling of empty modules."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tailrace.engine.errors import ModelError
from tailrace.engine.models.checkpoint import Checkpoint
from tailrace.engine.models.config import quantization_of
from tailrace.engine.models.in_memory import InMemory
from tailrace.engine.models.lora import LowRank
from tailrace.engine.models.random_weights import RandomCheckpoint, Untrained
from tailrace.engine.models.skeleton import auto_class, is_within, tensors_of
from tailrace.engine.models.stored_weights import dequantising
from tailrace.engine.quiet import quiet
from tailrace.kernels.linear import linear


def fill(
    module: nn.Module,
    path: str,
    checkpoint: Checkpoint,
    like: Tensor,
    skip: list[str] | None = None,
) -> None:
    """Give the module at `path` each tensor that it still lacks, but for those within `skip`."""
    read: dict[str, Tensor] = {}
    for prefix, inner in module.named_modules(prefix=path):
        if any(is_within(prefix, each) for each in skip or ()):
            continue
        for name, empty in list(tensors_of(inner, prefix, own=True)):
            if not empty.is_meta:
                continue
            if not isinstance(empty, nn.Parameter):
                setattr(inner, name.rpartition(".")[2], checkpoint.filled(name, like))
                continue
            if (holder := checkpoint.holder(name)) not in read:
                read[holder] = nn.Parameter(checkpoint.filled(holder, like), requires_grad=False)
            setattr(inner, name.rpartition(".")[2], read[holder])


def whole_model(
    checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype, attention: str = "eager"
) -> Any:
    """The frozen causal language model, with its adapter: to run, to train, or to compare with.

    `attention` is an `attn_implementation`. The caller may hook it and change its modules, but not
    write to its weights, which a model in memory shares with its owner.
    """
    like = torch.empty(0, device=device, dtype=dtype)
    if isinstance(checkpoint, RandomCheckpoint | Untrained):
        model = checkpoint.empty_model(attention)
        fill(model, "", checkpoint, like, skip=checkpoint.structure.towers)
        model.config.dtype = dtype
        return model
    if isinstance(checkpoint, InMemory):
        model = checkpoint.copy_of_modules(device, dtype, attention)
    else:
        model = _load(checkpoint, like, attention)
    # transformers has itself applied an adapter that lies beside the weights.
    if checkpoint.adapter and checkpoint.adapter.name != checkpoint.name:
        blocks = checkpoint.paths.blocks
        for path, module in model.get_submodule(blocks).named_modules(prefix=blocks):
            if update := checkpoint.adapter.factors(path):
                factors = LowRank(*(factor.to(module.weight.device, dtype) for factor in update))
                module.register_forward_hook(partial(_add_update, factors))
    return model


def _load(checkpoint: Checkpoint, like: Tensor, attention: str) -> Any:
    """By transformers' own loader."""
    from transformers.quantizers.auto import AutoQuantizationConfig

    options = {"dtype": like.dtype, "attn_implementation": attention, "use_kernels": False}
    quantization = quantization_of(checkpoint.whole_config)
    if settings := dequantising(quantization):
        options["quantization_config"] = AutoQuantizationConfig.from_dict(settings)
    elif quantization:  # such a model cannot be moved once it is loaded
        options["device_map"] = like.device
    folder = checkpoint.download()
    if settings:
        checkpoint.stored.require_scales()
    try:
        with quiet():
            model, report = auto_class(checkpoint.whole_config).from_pretrained(
                folder,
                use_safetensors=True,
                trust_remote_code=False,
                output_loading_info=True,
                ignore_mismatched_sizes=True,  # they are refused below, by name
                **options,
            )
    except (ImportError, OSError, RuntimeError, ValueError) as error:
        what = "the quantised model " if quantization else ""
        reason = " ".join(str(error).split())
        raise ModelError(f"transformers cannot load {what}{checkpoint.name}: {reason}") from error
    checkpoint.require_unchanged()
    _require_whole(checkpoint, report)
    model.requires_grad_(False)
    if settings:  # some versions of transformers dequantise to bfloat16 whatever is asked for
        for weight in model.parameters():
            if weight.dtype == torch.bfloat16:
                weight.data = weight.data.to(like.dtype)
    return model if "device_map" in options else model.to(like.device)


def _require_whole(checkpoint: Checkpoint, report: dict[str, Any]) -> None:
    """transformers only warns of a weight that it could not read, and draws it at random."""
    for name, stored, wanted in sorted(report["mismatched_keys"]):
        raise ModelError(
            f"{name} of {checkpoint.name} has shape {tuple(stored)}, "
            f"but its config.json gives {tuple(wanted)}."
        )
    for name in sorted(report["missing_keys"]):
        if not any(is_within(name, idle) for idle in checkpoint.structure.idle):
            raise ModelError(
                f"{checkpoint.name} has no weight {name}. Is it a whole language model?"
            )


def _add_update(update: LowRank, module: nn.Module, inputs: tuple[Tensor], y: Tensor) -> Tensor:
    """An adapter stays apart: merged, bfloat16 would round it away."""
    return y + linear(linear(inputs[0], update.down), update.up)
