"""Reading, editing and differentiating at every site, against hooks on eager transformers."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tailrace
from tailrace.engine.edits import Edit
from tailrace.engine.request import Request
from tests.engine.plain_hooks import as_plain, hooked_sites
from tests.engine.reference import branching, every_token, score
from tests.models import load_eager

FAMILIES = ["gpt2", "llama", "qwen3", "gemma2", "gpt_neox"]


@pytest.fixture(scope="module")
def pair(checkpoint):
    made = {}

    def make(family):
        if family not in made:
            made[family] = tailrace.load(checkpoint(family)), load_eager(checkpoint(family))
        return made[family]

    return make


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


@pytest.mark.parametrize("family", FAMILIES)
def test_every_site_equals_a_hook(pair, family):
    model, eager = pair(family)
    sequences = branching()
    request = Request(sequences=sequences, sites=sites_of(eager), taps=every_token(sequences))
    assert_answers(eager, request, model.run_one(request))


@pytest.mark.parametrize("family", FAMILIES)
def test_every_kind_of_edit_at_every_site_equals_a_hook(pair, family):
    model, eager = pair(family)
    sites, shape = sites_of(eager), model.checkpoint.sites.shape
    edited = [site for site in sites if site == 2 or str(site).startswith("blocks.1.")]
    edits = [edit for site in edited for edit in edits_at(site, shape(site))]
    sequences = [[5, 9, 7, 30, 8]] * len(edits)
    request = Request(
        sequences=sequences,
        sites=sites,
        taps=every_token(sequences),
        scored=[(index, 2) for index in range(len(edits))],
        edits={index: [edit] for index, edit in enumerate(edits)},
    )
    assert_answers(eager, request, model.run_one(request))


@pytest.mark.parametrize("family", FAMILIES)
def test_the_gradient_at_every_site_equals_autograd(pair, family):
    model, eager = pair(family)
    sequences, sites = [[5, 9, 7, 30, 8], [5, 9, 7, 11], [5, 9, 7, 11]], sites_of(eager)
    edits = [Edit(site="blocks.0.attn.hook_z", positions="all", heads=1, scale=0)]
    edits += [Edit(site="blocks.2.hook_attn_out", positions=2, fn=torch.tanh)]
    request = Request(
        sequences=sequences,
        sites=sites,
        taps=[tap for tap in every_token(sequences) if tap[1]],
        scored=[(index, 2) for index in range(3)],
        edits={2: edits},
        gradients=True,
    )
    output, expected = model.run_one(request), []
    for ids, (seen, logits) in zip(sequences, reference(eager, request), strict=True):
        gradients = torch.autograd.grad(score(logits, ids, 2), [seen[site] for site in sites])
        expected.append(dict(zip(sites, gradients, strict=True)))
    for site in sites:
        rows = torch.stack([expected[index][site][position] for index, position in request.taps])
        assert_close(output.gradients[site], rows, site)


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


@settings(max_examples=60, deadline=None, derandomize=True)
@given(data=st.data())
def test_any_series_of_requests_in_any_batches_equals_hooks(pair, data):
    model, eager = pair("llama")
    sites, planner = sites_of(eager), model.schedule.planner
    near = [x for x in sites if x in (2, 3) or str(x).startswith(("blocks.2.", "blocks.3."))]
    chosen = data.draw(st.lists(st.sampled_from(near), min_size=1, max_size=2))
    edits = [edit for x in chosen for edit in edits_at(x, model.checkpoint.sites.shape(x))]
    edits = data.draw(st.lists(st.sampled_from(edits), min_size=1, max_size=3))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(planner, "batch_rows", data.draw(st.sampled_from([3, 999])))
        for request in data.draw(st.lists(requests(near, edits), min_size=1, max_size=3)):
            assert_answers(eager, request, model.run_one(request))
