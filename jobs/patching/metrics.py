"""What a patch is measured by. Every metric but KL is a sum with a term for each answer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from tailrace.engine.models.checkpoint import Checkpoint
from tailrace.engine.request import Ints
from tailrace.engine.settings import Device
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.patching.pairs import PromptPair
from tailrace.jobs.patching.settings import MetricName
from tailrace.kernels.log_probs import vocabulary_logits

_RUNS_WIDENED_AT_ONCE = 16
_UNITS = {
    "logit_diff": "logit difference",
    "logprob": "log-probability (nats)",
    "prob": "probability",
    "prob_diff": "probability difference",
    "kl": "KL divergence (nats)",
}


@dataclass(frozen=True)
class PatchMetric:
    """A metric, which turns the answers' summed log-probabilities into one number."""

    name: MetricName

    @classmethod
    def chosen(cls, name: MetricName | None, *, has_wrong: bool) -> Self:
        """Return the metric that was asked for, or the usual one for such data."""
        metric = cls(name or ("logit_diff" if has_wrong else "logprob"))
        if metric.n_answers == 2 and not has_wrong:
            raise InputError(
                f"{name} compares the answer with a wrong one, and there is none. Give pairs with "
                "a column `wrong`, or use logprob or prob."
            )
        return metric

    @property
    def unit(self) -> str:
        return _UNITS[self.name]

    @property
    def n_answers(self) -> int:
        return {"logit_diff": 2, "prob_diff": 2, "kl": 0}.get(self.name, 1)

    @property
    def is_probability(self) -> bool:
        return self.name in ("prob", "prob_diff")

    def needs_two_logits(self, answers: Sequence[Ints]) -> bool:
        """Whether it is the difference of two logits, so that the vocabulary need not be scored."""
        return self.name == "logit_diff" and all(len(answer) == 1 for answer in answers)

    def term(self, answer: int, scores: Tensor) -> Tensor:
        """Return what the answer of that index adds, from its summed log-probabilities."""
        return (scores.exp() if self.is_probability else scores) * (-1 if answer else 1)

    def of_scores(self, scores: Tensor) -> Tensor:
        """Combine summed log-probabilities [..., answers] into [...]."""
        return torch.stack([self.term(*each) for each in enumerate(scores.unbind(-1))]).sum(0)

    def slopes(self, scores: Tensor) -> Tensor:
        """Return its derivative by each of `scores` [answers]."""
        return torch.stack(
            [
                self.term(index, score if self.is_probability else torch.ones_like(score))
                for index, score in enumerate(scores)
            ]
        )


class LogitDifferences:
    """Unembeds only some pairs' answers. The whole vocabulary would cost GPT-2 five more blocks."""

    def __init__(
        self, checkpoint: Checkpoint, pairs: Sequence[PromptPair], device: Device = "cpu"
    ) -> None:
        self._tokens = np.unique([pair.answers for pair in pairs])
        self._head = checkpoint.head(self._tokens.tolist()).to(device)

    def __call__(self, pair: PromptPair, residuals: Tensor) -> Tensor:
        """Return the logit difference [runs], from the last layer [runs, d_model]."""
        logits = vocabulary_logits(self._head.normalize(residuals), self._head).double()
        right, wrong = self._tokens.searchsorted(np.concatenate(pair.answers)).tolist()
        return logits[:, right] - logits[:, wrong]


def kl_divergence(clean_logits: Tensor, logits: Tensor) -> Tensor:
    """Return each run's KL(clean ‖ run), from logits [1, vocabulary] and [runs, vocabulary]."""
    # In float64, since a small patch's divergence is a sum of terms that nearly cancel.
    clean = clean_logits.double().log_softmax(-1)
    runs = (part.double().log_softmax(-1) for part in logits.split(_RUNS_WIDENED_AT_ONCE))
    return torch.cat([(clean.exp() * (clean - run).nan_to_num()).sum(-1) for run in runs])
