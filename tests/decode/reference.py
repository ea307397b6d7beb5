"""What a completion must be, from one hooked pass of eager transformers over all its tokens."""

import numpy as np
import torch

from tailrace.engine.decode.generation import Continuation, Decoding
from tailrace.engine.edits import Edit
from tests.models import D_MODEL, WINDOW, relative_error


def vector(seed, width=D_MODEL):
    return torch.randn(width, generator=torch.Generator().manual_seed(seed))


def prompts(seed=0):
    """Shared prefixes, a duplicate, a prefix of another and a single token; past the window."""
    rng = np.random.default_rng(seed)
    stem, *tails = (rng.integers(4, 300, n).tolist() for n in (2 * WINDOW, 5, 11, 3))
    return [stem + tails[0], stem + tails[1], [9], stem, stem + tails[0], stem[:3] + tails[2]]


def conditions(width=D_MODEL, depth=4):
    """Every way in which an edit of a layer can lie before, on or after the end of the prompt."""
    steer = Edit(layer=2, positions="generated", add=vector(1, width))
    scale = Edit(layer=2, positions="all", scale=0.5)
    return [
        [],
        [steer],
        [steer, scale],
        [scale, steer],
        [Edit(layer=2, positions=-1, replace=vector(2, width))],
        [Edit(layer=[0, depth], positions="all", add=vector(3, width))],
        [Edit(layer=depth, positions=0, add=vector(4, width)), steer],
        [Edit(layer=1, positions="generated", donor=0)],
    ]


def sweep(width=D_MODEL, depth=4):
    shared = conditions(width, depth)
    return [Continuation(prompt=ids, edits=edits) for ids in prompts()[:3] for edits in shared]


def complete(model, continuations, **options):
    return list(model.complete(continuations, Decoding(**{"max_new_tokens": 12} | options)))


@torch.no_grad()
def hooked_pass(eager, prompt, new, edits=()):
    """Each layer [tokens, d_model] after its edits, and the logits [tokens, vocab_size]."""
    has_donor = any(edit.donor is not None for edit in edits)
    unedited, layers = hooked_pass(eager, prompt, new)[0] if has_donor else None, []

    def visit(x):
        x = x[0].clone()
        for edit in (edit for edit in edits if len(layers) in np.atleast_1d(edit.layer)):
            where = {"all": slice(None), "generated": slice(len(prompt), None)}.get(edit.positions)
            where = where or [position % len(prompt) for position in edit.positions]
            if edit.donor is not None:
                x[where] = unedited[len(layers)][edit.donor]
            elif edit.replace is not None:
                x[where] = edit.replace
            elif edit.fn is not None:
                x[where] = edit.fn(x[where])
            else:
                x[where] = x[where] * edit.scale if edit.add is None else x[where] + edit.add
        layers.append(x)
        return x[None]

    blocks = next(each for each in eager.modules() if isinstance(each, torch.nn.ModuleList))
    hooks = [blocks[0].register_forward_pre_hook(lambda _, args: (visit(args[0]), *args[1:]))]
    hooks += [block.register_forward_hook(lambda _, __, y: visit(y)) for block in blocks]
    logits = eager(torch.tensor([[*prompt, *new]]), use_cache=False).logits[0]
    for hook in hooks:
        hook.remove()
    return layers, logits


def assert_completes(eager, continuations, completions, *, greedy=True):
    assert [each.index for each in completions] == list(range(len(continuations)))
    for asked, found in zip(continuations, completions, strict=True):
        start, ids = len(asked.prompt), torch.from_numpy(found.ids)
        layers, logits = hooked_pass(eager, asked.prompt, found.ids, asked.edits)
        log_probs = logits[start - 1 : -1].log_softmax(-1)
        expected = log_probs.gather(1, ids[:, None])[:, 0]
        torch.testing.assert_close(found.log_probs, expected, atol=1e-4, rtol=1e-4)
        if greedy:
            assert (log_probs.amax(-1) - expected).max() < 1e-4, "only a near-tie may differ"
        for layer, rows in found.activations.items():
            assert relative_error(rows, layers[layer][start:]) < 1e-4, f"layer {layer}"
