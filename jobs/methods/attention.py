"""The attention probe on every token of the prompt, for an answer that is buried in a long one.

The prompt's tokens are the same for all of an item's choices. So the probe says which choice is
right, and every item must offer the same two.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
import pyarrow as pa

from tailrace.jobs.capture.job import prepare
from tailrace.jobs.capture.settings import CaptureSettings
from tailrace.jobs.core.spans import Spans
from tailrace.jobs.core.stats import Array
from tailrace.jobs.methods.probe import C
from tailrace.jobs.methods.task import FOLDS, AllowedLabels, Fitted, Method, Task, shared_choices
from tailrace.jobs.probe.attention import WINDOW
from tailrace.jobs.probe.fit import ProbeFitter
from tailrace.jobs.probe.methods import PROBE_METHODS, FitProblem, span_outputs
from tailrace.jobs.probe.passes import EVERYTHING
from tailrace.jobs.probe.solver import Target
from tailrace.jobs.probe.vectors import Vectors

MOST_LAYERS = 3  # since every token is stored, and a fit makes many passes over them


def fit(task: Task, labels: AllowedLabels) -> Fitted:
    known, first = labels.training, max(0, len(task.layers) - MOST_LAYERS + 1) // 2
    layers = task.layers[first : first + MOST_LAYERS]
    folds, prompts = known.folds, task.once("attention", partial(_every_token, task, layers))

    def tokens(items: Array) -> Vectors:
        return Vectors(prompts.store, prompts.spans[items], "none").without_first_tokens()

    def train(layer: int, held_out: Sequence[int]) -> dict[int, Array]:
        fitter = ProbeFitter(
            vectors=tokens(known.items),
            folds=folds,
            held_out=held_out,
            components=None,
            C=C,
            device=task.device,
        )
        problem = FitProblem(fitter=fitter, site=layer, blocks=fitter.read(layer), window=WINDOW)
        return PROBE_METHODS["attention"](problem, [Target(known.answers, n_classes=2)])[0]

    def scores(layer: int, weights: Array, items: Array) -> Array:
        blocks = tokens(items).blocks(layer)
        logits = np.vstack(
            [span_outputs(x @ weights[:-1] + weights[-1], span, WINDOW) for span, x in blocks]
        )
        return np.hstack([np.zeros_like(logits), logits])

    def n_right(layer: int) -> float:
        by_fold = ((known[folds == fold], w) for fold, w in train(layer, range(FOLDS)).items())
        return sum(len(x) * x.accuracy(scores(layer, w, x.items)) for x, w in by_fold)

    layer = max(layers, key=n_right) if len(layers) > 1 else layers[0]
    weights = train(layer, [EVERYTHING])[EVERYTHING]
    return Fitted(score=partial(scores, layer, weights), labels=len(known), chose={"layer": layer})


def _every_token(task: Task, layers: Sequence[int]) -> Vectors:
    """Capture the prompts' own token ids again, into a store beside the task's."""
    data, path = pa.table({"input_ids": task.store.tokens["prompt"]}), f"{task.store.path}-tokens"
    settings = CaptureSettings(task.model, data, path, layers=layers, tokens="all", format="text")
    store = prepare(settings).run()
    return Vectors(store, Spans.of(store), "none")


METHOD = Method(
    name="attention",
    title="Attention probe",
    fit=fit,
    runs_model=True,
    order=24,
    by_default=False,
    applies=lambda items: shared_choices(items) and len(items["choices"][0]) == 2,
    needs="items that all offer the same two choices",
)
