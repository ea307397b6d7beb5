"""The exact effect of each edge, by a fork that begins after its target.

All that an edge changes inside its block is its target's output. The heads of a block do not see
each other, so one projection and three attentions give that for all the edges from one source to
those heads. What remains for each edge is the block's MLP, and the blocks after it.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from tailrace.engine.edges.contrast import Contrast
from tailrace.engine.edges.graph import HEAD_INPUTS
from tailrace.engine.edges.parts import BlockParts


def exact_effects(contrast: Contrast, block: int) -> Tensor:
    """The effects [lines, edges] of the edges into a block or, after the last, into the logits."""
    runs, graph, changes = contrast.runs, contrast.graph, contrast.changes()
    if block == graph.depth:
        last = runs.scored(contrast.clean[block])
        return contrast.measure(last + runs.scored(changes)) - contrast.measure(last)
    forks = _BlockForks(contrast, contrast.blocks[block])
    to_heads = forks.into_heads(changes[:, : graph.first_source(block)])
    to_mlp = forks.into_mlp(changes[:, : graph.fan_in[graph.mlp_target(block)]])
    return torch.cat([to_heads.transpose(1, 2).flatten(1), to_mlp], 1)


class _BlockForks:
    """Measures forks of the clean run that differ from it in one block."""

    def __init__(self, contrast: Contrast, block: BlockParts) -> None:
        self.contrast, self.runs, self.block = contrast, contrast.runs, block
        clean = contrast.clean
        self.x, self.z = clean[block.number].float(), block.of(clean, "attn.hook_z")
        self.inputs = block.head_inputs(clean)
        # No attention follows the last block's, so from there only the scored rows count.
        self.is_last = block.number == contrast.graph.depth - 1
        self.projected = self._needed(block.projected(self.z))
        # Computed as the forks are, so that it shares their rounding.
        self.unpatched = self._measure(block.output(self._needed(self.x), self.projected))

    def into_heads(self, changes: Tensor) -> Tensor:
        """The effects [lines, sources, 3 * heads], given the sources' changes."""
        n_targets, x = len(HEAD_INPUTS) * self.block.n_heads, self._needed(self.x)
        size, found = self._copies_per_pass, []
        for some in changes.split(
            max(1, min(size // n_targets, self.runs.copies_per_pass // 3)), 1
        ):
            for shifts in self._shifts(self.block.project(self.x + some)):
                for part in shifts.split(size + n_targets, 1):
                    found.append(self._measure(self.block.output(x, self.projected + part)))
        return torch.unflatten(torch.cat(found, 1) - self.unpatched, 1, (-1, n_targets))

    def into_mlp(self, changes: Tensor) -> Tensor:
        """The effects [lines, sources], given the sources' changes."""
        read = self._needed(self.block.mlp_input(self.contrast.clean))
        middle = self._needed(self.x) + self.block.out_norm(self.projected)
        parts = self._needed(changes).split(self._copies_per_pass, 1)
        found = [self._measure(middle + self.block.mlp(read + part)) for part in parts]
        return torch.cat(found, 1) - self.unpatched

    def _shifts(self, patched: list[Tensor]) -> Iterator[Tensor]:
        """What the output projection gains, [lines, sources * 3 * heads, rows, d_model], in parts.

        `patched` are the q, k and v of all heads, with a copy for each source.
        """
        block = self.block
        if not block.heads_are_apart:
            yield from map(self._shifts_one_by_one, block.ungrouped(patched).split(1, 1))
            return
        # Three copies for each source: with its q, with its k, and with its v.
        spread = [
            torch.stack([new if kind == own else old.expand_as(new) for kind in range(3)], 2)
            for own, (old, new) in enumerate(zip(self.inputs, patched, strict=True))
        ]
        z = self.runs.attend(block.number, self.x, *(each.flatten(1, 2) for each in spread))
        yield block.head_shifts(self._needed(self.z), self._needed(z))

    def _shifts_one_by_one(self, patched: Tensor) -> Tensor:
        """The same for one source, with an attention for each target."""
        block, clean = self.block, self.block.ungrouped(self.inputs)
        alone = torch.eye(clean.shape[-2], dtype=torch.bool, device=clean.device)[:, None, :, None]
        z = block.attend_apart(self.runs, self.x, torch.where(alone, patched, clean))
        return block.projected(self._needed(z)) - self.projected

    @property
    def _copies_per_pass(self) -> int:
        saving = self.runs.n_rows // self.runs.scored_rows.shape[1] if self.is_last else 1
        return self.runs.copies_per_pass * saving

    def _needed(self, x: Tensor) -> Tensor:
        return self.runs.scored(x) if self.is_last else x

    def _measure(self, output: Tensor) -> Tensor:
        scored = output if self.is_last else self.runs.finish(self.block.number + 1, output)
        return self.contrast.measure(scored)
