"""Small passes as CUDA graphs. On a CPU, the recorded function stands in for its graph."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tailrace
from tailrace.engine.edits import Edit
from tailrace.engine.request import Output, Request
from tailrace.engine.tree.graphs import WARM_PASSES, Recording
from tailrace.engine.tree.plan import Planner
from tailrace.engine.tree.stage import Stage
from tailrace.kernels import checks
from tests.engine.reference import (
    EDITS,
    assert_answers,
    assert_gradients,
    blocks_in,
    requests,
    vector,
    with_graphs,
)
from tests.gpus import GPUS
from tests.models import DEPTH, load_eager
from tests.pretend_gpu.counts import counting


def sweep(seed):
    """Other tokens, lengths and edits for each seed, within the same padded shapes."""
    rng = np.random.default_rng(seed)
    start = 36 + seed % 3
    ids = rng.integers(4, 250, start + 3 - seed % 2)
    edits = [[Edit(layer=layer, positions=start - 1, donor=start)] for layer in range(DEPTH + 1)]
    edits[1].append(Edit(layer=1, positions=start, add=vector(seed)))
    edits[2] = [Edit(layer=2, positions=range(start - 1, len(ids)), replace=vector(seed))]
    return Request(
        sequences=[ids] * len(edits),
        sites=[1, DEPTH],
        taps=[(index, start - 1) for index in range(len(edits))],
        scored=[(index, start) for index in range(len(edits))],
        edits=dict(enumerate(edits)),
        logits=True,
        keep=[5 + seed % 2] * len(edits),
    )


def backward(request):
    ids, edits, (_, last) = request.sequences[0], request.edits[2], request.taps[0]
    return Request(
        sequences=[ids, ids],
        sites=[1, 2],
        taps=[(0, last), (1, last)],
        scored=[(0, last + 1), (1, last + 1)],
        edits={0: edits},
        gradients=True,
    )


@pytest.mark.parametrize("device", ["cpu", *GPUS])
@pytest.mark.parametrize("family", ["gemma2", "gpt2", "llama"])
def test_a_graph_is_replayed_on_other_trees(checkpoint, family, device):
    model, eager = tailrace.load(checkpoint(family), device=device), load_eager(checkpoint(family))
    graphs = with_graphs(model.schedule.stage).graphs
    outputs = []
    for seed in range(WARM_PASSES + 4):
        for request in (sweep(seed), backward(sweep(seed))):
            outputs.append((request, model.run_one(request)))
    assert len(graphs) == 2 and not graphs.failed
    for request, output in outputs:  # only now, so that a later replay would have spoilt them
        assert_answers(eager, request, output)
        if request.gradients:
            assert_gradients(eager, request, output)


@pytest.fixture(scope="module")
def stages(checkpoint):
    model = tailrace.load(checkpoint("gemma2"), device="cpu")
    spans = range(2), range(2, DEPTH + 1)
    parts = [Stage(model.checkpoint, span, torch.device("cpu"), model.dtype) for span in spans]
    return model, load_eager(checkpoint("gemma2")), [with_graphs(part) for part in parts]


@settings(max_examples=30)
@given(series=st.lists(requests(EDITS), min_size=1, max_size=3))
def test_any_series_of_requests_through_the_graphs_of_two_stages(stages, series):
    model, eager, (first, second) = stages
    planner = Planner(model.checkpoint, model.dtype, batch_rows=100, cache_rows=14)
    for request in series:
        plan = planner.plan(request)
        for _ in range(WARM_PASSES + 1):
            between = []
            parts = [first.run(plan, emit=between.append)]
            if plan.reaches(second.layers):
                parts.append(second.run(plan, iter(between)))
        assert_answers(eager, request, Output.merge(part.output for part in parts))
    assert not first.graphs.failed and not second.graphs.failed


@settings(max_examples=15)
@given(data=st.data(), batch_rows=st.sampled_from([2, 9, 100]))
def test_any_series_of_gradients_with_and_without_graphs(stages, data, batch_rows):
    model, eager, _ = stages
    stage = with_graphs(model.schedule.stage)
    planner = Planner(model.checkpoint, model.dtype, batch_rows=batch_rows, cache_rows=14)
    for drawn in data.draw(st.lists(requests(EDITS), min_size=1, max_size=2)):
        indices = range(len(drawn.sequences))
        request = replace(
            drawn,
            sites=[*drawn.sites, data.draw(st.integers(0, DEPTH - 1))],
            taps=[(i, data.draw(st.integers(0, len(drawn.sequences[i]) - 2))) for i in indices],
            scored=[(index, 1) for index in indices],
            edits={index: edits[:1] for index, edits in drawn.edits.items()},
            gradients=True,
        )
        plan = planner.plan(request)
        outputs = [stage.run(plan).output for _ in range(WARM_PASSES + 1)]
        for output in (outputs[0], outputs[-1]):
            assert_gradients(eager, request, output)
    assert not stage.graphs.failed


def test_graphs_follow_the_prefix_cache_when_it_grows(checkpoint):
    model, eager = tailrace.load(checkpoint(), device="cpu"), load_eager(checkpoint())
    graphs, request = with_graphs(model.schedule.stage).graphs, sweep(0)
    for _ in range(WARM_PASSES + 2):
        model.run_one(request)
    assert len(graphs) == 1
    many = list(np.random.default_rng(0).integers(4, 250, (5, 300)))
    taps = [(index, -1) for index in range(5)]
    model.run_one(Request(sequences=many, sites=[1], taps=taps, keep=[300] * 5))
    assert len(graphs) == 0
    assert_answers(eager, request, model.run_one(request))


def test_no_memory_for_a_graph_leaves_the_batches_their_size(checkpoint):
    model, eager = tailrace.load(checkpoint(), device="cpu"), load_eager(checkpoint())
    stage = with_graphs(model.schedule.stage, lambda _: torch.empty(2**60, dtype=torch.uint8))
    for seed in range(WARM_PASSES + 4):
        assert_answers(eager, sweep(seed), model.run_one(sweep(seed)))
    assert not stage.max_rows and not stage.graphs.failed


def test_queries_of_many_lengths_need_few_graphs(checkpoint):
    model, rng = tailrace.load(checkpoint(), device="cpu"), np.random.default_rng(0)
    stage, unpadded = with_graphs(model.schedule.stage), []
    blocks_in(model)[1].register_forward_pre_hook(
        lambda _, args: unpadded.append(args[0].shape[1] % 32 != 0)
    )
    for _ in range(40):
        start, length = rng.integers(8, 40), rng.integers(1, 12)
        ids = rng.integers(4, 250, start + length)
        patches = [Edit(layer=n, positions=start - 1, donor=len(ids) - 1) for n in range(DEPTH)]
        edits = {index: [patch] for index, patch in enumerate(patches)}
        scored = [(index, start) for index in range(DEPTH + 1)]
        model.run_one(Request(sequences=[ids] * (DEPTH + 1), scored=scored, edits=edits))
    assert len(stage.graphs) <= 3 and sum(unpadded) <= 3 * WARM_PASSES


def stale(compute):
    expected = compute()
    return Recording(expected, lambda: {name: x.roll(1, -1) for name, x in expected.items()})


def refused(compute):
    raise RuntimeError("operation not permitted when stream is capturing")


@pytest.mark.parametrize("recorder", [stale, refused])
def test_a_faulty_graph_is_not_used_and_is_said_once(checkpoint, caplog, recorder):
    model, eager = tailrace.load(checkpoint(), device="cpu"), load_eager(checkpoint())
    with_graphs(model.schedule.stage, recorder)
    checks.forget()
    for seed in range(WARM_PASSES + 4):
        assert_answers(eager, sweep(seed), model.run_one(sweep(seed)))
    checks.forget()
    assert caplog.text.count("CUDA graph is not used") == 1


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_output_pickles_at_its_own_size(checkpoint, dtype):
    model = tailrace.load(checkpoint(), device="cuda", dtype=dtype)
    taps = [(0, position) for position in range(200)]
    output = model.run_one(Request(sequences=[[5] * 200], sites=range(DEPTH + 1), taps=taps))
    nbytes = sum(x.nbytes for x in output.activations.values())
    assert nbytes < len(pickle.dumps(output)) < 1.1 * nbytes


@pytest.mark.gpu
@pytest.mark.pretend
@pytest.mark.parametrize("pooled", [False, True])
def test_a_stage_queues_a_captures_pass_without_waiting(checkpoint, pooled):
    model = tailrace.load(checkpoint(), device="cuda")
    stage, planner = model.schedule.stage, model.schedule.planner
    planner.batch_rows = 12
    for seed in range(2):
        request = replace(sweep(seed), pools=np.arange(5) // 2 if pooled else None, sink=print)
        with counting() as counts:
            state = stage.run(planner.plan(request))
    assert state.output.scores.is_cuda and len(counts.of("pinned copy"))
    assert not len(counts.of("wait")) and not len(counts.of("pageable copy")), counts
