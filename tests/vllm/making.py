"""Small checkpoints for vLLM, and a request that asks for every kind of row."""

import json
import shutil
from dataclasses import replace
from importlib.util import find_spec
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from tailrace.engine.request import Request
from tests import models
from tests.models import DEPTH, eager_pass, relative_error

needs_vllm = pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM: run `make test-vllm`")

_WIDE = {"hidden_size": 128, "intermediate_size": 128}
_BASE = {**models.FAMILIES["qwen3"], **_WIDE, "head_dim": 32, "num_experts_per_tok": 2}
_QWEN = {**_BASE, "num_experts": 4, "moe_intermediate_size": 64}
OTHERS = {
    "mixtral": {**_BASE, "num_local_experts": 4},
    "qwen2_moe": {**_QWEN, "shared_expert_intermediate_size": 64},
    "qwen3_moe": {**_QWEN, "norm_topk_prob": True},
    "olmoe": {**_BASE, "num_experts": 4},
    "cohere": _BASE,  # its blocks return the whole residual, and a second tensor too
    "granite": {**_BASE, "logits_scaling": 4.0, "residual_multiplier": 0.5},
    "gpt_oss": {**_BASE, "num_local_experts": 4, "sliding_window": models.WINDOW},
}
# Batches shorter than the prompts, so that every prompt is computed in chunks.
CRAMPED = {
    "max_num_batched_tokens": 48,
    "max_num_seqs": 4,
    "block_size": 32,
    "kv_cache_memory_bytes": 1 << 24,
}


def save_small(folder, family):
    sizes = {**_WIDE, "head_dim": 32}
    if family == "gpt2":
        sizes = {"n_embd": 128, "scale_attn_by_inverse_layer_idx": False}  # vLLM refuses that
    kinds = [("full_attention", "sliding_attention")[block % 2] for block in range(DEPTH)]
    ministral = {**models.FAMILIES["mistral"], "layer_types": kinds}
    with mock.patch.dict(models.FAMILIES, OTHERS, ministral=ministral):
        return models.save_model(folder, family, **sizes)


def save_fp8(source, folder, *, head=False):
    """`folder`/fp8 has float8 linear maps, and `folder`/plain the same values as float32."""
    packed = load_file(source / "model.safetensors")
    plain = dict(packed)
    for name, weight in plain.items():
        if name.endswith("_proj.weight") or (head and name == "lm_head.weight"):
            scale = weight.abs().amax(1, keepdim=True) / 448
            packed[name], packed[f"{name}_scale"] = (weight / scale).to(torch.float8_e4m3fn), scale
            plain[name] = packed[name].float() * scale
    for name, weights in (("fp8", packed), ("plain", plain)):
        shutil.copytree(source, folder / name)
        save_file(weights, folder / name / "model.safetensors", {"format": "pt"})
    config = json.loads((source / "config.json").read_text())
    scheme = {"num_bits": 8, "type": "float", "strategy": "channel", "symmetric": True}
    config["quantization_config"] = {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": scheme}},
        "ignore": [] if head else ["lm_head"],
    }
    (folder / "fp8" / "config.json").write_text(json.dumps(config))
    return folder / "fp8", folder / "plain"


def sequences(seed=0):
    """A long shared prefix, a repeat, one that is another's beginning, and a single token."""
    rng = np.random.default_rng(seed)
    prefix, *ends = (rng.integers(4, 250, size) for size in (70, 30, 9, 45))
    whole = [np.concatenate([prefix, end]) for end in ends]
    return [whole[0], ends[2], whole[1], whole[0], prefix[:40], whole[2], ends[1][:1]]


def requests(seed=0):
    """Last tokens with logits and scores; then, with the cache warm, all tokens and their means."""
    ids = sequences(seed)
    last = Request(sequences=ids, sites=range(DEPTH + 1), taps=[(i, -1) for i in range(len(ids))])
    taps = np.array([(i, position) for i, s in enumerate(ids) for position in range(len(s))])
    return [
        replace(last, logits=True, scored=[(0, 90), (2, 70), (5, 70), (1, 1)]),
        replace(last, taps=taps),
        replace(last, taps=taps, pools=taps[:, 0], sites=[0, 3]),
    ]


@torch.no_grad()
def assert_equal_to_eager(eager, request, output):
    passes = [eager_pass(eager, ids) for ids in request.sequences]
    rows = torch.stack([passes[i][0][:, position] for i, position in request.taps], 1)
    if request.pools is not None:
        groups = range(request.pools.max() + 1)
        rows = torch.stack([rows[:, request.pools == group].mean(1) for group in groups], 1)
    assert sorted(output.activations) == list(request.sites)
    for layer in request.sites:
        assert relative_error(output.activations[layer], rows[layer]) < 1e-4
    if request.logits:
        logits = torch.stack([passes[i][1][position] for i, position in request.taps])
        assert relative_error(output.logits, logits) < 1e-4
    for score, (i, start) in enumerate(request.scored):
        ids, log_probs = request.sequences[i], passes[i][1].log_softmax(-1)
        expected = log_probs[np.arange(start - 1, len(ids) - 1), ids[start:]].sum()
        torch.testing.assert_close(output.scores[score], expected, rtol=1e-4, atol=1e-4)
