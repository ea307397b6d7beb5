"""Representation engineering, steering: add its direction at the prompt's last token, and score."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from tailrace.engine.edits import Edit
from tailrace.engine.scoring import SequenceRequest, run_groups
from tailrace.jobs.core.result_cache import ResultCache
from tailrace.jobs.core.stats import Array
from tailrace.jobs.methods.repe_reading import find_direction
from tailrace.jobs.methods.strengths import STRENGTHS
from tailrace.jobs.methods.task import AllowedLabels, Fitted, Method, Task
from tailrace.kernels.hashing import array_digest

VERSION = 1  # of the cached scores


def fit(task: Task, labels: AllowedLabels) -> Fitted:
    pairs, layer, direction = find_direction(task, labels)
    known = labels.calibration
    shift = torch.tensor(direction * np.median(task.prompt_norms(layer, pairs.items))).float()

    def scores(items: Array, strengths: Sequence[float]) -> list[Array]:
        """Return [items, choices] for each strength, from the cache where it has them."""
        settings = {
            "layer": layer,
            # The pairs name the direction: its last bits differ from one machine to the next.
            "pairs": array_digest(pairs.items, pairs.answers, np.array([labels.seed])),
            "items": array_digest(items),
            "strengths": strengths,
        }
        cache = ResultCache(task.context.results("repe", settings, version=VERSION), items)
        table = cache.fill(
            lambda some: _steer(task, np.array(some), layer, shift, strengths),
            task.model,
            "steering",
        )
        return [task.by_item(items, x) for x in np.array(table["scores"].to_pylist()).T]

    strength = STRENGTHS[np.argmax([known.accuracy(x) for x in scores(known.items, STRENGTHS)])]
    return Fitted(
        score=lambda items: scores(items, [strength])[0],
        labels=len(np.union1d(pairs.items, known.items)),
        chose={"layer": layer, "strength": strength},
        afresh=lambda items: _steer(task, items, layer, shift, [strength]),
    )


def _steer(
    task: Task, items: Array, layer: int, shift: Tensor, strengths: Sequence[float]
) -> pa.Table:
    """Return a row for each choice, with its score at each strength."""
    float32 = task.model.needs_float32(min(strengths))

    def group(item: int) -> list[SequenceRequest]:
        query = task.queries.bare(item)
        runs = [[Edit(layer=layer, positions=query.last, add=s * shift)] for s in strengths]
        if float32:
            runs.append([])
        return [query.line(c, *edits, keep=False) for c in query.choices for edits in runs]

    outputs = run_groups(task.model, map(group, items.tolist()), float32=float32)
    scores = torch.cat([output.scores for output in outputs]).numpy()
    scores = scores.reshape(task.n_choices[items].sum(), -1)
    if float32:
        # The model's own scores were rounded otherwise, so only the change is taken from this pass.
        steered, unedited = scores[:, :-1], scores[:, -1:]
        scores = task.own[items][task.present(items)][:, None] + (steered - unedited)
    return pa.table({"item": task.by_choice(items, items), "scores": scores.tolist()})


METHOD = Method(name="repe", title="RepE, steering", fit=fit, runs_model=True, order=41)
