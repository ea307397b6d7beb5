"""Log-probabilities that are computed a chunk of the vocabulary at a time."""

import pytest
import torch
import torch.nn.functional as F

from tailrace.kernels.head import Head
from tailrace.kernels.log_probs import log_probs
from tests.models import relative_error

# With this many rows, a CPU takes the vocabulary in three chunks, of which the last is short.
ROWS, D_MODEL, VOCABULARY = 1025, 8, 2500


# The exponential of a logit of 100 is past float32's largest number.
@pytest.mark.parametrize(("softcap", "offset"), [(None, 0), (None, 100), (5.0, 0)])
def test_values_and_gradients_equal_a_whole_softmax_in_float64(softcap, offset):
    torch.manual_seed(0)
    head = Head(
        norm="rms",
        eps=1e-6,
        norm_weight=torch.rand(D_MODEL) + 1,
        norm_bias=None,
        tokens=torch.arange(VOCABULARY),
        unembed=torch.randn(VOCABULARY, D_MODEL),
        softcap=softcap,
        bias=torch.randn(VOCABULARY) + offset,
    )
    x = torch.randn(ROWS, D_MODEL, requires_grad=True)
    # Each chunk's first and last tokens, and one pair that is asked for twice.
    tokens = torch.tensor([0, 1023, 1024, 2047, 2048, 2499, 7, 7])
    rows, weights = torch.tensor([0, 0, 1, 5, 1024, 3, 9, 9]), torch.randn(8)
    wide = x.detach().double().requires_grad_()
    normed = F.rms_norm(wide, (D_MODEL,), head.norm_weight.double(), eps=1e-6)
    logits = normed @ head.unembed.double().T + head.bias
    logits = logits if softcap is None else softcap * torch.tanh(logits / softcap)
    found, expected = log_probs(x, head, rows, tokens), logits.log_softmax(-1)[rows, tokens]
    assert relative_error(found.detach(), expected.detach()) < 1e-5
    (ours,) = torch.autograd.grad(found @ weights, x)
    (theirs,) = torch.autograd.grad(expected @ weights.double(), wide)
    assert relative_error(ours.flatten(), theirs.flatten()) < 1e-5
