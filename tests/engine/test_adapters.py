"""An adapter means what it means to PEFT, or is refused."""

import json
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

import tailrace
from tailrace import ModelError
from tailrace.engine.models.checkpoint import Checkpoint
from tests.engine.test_checkpoints import assert_same_model, edited_copy, multimodal_gemma
from tests.models import load_eager, save_adapter

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
FACTOR = "base_model.model.model.layers.1.self_attn.q_proj.lora_B.weight"


@pytest.fixture(scope="module")
def plain(checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    save_adapter(checkpoint(), folder, target_modules=["q_proj", "v_proj"])
    return folder


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {"1.mlp.up_proj": 3}}),
        ("llama", {"alpha_pattern": {"^model.layers.1.mlp.up_proj": 64}, "use_rslora": True}),
        ("llama", {"target_modules": ["q_proj"], "layers_to_transform": [0, 2], "bias": "all"}),
        (
            "llama",
            {"target_modules": r"model\.layers\.[12]\..*_proj", "exclude_modules": ["k_proj"]},
        ),
        ("gpt2", {"use_rslora": True, "fan_in_fan_out": True, "task_type": "CAUSAL_LM"}),
        ("gpt_neox", {"lora_dropout": 0.5, "modules_to_save": ["classifier"]}),
    ],
)
def test_lora_equals_peft(checkpoint, tmp_path, family, settings):
    adapted = save_adapter(checkpoint(family), tmp_path, **settings)
    model = tailrace.load(checkpoint(family), adapter=tmp_path)
    assert_same_model(model, adapted)
    assert model.checkpoint.fingerprints["adapter"]


def test_a_setting_that_is_left_out_has_pefts_default(checkpoint, plain, tmp_path):
    folder = shutil.copytree(plain, tmp_path / "adapter")
    brief = {"peft_type": "LORA", "r": 4, "from_a_newer_peft": 16}
    (folder / CONFIG).write_text(json.dumps(brief))
    with pytest.warns(UserWarning, match="from_a_newer_peft"):
        adapted = peft.PeftModel.from_pretrained(load_eager(checkpoint()), folder)
    assert_same_model(tailrace.load(checkpoint(), adapter=folder), adapted.get_base_model())


def test_an_adapter_that_was_trained_with_no_head(checkpoint, tmp_path):
    eager = load_eager(checkpoint())
    config = peft.LoraConfig(target_modules=r"layers\.1\..*_proj", init_lora_weights=False)
    peft.get_peft_model(eager.model, config).save_pretrained(tmp_path)
    assert_same_model(tailrace.load(checkpoint(), adapter=tmp_path), eager.requires_grad_(False))


def test_an_adapter_of_a_multimodal_model(checkpoint, tmp_path):
    folder = multimodal_gemma(checkpoint("gemma3_text"), tmp_path / "model")
    whole = save_adapter(folder, tmp_path / "adapter", target_modules=["q_proj", "v_proj"])
    text = load_eager(checkpoint("gemma3_text"))
    text.model = whole.model.language_model
    assert_same_model(tailrace.load(folder, adapter=tmp_path / "adapter"), text)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"lora_bias": True}, "lora_bias"),
        ({"modules_to_save": ["lm_head"]}, "lm_head"),
        ({"modules_to_save": ["input_layernorm"]}, "input_layernorm"),
        ({"target_modules": ["q_proj", "embed_tokens"]}, "embed_tokens"),
        ({"target_modules": ["q_proj", "lm_head"]}, "lm_head"),
        ({"target_modules": ["q_proj"], "bias": "lora_only"}, "bias"),
        ({"trainable_token_indices": [5]}, "trainable_token_indices"),
        ({"init_lora_weights": "olora"}, "olora"),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT's, as it saves these
def test_more_than_plain_lora_is_refused(checkpoint, tmp_path, settings, cause):
    base = checkpoint(attention_bias=True)
    save_adapter(base, tmp_path, **settings)
    with pytest.raises(ModelError, match=f"{cause}.*merge_and_unload"):
        tailrace.load(base, adapter=tmp_path)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"peft_type": "IA3"}, "IA3"),
        ({"layer_replication": [[0, 2], [1, 4]]}, "layer_replication"),
        ({"use_the_next_variant": True}, "use_the_next_variant"),
        ({"r": 8}, "shape"),
        ({"rank_pattern": {"v_proj": 2}}, "shape"),
        ({"target_modules": ["q_proj"]}, "does not target"),
        ({"layers_to_transform": [0]}, "does not target"),
        ({"target_modules": ["q_proj", "v_proj", "k_proj"]}, "lacks.*k_proj"),
        ({"target_modules": ["query_key_value"]}, "does not have"),
        ({"lora_alpha": "many"}, "PEFT cannot read"),
    ],
)
def test_a_config_that_does_not_fit_the_file_is_refused(
    checkpoint, plain, tmp_path, settings, cause
):
    with pytest.raises(ModelError, match=cause):
        Checkpoint(checkpoint(), adapter=edited_copy(plain, tmp_path / "a", CONFIG, **settings))


@pytest.mark.parametrize(
    ("harm", "cause"),
    [
        (lambda tensors: {}, "empty"),
        (lambda tensors: {key: torch.empty(0) for key in tensors}, "shape"),
        (lambda tensors: {key: x for key, x in tensors.items() if key != FACTOR}, "lacks"),
        (lambda tensors: {key: x for key, x in tensors.items() if ".3." not in key}, "lacks"),
        (lambda tensors: tensors | {FACTOR: tensors[FACTOR] / 0}, "not finite"),
        (lambda tensors: {f"_orig_mod.{key}": x for key, x in tensors.items()}, "_orig_mod"),
    ],
)
def test_a_damaged_adapter_is_refused(checkpoint, plain, tmp_path, harm, cause):
    folder = shutil.copytree(plain, tmp_path / "adapter")
    save_file(harm(load_file(plain / WEIGHTS)), folder / WEIGHTS)
    with pytest.raises(ModelError, match=cause):
        tailrace.load(checkpoint(), adapter=folder)


def test_an_adapter_beside_the_weights_is_applied_as_transformers_does(checkpoint, plain, tmp_path):
    both = shutil.copytree(checkpoint(), tmp_path / "both")
    shutil.copytree(plain, both, dirs_exist_ok=True)
    model = tailrace.load(both)
    assert_same_model(model, load_eager(both))
    assert model.checkpoint.fingerprints == Checkpoint(checkpoint(), adapter=plain).fingerprints
    assert Checkpoint(both, adapter=both).fingerprints == model.checkpoint.fingerprints
    with pytest.raises(ModelError, match="would be a second"):
        tailrace.load(both, adapter=plain)


def test_an_adapter_given_as_the_model(plain):
    with pytest.raises(ModelError, match="It is an adapter"):
        tailrace.load(plain)
