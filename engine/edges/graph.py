"""The nodes and edges of a model, by the names of EAP and MIB. No tensor work happens here."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from tailrace.engine.errors import ModelError
from tailrace.engine.models.checkpoint import Checkpoint
from tailrace.engine.request import Ints
from tailrace.engine.sites import HEAD_HOOKS, Hook

HEAD_INPUTS = "qkv"
NODE_HOOKS = (*HEAD_HOOKS, "hook_attn_out", "hook_mlp_out")


@dataclass(frozen=True)
class EdgeGraph:
    """A source writes to the residual stream, a target reads it, and an edge joins the two.

    The sources are the input, and then each block's heads and MLP. The targets are each block's
    queries, keys, values and MLP, and then the logits. Edges go by target, and then by source.
    """

    heads: tuple[int, ...]  # of each block
    parallel: tuple[bool, ...]  # whether its MLP reads the block's input, and so not its heads

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> Self:
        """The graph of a model. One whose blocks are not a sum of heads and an MLP is refused."""
        heads, parallel = [], []
        for number in range(checkpoint.depth):
            block = checkpoint.sites.block(number)
            lacking = [name for name in NODE_HOOKS if str(Hook(number, name)) not in block.places]
            if lacking or not block.additive:
                why = f"has no {lacking[0]}" if lacking else "is more than a sum of those"
                raise not_a_graph(checkpoint, number, why)
            heads.append(checkpoint.sites.shape(str(Hook(number, "attn.hook_z")))[0])
            parallel.append(str(Hook(number, "hook_resid_mid")) not in block.places)
        return cls(tuple(heads), tuple(parallel))

    @property
    def depth(self) -> int:
        return len(self.heads)

    def first_source(self, block: int) -> int:
        """The index of a block's first head, which is also how many sources come before it."""
        return 1 + sum(self.heads[:block]) + block

    def first_target(self, block: int) -> int:
        """The index of a block's first query. After the last block, that of the logits."""
        return len(HEAD_INPUTS) * sum(self.heads[:block]) + block

    def mlp_target(self, block: int) -> int:
        return self.first_target(block + 1) - 1

    @cached_property
    def sources(self) -> list[str]:
        names = ["input"]
        for block, count in enumerate(self.heads):
            names += [*(f"a{block}.h{head}" for head in range(count)), f"m{block}"]
        return names

    @cached_property
    def targets(self) -> list[str]:
        names = []
        for block, count in enumerate(self.heads):
            names += [f"a{block}.h{head}<{x}>" for x in HEAD_INPUTS for head in range(count)]
            names.append(f"m{block}")
        return [*names, "logits"]

    @cached_property
    def fan_in(self) -> Ints:
        """For each target, how many of the first sources it reads."""
        counts = []
        for block, count in enumerate(self.heads):
            before = self.first_source(block)
            counts += [before] * (len(HEAD_INPUTS) * count)
            counts.append(before if self.parallel[block] else before + count)
        return np.array([*counts, len(self.sources)])

    @cached_property
    def is_edge(self) -> np.ndarray:
        """A mask [targets, sources], whose true entries are the edges in their order."""
        mask: np.ndarray = np.arange(len(self.sources)) < self.fan_in[:, None]
        return mask

    @property
    def n_edges(self) -> int:
        return int(self.fan_in.sum())


def not_a_graph(checkpoint: Checkpoint, block: int, why: str) -> ModelError:
    """The refusal of a model for what one of its blocks does."""
    return ModelError(
        f"{checkpoint.name} has no graph of edges between heads and MLPs: block {block} {why}.\n"
        "`patch` works on whichever sites it has."
    )
