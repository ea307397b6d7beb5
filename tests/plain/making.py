"""Saved twins, and what eager transformers makes of them."""

import numpy as np
import torch
from transformers import AutoConfig

from benchmarks.coverage import eager_values
from tailrace.engine.models.twin import twin_config, twin_model
from tailrace.engine.request import Request
from tests.models import load_eager, make_tokenizer, relative_error

LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "short_factor": [1.0] * 48,
    "long_factor": [4.0] * 48,
    "original_max_position_embeddings": 4096,
}
DYNAMIC = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 4.0}


def save_twin(folder, kind, *, context=512, dtype=torch.float32, **settings):
    config = AutoConfig.for_model(kind, **settings) if settings else kind
    twin_model(twin_config(config, context=context)).to(dtype).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


def random_prompts(*lengths):
    rng = np.random.default_rng(sum(lengths))
    return [rng.integers(8, 250, length) for length in lengths]


def last_tokens(sequences, depth):
    taps = [(index, -1) for index in range(len(sequences))]
    return Request(sequences=sequences, sites=[depth], taps=taps, logits=True)


def assert_as_alone(folder, model, sequences):
    """The last token of each, against a model that has been loaded for that prompt alone."""
    depth, blocks = model.checkpoint.depth, model.checkpoint.paths.blocks
    output = model.run_one(last_tokens(sequences, depth))
    for index, ids in enumerate(sequences):
        layers, logits = eager_values(load_eager(folder), blocks, ids)
        assert relative_error(output.activations[depth][index], layers[depth][-1]) < 1e-4
        assert relative_error(output.logits[index], logits[-1]) < 1e-4
