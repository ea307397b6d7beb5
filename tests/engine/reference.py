"""What a request means, worked out one sequence at a time with hooks on eager transformers."""

import numpy as np
import torch

from tests.models import D_MODEL, WINDOW, blocks_of, relative_error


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
    assert sorted(output.residuals) == sorted(set(request.layers))
    for layer in request.layers if len(request.taps) else ():
        expected = torch.stack([passes[i][0][layer][position] for i, position in request.taps])
        assert relative_error(output.residuals[layer], expected) < tolerance, f"layer {layer}"
    if len(request.scored):
        expected = [score(passes[i][1], request.sequences[i], start) for i, start in request.scored]
        torch.testing.assert_close(output.scores, torch.stack(expected), rtol=tolerance, atol=0)
    if request.logits:
        expected = torch.stack([passes[i][1][position] for i, position in request.taps])
        assert relative_error(output.logits, expected) < tolerance
