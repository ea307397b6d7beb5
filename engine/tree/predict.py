"""The end of the model, for one batch: logits, log-probabilities, and the scores' gradient."""

import torch
from torch import Tensor

from tailrace.engine.models.weights import Weights
from tailrace.engine.tree.batch import Batch
from tailrace.engine.tree.state import PassState
from tailrace.kernels.log_probs import log_probs, vocabulary_logits


def predict(weights: Weights, state: PassState, batch: Batch, hidden: Tensor) -> Tensor | None:
    """Write to `state` what the plan asks of `hidden` [rows, d_model], if that is the last layer.

    Where the plan has gradients, returns that of the summed scores with respect to `hidden`.
    """
    last, gradients = batch.layers[-1], batch.plan.gradients
    if move := batch.logit_rows.at(last):
        assert state.output.logits is not None
        normed = weights.head.normalize(hidden.index_select(0, move.sources)).to(hidden)
        move.write(vocabulary_logits(normed, weights.head), state.output.logits)
    scored, targets = batch.scored_rows.at(last), batch.targets.at(last)
    if scored is None or targets is None or state.log_probs is None:
        return None
    x = hidden.index_select(0, scored.sources).requires_grad_(gradients)
    with torch.set_grad_enabled(gradients):
        values = log_probs(x, weights.head, targets.sources, batch.indices[batch.target_tokens])
    targets.write(values, state.log_probs)
    if not gradients:
        return None
    spare = len(state.log_probs) - 1 if batch.padded else -1
    (gradient,) = torch.autograd.grad(values, x, (targets.targets != spare).to(values))
    return torch.zeros_like(hidden).index_copy_(0, scored.targets, gradient)
