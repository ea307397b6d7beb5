"""The check that earns the tree: what it lets through, what it catches, and what it remembers."""

import json
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import tailrace
from benchmarks.coverage import examine
from tailrace import ModelError
from tailrace.engine.models.twin import default_config, twin_config, twin_model, unshrunk
from tailrace.engine.selfcheck import cache, trials
from tailrace.engine.tree_mixer import TreeMixer
from tailrace.kernels.attention_call import Reach
from tests.models import make_tokenizer
from tests.plain.making import assert_as_alone, random_prompts, save_twin

A_DOZEN = {
    "olmo3": "tree",
    "phi3": "tree",
    "smollm3": "tree",
    "mixtral": "tree",
    "gpt_oss": "tree",
    "cohere2": "tree",
    "qwen3_5_text": "tree",
    "deepseek_v3": "tree",
    "bloom": "plain",
    "mamba": "plain",
    "deepseek_v32": "plain",
    "gptj": "plain",
}


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    """An empty cache, so that a planted fault is measured, and is not remembered afterwards."""
    monkeypatch.setenv("TAILRACE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "checks"


@pytest.mark.parametrize(("kind", "executor"), A_DOZEN.items())
def test_architectures_that_differ_equal_eager_transformers(kind, executor):
    row = examine(kind, None, generate=False)
    assert row["executor"] == executor, row


def drop_from_attention(monkeypatch, **dropped):
    attend = TreeMixer.attend
    monkeypatch.setattr(
        TreeMixer,
        "attend",
        lambda self, q, k, v, call: attend(self, q, k, v, call._replace(**dropped)),
    )


def assert_caught(folder):
    model = tailrace.load(folder, device="cpu")
    assert model.executor == "plain" and "relative error" in model.executor_reason
    assert_as_alone(folder, model, random_prompts(20, 7))
    with pytest.raises(ModelError, match="cannot run on the tree, because"):
        tailrace.load(folder, device="cpu", executor="tree")


def test_a_dropped_sink_is_caught(twin, own_cache, monkeypatch):
    drop_from_attention(monkeypatch, sinks=None)
    assert_caught(twin("gpt_oss"))


def test_a_window_that_is_only_in_the_mask_is_caught(tmp_path, own_cache, monkeypatch):
    folder = save_twin(tmp_path / "model", "qwen2_moe", use_sliding_window=True)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"sliding_window": 4096}))
    drop_from_attention(monkeypatch, reach=Reach())  # no short prompt on the model would show it
    assert_caught(folder)


def test_state_that_leaks_between_branches_is_caught(twin, own_cache, monkeypatch):
    def along_the_rows(self, x, weight, bias):
        """Right for one unbranched prompt, where the row before is the token before."""
        convolve(self, x, weight, bias)
        padded = F.pad(x.T, (weight.shape[1] - 1, 0))
        return F.conv1d(padded, weight[:, None], bias, groups=len(weight)).T

    convolve = TreeMixer.convolve
    model = tailrace.load(twin("qwen3_5_text"), device="cpu")  # so that its mixers are routed
    assert model.executor == "tree"
    monkeypatch.setenv("TAILRACE_CACHE", str(own_cache / "another"))
    monkeypatch.setattr(TreeMixer, "convolve", along_the_rows)
    assert_caught(twin("qwen3_5_text"))


def test_a_model_that_looks_ahead_is_refused(tmp_path):
    folder = save_twin(tmp_path, "electra", is_decoder=False)
    with pytest.raises(ModelError, match="is not a causal model"):
        tailrace.load(folder, device="cpu")


def test_without_a_twin_the_model_itself_is_tried(twin, tmp_path, own_cache, monkeypatch):
    def unshrinkable(_):
        raise ModelError("Its config cannot be shrunk.")

    looks_ahead = save_twin(tmp_path / "model", "electra", is_decoder=False)
    monkeypatch.setattr(trials, "twin_config", unshrinkable)
    model = tailrace.load(twin("phi3"), device="cpu")
    assert (model.executor, model.executor_reason) == ("plain", "Its config cannot be shrunk")
    assert_as_alone(twin("phi3"), model, random_prompts(9, 4))
    with pytest.raises(ModelError, match="is not a causal model"):
        tailrace.load(looks_ahead, device="cpu").score("a", [" b"])


def test_what_a_twin_could_hide_does_not_earn_the_tree(tmp_path):
    model = tailrace.load(save_twin(tmp_path, "mixtral", expert_capacity=64), device="cpu")
    assert model.executor == "plain" and "capacity" in model.executor_reason
    assert unshrunk(default_config("prophetnet"), above=24)["relative_max_distance"] == 128
    assert not unshrunk(default_config("llama4_text"), above=24)


def test_a_finding_is_kept_on_disk_and_the_callers_state_is_left(
    checkpoint, own_cache, monkeypatch
):
    folder, other = checkpoint(), checkpoint(rms_norm_eps=0.5)
    states = torch.get_rng_state(), random.getstate(), np.random.get_state()[1].copy()
    with torch.inference_mode():
        assert tailrace.load(folder, device="cpu").executor == "tree"
    assert torch.equal(states[0], torch.get_rng_state()) and states[1] == random.getstate()
    assert (states[2] == np.random.get_state()[1]).all()

    (file,) = own_cache.iterdir()
    file.write_text(json.dumps({"failure": "it was read from the disk"}))
    monkeypatch.setattr(cache, "_found", {})  # as in a new process
    assert tailrace.load(folder, device="cpu").executor_reason == "it was read from the disk"
    assert tailrace.load(other, device="cpu").executor == "tree"
    file.write_text('{"fail')
    cache._found.clear()
    assert tailrace.load(folder, device="cpu").executor == "tree"


def test_a_cache_that_cannot_be_written_is_done_without(checkpoint, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TAILRACE_CACHE", str(tmp_path / "file" / "cache"))
    assert tailrace.load(checkpoint(), device="cpu").executor == "tree"


def test_a_twin_keeps_every_kind_of_block_and_leaves_nothing_at_its_initial_value():
    assert twin_config("gemma3_text").layer_types[-2:] == ["sliding_attention", "full_attention"]
    model = twin_model(twin_config("deepseek_v3"))
    assert [hasattr(block.mlp, "experts") for block in model.model.layers] == [0, 0, 0, 1]
    assert all(x.std() > 0.05 for x in model.state_dict().values())
    assert tailrace.load(model, tokenizer=make_tokenizer()).executor == "tree"
