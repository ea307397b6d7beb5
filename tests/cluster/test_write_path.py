"""From a device to the disk: requests of several shards, the writers, and replicas on threads."""

import concurrent.futures
import sys
import threading

import pytest
import torch

import tailrace
from tailrace.engine.parallel.memory import RequestSize
from tailrace.engine.request import Request
from tailrace.kernels.buffers import aligned
from tailrace.store.zarr.finite import all_finite
from tests.capture.questions import questions
from tests.cluster.checks import (
    CAPTURE,
    DATA,
    assert_close,
    assert_same_completions,
    assert_same_outputs,
    assert_same_store,
)
from tests.gpus import GPUS
from tests.models import D_MODEL, DEPTH
from tests.pretend_gpu.counts import counting
from tests.store import making

KINDS = [CAPTURE, {}, {"tokens": "all"}, {"format": "cloze"}, {"pool": "mean"}]


def watch_requests(model):
    """The list that will hold each request that the model is given."""
    seen, run = [], model.run
    model.run = lambda requests: run(seen.append(request) or request for request in requests)
    return seen


@pytest.mark.parametrize("options", KINDS)
def test_a_request_of_several_shards_gives_the_same_store(
    checkpoint, one_device, small_shards, tmp_path, options
):
    data = DATA[:20] if "tokens" in options else questions(400)
    expected = tailrace.capture(one_device, data, tmp_path / "one", **options)
    model = tailrace.load(checkpoint(), device="cpu")
    three_shards = 3 * expected.shard_rows * DEPTH * D_MODEL * 4
    model.schedule.request_size = RequestSize(tokens=10**6, output_bytes=three_shards)
    requests = watch_requests(model)
    assert_same_store(tailrace.capture(model, data, tmp_path / "store", **options), expected)
    assert len(requests) == -(-expected.n_shards // 3) > 1


def test_shards_that_lack_different_things_are_not_mixed(checkpoint, expected, tmp_path):
    model = tailrace.load(checkpoint(), device="cpu")
    model.schedule.request_size = RequestSize(tokens=10**6, output_bytes=10**9)
    store = tailrace.capture(model, DATA, tmp_path, **CAPTURE)
    for layer, shard in (2, 1), (2, 2), (3, 3), (3, 5):
        (tmp_path / store.array(layer).key(shard)).unlink()
    requests = watch_requests(model)
    assert_same_store(tailrace.capture(model, DATA, tmp_path, **CAPTURE), expected)
    assert [(list(r.sites), len(r.taps)) for r in requests] == [([2], 256), ([3], 128), ([3], 128)]


def test_sinks_run_side_by_side_while_later_requests_are_computed(one_device):
    meeting, seen = threading.Barrier(3, timeout=60), {}

    def request(token):
        def sink(output):
            meeting.wait()
            seen[token] = output.activations[1]

        return Request(sequences=[[token]], sites=[1], taps=[(0, 0)], sink=sink)

    assert [output.activations for output in one_device.run(map(request, range(5, 11)))] == [{}] * 6
    for token, kept in seen.items():  # their memory was not given to a later output
        assert_close(kept, one_device.residuals([[token]], layers=[1])[0])


def test_a_slow_disk_holds_back_the_computing(checkpoint):
    model = tailrace.load(checkpoint(), device="cpu", memory="4MB")
    taps = [(0, position) for position in range(500)]
    n_bytes, written, most_waiting = DEPTH * len(taps) * D_MODEL * 4, [], 0

    def slow_sink(_):
        threading.Event().wait(0.1)
        written.append(None)

    def requests():
        nonlocal most_waiting
        for count in range(1, 7):
            most_waiting = max(most_waiting, count - len(written))
            layers = range(1, DEPTH + 1)
            yield Request(sequences=[[7] * 500], sites=layers, taps=taps, sink=slow_sink)

    assert len(list(model.run(requests()))) == len(written) == 6
    assert most_waiting * n_bytes <= model.schedule.budget.output_bytes < 6 * n_bytes


@pytest.mark.parametrize("device", GPUS)
def test_a_capture_on_a_gpu_equals_the_cpus(checkpoint, expected, tmp_path, device):
    model = tailrace.load(checkpoint(), device=device, dtype="float32")
    requests = watch_requests(model)
    assert_same_store(tailrace.capture(model, DATA, tmp_path, **CAPTURE), expected)
    assert len(requests) == 1  # so its batches are not held to the size of a shard


@pytest.mark.gpu
@pytest.mark.pretend
@pytest.mark.parametrize("options", KINDS)
def test_a_capture_has_no_pageable_copy_and_no_wait_on_the_compute_stream(
    checkpoint, small_shards, tmp_path, options
):
    data = DATA[:8] if "tokens" in options else questions(150)
    model = tailrace.load(checkpoint(), device="cuda")
    model.schedule.request_size = RequestSize()  # one shard each, so that there are several
    for warm_up in range(3):  # kernels are checked, and graphs recorded
        tailrace.capture(model, data, tmp_path / str(warm_up), **options)
    with counting() as counts:
        assert tailrace.capture(model, data, tmp_path / "store", **options).n_shards > 1
    assert not counts.of("pageable copy"), counts.of("pageable copy")
    assert not counts.of("wait", stream=0), counts.of("wait", stream=0)
    assert len(counts.of("pinned copy")) > len(counts.of("pinned copy", stream=0))


@pytest.mark.gpu(count=2)
def test_with_two_gpus_queries_stay_on_the_first(checkpoint):
    had_ray = sys.modules.get("ray")
    with tailrace.load(checkpoint()) as model:
        assert model.schedule.device == torch.device("cuda:0")
        assert model.schedule.n_replicas == torch.cuda.device_count()
        assert_same_outputs(model, tailrace.load(checkpoint(), device="cuda:0"))
        assert model.schedule.stage.graphs is not None
        assert not model.schedule.loading
    assert sys.modules.get("ray") is had_ray


@pytest.mark.gpu(count=2)
def test_bulk_work_spreads_over_the_gpus(checkpoint, one_device, small_shards, tmp_path):
    model = tailrace.load(checkpoint(), dtype="float32")
    bulk = Request(sequences=[[5] * 500] * 110, sites=[1], taps=[(0, 3)])
    list(model.run([bulk] * 2))
    assert not model.schedule.loading  # the first GPU would have finished first
    list(model.run([bulk] * 4))
    assert concurrent.futures.wait(model.schedule.loading).done
    second, computed = model.schedule.loading[0].result(), []
    compute = second.compute
    second.compute = lambda *arguments: computed.append(None) or compute(*arguments)

    model.schedule.request_size = RequestSize(tokens=1200, output_bytes=10**9)
    expected = tailrace.capture(one_device, DATA, tmp_path / "one", **CAPTURE)
    assert_same_store(tailrace.capture(model, DATA, tmp_path / "two", **CAPTURE), expected)
    assert computed and second.device == torch.device("cuda:1")


@pytest.mark.gpu(count=2)
@pytest.mark.parametrize("executor", ["tree", "plain"])
def test_a_long_generation_spreads_over_the_gpus(checkpoint, one_device, monkeypatch, executor):
    for module in ("chunks", "local_replicas"):
        monkeypatch.setattr(f"tailrace.engine.parallel.{module}.CHUNK_SEQUENCES", 2)
    with tailrace.load(checkpoint(), dtype="float32", executor=executor) as model:
        assert_same_completions(model, one_device)
        second, chunks = model.schedule.loading[0].result(), []
        write = second.complete_here
        second.complete_here = lambda *chunk: chunks.append(chunk) or write(*chunk)
        assert_same_completions(model, one_device)
        assert chunks and second.device == torch.device("cuda:1")


@pytest.mark.parametrize("offset", [0, 64], ids=["aligned", "not aligned"])
def test_a_large_shard_has_the_same_bytes_by_either_way_to_the_disk(tmp_path, offset):
    """Aligned rows go past the page cache, where the file system allows it."""
    keywords = making.arguments(1024, 512, "float32", shard_rows=1024)
    values = torch.randn(1024, 512, generator=torch.Generator().manual_seed(0))
    placed = torch.from_numpy(aligned(values.nbytes + offset)[offset:]).view(torch.float32)
    store = tailrace.Store.create(tmp_path, **keywords)
    store.add_layers([1])
    store.write(0, {1: placed.view_as(values).copy_(values)})
    assert store.verify() == [] and torch.equal(store.read(1), values)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_any_value_that_is_not_finite_is_found(dtype):
    limits, x = torch.finfo(dtype), torch.zeros(700, 1000, dtype=dtype)  # more than one piece
    x[0, :4] = torch.tensor([limits.max, limits.min, -0.0, -limits.tiny], dtype=dtype)
    assert all_finite(x) and all_finite(x[:0]) and all_finite(x.T)
    for value in (torch.inf, -torch.inf, torch.nan):
        x[-1, -1] = value
        assert not all_finite(x) and not all_finite(-x)
