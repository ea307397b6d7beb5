"""`ioi`: the first steps of "Interpretability in the Wild" (Wang et al. 2022), on any model.

As in the paper, paths are patched from prompts with three other names. The heads are found by their
effects alone: all that is taken from the paper is how many of each kind to name.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tailrace.engine.model import Model
from tailrace.engine.scoring import score_choices
from tailrace.engine.settings import ModelSettings
from tailrace.jobs.circuit.paths import path_patch
from tailrace.jobs.core.models import closing_own, resolve_model
from tailrace.jobs.core.result import Result
from tailrace.jobs.core.settings import public
from tailrace.jobs.core.stats import Interval, mean_intervals
from tailrace.jobs.core.summary import columns
from tailrace.jobs.papers.ioi_settings import IoiSettings
from tailrace.jobs.patching.heat_map import HeatMap, draw_heat_maps
from tailrace.jobs.patching.pair_inputs import listed_pairs
from tailrace.jobs.patching.settings import PairSettings

_PAIRS = "ioi/abc"
_PAPER = (
    "On GPT-2 the paper has a logit difference of 3.56 and an accuracy of 99.3%, name movers 9.9, "
    "9.6 and 10.0, negative movers 10.7 and 11.10, and S-inhibition heads 7.3, 7.9, 8.6 and 8.10."
)


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class IoiFindings(Result):
    """`summary` has the heads of each role, and `details` every node's effect at both steps."""

    logit_difference: Interval
    accuracy: Interval

    def report(self) -> dict[str, Any]:
        task = [
            {"measure": name, **columns("value", own, main=True), "n": own.n}
            for name, own in [
                ("logit difference", self.logit_difference),
                ("accuracy", self.accuracy),
            ]
        ]
        return {"task": task, **super().report()}

    def _footer(self) -> list[str]:
        difference, accuracy = self.logit_difference.text(".2f"), self.accuracy.text()
        return [f"Logit difference {difference}, accuracy {accuracy}.", *super()._footer()]


@public(IoiSettings)
def ioi(settings: IoiSettings) -> IoiFindings:
    """Find the heads that identify the indirect object, as Wang et al. did in GPT-2.

    Name movers are the three heads whose direct path to the logits helps most, and negative movers
    the two whose path hurts most. S-inhibition heads are the four that help most by way of the
    name movers' queries.
    """
    model = resolve_model(settings.model, settings.part(ModelSettings))
    with closing_own(model, settings.model):
        differences, clusters = _logit_differences(model)
        options: dict[str, Any] = {"pairs": _PAIRS, "sample": settings.sample, "out": settings.out}
        direct = path_patch(model, **options)
        movers = _heads(direct, 3, "ascending")
        queries = [f"{name}<q>" for name in movers["node"].to_pylist()]
        indirect = path_patch(model, receivers=queries, **options)
    roles = {
        "name mover": movers,
        "negative mover": _heads(direct, 2, "descending"),
        "S-inhibition": _heads(indirect, 4, "ascending"),
    }
    steps = {"logits": direct.details, "name movers' queries": indirect.details}
    difference, accuracy = mean_intervals([differences, differences > 0], clusters=clusters)
    maps = [each.draw for each in (direct, indirect) if isinstance(each.draw, HeatMap)]
    return IoiFindings(
        _labelled("role", roles),
        _labelled("receivers", steps),
        {"to_logits": direct.settings, "to_queries": indirect.settings},
        title="Indirect object identification",
        notes=[
            "Effects are changes in the logit difference when a head's path is patched.",
            _PAPER,
        ],
        path=None if settings.out is None else str(settings.out),
        draw=partial(draw_heat_maps, maps),
        logit_difference=difference,
        accuracy=accuracy,
    )


def _logit_differences(model: Model) -> tuple[np.ndarray, np.ndarray]:
    """Return that of each clean prompt, and the prompts' clusters."""
    prompts, metric = listed_pairs(model, _PAIRS, PairSettings(), None, donor="zero")
    questions = ((pair.prompt, pair.answers) for pair in prompts.pairs)
    scores = score_choices(model, questions, float32=model.needs_float32())
    return np.array([float(metric.of_scores(own)) for own in scores]), prompts.clusters


def _heads(paths: Result, count: int, order: str) -> pa.Table:
    heads = paths.summary.filter(pc.is_valid(paths.summary["head"]))
    return heads.sort_by([("effect", order)]).slice(0, count)


def _labelled(column: str, tables: dict[str, pa.Table]) -> pa.Table:
    return pa.concat_tables(
        table.add_column(0, column, pa.repeat(label, len(table))) for label, table in tables.items()
    )
