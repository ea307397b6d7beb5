"""Checkpoints as people have them, and the ones that must be refused."""

import gc
import json
import shutil
import weakref

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import tailrace
from tailrace import ModelError
from tailrace.engine.models.checkpoint import Checkpoint
from tailrace.kernels import linear
from tailrace.kernels.options import project_options
from tests.models import (
    DEPTH,
    FAMILIES,
    eager_pass,
    load_eager,
    make_tokenizer,
    relative_error,
    save_model,
)

IDS = list(range(5, 45))


def assert_same_model(model, eager):
    expected, logits = eager_pass(eager, IDS)
    actual = model.residuals([IDS], range(DEPTH + 1))[:, 0]
    assert relative_error(actual, expected[:, -1]) < 1e-4
    lens = project_options(actual[-1:], model.checkpoint.head([40, 7, 9]))
    assert relative_error(lens, logits[-1:, [7, 9, 40]]) < 1e-4


def edited_copy(folder, destination, filename="config.json", **settings):
    shutil.copytree(folder, destination)
    config = json.loads((folder / filename).read_text())
    (destination / filename).write_text(json.dumps(config | settings))
    return destination


@pytest.mark.parametrize("family", FAMILIES)
def test_the_last_layers_lens_is_the_models_logits(checkpoint, family):
    assert_same_model(tailrace.load(checkpoint(family)), load_eager(checkpoint(family)))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu", "head_dim": 20}),
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 99.0}}),
        ("qwen2", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 99.0}}),
        ("gpt_neox", {"use_parallel_residual": False}),
        ("gpt2", {"reorder_and_upcast_attn": True, "scale_attn_weights": False}),
    ],
)
def test_variants_of_a_family(tmp_path, family, settings):
    folder = save_model(tmp_path, family, **settings)
    assert_same_model(tailrace.load(folder), load_eager(folder))


def test_weights_in_several_files(checkpoint, tmp_path):
    eager = load_eager(checkpoint())
    eager.save_pretrained(tmp_path, max_shard_size="100kB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert_same_model(tailrace.load(tmp_path), eager)


def test_a_downloaded_model_in_several_files_loads_offline(checkpoint, tmp_path, monkeypatch):
    eager, repository = load_eager(checkpoint()), tmp_path / "models--lab--model"
    eager.save_pretrained(repository / "snapshots" / ("a" * 40), max_shard_size="100kB")
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("a" * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    model = tailrace.load("lab/model")
    assert_same_model(model, eager)
    assert model.checkpoint.revision == "a" * 40 and model.checkpoint.fingerprints["weights"]


def multimodal_gemma(folder, destination):
    text = load_eager(folder)
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "image_size": 32}
    config = transformers.Gemma3Config(
        text_config=text.config.to_dict(), vision_config=vision | {"num_attention_heads": 1}
    )
    whole = transformers.Gemma3ForConditionalGeneration(config)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.save_pretrained(destination)
    return destination


def test_the_text_half_of_a_multimodal_gemma(checkpoint, tmp_path):
    text = checkpoint("gemma3_text")
    model = tailrace.load(multimodal_gemma(text, tmp_path / "whole"))
    assert_same_model(model, load_eager(text))

    capped = edited_copy(text, tmp_path / "capped", final_logit_softcapping=0.5)
    model = tailrace.load(multimodal_gemma(capped, tmp_path / "whole-capped"))
    logits = load_eager(tmp_path / "whole-capped")(torch.tensor([IDS])).logits[0, -1:]
    lens = project_options(model.residuals([IDS], DEPTH)[0], model.checkpoint.head())
    assert relative_error(lens, logits) < 1e-4


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("mistral", {"layer_types": ["sliding_attention", "full_attention"] * 2}),
        ("llama", {"final_logit_softcapping": 0.5, "attn_logit_softcapping": 0.5}),
        ("llama", {"sliding_window": 4, "tie_word_embeddings": True}),
        ("llama", {"rope_parameters": None, "rope_scaling": {"type": "linear", "factor": 4.0}}),
        ("qwen2", {"layer_types": None, "max_window_layers": 1}),
        ("qwen3", {"attn_implementation": "flash_attention_2", "attention_dropout": 0.5}),
        ("gpt_neox", {"rope_parameters": None, "rotary_pct": 0.5, "rotary_emb_base": 50}),
    ],
)
def test_a_config_means_what_it_means_to_transformers(checkpoint, tmp_path, family, settings):
    folder = edited_copy(checkpoint(family), tmp_path / "model", **settings)
    assert_same_model(tailrace.load(folder), load_eager(folder))


def test_the_weights_that_a_config_names_are_the_ones_read(checkpoint, tmp_path):
    folder = edited_copy(checkpoint(), tmp_path / "model", transformers_weights="ema.safetensors")
    shutil.copy(checkpoint(seed=1) / "model.safetensors", folder / "ema.safetensors")
    assert_same_model(tailrace.load(folder), load_eager(folder))


def test_tied_weights_that_are_stored_as_the_unembedding(checkpoint, tmp_path):
    file = edited_copy(checkpoint("qwen2"), tmp_path / "model") / "model.safetensors"
    weights = load_file(checkpoint("qwen2") / file.name)
    weights["lm_head.weight"] = weights.pop("model.embed_tokens.weight")
    save_file(weights, file, {"format": "pt"})
    assert_same_model(tailrace.load(file.parent), load_eager(file.parent))


