"""How a model is arranged on the devices, and what `plan` says of it."""

import json
import shutil

import pytest
import torch

import tailrace
from tailrace import ModelError
from tailrace.cli.main import main
from tailrace.engine.models.random_weights import SHAPES, RandomCheckpoint
from tailrace.engine.parallel.memory import Sizes
from tailrace.engine.parallel.placement import Devices, Placement, parse_bytes
from tailrace.engine.tree.stage import Stage
from tests.cluster.checks import DATA
from tests.models import D_MODEL, DEPTH, FAMILIES, load_eager

GIB = 2**30


def arrange(shape, gpus, size=80, **options):
    return Placement(**options).arrange(RandomCheckpoint(shape), Devices.gpus(gpus, size * GIB))


@pytest.mark.parametrize(
    ("shape", "gpus", "size", "options", "stages", "replicas", "streams"),
    [
        ("Llama-3-8B", 1, 80, {}, 1, 1, False),
        ("Llama-3-8B", 8, 80, {}, 1, 8, False),
        ("Llama-3-8B", 8, 80, {"stages": 2}, 2, 4, False),
        ("Llama-3-8B", 1, 80, {"memory": "8GiB"}, 1, 1, True),
        ("Llama-3-70B", 1, 80, {}, 1, 1, True),
        ("Llama-3-70B", 4, 80, {}, 4, 1, False),
        ("Llama-3-70B", 4, 80, {"stages": 2}, 2, 2, False),
        ("Llama-3-70B", 8, 80, {}, 4, 2, False),
        ("Llama-3-70B", 8, 80, {"replicas": 1}, 8, 1, False),
        ("Llama-3-70B", 4, 24, {}, 1, 4, True),
    ],
)
def test_the_plan_follows_from_the_sizes(shape, gpus, size, options, stages, replicas, streams):
    found = arrange(shape, gpus, size, **options)
    assert (len(found.stages), found.replicas, found.streams) == (stages, replicas, streams)
    layers = [layer for stage in found.stages for layer in stage]
    assert layers == list(range(SHAPES[shape]["num_hidden_layers"] + 1))
    assert found.dtype == torch.bfloat16
    assert found.budget.peak_bytes < parse_bytes(options.get("memory", size * GIB))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stages": 3, "replicas": 2}, "need 6 GPUs, and there are 4"),
        ({"stages": 2, "memory": "40GiB"}, "does not fit in 2 stages"),
        ({"stages": 81}, "has 80 blocks"),
        ({"memory": "1GiB"}, "One block"),
        ({"memory": "lots"}, "such as 8GiB"),
        ({"memory": 0}, "such as 8GiB"),
        ({"stages": 0}, "whole number"),
        ({"replicas": 1.5}, "whole number"),
        ({"device": "tpu"}, "cpu, cuda or cuda:N"),
        ({"device": "cuda:1", "stages": 2}, "CUDA_VISIBLE_DEVICES"),
    ],
)
def test_what_cannot_be_arranged_is_refused(options, message):
    with pytest.raises(ModelError, match=message):
        arrange("Llama-3-70B", 4, **options)


def test_sizes_as_people_write_them():
    sizes = {"8GiB": 8 * GIB, "8 gb": 8 * 10**9, "1.5G": 3 * GIB // 2, "512MiB": GIB // 2, 99: 99}
    assert {text: parse_bytes(text) for text in sizes} == sizes


@pytest.mark.parametrize("family", FAMILIES)
def test_a_stage_holds_its_own_weights_and_they_are_counted_right(checkpoint, family):
    model = tailrace.load(checkpoint(family), device="cpu")
    sizes, eager = Sizes.of(model.checkpoint), load_eager(checkpoint(family))
    uncounted = sum(x.numel() for x in eager.parameters()) - sizes.weights(range(DEPTH + 1))
    assert uncounted in (D_MODEL, 2 * D_MODEL)  # the final norm
    stage = Stage(model.checkpoint, range(2, 4), torch.device("cpu"), torch.float32)
    blocks = stage.weights.blocks.values()
    held = sum(x.numel() for block in blocks for x in block.state_dict().values())
    assert held == sizes.weights(range(2, 4))


@pytest.mark.parametrize("options", [{}, {"tokens": "all", "format": "cloze"}, {"pool": "mean"}])
def test_plan_foretells_the_store(one_device, tmp_path, options):
    plan = tailrace.plan(one_device, DATA[:9], layers="2-4", **options)
    store = tailrace.capture(one_device, DATA[:9], tmp_path, layers="2-4", **options)
    assert plan["store_bytes"] == sum(store.read(layer).nbytes for layer in store.layers)


def test_plan_counts_a_shared_prefix_once(one_device):
    items = [{"input_ids": [5, 6, 7, 8]}, {"input_ids": [5, 6, 9]}]
    assert tailrace.plan(one_device, items)["tokens_computed"] == 5


def test_plan_for_70b_needs_no_weights(checkpoint, tmp_path, capsys):
    for file in checkpoint().glob("tokenizer*"):
        shutil.copy(file, tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(SHAPES["Llama-3-70B"]))

    def plan(*options):
        assert main(["plan", str(tmp_path), "facts", *options]) == 0
        return capsys.readouterr().out

    one, four = (json.loads(plan("--gpus", gpus, "--json")) for gpus in "14")
    assert (one["streaming"], four["streaming"], len(four["stages"])) == (True, False, 4)
    assert four["weight_bytes"] == 2 * (70_553_706_496 - 8192)  # as published, less the final norm
    assert four["seconds"] == pytest.approx(one["seconds"] / 4)
    flop = 2 * 68.45e9 * one["tokens_computed"]
    assert one["seconds"] == pytest.approx(flop / (0.7 * 312e12), rel=0.01)
    assert "4 stages (layers 0-20, 21-40, 41-60, 61-80) × 1 replica" in plan("--gpus", "4")


@pytest.mark.parametrize(
    "options", [{"sites": "blocks.*.mlp.hook_post"}, {"pack": 16, "layers": 2}]
)
def test_a_plan_counts_sites_and_packed_contexts(one_device, tmp_path, options):
    texts = ["What is the capital of", "Question: What is", "Answer: A B C D E F G H I J K L M"]
    plan = tailrace.plan(one_device, texts, tflops=1, **options)
    store = tailrace.capture(one_device, texts, tmp_path / "store", **options)
    assert (plan["sites"], plan["rows"]) == (list(store.sites), store.n_rows)
    assert plan["store_bytes"] == sum(store.read(site).nbytes for site in store.sites)
