"""The end of the model, for one batch: logits, log-probabilities, and the scores' gradient."""

from functools import partial

import torch
from torch import Tensor

from tailrace.engine.tree.batch import Batch
from tailrace.engine.tree.hooks import Hooks
from tailrace.engine.tree.outer_sites import visited_head
from tailrace.kernels.log_probs import log_probs, vocabulary_logits


def predict(hooks: Hooks, batch: Batch, hidden: Tensor) -> Tensor | None:
    """Write what the plan asks of `hidden` [rows, d_model] to the output, if it is the last layer.

    Where the plan has gradients, returns that of the summed scores with respect to `hidden`.
    """
    state, plan, last = hooks.state, batch.plan, batch.layers[-1]
    at_norm = last == hooks.weights.checkpoint.depth and last in plan.outer_sites.values()
    if not (at_norm or last in batch.logit_rows or last in batch.scored_rows):
        return None
    visit, gradients = partial(hooks.visit, batch.at_sites), plan.gradients
    hidden, head = visited_head(hooks.weights, hidden, plan.outer_sites, visit)
    if move := batch.logit_rows.at(last):
        assert state.output.logits is not None
        normed = head.normalize(hidden.index_select(0, move.sources)).to(hidden)
        move.write(vocabulary_logits(normed, head), state.output.logits)
    scored, targets = batch.scored_rows.at(last), batch.targets.at(last)
    if scored is None or targets is None or state.log_probs is None:
        return None
    x = hidden.index_select(0, scored.sources).requires_grad_(gradients)
    with torch.set_grad_enabled(gradients):
        values = log_probs(x, head, targets.sources, batch.indices[batch.target_tokens])
    targets.write(values, state.log_probs)
    if not gradients:
        return None
    spare = len(state.log_probs) - 1 if batch.padded else -1
    (gradient,) = torch.autograd.grad(values, x, (targets.targets != spare).to(values))
    return torch.zeros_like(hidden).index_copy_(0, scored.targets, gradient)
