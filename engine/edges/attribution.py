"""Every edge's effect to first order: EAP (Syed et al. 2023) and EAP-IG (Hanna et al. 2024).

No head is given an input of its own. Autograd stops at q, k and v, and each head's gradient goes
from there to the residual in closed form, once for all the steps of EAP-IG.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from tailrace.engine.edges.contrast import Contrast
from tailrace.engine.edges.graph import HEAD_INPUTS
from tailrace.engine.edges.parts import BlockParts
from tailrace.engine.edges.runs import Record, site_of
from tailrace.kernels.tree_attention import to_device


def attributed_effects(contrast: Contrast, steps: int, at_once: int) -> Tensor:
    """The estimates [lines, edges], from the mean gradient at `steps` points. One step is EAP.

    The points are k / steps of the way from the corrupted embeddings to the clean, for k from 1.
    `at_once` of them share a pass.
    """
    runs, graph = contrast.runs, contrast.graph
    shares = torch.arange(steps, 0, -1, device=runs.device)[:, None, None] / steps
    ends = [runs.embed(corrupted=corrupted).float() for corrupted in (True, False)]
    effects = torch.zeros(len(runs.lines), *graph.is_edge.shape, device=runs.device)
    for number, some in enumerate(shares.split(at_once)):
        with torch.enable_grad():
            record = runs.record(torch.lerp(ends[0], ends[1], some).to(runs.dtype).requires_grad_())
            if number == 0:  # the first point is the clean run, which then needs no pass of its own
                contrast.clean = {site: x.detach()[:, :1] for site, x in record.items()}
            total = contrast.measure(runs.scored(record[graph.depth])).sum() / steps
        changes, first = contrast.changes().flatten(2), 0
        for gradients in _Gradients(contrast, record, total).at_targets():
            targets = slice(first, first := first + gradients.shape[1])
            n_sources = graph.fan_in[targets].max()
            effects[:, targets, :n_sources] += gradients.flatten(2) @ changes[:, :n_sources].mT
    return effects.flatten(1)[:, to_device(np.flatnonzero(graph.is_edge), runs.device)]


class _Gradients:
    """The measure's gradients in a run whose copies are the steps."""

    def __init__(self, contrast: Contrast, record: Record, total: Tensor) -> None:
        self.blocks, self.record = contrast.blocks, record
        sites = [site for site in record if isinstance(site, int) or ".attn." in site]
        grouped = any(block.group > 1 for block in self.blocks)
        found = torch.autograd.grad(total, [record[site] for site in sites], retain_graph=grouped)
        self.gradients = dict(zip(sites, found, strict=True))

    def at_targets(self) -> Iterator[Tensor]:
        """Yield their sums at what each target reads, [lines, targets, rows, d_model]."""
        for block in self.blocks:
            heads = self._at_heads(block)
            before, after = (self._summed(layer) for layer in (block.number, block.number + 1))
            yield heads
            # Whatever reaches the block's input, and came by neither the skip nor a head.
            yield before - after - heads.sum(1, keepdim=True)
        yield self._summed(len(self.blocks))

    def _summed(self, layer: int) -> Tensor:
        return self.gradients[layer].float().sum(1, keepdim=True)

    def _at_heads(self, block: BlockParts) -> Tensor:
        """Back through each head's projection and the norm.

        With u = unit(x) and scale s, a head's input is u W + b. A gradient g there is
        s (g Wᵀ − u (g · u W) / d_model) at x, since W has the norm's centring folded in.
        """
        record, norm = self.record, block.norm
        centered = norm.centered(record[block.number].float())
        scale = norm.scale(centered)
        linear, along = [], []
        for own, values, gradient in zip(
            block.maps, block.head_inputs(record), self._at_inputs(block), strict=True
        ):
            scaled = (gradient * scale[..., None]).unflatten(-2, (len(own.weight), -1))
            pulled = torch.einsum("ltkge,kde->lkgtd", scaled.sum(1), own.weight)
            linear.append(pulled.flatten(1, 2))
            along.append((scaled * (values - own.bias)[..., None, :]).sum(-1).flatten(-2))
        found = torch.cat(linear, 1)
        if norm.eps is not None:
            unit = centered * (scale / centered.shape[-1])
            found -= torch.einsum("lcth,lctd->lhtd", torch.cat(along, -1), unit)
        return found

    def _at_inputs(self, block: BlockParts) -> list[Tensor]:
        """The gradients at q, k and v, each with all the heads, even where those share a key."""
        q, k, v, z = (site_of(block.number, f"attn.hook_{x}") for x in (*HEAD_INPUTS, "z"))
        if block.group == 1:
            return [self.gradients[site].float() for site in (q, k, v)]
        places = torch.arange(block.n_heads, device=self.record[z].device)[:, None] % block.group
        shared = self.record[k], self.record[v]
        by_place = [
            torch.autograd.grad(self.record[z], shared, self.gradients[z] * mask, retain_graph=True)
            for mask in (places == place for place in range(block.group))
        ]
        apart = [torch.stack(each, -2).flatten(-3, -2) for each in zip(*by_place, strict=True)]
        return [x.float() for x in (self.gradients[q], *apart)]
