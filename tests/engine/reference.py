"""What a request means, worked out one sequence at a time with hooks on eager transformers."""

import numpy as np
import torch
from hypothesis import strategies as st

from tailrace.engine.edits import Edit
from tailrace.engine.request import Request
from tailrace.engine.tree.graphs import Graphs, Recording
from tailrace.engine.tree.state import OutputBuffers
from tests.models import D_MODEL, DEPTH, WINDOW, blocks_of, relative_error


def branching(seed=0):
    """Shared prefixes, a duplicate, a prefix of another and a single token; past the window."""
    rng = np.random.default_rng(seed)
    stem, *tails = (rng.integers(4, 300, n).tolist() for n in (3 * WINDOW, 5, 70, 1, 20))
    return [stem + tail for tail in tails] + [stem[:7] + tails[3], stem + tails[0], stem, [9]]


def every_token(sequences):
    return [
        (index, position) for index, ids in enumerate(sequences) for position in range(len(ids))
    ]


def vector(seed, *rows):
    return torch.randn(*rows, D_MODEL, generator=torch.Generator().manual_seed(seed))


@st.composite
def requests(draw, shared_edits):
    """Few distinct tokens, so that sequences branch everywhere and meet the cache often."""
    stem = [5, 6, 5, 7] * draw(st.integers(0, 3))
    tails = st.lists(st.integers(5, 6), min_size=2, max_size=7)
    sequences = [stem + tail for tail in draw(st.lists(tails, min_size=1, max_size=4))]
    places = st.sampled_from(every_token(sequences))
    edits = {
        index: draw(st.lists(st.sampled_from(shared_edits), max_size=3))
        for index in range(len(sequences))
        if draw(st.booleans())
    }
    return Request(
        sequences=sequences,
        sites=draw(st.lists(st.sampled_from(range(DEPTH + 1)), max_size=3)),
        taps=draw(st.lists(places, max_size=4)),
        scored=[place for place in draw(st.lists(places, max_size=2)) if place[1]],
        edits=edits,
        keep=[draw(st.sampled_from([0, 3, 99, 99])) for _ in sequences],
    )


EDITS = [
    Edit(layer=0, positions=1, add=vector(1)),
    Edit(layer=1, positions="all", add=vector(2)),
    Edit(layer=2, positions=[0, -1], replace=vector(3, 2)),
    Edit(layer=2, positions=0, add=vector(4)),
    Edit(layer=3, positions=0, donor=1),
    Edit(layer=DEPTH, positions=-2, add=vector(5)),
]


def hooked_pass(model, ids, edits=()):
    """Residuals by layer, each [tokens, d_model] and after its edits, and the logits."""
    plain = hooked_pass(model, ids)[0] if any(edit.donor is not None for edit in edits) else None
    seen = []

    def visit(x):
        x = x[0].clone()
        for edit in (edit for edit in edits if edit.layer == len(seen)):
            where = list(range(len(ids)) if edit.positions == "all" else edit.positions)
            if edit.add is not None:
                x[where] += edit.add.to(x)
            else:
                x[where] = (
                    edit.replace.to(x) if edit.donor is None else plain[edit.layer][edit.donor]
                )
        seen.append(x if x.requires_grad else x.requires_grad_(torch.is_grad_enabled()))
        return x[None]

    blocks = blocks_of(model)
    hooks = [blocks[0].register_forward_pre_hook(lambda _, args: (visit(args[0]), *args[1:]))]
    hooks += [block.register_forward_hook(lambda _, __, y: visit(y)) for block in blocks]
    logits = model(torch.as_tensor(ids).long()[None], use_cache=False).logits[0]
    for hook in hooks:
        hook.remove()
    return seen, logits


def score(logits, ids, start):
    targets = torch.as_tensor(ids).long()[start:, None]
    return logits[start - 1 : -1].log_softmax(-1).gather(1, targets).sum()


@torch.no_grad()
def assert_answers(model, request, output, tolerance=1e-4):
    passes = [
        hooked_pass(model, ids, request.edits.get(index, ()))
        for index, ids in enumerate(request.sequences)
    ]
    assert sorted(output.activations) == sorted(set(request.sites))
    for layer in request.sites if len(request.taps) else ():
        expected = torch.stack([passes[i][0][layer][position] for i, position in request.taps])
        assert relative_error(output.activations[layer], expected) < tolerance, f"layer {layer}"
    if len(request.scored):
        expected = [score(passes[i][1], request.sequences[i], start) for i, start in request.scored]
        torch.testing.assert_close(output.scores, torch.stack(expected), rtol=tolerance, atol=0)
    if request.logits:
        expected = torch.stack([passes[i][1][position] for i, position in request.taps])
        assert relative_error(output.logits, expected) < tolerance


def assert_gradients(model, request, output, tolerance=1e-4):
    """Each tap's gradient is that of its own sequence's score, and NaN below an edit."""
    starts = dict(request.scored)
    for tap, (index, position) in enumerate(request.taps):
        ids, edits = request.sequences[index], request.edits.get(index, ())
        residuals, logits = hooked_pass(model, ids, edits)
        expected = torch.autograd.grad(score(logits, ids, starts[index]), residuals)
        for layer in request.sites:
            found = output.gradients[layer][tap]
            if edits and layer < edits[0].layer:
                assert found.isnan().all()
            else:
                assert relative_error(found, expected[layer][position]) < tolerance


def blocks_in(model):
    """The blocks that one of our models runs, by layer."""
    return model.schedule.stage.weights.blocks


def rerun(compute):
    """Like a graph, it keeps the first batch's arrays, and sees only what is in the buffers."""
    return Recording(compute(), compute)


def with_graphs(stage, recorder=rerun):
    if stage.graphs is None:
        buffers = OutputBuffers(stage.checkpoint, stage.layers, stage.device)
        stage.graphs = Graphs(buffers, lambda: recorder)
    return stage
