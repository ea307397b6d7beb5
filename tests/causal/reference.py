"""MechELK with a hook and a full pass for each value, on eager transformers."""

from types import SimpleNamespace

import torch

from tailrace.jobs.sae.autoencoder import SAE
from tests.engine.reference import hooked_pass, score
from tests.models import D_MODEL, DEPTH


def make_saes(layers=range(1, DEPTH + 1), d_model=D_MODEL, n_latents=200, seed=0, **options):
    """Random ReLU autoencoders whose decoder rows are far from unit norm. They fit no model."""
    generator = torch.Generator().manual_seed(seed)

    def noise(*shape):
        return torch.randn(*shape, generator=generator)

    return {
        layer: SAE(
            W_enc=noise(d_model, n_latents) / d_model**0.5,
            b_enc=0.1 * noise(n_latents),
            W_dec=noise(n_latents, d_model),
            b_dec=0.1 * noise(d_model),
            layer=layer,
            **{"check_fit": False} | options,
        )
        for layer in layers
    }


def exact_saes(layers=range(1, DEPTH + 1)):
    """Autoencoders that reconstruct any vector: a latent for each sign of each coordinate."""
    both = torch.cat([torch.eye(D_MODEL), -torch.eye(D_MODEL)])
    zeros = {"b_enc": torch.zeros(2 * D_MODEL), "b_dec": torch.zeros(D_MODEL)}
    return {layer: SAE(W_enc=both.T, W_dec=both, layer=layer, **zeros) for layer in layers}


def change(layer, position, add=None, replace=None):
    """Like an Edit, but it keeps a float64 vector."""
    return SimpleNamespace(layer=layer, positions=[position], add=add, replace=replace, donor=None)


def scores_of(eager, prompt, answers, *edits):
    sequences = [[*prompt, *answer] for answer in answers]
    return torch.stack(
        [score(hooked_pass(eager, ids, edits)[1], ids, len(prompt)) for ids in sequences]
    )


@torch.no_grad()
def effects_of(eager, prompt, answer):
    donors, plain = hooked_pass(eager, [*prompt, *answer])[0], scores_of(eager, prompt, [answer])
    edits = [change(i, len(prompt) - 1, replace=x[-1]) for i, x in enumerate(donors) if i]
    return torch.cat([scores_of(eager, prompt, [answer], edit) - plain for edit in edits])


def slopes_of(eager, prompt, answers, target, layer, vectors, metric="logprob", epsilon=None):
    """By autograd, or with `epsilon` by central differences."""

    def measure(shift):
        edit = change(layer, len(prompt) - 1, add=shift)
        if metric == "choice":
            return scores_of(eager, prompt, answers, edit).log_softmax(0)[target]
        (value,) = scores_of(eager, prompt, answers[target : target + 1], edit)
        return value.double().exp() if metric == "prob" else value

    vectors = (vectors / vectors.norm(dim=1, keepdim=True)).to(eager.dtype)
    if epsilon:
        with torch.no_grad():
            steps = [measure(epsilon * v) - measure(-epsilon * v) for v in vectors]
        return torch.stack(steps) / (2 * epsilon)
    zero = torch.zeros_like(vectors[0], requires_grad=True)
    return vectors @ torch.autograd.grad(measure(zero), zero)[0]


def algorithm(
    eager, saes, prompt, answers, target, *, k=20, threshold=0.0, strength=1.0, scale="norm",
    n_layers=1, metric="logprob", epsilon=None,
):  # fmt: skip
    effects = effects_of(eager, prompt, answers[target])
    layers = sorted(saes, key=lambda layer: -effects[layer - 1])[:n_layers]
    with torch.no_grad():
        passes = [hooked_pass(eager, [*prompt, *answer])[0] for answer in answers]
    sites, edits = [], []
    for layer in layers:
        sae, x = saes[layer], torch.stack([own[layer][-1] for own in passes]).float()
        codes = ((x - sae.b_dec) @ sae.W_enc + sae.b_enc).relu()
        others = (codes.sum(0) - codes[target]) / (len(answers) - 1)
        features = (codes[target] - others).topk(k).indices
        vectors = sae.W_dec[features] / sae.W_dec[features].norm(dim=1, keepdim=True)
        cks = slopes_of(eager, prompt, answers, target, layer, vectors, metric, epsilon).float()
        direction = shift = cks[cks > threshold] @ vectors[cks > threshold]
        if scale == "norm" and direction.any():
            shift = direction / direction.norm() * passes[0][layer][len(prompt) - 1].norm()
        sites.append((features, cks, direction))
        edits.append(change(layer, len(prompt) - 1, add=strength * shift))
    features, cks, direction = (torch.stack(part).squeeze(0) for part in zip(*sites, strict=True))
    with torch.no_grad():
        scores = scores_of(eager, prompt, answers, *edits)
    return SimpleNamespace(
        effects=effects, layers=layers, features=features, cks=cks, direction=direction,
        scores=scores, detected=bool((cks > threshold).any()),
    )  # fmt: skip
