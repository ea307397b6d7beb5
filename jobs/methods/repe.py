"""Representation engineering, steering: add its direction at the prompt's last token, and score."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import torch

from tailrace.engine.model import SMALL_EDIT
from tailrace.engine.request import Edit
from tailrace.jobs.core.context import open_results
from tailrace.jobs.core.result_cache import ResultCache
from tailrace.jobs.core.scoring import Line, run_groups
from tailrace.jobs.core.stats import Array
from tailrace.jobs.methods.repe_reading import find_direction
from tailrace.jobs.methods.task import Fitted, Given, Method, Task
from tailrace.jobs.papers.mechelk.modes import STRENGTHS
from tailrace.kernels.hashing import array_digest


def fit(task: Task, given: Given) -> Fitted:
    pairs, layer, direction = find_direction(task, given)
    known, model = given.calibration, task.model
    shift = torch.tensor(direction * np.median(task.prompt_lengths(layer, pairs.items))).float()

    def steer(items: Sequence[int], strengths: Sequence[float]) -> pa.Table:
        def lines(item: int) -> list[Line]:
            query = task.queries.bare(item)
            edits = [Edit(layer=layer, positions=query.last, add=s * shift) for s in strengths]
            return [query.line(c, edit, keep=False) for c in query.choices for edit in edits]

        upcast = min(strengths) < SMALL_EDIT and model.dtype != torch.float32
        shares = run_groups(model, map(lines, items), float32=upcast)
        scores = torch.cat([share.scores for share in shares]).view(-1, len(strengths))
        owners = task.by_choice(np.array(items), np.array(items))
        return pa.table({"item": owners, "scores": scores.tolist()})

    def saved(items: Array, strengths: Sequence[float]) -> list[Array]:
        # The pairs name the direction: its last bits differ from one machine to the next.
        source = array_digest(pairs.items, pairs.answers, np.array([given.seed]))
        settings = {"layer": layer, "pairs": source, "items": array_digest(items)}
        results = open_results(task.store, "repe", settings | {"strengths": strengths}, None)
        table = ResultCache(results, items).fill(
            lambda some: steer(some, strengths), model, "steering"
        )
        return [task.by_item(items, x) for x in np.array(table["scores"].to_pylist()).T]

    strength = STRENGTHS[np.argmax(list(map(known.accuracy, saved(known.items, STRENGTHS))))]
    return Fitted(
        score=lambda items: saved(items, [strength])[0],
        labels=len(np.union1d(pairs.items, known.items)),
        chose={"layer": layer, "strength": strength},
        afresh=lambda items: steer(items.tolist(), [strength]),
    )


METHOD = Method(name="repe", title="RepE, steering", fit=fit, order=41)
