"""From pairs of prompts to the lines that the engine runs, and back to a number for each pair."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from tailrace.engine.edges.contrast import Contrast
from tailrace.engine.edges.graph_model import GraphModel
from tailrace.engine.edges.runs import ContrastLine
from tailrace.jobs.core.stats import Array, require_finite
from tailrace.jobs.patching.metrics import LogitDifferences, PatchMetric, kl_divergence
from tailrace.jobs.patching.pairs import PromptPair
from tailrace.kernels.log_probs import log_probs, vocabulary_logits
from tailrace.kernels.tree_attention import to_device

_RUNS_UNEMBEDDED_AT_ONCE = 256


def sum_over_lines(
    model: GraphModel,
    pairs: Sequence[PromptPair],
    metric: PatchMetric,
    compute: Callable[[Contrast], Tensor],
    *,
    copies: int = 1,
) -> Array:
    """Return float64 [pairs, n] from `compute`, which gives [lines, n] of some lines' measure.

    Answers of several tokens each continue the prompt in a line of their own. The metric is a sum
    with a term for each answer, so a pair's effects are the sum of its lines'. A pass is to hold
    `copies` of each line.
    """
    with model.computing():
        by_pair = _lines(model, pairs, metric)
        lines = [line for own in by_pair for line in own]
        owners = np.arange(len(pairs)).repeat([len(own) for own in by_pair])
        found: dict[int, Array] = {}
        for indices, contrast in model.contrasts(lines, copies):
            found |= zip(indices, compute(contrast).cpu().double().numpy(), strict=True)
    sums = np.zeros((len(pairs), len(found[0])))
    for index, values in found.items():
        sums[owners[index]] += values
    return require_finite(sums, "an effect")


def _lines(
    model: GraphModel, pairs: Sequence[PromptPair], metric: PatchMetric
) -> list[list[ContrastLine]]:
    if metric.name == "kl":
        return [[ContrastLine(p.prompt, p.donor, 1, partial(_divergence, model))] for p in pairs]
    if not all(metric.needs_two_logits(pair.answers) for pair in pairs):
        return [_answer_lines(model, pair, metric) for pair in pairs]
    differences = LogitDifferences(model.checkpoint, pairs, model.device)

    def difference(pair: PromptPair, last: Tensor, _: object) -> Tensor:
        return differences(pair, last[:, 0])

    return [[ContrastLine(p.prompt, p.donor, 1, partial(difference, p))] for p in pairs]


def _answer_lines(model: GraphModel, pair: PromptPair, metric: PatchMetric) -> list[ContrastLine]:
    """Answers that differ only in their last token share a line."""
    sharing = defaultdict(list)
    for index, answer in enumerate(pair.answers):
        sharing[tuple(answer[:-1].tolist())].append(index)

    def measure(indices: list[int], last: Tensor, _: object) -> Tensor:
        copies, n_scored, _ = last.shape
        tokens = np.concatenate([np.tile(pair.answers[index], copies) for index in indices])
        rows = np.tile(np.arange(copies * n_scored), len(indices))
        rows_and_tokens = to_device(np.stack([rows, tokens]).astype(np.int64), last.device)
        scores = log_probs(last.flatten(0, 1), model.head, *rows_and_tokens).double()
        by_answer = zip(indices, scores.view(-1, copies, n_scored).sum(-1), strict=True)
        return torch.stack([metric.term(index, own) for index, own in by_answer]).sum(0)

    return [
        ContrastLine(
            np.array([*pair.prompt, *stem], np.int64),
            np.array([*pair.donor, *stem], np.int64),
            len(stem) + 1,
            partial(measure, indices),
        )
        for stem, indices in sharing.items()
    ]


def _divergence(model: GraphModel, last: Tensor, clean: Callable[[], Tensor]) -> Tensor:
    def logits(x: Tensor) -> Tensor:
        return vocabulary_logits(model.head.normalize(x[:, 0]), model.head)

    reference, parts = logits(clean()), last.split(_RUNS_UNEMBEDDED_AT_ONCE)
    return torch.cat([kl_divergence(reference, logits(part)) for part in parts])
