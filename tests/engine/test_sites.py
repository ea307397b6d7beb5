"""Reading, editing and differentiating at every site, against hooks on eager transformers."""

from collections import Counter
from contextlib import ExitStack
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tailrace
from tailrace.engine.edits import Edit
from tailrace.engine.request import Output, Request
from tailrace.engine.tree.graphs import WARM_PASSES
from tailrace.engine.tree.plan import Planner
from tailrace.engine.tree.stage import Stage
from tests.engine.plain_hooks import as_plain, hooked_sites
from tests.engine.reference import blocks_in, branching, every_token, score, with_graphs
from tests.gpus import GPUS
from tests.models import D_MODEL, DEPTH, load_eager

CPU = torch.device("cpu")
FAMILIES = ["gpt2", "llama", "gemma2", "gpt_neox", "olmo2", "phi3", "granite", "qwen2_moe"]
# On the plain executor, and with norms of queries and keys, and sinks.
OTHERS = [("llama", "plain"), ("granite", "plain"), ("qwen3", None), ("gpt_oss", None)]
MODELS = [*((family, None) for family in FAMILIES), *OTHERS]


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def sites_of(eager):
    return list(hooked_sites(eager, [5, 6])[0])


def reference(eager, request):
    return [
        hooked_sites(
            eager,
            ids,
            [
                as_plain(edit, site, len(ids))
                for edit in request.edits.get(index, ())
                for site in edit.names
            ],
        )
        for index, ids in enumerate(request.sequences)
    ]


def assert_close(actual, expected, what):
    """Relative to the largest row, since an edit may leave a row at zero."""
    error = (actual - expected).flatten(1).norm(dim=1).max()
    assert error <= 1e-4 * expected.flatten(1).norm(dim=1).max(), what


@torch.no_grad()
def assert_answers(eager, request, output):
    passes = reference(eager, request)
    assert set(output.activations) == set(request.sites)
    for site in request.sites if len(request.taps) else ():
        expected = torch.stack([passes[i][0][site][position] for i, position in request.taps])
        assert_close(output.activations[site], expected, site)
    if len(request.scored):
        expected = [score(passes[i][1], request.sequences[i], start) for i, start in request.scored]
        torch.testing.assert_close(output.scores, torch.stack(expected), rtol=1e-4, atol=0)


def assert_gradients(eager, request, output):
    expected, starts, sites = [], dict(request.scored), request.sites
    for index, (seen, logits) in enumerate(reference(eager, request)):
        total = score(logits, request.sequences[index], starts[index])
        gradients = torch.autograd.grad(total, [seen[site] for site in sites])
        expected.append(dict(zip(sites, gradients, strict=True)))
    for site in sites:
        rows = torch.stack([expected[index][site][position] for index, position in request.taps])
        assert_close(output.gradients[site], rows, site)


def edits_at(site, shape):
    """One of each kind, on the whole of a site and on some of its heads or neurons."""
    edits = [
        Edit(site=site, positions=1, add=noise(*shape)),
        Edit(site=site, positions=[0, -2], replace=noise(2, *shape, seed=1)),
        Edit(site=site, positions="all", scale=-0.5),
        Edit(site=site, positions=[1, -1], project_out=noise(3, *shape, seed=2)),
        Edit(site=site, positions=[0, 1], fn=lambda x: x.clamp(max=0.1)),
        Edit(site=site, positions=0, donor=1),
    ]
    if len(shape) == 2 or str(site).endswith("hook_post"):
        units = {"heads" if len(shape) == 2 else "neurons": [1, 0]}
        edits += [
            Edit(site=site, positions=-1, replace=noise(2, *shape[1:]), **units),
            Edit(site=site, positions=1, scale=0, **dict.fromkeys(units, 1)),
            Edit(site=site, positions=[0], donor=1, **units),
        ]
    return edits


