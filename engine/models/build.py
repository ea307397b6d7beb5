"""Transformers' own model for a checkpoint: empty for the engine to fill, or whole.

transformers takes seconds to import, so that waits until a model is built: readouts need none.
"""

import threading
from typing import Any
from weakref import WeakKeyDictionary

import torch

from tailrace.engine.attention import attention_name
from tailrace.engine.models.checkpoint import Checkpoint
from tailrace.engine.models.random_weights import RandomCheckpoint, Untrained
from tailrace.engine.models.skeleton import skeleton

_empty_models: WeakKeyDictionary[Checkpoint, Any] = WeakKeyDictionary()
_building = threading.Lock()  # transformers sets torch's default precision while it builds


def empty_model(checkpoint: Checkpoint) -> Any:
    """The base model with no memory behind its weights. It is built once: copy it to change it."""
    with _building:
        if checkpoint not in _empty_models:
            _empty_models[checkpoint] = skeleton(checkpoint.config, attention_name())
        return _empty_models[checkpoint]


def whole_model(
    checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype, attention: str = "eager"
) -> Any:
    """The frozen causal language model, by transformers' own loader: to train, or to compare with.

    `attention` is an `attn_implementation`. An adapter from another folder is not applied.
    """
    from transformers import AutoModelForCausalLM
    from transformers.utils.logging import set_tqdm_hook

    options = {"dtype": dtype, "attn_implementation": attention, "use_kernels": False}
    # The loader's progress bar would fill a log file.
    hook = set_tqdm_hook(lambda bar, args, keywords: bar(*args, **keywords | {"disable": True}))
    try:
        if isinstance(checkpoint, RandomCheckpoint | Untrained):
            empty = skeleton(checkpoint.config, causal_lm=True)
            weights = _all_weights(empty, checkpoint, torch.empty(0, dtype=dtype))
            model = empty.from_pretrained(None, config=empty.config, state_dict=weights, **options)
        else:
            model = AutoModelForCausalLM.from_pretrained(
                checkpoint.download(), use_safetensors=True, trust_remote_code=False, **options
            )
            checkpoint.require_unchanged()
    finally:
        set_tqdm_hook(hook)
    return model.requires_grad_(False).to(device)


def _all_weights(empty: Any, checkpoint: Checkpoint, like: torch.Tensor) -> dict[str, torch.Tensor]:
    """By transformers' names. A checkpoint has its own for the unembedding, and no prefix."""
    prefix, weights = f"{empty.base_model_prefix}.", {}
    for name, parameter in empty.named_parameters():
        ours = name.removeprefix(prefix) if name.startswith(prefix) else checkpoint.unembedding_name
        weights[name] = checkpoint.tensor(ours, parameter.shape, like)
    return weights
