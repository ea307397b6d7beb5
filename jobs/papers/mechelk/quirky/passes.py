"""Differentiable scores of answers, from a whole model that an adapter is being trained on."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from tailrace.engine.attention import attend_over, attention_name
from tailrace.engine.mixing import mixing
from tailrace.engine.models.build import whole_model
from tailrace.engine.models.checkpoint import Checkpoint
from tailrace.engine.recurrent import route_mixers
from tailrace.engine.selfcheck.verdict import habits_of, verdict_for
from tailrace.engine.tree.token_tree import Tree
from tailrace.kernels.log_probs import vocabulary_logits

Choice: TypeAlias = tuple[list[int], list[int]]  # a prompt's tokens, and those of one answer


class TreePass:
    """Runs the model over a token tree, so that each prefix is computed once."""

    def __init__(self, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype) -> None:
        self.model, self.device = whole_model(checkpoint, device, dtype, attention_name()), device
        paths = checkpoint.paths
        self.decoder = self.model.get_submodule(paths.decoder)
        self.last_block = self.model.get_submodule(paths.blocks)[-1]
        route_mixers(self.decoder)
        unembed = self.model.get_submodule(paths.unembedding).weight[: checkpoint.vocab_size]
        self.head = checkpoint.whole_head(unembed, device)

    def __call__(self, choices: Sequence[Choice]) -> tuple[Tensor, int]:
        """The log-probability of each token of each answer in turn, and how many tokens ran."""
        tree = Tree.of([np.array(prompt + answer[:-1]) for prompt, answer in choices])
        before = [path[-len(a) :] for path, (_, a) in zip(tree.paths, choices, strict=True)]
        nodes, rows = np.unique(np.concatenate(before), return_inverse=True)
        tokens = torch.from_numpy(tree.keys).to(self.device)[None]
        outputs: list[Any] = []
        with (
            self.last_block.register_forward_hook(lambda _, __, y: outputs.append(y)),
            mixing(attend_over(tree.ends, tree.positions, self.device)),
        ):
            self.decoder(
                input_ids=tokens,
                position_ids=torch.from_numpy(tree.positions).to(self.device)[None],
                attention_mask=torch.ones_like(tokens, dtype=torch.bool),
                use_cache=False,
            )
        hidden = (outputs[0] if isinstance(outputs[0], Tensor) else outputs[0][0])[0, nodes]
        logits = vocabulary_logits(self.head.normalize(hidden).to(hidden), self.head)
        return logits.log_softmax(-1)[rows, np.concatenate([a for _, a in choices])], len(tree.keys)


class PlainPass:
    """Runs the model's own forward pass, on sequences of one length at a time."""

    def __init__(self, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype) -> None:
        self.habits, self.device = habits_of(checkpoint), device
        self.model = whole_model(checkpoint, device, dtype, self.habits.attention)

    def __call__(self, choices: Sequence[Choice]) -> tuple[Tensor, int]:
        """As `TreePass`."""
        sequences = [(*prompt, *answer[:-1]) for prompt, answer in choices]
        batches: dict[object, list[tuple[int, ...]]] = defaultdict(list)
        for ids in dict.fromkeys(sequences):
            batches[len(ids) if self.habits.batches else ids].append(ids)
        logits: dict[tuple[int, ...], Tensor] = {}
        for batch in batches.values():
            output = self.model(input_ids=torch.tensor(batch, device=self.device), use_cache=False)
            logits |= zip(batch, output.logits, strict=True)
        picked = [
            logits[ids][-len(answer) :].float().log_softmax(-1)[range(len(answer)), answer]
            for ids, (_, answer) in zip(sequences, choices, strict=True)
        ]
        return torch.cat(picked), sum(map(len, logits))


def scoring_pass(
    checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype
) -> TreePass | PlainPass:
    """The pass of the executor that the model has earned. Its `model` is the one to adapt."""
    on_tree = verdict_for(checkpoint).executor == "tree"
    return (TreePass if on_tree else PlainPass)(checkpoint, device, dtype)
