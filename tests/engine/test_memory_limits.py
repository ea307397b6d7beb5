"""A pass that does not fit in its device's memory goes on in smaller pieces."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import tailrace
from tailrace.engine.edits import Edit
from tailrace.engine.request import Output, Request
from tailrace.engine.tree.plan import Planner
from tailrace.engine.tree.stage import Stage
from tests.engine.reference import (
    assert_answers,
    assert_gradients,
    blocks_in,
    branching,
    every_token,
    vector,
)
from tests.models import D_MODEL, DEPTH, WINDOW, load_eager, relative_error

SEQUENCES = branching()
EVERYTHING = Request(
    sequences=SEQUENCES,
    sites=range(DEPTH + 1),
    taps=every_token(SEQUENCES),
    edits={1: [Edit(layer=1, positions=30, add=vector(0))]},
)
START = 3 * WINDOW
GRADIENTS = Request(
    sequences=[[*SEQUENCES[-2], token, 7, 8, 9] for token in range(10, 18)],
    sites=[0, 3],
    taps=[(index, START - 1) for index in range(8)],
    scored=[(index, START) for index in range(8)],
    gradients=True,
)


def limit_rows(block, most, *, backward=False):
    """Make a block run out of memory with more rows than `most`. Returns the counts that did."""
    failures = []

    def allocate(x):
        if x.shape[1] > most:
            failures.append(x.shape[1])
            torch.empty(2**60, dtype=torch.uint8)

    def hook(_, args):
        if not backward:
            allocate(args[0])
        elif args[0].requires_grad:
            args[0].register_hook(allocate)

    block.mlp.register_forward_pre_hook(hook)
    return failures


@pytest.fixture
def pair(checkpoint):
    return tailrace.load(checkpoint("gemma2"), device="cpu"), load_eager(checkpoint("gemma2"))


def test_a_batch_shrinks_and_stays_small(pair):
    model, eager = pair
    failures = limit_rows(blocks_in(model)[3], 25)
    assert_answers(eager, EVERYTHING, model.run_one(EVERYTHING))
    before = len(failures)
    model.run_one(EVERYTHING)
    assert 0 < before == len(failures)


def test_a_batch_that_is_tried_again_counts_once_in_a_mean(pair):
    model, _ = pair
    request = replace(EVERYTHING, pools=np.array([index for index, _ in EVERYTHING.taps]))
    rows = model.run_one(EVERYTHING).activations[1].split(list(map(len, SEQUENCES)))
    failures = limit_rows(blocks_in(model)[3], 25)
    means = model.run_one(request).activations[1]
    assert failures and relative_error(means, torch.stack([x.mean(0) for x in rows])) < 1e-5


@pytest.mark.parametrize("split", [DEPTH + 1, 2], ids=["one stage", "two stages"])
def test_a_backward_pass_shrinks(pair, split):
    model, eager = pair
    spans = [span for span in (range(split), range(split, DEPTH + 1)) if span]
    stages = [Stage(model.checkpoint, span, torch.device("cpu"), model.dtype) for span in spans]
    failures = limit_rows(stages[-1].weights.blocks[3], 9, backward=True)
    plan = Planner(model.checkpoint, model.dtype, batch_rows=500, cache_rows=0).plan(GRADIENTS)
    between, states, gradient = [], [], None
    for stage in stages:
        states.append(stage.run(plan, iter(between) if states else None, between.append))
    for stage, state in zip(stages[::-1], states[::-1], strict=True):
        gradient = stage.backward(state, gradient)
    assert failures
    assert_gradients(eager, GRADIENTS, Output.merge(state.output for state in states))


@pytest.mark.parametrize("backward", [False, True])
def test_no_room_for_the_smallest_batch_is_our_error(pair, backward):
    model, _ = pair
    limit_rows(blocks_in(model)[3], 0, backward=backward)
    with pytest.raises(tailrace.ModelError, match="even for the smallest batch"):
        model.run_one(GRADIENTS)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_tape_keeps_to_its_budget(checkpoint, device):
    model, eager = tailrace.load(checkpoint(), device=device), load_eager(checkpoint())
    spans, where = (range(2), range(2, DEPTH + 1)), model.schedule.device
    first, second = (Stage(model.checkpoint, span, where, model.dtype) for span in spans)
    limits = {"batch_rows": 500, "cache_rows": 0, "backward_bytes": 16_000}
    plan, between = Planner(model.checkpoint, model.dtype, **limits).plan(GRADIENTS), []
    assert len(plan.batch_rows) > 3
    early = first.run(plan, emit=between.append)
    late = second.run(plan, iter(between))
    first.backward(early, second.backward(late))
    assert_gradients(eager, GRADIENTS, Output.merge([early.output.cpu(), late.output.cpu()]))


@pytest.mark.gpu
def test_an_output_beyond_its_budget_is_gathered_on_the_host(checkpoint):
    model, eager = tailrace.load(checkpoint(), device="cuda"), load_eager(checkpoint())
    planner = Planner(model.checkpoint, model.dtype, batch_rows=64, cache_rows=0, output_bytes=999)
    output = model.schedule.stage.run(planner.plan(EVERYTHING)).output
    assert all(x.is_cpu for x in output.activations.values())
    assert_answers(eager, EVERYTHING, output)


@pytest.mark.gpu
@pytest.mark.pretend
@pytest.mark.parametrize("room", [0.6, 1.01], ids=["for part of it", "for it alone"])
def test_an_output_that_fills_the_device(checkpoint, monkeypatch, room):
    from tests.pretend_gpu.streams import machine

    model, eager = tailrace.load(checkpoint(), device="cuda"), load_eager(checkpoint())
    request = Request(sequences=SEQUENCES[:1], sites=range(DEPTH + 1), taps=[(0, 3), (0, 9)] * 200)
    model.run_one(request)  # it reads the embedding
    nbytes = (DEPTH + 1) * len(request.taps) * D_MODEL * 4
    monkeypatch.setattr(machine, "capacity", torch.cuda.memory_allocated() + int(room * nbytes))
    assert_answers(eager, request, model.run_one(request))
