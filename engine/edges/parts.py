"""A block taken apart, so that each head can read its own input and give its own output."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from tailrace.engine.edges.graph import HEAD_INPUTS
from tailrace.engine.edges.norms import SplitNorm
from tailrace.engine.edges.runs import Record, Runs, site_of
from tailrace.engine.request import Ints
from tailrace.kernels.tree_attention import to_device


class HeadMap(NamedTuple):
    """What makes q, k or v from the normalised residual. The norm's weight is folded in."""

    weight: Tensor  # float32 [heads, d_model, d_head]; keys and values may have fewer heads
    bias: Tensor  # [heads, d_head]


@dataclass(frozen=True, kw_only=True)
class BlockParts:
    """Activations are [lines, copies, rows, ...], and what is returned is float32."""

    number: int
    norm: SplitNorm
    maps: list[HeadMap]  # of q, k and v
    out_weight: Tensor  # [heads, d_head, d_model]
    out_bias: Tensor
    out_norm: SplitNorm  # what follows the output projection: a post-norm, a factor or nothing
    mlp: Callable[[Tensor], Tensor]  # from the residual that it reads to what it adds
    parallel: bool
    # False where a norm spans all the queries or keys, so that one head's input moves the others.
    heads_are_apart: bool = False

    @property
    def n_heads(self) -> int:
        return len(self.out_weight)

    @property
    def group(self) -> int:
        """How many heads share one key and value."""
        return self.n_heads // len(self.maps[1].weight)

    def of(self, record: Record, hook: str) -> Tensor:
        return record[site_of(self.number, hook)].float()

    def head_inputs(self, record: Record) -> list[Tensor]:
        """A run's q, k and v."""
        return [self.of(record, f"attn.hook_{name}") for name in HEAD_INPUTS]

    def project(self, x: Tensor) -> list[Tensor]:
        """The q, k and v of all heads, from the residual `x`."""
        unit = self.norm.unit(x.float())
        return [torch.einsum("...d,hde->...he", unit, m.weight) + m.bias for m in self.maps]

    def ungrouped(self, inputs: list[Tensor]) -> Tensor:
        """q, k and v as [..., 3 * heads, d_head], in the order of the block's targets."""
        q, k, v = inputs
        return torch.cat([q, *(x.repeat_interleave(self.group, -2) for x in (k, v))], -2)

    def project_apart(self, x: Tensor, targets: Ints) -> Tensor:
        """Ascending targets' inputs [lines, 1, rows, targets, d_head], from a copy for each."""
        weights, biases = [], []
        for kind, own in enumerate(self.maps):
            heads = targets[targets // self.n_heads == kind] % self.n_heads
            chosen = to_device(heads * len(own.weight) // self.n_heads, x.device)
            weights.append(own.weight[chosen])
            biases.append(own.bias[chosen])
        found = torch.einsum("lctd,cde->ltce", self.norm.unit(x), torch.cat(weights))
        return (found + torch.cat(biases))[:, None]

    def attend_apart(self, runs: Runs, x: Tensor, ungrouped: Tensor) -> Tensor:
        """z, where every head has a key and a value of its own. `x` is any input to the block.

        The block's attention takes one for each group, so it runs once for each place in a group.
        """
        q, k, v = ungrouped.chunk(3, -2)
        k, v = (torch.cat(each.unflatten(-2, (-1, self.group)).unbind(-2), 1) for each in (k, v))
        z = runs.attend(self.number, x, q.repeat(1, self.group, 1, 1, 1), k, v).float()
        by_place = torch.unflatten(z.unflatten(-2, (-1, self.group)), 1, (self.group, -1))
        return by_place.diagonal(dim1=1, dim2=-2).movedim(-1, -2).flatten(-3, -2)

    def projected(self, z: Tensor) -> Tensor:
        """The output projection of all heads together."""
        return z.flatten(-2) @ self.out_weight.flatten(0, 1) + self.out_bias

    def by_head(self, z: Tensor) -> Tensor:
        """Each head's term of the output projection, [..., heads, d_model]."""
        return torch.einsum("...he,hed->...hd", z, self.out_weight)

    def head_shifts(self, z: Tensor, other: Tensor) -> Tensor:
        """What the output projection gains as each head takes `other`, with a copy for each."""
        return self.by_head(other - z).transpose(2, 3).flatten(1, 2)

    def head_changes(self, z: Tensor, other: Tensor) -> Tensor:
        """What each head adds to the residual with `other`, less what it adds with `z`."""
        if self.out_norm.eps is None:
            return self.by_head(other - z) * self.out_norm.weight
        return self._normed_heads(other) - self._normed_heads(z)

    def output(self, x: Tensor, projected: Tensor) -> Tensor:
        """The block's output, from its input and its output projection."""
        middle = x + self.out_norm(projected)
        return middle + self.mlp(x if self.parallel else middle)

    def mlp_input(self, record: Record) -> Tensor:
        """The residual that the MLP reads in a run."""
        x = record[self.number].float()
        return x if self.parallel else x + self.of(record, "hook_attn_out")

    def _normed_heads(self, z: Tensor) -> Tensor:
        """A post-norm scales every head as it scales their sum. They share the bias equally."""
        terms = self.out_norm.centered(self.by_head(z) + self.out_bias / self.n_heads)
        return terms * (self.out_norm.scale(terms.sum(-2, keepdim=True)) * self.out_norm.weight)