@pytest.mark.parametrize(("family", "executor"), MODELS)
def test_every_site_equals_a_hook(pair, family, executor):
    model, eager = pair(family, executor)
    sequences = branching()
    request = Request(sequences=sequences, sites=sites_of(eager), taps=every_token(sequences))
    assert_answers(eager, request, model.run_one(request))


@pytest.mark.parametrize(("family", "executor"), MODELS)
def test_every_kind_of_edit_at_every_site_equals_a_hook(pair, family, executor):
    model, eager = pair(family, executor)
    sites, shape = sites_of(eager), model.checkpoint.sites.shape
    edited = [site for site in sites if site == 2 or str(site).startswith("blocks.1.")]
    edits = [edit for site in edited for edit in edits_at(site, shape(site))]
    if family != "llama":  # two of each site's, since the kinds are the same in every family
        edits = edits[::4]
    sequences = [[5, 9, 7, 30, 8]] * len(edits)
    request = Request(
        sequences=sequences,
        sites=sites,
        taps=every_token(sequences),
        scored=[(index, 2) for index in range(len(edits))],
        edits={index: [edit] for index, edit in enumerate(edits)},
    )
    assert_answers(eager, request, model.run_one(request))


@pytest.mark.parametrize(("family", "executor"), MODELS)
def test_the_gradient_at_every_site_equals_autograd(pair, family, executor):
    model, eager = pair(family, executor)
    sequences, sites = [[5, 9, 7, 30, 8], [5, 9, 7, 11], [5, 9, 7, 11]], sites_of(eager)
    edits = [Edit(layer=0, positions=1, scale=2)]
    edits += [Edit(site="blocks.0.attn.hook_z", positions="all", heads=1, scale=0)]
    edits += [Edit(site="blocks.2.hook_attn_out", positions=2, fn=torch.tanh)]
    request = Request(
        sequences=sequences,
        sites=sites,
        taps=[tap for tap in every_token(sequences) if tap[1]],
        scored=[(index, 2) for index in range(3)],
        edits={2: edits},
        gradients=True,
    )
    assert_gradients(eager, request, model.run_one(request))


@pytest.fixture(scope="module")
def stages(pair):
    model, spans = pair("llama")[0], (range(4), range(4, DEPTH + 1))
    return [with_graphs(Stage(model.checkpoint, span, CPU, model.dtype)) for span in spans]


@pytest.mark.parametrize("device", ["cpu", *GPUS])
def test_a_graph_edits_reads_and_differentiates_other_trees(checkpoint, device):
    model, eager = tailrace.load(checkpoint(), device=device), load_eager(checkpoint())
    graphs, z = with_graphs(model.schedule.stage).graphs, "blocks.1.attn.hook_z"
    sites = [z, "blocks.2.mlp.hook_post", "blocks.2.hook_resid_mid", 3]
    for seed in range(WARM_PASSES + 3):
        ids = [5 + seed, 9, 7, 30, 8, 11][: 5 + seed % 2]
        edits = [
            Edit(site=z, positions=[1, 2], heads=seed % 4, replace=noise(12, seed=seed)),
            Edit(site=sites[1], positions="all", neurons=[seed, 9], scale=seed),
            Edit(site=sites[2], positions=2, project_out=noise(2, D_MODEL, seed=seed)),
        ]
        request = Request(
            sequences=[ids, ids],
            sites=sites,
            taps=[(0, 2), (1, 1), (1, 2)],
            scored=[(0, 3), (1, 3)],
            edits={1: edits},
            gradients=True,
        )
        output = model.run_one(request)
        assert_answers(eager, request, output)
        assert_gradients(eager, request, output)
    assert len(graphs) == 1 and not graphs.failed


