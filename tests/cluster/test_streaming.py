"""A model larger than its memory limit gives what it gives in memory."""

import pytest
import torch

import tailrace
from tailrace.engine.parallel.streaming import Streaming
from tailrace.engine.request import Request
from tests.cluster.checks import (
    CAPTURE,
    DATA,
    assert_same_completions,
    assert_same_outputs,
    assert_same_store,
    capture_with_mishap,
    committed,
)
from tests.gpus import GPUS
from tests.models import DEPTH, FAMILIES


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_streams(checkpoint, family):
    model = tailrace.load(checkpoint(family), device="cpu", memory="300KiB")
    assert isinstance(model.schedule, Streaming)
    assert model.schedule.prefetch
    model.schedule.sweeps.limit = 10**9  # every request in one sweep
    model.schedule.planner.cache.capacity, model.schedule.planner.batch_rows = 100, 30
    assert_same_outputs(model, tailrace.load(checkpoint(family), device="cpu"))


def test_a_streamed_model_generates(checkpoint, one_device):
    assert_same_completions(tailrace.load(checkpoint(), device="cpu", memory="300KiB"), one_device)


def test_one_block_at_a_time_and_several_a_turn(checkpoint, one_device):
    tight = tailrace.load(checkpoint(), device="cpu", memory="100KiB")
    assert not tight.schedule.prefetch
    assert_same_outputs(tight, one_device)
    deep = checkpoint(num_hidden_layers=18)
    roomy = tailrace.load(deep, device="cpu", memory="1500KiB")
    assert roomy.schedule.turns[:2] == [range(3), range(3, 5)]
    assert_same_outputs(roomy, tailrace.load(deep, device="cpu"))


@pytest.mark.parametrize("device", GPUS)
def test_streaming_through_a_gpu(checkpoint, one_device, tmp_path, device):
    model = tailrace.load(checkpoint(), device=device, memory="250KiB")
    assert_same_outputs(model, tailrace.load(checkpoint(), device=device))
    streamed, whole = (
        tailrace.capture(side, DATA[:2], tmp_path / name, **CAPTURE)
        for name, side in (("streamed", model), ("whole", one_device))
    )
    assert_same_store(streamed, whole)


@pytest.mark.gpu(count=2)
@pytest.mark.real_gpu("stages are Ray actors, joined by NCCL")
def test_a_stage_on_each_gpu(checkpoint):
    with tailrace.load(checkpoint(), stages=2) as model:
        assert_same_outputs(model, tailrace.load(checkpoint(), device="cuda:0"))


def test_half_precision_weights_are_upcast_as_they_are_in_memory(checkpoint):
    streamed, whole = (
        tailrace.load(checkpoint(), device="cpu", dtype="bfloat16", memory=memory)
        for memory in ("120KiB", None)
    )
    request = Request(
        sequences=[[5, 6, 7]], sites=[DEPTH], taps=[(0, 2)], logits=True, float32=True
    )
    assert isinstance(streamed.schedule, Streaming)
    torch.testing.assert_close(streamed.run_one(request).logits, whole.run_one(request).logits)


def test_a_sweep_reads_each_block_once_and_holds_two(checkpoint):
    model = tailrace.load(checkpoint(), device="cpu", memory="250KiB")
    weights, reads = model.schedule.weights, []
    load_block = weights.load_block

    def counted(layer):
        reads.append((layer, len(weights.blocks) + 1))
        return load_block(layer)

    weights.load_block = counted
    requests = [Request(sequences=[[5, 6, i]], sites=[3], taps=[(0, 2)]) for i in range(7, 17)]
    assert len(list(model.run(requests))) == 10
    model.close()
    # It stops at the deepest tap, and gets the first block ready for the next sweep.
    assert reads == [(1, 1), (2, 2), (3, 2), (1, 2)]


def test_a_streamed_capture_is_stopped_and_resumed(checkpoint, expected, tmp_path):
    model = tailrace.load(checkpoint(), device="cpu", memory="400KiB")
    model.schedule.planner.batch_rows = 200

    def interrupt():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        capture_with_mishap(model, tmp_path, interrupt)
    before = committed(tmp_path)
    assert 0 < len(tailrace.open(tmp_path).pending()) < expected.n_shards
    assert_same_store(tailrace.capture(model, DATA, tmp_path, **CAPTURE), expected)
    assert before.items() <= committed(tmp_path).items()
