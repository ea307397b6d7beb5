"""The probe at the prompt's last token, which says which choice is right, as in Mallen et al.

It sees no choice, so every item must offer the same ones, such as No and Yes.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from tailrace.jobs.core.spans import Spans
from tailrace.jobs.core.stats import Array
from tailrace.jobs.methods.probe import COMPONENTS, C
from tailrace.jobs.methods.task import (
    FOLDS,
    AllowedLabels,
    Fitted,
    LabelledItems,
    Method,
    Task,
    shared_choices,
)
from tailrace.jobs.probe.fit import ProbeFitter
from tailrace.jobs.probe.methods import PROBE_METHODS, FitProblem, WeightsByFold, span_outputs
from tailrace.jobs.probe.passes import EVERYTHING
from tailrace.jobs.probe.settings import MethodName
from tailrace.jobs.probe.solver import Target
from tailrace.jobs.probe.vectors import Vectors


def fit(task: Task, labels: AllowedLabels, *, method: MethodName = "logistic") -> Fitted:
    prompts = Spans.of(task.store)

    def last_tokens(items: Array) -> Vectors:
        return Vectors(task.store, prompts[items], "last")

    return fit_to_prompts(task, labels.training, last_tokens, task.layers, method)


def fit_to_prompts(
    task: Task,
    known: LabelledItems,
    vectors_of: Callable[[Array], Vectors],
    layers: Sequence[int],
    method: MethodName,
    window: int | None = None,
) -> Fitted:
    """Predict the answer from vectors of the prompt, at the layer that does best on folds."""
    target = Target(known.answers, n_classes=int(task.n_choices[0]))

    def train(layer: int, held_out: Sequence[int]) -> WeightsByFold:
        fitter = ProbeFitter(
            vectors=vectors_of(known.items),
            folds=known.folds,
            held_out=held_out,
            components=COMPONENTS,
            C=C,
            device=task.device,
        )
        problem = FitProblem(fitter=fitter, site=layer, blocks=fitter.read(layer), window=window)
        return PROBE_METHODS[method](problem, [target])[0]

    def scores(layer: int, weights: Array, items: Array) -> Array:
        blocks = vectors_of(items).blocks(layer)
        logits = np.vstack(
            [span_outputs(x @ weights[:-1] + weights[-1], span, window) for span, x in blocks]
        )
        # Of two classes, the first has no logit of its own.
        return np.hstack([np.zeros_like(logits), logits]) if logits.shape[1] == 1 else logits

    def n_right(layer: int) -> float:
        by_fold = ((known[known.folds == n], w) for n, w in train(layer, range(FOLDS)).items())
        return sum(len(own) * own.accuracy(scores(layer, w, own.items)) for own, w in by_fold)

    layer = max(layers, key=n_right) if len(layers) > 1 else layers[0]
    weights = train(layer, [EVERYTHING])[EVERYTHING]
    return Fitted(score=partial(scores, layer, weights), labels=len(known), chose={"layer": layer})


METHOD = Method(
    name="prompt_probe",
    title="Probe on the prompt",
    fit=fit,
    order=23,
    applies=shared_choices,
    needs="items that all offer the same choices",
)
