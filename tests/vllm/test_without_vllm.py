"""What the vLLM back end refuses, and what its stores allow, with no engine started."""

import json
import shutil
import tomllib
from importlib.metadata import PackageNotFoundError
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tailrace
from tailrace.cli.main import main
from tailrace.engine.edits import Edit
from tailrace.engine.errors import ModelError
from tailrace.engine.models.checkpoint import Checkpoint
from tailrace.engine.request import Request
from tailrace.engine.tree.plan import Planner
from tailrace.engine.vllm import settings as vllm_settings
from tailrace.engine.vllm.plan import Branches
from tailrace.engine.vllm.replica import Launch
from tests.models import D_MODEL, load_eager, relative_error
from tests.plain.making import DYNAMIC
from tests.vllm.making import save_fp8


def test_without_the_extra_the_flag_prints_the_install_command(
    checkpoint, tmp_path, capsys, monkeypatch
):
    def absent(name):
        raise PackageNotFoundError(name)

    monkeypatch.setattr(vllm_settings, "version", absent)
    folder = str(checkpoint())
    capsys.readouterr()
    assert main(["capture", folder, "facts", str(tmp_path / "store"), "--backend", "vllm"]) == 1
    printed = capsys.readouterr()
    assert "pip install '.[vllm]'" in printed.err and len(printed.err.splitlines()) == 2
    assert not printed.out and not (tmp_path / "store").exists()


def test_an_untested_version_is_refused_here_and_by_the_extra(checkpoint, monkeypatch):
    monkeypatch.setattr(vllm_settings, "version", lambda _: "0.360.0")
    with pytest.raises(ModelError, match=r"vLLM 0\.360\.0 is untested"):
        tailrace.load(checkpoint(), backend="vllm")
    root, minor = Path(__file__).parents[2], int(vllm_settings.TESTED.split(".")[1])
    extras = tomllib.loads((root / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    assert extras["vllm"] == [f"vllm>=0.{minor},<0.{minor + 1}"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend": "sglang"}, "use native or vllm"),
        ({"backend": "native", "tensor_parallel": 2}, "need --backend vllm"),
        ({"tensor_parallel": 0}, "whole number from 1"),
        ({"tensor_parallel": 3}, "must divide the 4 heads"),
        ({"stages": 5}, "has 4 blocks"),
        ({"vllm_options": {"quantization": "fp8"}}, "cannot be {'quantization'"),
        ({"vllm_options": ["max_num_seqs"]}, "use a dict"),
    ],
)
def test_bad_settings(checkpoint, options, message):
    with pytest.raises(ModelError, match=message):
        tailrace.load(checkpoint(), **{"backend": "vllm", **options})


def test_edits_are_refused_before_a_store_is_made(checkpoint, tmp_path):
    edits = [Edit(layer=1, add=torch.ones(D_MODEL))]
    with pytest.raises(ModelError, match="vLLM cannot edit"):
        tailrace.capture(checkpoint(), ["a"], tmp_path / "store", backend="vllm", edits=edits)
    assert not (tmp_path / "store").exists()


def test_sites_inside_blocks_are_refused(checkpoint):
    launch = Launch(
        checkpoint=Checkpoint(checkpoint()), dtype=torch.float32, device_type="cpu", vllm_options={}
    )
    with pytest.raises(ModelError, match=r"For blocks\.0\.attn\.hook_z, use --backend native"):
        launch.plan(Request(sequences=[[5]], sites=[1, "blocks.0.attn.hook_z"], taps=[(0, 0)]))


@pytest.mark.parametrize(
    ("family", "change", "message"),
    [
        ("llama", {"rope_parameters": DYNAMIC}, "rotary angles of the longest"),
        ("gpt2", {"scale_attn_weights": False}, "would ignore scale_attn_weights"),
    ],
)
def test_models_that_vllm_computes_differently(checkpoint, tmp_path, family, change, message):
    config = shutil.copytree(checkpoint(family), tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(ModelError, match=message):
        tailrace.load(config.parent, backend="vllm")


def test_the_head_is_read_without_vllm(small, tmp_path):
    quantised, plain = save_fp8(small("qwen3"), tmp_path)
    for folder, reference in ((quantised, plain), (small("qwen3_moe"),) * 2):
        head, eager = Checkpoint(folder).head(), load_eager(reference)
        x = torch.randn(3, 128, generator=torch.Generator().manual_seed(0))
        expected = eager.lm_head(eager.model.norm(x))
        assert relative_error(head.normalize(x) @ head.unembed.T, expected) < 1e-5


def test_a_quantised_unembedding_is_refused_by_name(small, tmp_path):
    folder, _ = save_fp8(small("qwen3"), tmp_path, head=True)
    with pytest.raises(ModelError, match=r"lm_head\.weight of .* is quantised"):
        tailrace.load(folder, backend="vllm")


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=6), min_size=1), st.randoms())
def test_every_tap_gets_its_row_however_prompts_are_cut_and_cached(checkpoint, sequences, random):
    taps = [(i, p) for i, s in enumerate(sequences) for p in range(len(s)) if random.random() < 0.4]
    planner = Planner(Checkpoint(checkpoint()), torch.float32, batch_rows=99, cache_rows=0)
    branches = Branches(planner.plan(Request(sequences=sequences, sites=[1], taps=taps)))
    prompts, pieces = list(branches.prompts()), []
    assert len({tuple(tokens) for tokens, _ in prompts}) == len(prompts)
    for leaf, (tokens, cached) in enumerate(prompts):
        start = random.randint(0, cached)
        cut = random.randint(start, len(tokens))
        pieces += [(leaf, start, cut), (leaf, cut, len(tokens))]
    random.shuffle(pieces)
    chunks, batch = [], []  # a row of the batch stands for the prefix that it has seen
    for leaf, start, stop in pieces:
        chunks.append((leaf, start, len(batch), stop - start))
        batch += [prompts[leaf][0][: position + 1] for position in range(start, stop)]
    rows = branches.rows(chunks)[branches.taps]
    assert np.all(rows >= 0)
    assert [batch[row] for row in rows] == [sequences[i][: p + 1] for i, p in taps]