def test_gradients_come_back_through_a_chain_of_stages(checkpoint):
    eager = load_eager(checkpoint())
    request = Request(
        sequences=[[5, 9, 7, 30, 8]] * 2,
        sites=["blocks.1.attn.hook_v", "blocks.3.mlp.hook_post"],
        taps=[(0, 2), (1, 1), (1, 3)],
        scored=[(0, 3), (1, 3)],
        edits={1: [Edit(site="blocks.1.attn.hook_v", positions=1, heads=0, donor=3)]},
        gradients=True,
    )
    model, gradient = tailrace.load(checkpoint()), None
    plan, states, hidden = model.schedule.planner.plan(request), {}, None
    for span in (range(2), range(2, 3), range(3, DEPTH + 1)):
        stage, arrived, hidden = Stage(model.checkpoint, span, CPU, model.dtype), hidden, []
        states[stage] = stage.run(plan, arrived and iter(arrived), hidden.append)
    for stage, state in reversed(states.items()):
        gradient = stage.backward(state, gradient)
    assert_gradients(eager, request, Output.merge(state.output for state in states.values()))


def test_tokens_after_an_edit_of_a_heads_output_skip_its_block(pair):
    model, rows = pair("llama")[0], Counter()
    edits = {
        head: [Edit(site="blocks.1.attn.hook_z", positions=2, heads=head, scale=0)]
        for head in range(4)
    }
    request = Request(
        sequences=[[5, 6, 7, 8, 9, 10]] * 4, scored=[(n, 5) for n in edits], edits=edits
    )
    with ExitStack() as hooks:
        for layer in (1, 2, 3):
            count = partial(lambda layer, _, args: rows.update({layer: args[0].shape[1]}), layer)
            hooks.enter_context(blocks_in(model)[layer].register_forward_pre_hook(count))
        model.run_one(request)
    # The base's 5 tokens; each fork's edited token too; then the shared 2, and 3 for each fork.
    assert rows == {1: 5, 2: 5 + 4, 3: 2 + 4 * 3}


@st.composite
def requests(draw, sites, edits):
    """Few distinct tokens, so that sequences branch everywhere and meet the cache often."""
    stem = [5, 6, 5, 7] * draw(st.integers(0, 2))
    tails = st.lists(st.integers(5, 6), min_size=3, max_size=6)
    sequences = [stem + tail for tail in draw(st.lists(tails, min_size=1, max_size=4))]
    places = st.sampled_from(every_token(sequences))
    some_edits = st.lists(st.sampled_from(edits), max_size=3)
    return Request(
        sequences=sequences,
        sites=draw(st.lists(st.sampled_from(sites), max_size=3, unique=True)),
        taps=draw(st.lists(places, max_size=4)),
        scored=[place for place in draw(st.lists(places, max_size=2)) if place[1]],
        edits={index: draw(some_edits) for index in range(len(sequences))},
        keep=[draw(st.sampled_from([0, 3, 99, 99])) for _ in sequences],
    )


@settings(max_examples=30)
@given(data=st.data())
def test_any_series_of_requests_through_two_stages_and_their_graphs(pair, stages, data):
    model, eager = pair("llama")
    sites, (first, second) = sites_of(eager), stages
    near = [x for x in sites if x in (2, 3) or str(x).startswith(("blocks.2.", "blocks.3."))]
    chosen = data.draw(st.lists(st.sampled_from(near), min_size=1, max_size=2))
    edits = [edit for x in chosen for edit in edits_at(x, model.checkpoint.sites.shape(x))]
    edits = data.draw(st.lists(st.sampled_from(edits), min_size=1, max_size=3))
    batch_rows = data.draw(st.sampled_from([3, 999]))
    planner = Planner(model.checkpoint, model.dtype, batch_rows=batch_rows, cache_rows=14)
    for request in data.draw(st.lists(requests(near, edits), min_size=1, max_size=3)):
        plan = planner.plan(request)
        for _ in range(WARM_PASSES + 1 if len(plan.cuts) == 2 else 1):
            between = []
            parts = [first.run(plan, emit=between.append)]
            if plan.reaches(second.layers):
                parts.append(second.run(plan, iter(between)))
        assert_answers(eager, request, Output.merge(part.output for part in parts))
    assert not first.graphs.failed and not second.graphs.failed
