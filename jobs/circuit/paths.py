"""`path_patch`: how much of each head's and each MLP's effect goes straight to some receivers."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from tailrace.engine.edges.graph import HEAD_INPUTS, EdgeGraph
from tailrace.engine.edges.graph_model import GraphModel
from tailrace.engine.edges.paths import path_effects, sending_blocks
from tailrace.jobs.circuit.nodes import node_result
from tailrace.jobs.circuit.settings import PathSettings
from tailrace.jobs.circuit.tasks import EdgeJob
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.result import Result
from tailrace.jobs.core.settings import public
from tailrace.jobs.core.stats import Array
from tailrace.jobs.patching.lines import sum_over_lines
from tailrace.jobs.patching.metrics import PatchMetric
from tailrace.jobs.patching.pairs import PromptPair


@public(PathSettings)
def path_patch(settings: PathSettings) -> Result:
    """Patch the paths from each head and MLP to the receivers (Wang et al. 2022).

    The sender takes its value from the corrupted run, while all other heads keep their clean ones
    and the MLPs follow. What the receivers then read is put into the clean run, and the effect is
    the change in its metric.
    """
    with EdgeJob.opened(settings) as job:
        graph, receivers = job.graph, _receivers(job.graph, settings.receivers)
        names = [graph.targets[target] for target in receivers]
        if not (blocks := sending_blocks(graph, receivers)):
            raise InputError(f"no head or MLP comes before {names[-1]}. Name a later receiver.")
        inputs = job.inputs | {"receivers": names}
        units = job.in_groups(partial(_effects, job.metric, receivers))
        effects, path = job.fill("paths", inputs, units)
    effects[[np.array_equal(pair.prompt, pair.donor) for pair in job.pairs.pairs]] = 0
    return node_result(
        graph.sources[1 : graph.first_source(blocks.stop)],
        effects,
        job.pairs,
        inputs,
        title=f"Path patching to {', '.join(names)}",
        unit=f"Effect on {job.metric.unit}",
        notes=[f"Effects are changes in the clean run's {job.metric.unit}."],
        path=path,
    )


def _effects(
    metric: PatchMetric, receivers: list[int], model: GraphModel, pairs: Sequence[PromptPair]
) -> Array:
    compute = partial(path_effects, receivers=receivers)
    # To the logits only the scored rows are run, so more lines are needed to fill a pass.
    to_logits = model.graph.targets[receivers[0]] == "logits"
    return sum_over_lines(model, pairs, metric, compute, copies=1 if to_logits else 4)


def _receivers(graph: EdgeGraph, given: Sequence[str] | str) -> list[int]:
    """Return the targets that these names stand for, ascending."""
    index, found = {name: target for target, name in enumerate(graph.targets)}, set()
    typed = [given] if isinstance(given, str) else given
    for name in [part.strip() for names in typed for part in names.split(",")] or [""]:
        own = [name] if name in index else [f"{name}<{kind}>" for kind in HEAD_INPUTS]
        if own[0] not in index:
            raise InputError(
                f"there is no receiver {name!r}. This model's run from {graph.targets[0]} to "
                f"{graph.targets[-3]}, from m0 to {graph.targets[-2]}, and logits."
            )
        found |= {index[each] for each in own}
    if index["logits"] in found and len(found) > 1:
        raise InputError(
            "the logits are a receiver only alone: they would hide the others' effect."
        )
    return sorted(found)
