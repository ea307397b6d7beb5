"""The sites before the first block and after the last, for whatever runs a model by its blocks."""

from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor

from tailrace.engine.anatomy.places import Visit
from tailrace.engine.errors import ModelError
from tailrace.engine.models.checkpoint import Checkpoint
from tailrace.engine.models.shell import BlockInputs
from tailrace.engine.models.weights import Weights
from tailrace.engine.sites import Site
from tailrace.kernels.head import Head


def outer_sites(checkpoint: Checkpoint, sites: Iterable[Site]) -> dict[Site, int]:
    """Those of `sites` that are neither layers nor in blocks, each with its layer."""
    model = checkpoint.sites
    named = (site for site in sites if isinstance(site, str) and not model.is_in_block(site))
    outer: dict[Site, int] = {site: model.layer(site) for site in named}
    for site, layer in outer.items():
        if layer and site != checkpoint.paths.final_norm:
            raise ModelError(
                f"The tree does not compute {site} apart. For logits, call model.logits. "
                'Or load the model with executor="plain".'
            )
    return outer


def visited_inputs(
    weights: Weights,
    tokens: Tensor,
    positions: Tensor,
    dtype: torch.dtype,
    *,
    embed: bool,
    outer: dict[Site, int],
    visit: Visit,
) -> BlockInputs:
    """As `weights.inputs`, with `visit` called at the embedding's sites among `outer`."""
    checkpoint, sites = weights.checkpoint, [site for site, layer in outer.items() if not layer]
    # Where blocks take more from the embedding than the residual, every stage must edit it.
    if not (sites and (embed or checkpoint.structure.arguments_read_tokens)):
        return weights.inputs(tokens, positions, dtype, embed=embed)
    with checkpoint.sites.visiting(weights.outer_modules(dtype), sites, visit):
        return weights.inputs(tokens, positions, dtype, embed=embed)


def visited_head(
    weights: Weights, hidden: Tensor, outer: dict[Site, int], visit: Visit
) -> tuple[Tensor, Head]:
    """Rows, and the head that turns them into logits, from the last layer's `hidden`.

    If the final norm is among `outer`, the rows are its output after `visit`.
    """
    checkpoint, head = weights.checkpoint, weights.head
    if (site := checkpoint.paths.final_norm) is None or site not in outer:
        return hidden, head
    # The head's norm holds the model's scaling of its logits, and the model's own does not.
    scale = checkpoint.structure.head.scale * checkpoint.structure.head.input_scale
    normed = visit(site, (head.normalize(hidden) / scale).to(hidden))
    return normed, replace(head, norm="none", norm_weight=torch.full_like(head.norm_weight, scale))