def test_the_onednn_route_gives_the_same_numbers(checkpoint, monkeypatch):
    monkeypatch.setattr(linear, "uses_onednn", torch.backends.mkldnn.is_available)
    assert_same_model(tailrace.load(checkpoint("gpt2")), load_eager(checkpoint("gpt2")))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"model_type": "mixtral"}, "no weight"),
        ({"model_type": "t5"}, "no causal language model"),
        ({"model_type": "made-up"}, "made-up"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantiz|quantis"),
        ({"quantization_config": {"quant_method": "made-up"}}, "quantised by made-up"),
        ({"is_causal": False}, "is_causal"),
        ({"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}, "per_layer_config"),
        ({"configuration_files": ["config.4.0.0.json"]}, "configuration_files"),
        ({"transformers_weights": "../model.safetensors"}, "transformers_weights"),
        ({"hidden_size": "wide"}, "cannot read config.json"),
        ({"intermediate_size": 81}, "shape"),
        ({"num_hidden_layers": DEPTH + 1}, "no weight"),
    ],
)
def test_a_model_that_would_not_match_is_refused(checkpoint, tmp_path, settings, cause):
    with pytest.raises(ModelError, match=cause):
        tailrace.load(edited_copy(checkpoint(), tmp_path / "model", **settings))


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.int8])
def test_quantised_weights_are_refused_even_if_the_config_is_silent(checkpoint, tmp_path, dtype):
    file = edited_copy(checkpoint(), tmp_path / "model") / "model.safetensors"
    save_file({k: w.to(dtype) if "mlp" in k else w for k, w in load_file(file).items()}, file)
    with pytest.raises(ModelError, match="quantised"):
        tailrace.load(file.parent)


def test_missing_and_damaged_files(checkpoint, tmp_path):
    folder = edited_copy(checkpoint(), tmp_path / "model")
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(ModelError, match="damaged"):
        tailrace.load(folder)
    weights.rename(folder / "pytorch_model.bin")
    with pytest.raises(ModelError, match="safetensors files only"):
        tailrace.load(folder)
    (folder / "tokenizer.json").unlink()
    with pytest.raises(ModelError, match="no tokenizer"):
        _ = Checkpoint(folder).tokenizer
    with pytest.raises(ModelError, match="not a folder"):
        tailrace.load(tmp_path / "absent")


def test_fingerprints_follow_contents_and_not_places(checkpoint, tmp_path):
    original, copy = (
        Checkpoint(checkpoint()).fingerprints,
        edited_copy(checkpoint(), tmp_path / "a"),
    )
    assert Checkpoint(copy).fingerprints == original
    weights = load_file(copy / "model.safetensors")
    weights["model.layers.2.mlp.up_proj.weight"][17, 5] += 1e-3
    save_file(weights, copy / "model.safetensors", {"format": "pt"})
    assert Checkpoint(copy).fingerprints["weights"] != original["weights"]
    other = edited_copy(checkpoint(), tmp_path / "b", rms_norm_eps=0.1)
    assert Checkpoint(other).fingerprints["config"] != original["config"]


def test_a_real_model_from_the_hub():
    name = "HuggingFaceTB/SmolLM2-135M"
    model, text = tailrace.load(name, device="cpu"), "The capital of France is"
    expected, _ = eager_pass(load_eager(name), model.tokenizer(text).input_ids)
    assert relative_error(model.residuals([text])[:, 0], expected[1:, -1]) < 1e-4
    assert model.score(text, [" Paris", " Rome"]).argmax() == 0
    assert len(model.checkpoint.revision) == 40


def test_the_start_token_is_added_once(checkpoint):
    (ids,) = tailrace.load(checkpoint()).encode("What is")
    assert ids.tolist() == make_tokenizer()("What is").input_ids
    assert ids.tolist().count(0) == 1


def test_generation_stops_at_the_end_of_a_turn(checkpoint, tmp_path):
    eager, ids = load_eager(checkpoint()), torch.tensor([make_tokenizer()("What is").input_ids])
    free = eager.generate(ids, max_new_tokens=6, do_sample=False)[0, ids.shape[1] :].tolist()
    folder = edited_copy(
        checkpoint(), tmp_path / "model", "generation_config.json", eos_token_id=[1, free[3]]
    )
    expected = tailrace.load(checkpoint()).generate("What is", max_new_tokens=free.index(free[3]))
    assert tailrace.load(folder).generate("What is", max_new_tokens=6) == expected


def test_closing_frees_the_weights_at_once(checkpoint):
    model = tailrace.load(checkpoint())
    model.score("What is", [" A"])
    block = model.schedule.stage.weights.blocks[1]
    weights = [weakref.ref(weight) for weight in (*block.buffers(), *block.parameters())]
    del block
    gc.disable()
    try:
        model.close()
        assert weights and not any(weight() is not None for weight in weights)
    finally:
        gc.enable()


def test_arguments_that_would_be_misread_are_refused(checkpoint):
    model = tailrace.load(checkpoint())
    with pytest.raises(ModelError, match="list"):
        model.score("What is", " AB")
    for layers in (1.5, "all", []):
        with pytest.raises(ModelError, match="layer"):
            model.residuals(["What is"], layers)


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox"])
def test_a_count_of_key_heads_that_transformers_ignores_is_ignored(tmp_path, family):
    folder = save_model(tmp_path, family, num_key_value_heads=2)
    expected = eager_pass(load_eager(folder), [0, 5, 6, 7])[1][-1].log_softmax(-1)[8]
    assert torch.allclose(tailrace.load(folder).score([0, 5, 6, 7], [[8]]), expected, atol=1e-4)
