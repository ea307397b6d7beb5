"""Option projection: the final norm, then only the options' rows of the unembedding."""

import torch
from torch import Tensor

from tailrace.kernels.head import Head


def project_options(x: Tensor, head: Head, options: Tensor | None = None) -> Tensor:
    """Float32 logits [rows, n_options] of residuals `x` [rows, d_model].

    `options` indexes rows of `head.unembed`: [n_options] when shared, [rows, n_options] when not,
    None for all of them. An entry of -1 is padding, and its logit is -inf.
    """
    normed = head.normalize(x)
    if options is None:
        return head.cap(normed @ head.unembed.float().T)
    weights = head.unembed[options].float()
    logits = head.cap((weights @ normed[:, :, None])[..., 0])
    return logits.masked_fill(options < 0, -torch.inf)
