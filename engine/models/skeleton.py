"""transformers' own model for a config, with no memory behind its weights.

transformers takes seconds to import, so that waits until a model is built: readouts need none.
"""

import copy
from typing import Any

import torch

from tailrace.engine.errors import ModelError


def skeleton(config: Any, attention: str | None = None, *, causal_lm: bool = False) -> Any:
    """The base model on the meta device, or with `causal_lm` the model that has a head too.

    `attention` is an `attn_implementation` of transformers. By default it is eager.
    """
    from transformers import AutoModel, AutoModelForCausalLM

    auto: Any = AutoModelForCausalLM if causal_lm else AutoModel
    options = {"attn_implementation": attention or "eager", "trust_remote_code": False}
    try:
        with torch.device("meta"):
            return auto.from_config(copy.deepcopy(config), **options).eval()
    except (ArithmeticError, AssertionError, LookupError, TypeError, ValueError) as error:
        raise ModelError(
            f"transformers cannot build a {config.model_type} model from this config.json: "
            f"{error!r}"
        ) from error
