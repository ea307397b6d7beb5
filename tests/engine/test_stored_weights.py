"""Weights that are stored otherwise than the model holds them: quantised, or beside a tower."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import tailrace
from tailrace import ModelError
from tailrace.engine.models.twin import default_config, twin_config
from tests.engine.test_checkpoints import IDS, edited_copy
from tests.models import eager_pass, load_eager, relative_error

# The sixteen values of a four-bit float, by their codes.
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def assert_same_logits(model, eager):
    expected = eager(input_ids=torch.tensor([IDS])).logits[0, -1].log_softmax(0)[:20]
    assert relative_error(model.score(IDS, [[token] for token in range(20)]), expected) < 1e-4


def quantised_pair(source, folder, quantization, quantise):
    """A quantised copy of `source`, and a plain one that holds the values which it stands for."""
    packed, plain = {}, load_file(source / "model.safetensors")
    for key, weight in dict(plain).items():
        stored, plain[key] = quantise(key, weight) or ({key: weight}, weight)
        packed |= stored
    assert len(packed) > len(plain)
    pair = edited_copy(source, folder / "q", quantization_config=quantization), folder / "plain"
    edited_copy(source, pair[1])
    for each, weights in zip(pair, (packed, plain), strict=True):
        save_file(weights, each / "model.safetensors", {"format": "pt"})
    return pair


def to_fp8(key, weight):
    if ".layers." not in key or weight.ndim != 2 or "gate.weight" in key:
        return None
    rows, columns = weight.shape
    tiles = weight.view(rows // 8, 8, columns // 8, 8)
    scales = tiles.abs().amax((1, 3), keepdim=True) / 448
    codes = (tiles / scales).to(torch.float8_e4m3fn)
    stored = {key: codes.view(rows, columns), f"{key}_scale_inv": scales[:, 0, :, 0].contiguous()}
    return stored, (codes.float() * scales).view(rows, columns)


def to_mxfp4(key, weight):
    if not key.endswith(("experts.gate_up_proj", "experts.down_proj")):
        return None
    experts, d_in, d_out = weight.shape
    generator = torch.Generator().manual_seed(len(key))
    codes = torch.randint(16, (experts, d_out, d_in // 32, 32), generator=generator)
    exponents = torch.randint(-6, -3, codes.shape[:-1], generator=generator)
    stored = {
        f"{key}_blocks": (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8),
        f"{key}_scales": (exponents + 127).to(torch.uint8),
    }
    return stored, (FP4[codes] * 2.0 ** exponents[..., None]).flatten(2).mT.contiguous()


@pytest.mark.parametrize("executor", ["tree", "plain"])
@pytest.mark.parametrize(
    ("kind", "sizes", "quantization", "quantise"),
    [
        ("mixtral", {}, {"quant_method": "fp8", "weight_block_size": [8, 8]}, to_fp8),
        ("gpt_oss", {"intermediate_size": 32}, {"quant_method": "mxfp4"}, to_mxfp4),
    ],
    ids=["fp8", "mxfp4"],
)
def test_quantised_weights(checkpoint, tmp_path, kind, sizes, quantization, quantise, executor):
    packed, plain = quantised_pair(checkpoint(kind, **sizes), tmp_path, quantization, quantise)
    assert_same_logits(tailrace.load(packed, executor=executor), load_eager(plain))


@pytest.mark.parametrize("executor", ["tree", "plain"])
def test_eight_bit_floats_with_no_scales_are_refused(checkpoint, tmp_path, executor):
    quantization = {"quant_method": "fp8", "weight_block_size": [8, 8]}
    packed, _ = quantised_pair(checkpoint("mixtral"), tmp_path, quantization, to_fp8)
    weights = load_file(packed / "model.safetensors")
    del weights["model.layers.1.self_attn.o_proj.weight_scale_inv"]
    save_file(weights, packed / "model.safetensors")
    with pytest.raises(ModelError, match=r"layers\.1\.self_attn\.o_proj\.weight .* is quantised"):
        tailrace.load(packed, executor=executor)


@pytest.mark.parametrize("executor", ["tree", "plain"])
def test_a_missing_expert_is_refused(checkpoint, tmp_path, executor):
    file = edited_copy(checkpoint("mixtral"), tmp_path / "model") / "model.safetensors"
    save_file(
        {k: w for k, w in load_file(file).items() if "1.block_sparse_moe.experts.7" not in k}, file
    )
    with pytest.raises(ModelError, match=r"experts\.\w+ .* has shape"):
        tailrace.load(file.parent, executor=executor)


@pytest.mark.parametrize("kind", ["gemma4", "mistral3", "qwen3_5", "llama4", "idefics3"])
def test_the_text_model_inside_a_multimodal_one(tmp_path, kind):
    torch.manual_seed(0)
    whole = transformers.AutoModelForImageTextToText.from_config(
        twin_config(default_config(kind)), attn_implementation="eager", dtype=torch.float32
    ).eval()
    for weight in whole.parameters():
        weight.data += torch.randn_like(weight) * 0.1
    whole.requires_grad_(False).save_pretrained(tmp_path)
    assert "vision_config" in json.loads((tmp_path / "config.json").read_text())
    for source in (tmp_path, whole):
        model = tailrace.load(source)
        assert model.executor == "tree"
        assert_same_logits(model, whole)


def test_a_weight_that_is_stored_twice_is_refused(checkpoint, tmp_path):
    file = edited_copy(checkpoint(), tmp_path / "model") / "model.safetensors"
    weights = load_file(file)
    save_file(weights | {"norm.weight": weights["model.norm.weight"] + 1}, file)
    with pytest.raises(ModelError, match="name one weight"):
        tailrace.load(file.parent)


@pytest.mark.parametrize("kind", ["falcon_h1", "diffllama"])
def test_tensors_that_a_constructor_or_a_parent_makes(checkpoint, kind):
    """Falcon-H1's model sets its mixers' buffers. DiffLlama draws weights on any device."""
    expected = eager_pass(load_eager(checkpoint(kind)), IDS)[0][1:, -1]
    model = tailrace.load(checkpoint(kind), executor="tree")
    assert relative_error(model.residuals([IDS])[:, 0], expected) < 1e-4
