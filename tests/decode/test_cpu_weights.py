"""What a CPU prepares for steps: packed weights, and replays of its blocks."""

import pytest
import torch
import torch.nn.functional as F

import tailrace
from tailrace.engine.decode.generation import Continuation
from tailrace.kernels import checks
from tailrace.kernels.linear import linear
from tailrace.kernels.packed_linear import LinearMap, PackedWeights
from tailrace.kernels.replay import NotReplayable, Recorder
from tests.decode.reference import assert_completes, complete, prompts
from tests.models import DEPTH, load_eager, relative_error


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize(
    ("weight", "itemsize"),
    [
        (noise(70, 33).bfloat16().float(), 2),
        (noise(70, 33).bfloat16(), 2),
        (noise(70, 33), 4),
        (noise(70, 33).bfloat16().float() * 2**-20, 4),  # float16 would lose most of its bits
        (noise(70, 33).bfloat16().float() * 2**20, 4),  # and here overflow
    ],
)
def test_packed_weights_lose_nothing(weight, itemsize):
    bias, before = noise(70) * weight.float().std(), weight.clone()
    packed = PackedWeights([LinearMap(weight, bias)], torch.inf)
    assert packed.nbytes == itemsize * weight.numel() and torch.equal(weight, before)
    for rows in (1, 17, 129, 600):
        x = noise(1, rows, 33, seed=1)
        with packed.in_use():
            actual = linear(x, weight, bias)
        assert relative_error(actual, F.linear(x.double(), weight.double(), bias.double())) < 1e-6


def test_only_the_weights_that_fit_are_packed():
    maps, x = [LinearMap(noise(8, 8, seed=seed)) for seed in range(3)], noise(5, 8)
    packed = PackedWeights(maps, 2.5 * maps[0].weight.nbytes)
    assert [packed.product(x, *each) is None for each in maps] == [False, False, True]


def recorded(function, x):
    recorder = Recorder(torch.empty(4096, dtype=torch.uint8))
    buffer = recorder.buffer(x)
    with recorder:
        return buffer, recorder.steps, function(buffer)


def test_a_replay_follows_new_inputs_through_views_copies_and_changes_in_place():
    def function(x):
        first, second = (2 - x * 3).T.reshape(2, -1).chunk(2, -1)
        y = torch.cat([F.silu(first), second / 2], -1)
        y[:, :3].add_(1).mul_(y[:, 3:6])
        return y

    buffer, steps, output = recorded(function, noise(4, 6))
    buffer.copy_(noise(4, 6, seed=1))
    for step in steps:
        step()
    assert torch.equal(output, function(noise(4, 6, seed=1)))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x if x.sum() else -x,
        lambda x: x * x[0].tolist()[0],
        lambda x: x[x.sum().to(torch.int64) * 0],
        lambda x: x[: x.sum().to(torch.int64)],
        lambda x: x.nonzero(),
        lambda x: x.repeat(99, 1),  # which does not fit
    ],
)
def test_what_depends_on_values_is_not_recorded(function):
    with pytest.raises(NotReplayable):
        recorded(function, noise(4, 6))


@pytest.mark.parametrize("family", ["qwen3", "gpt2"])
def test_later_steps_run_none_of_a_blocks_python(checkpoint, family):
    model, calls = tailrace.load(checkpoint(family), device="cpu"), []
    model.schedule.stage.weights.blocks[DEPTH].mlp.register_forward_hook(lambda *_: calls.append(1))
    for count in (1, 5):
        complete(model, [Continuation(prompt=ids) for ids in prompts(1)[:count]], end_tokens=())
        calls.clear()
        asked = [Continuation(prompt=ids) for ids in prompts(2)[:count]]
        completions = complete(model, asked, sites=[DEPTH], end_tokens=())
        assert len(calls) == 1  # for the prompts
        assert_completes(load_eager(checkpoint(family)), asked, completions)


def test_a_hooked_block_between_replays_gives_ordinary_tensors(checkpoint):
    model, added = tailrace.load(checkpoint()), ["blocks.2.hook_attn_out", "blocks.2.hook_mlp_out"]
    asked = [Continuation(prompt=ids) for ids in prompts()]
    for found in complete(model, asked, sites=[2, 3, *added], end_tokens=()):
        parts = found.activations
        assert relative_error(parts[2] + sum(map(parts.get, added)), parts[3]) < 1e-6
        assert not any(x.is_inference() for x in (found.log_probs, *parts.values()))


def test_a_replay_that_is_wrong_is_not_used(checkpoint, monkeypatch, caplog):
    model, asked = tailrace.load(checkpoint(), device="cpu"), [Continuation(prompt=prompts()[0])]
    assert model.executor == "tree"
    monkeypatch.setattr(checks, "_verdicts", {})
    monkeypatch.setattr(Recorder, "_noted", lambda recorder, step, result: recorder.buffer(result))
    assert_completes(load_eager(checkpoint()), asked, complete(model, asked, sites=[DEPTH]))
    assert caplog.text.count("The replay of a block is not used") == 1
