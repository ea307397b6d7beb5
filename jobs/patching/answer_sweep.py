"""Patching a prompt's last token from the last token of prompt + answer, at each layer."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

from torch import Tensor

from tailrace.engine.edits import Edit
from tailrace.engine.model import Model
from tailrace.engine.scoring import SequenceRequest, run_groups
from tailrace.engine.sites import Site
from tailrace.jobs.patching.queries import Query

Task: TypeAlias = tuple[Query, Sequence[int]]  # a query, and the choices to hand the algorithm


class Swept(NamedTuple):
    """What one task's sweep gives."""

    scores: Tensor  # unedited: of the task's choices, or of every choice if layers are tapped
    effects: Tensor  # [the task's choices, layers], Eq. 5
    residuals: dict[Site, Tensor]  # at each tapped layer, every choice's `tapped_span` in turn


def sweep(
    model: Model, tasks: Sequence[Task], layers: Sequence[int], tapped: Sequence[int] = ()
) -> Iterator[Swept]:
    """Sweep each task over `layers`. With `tapped` layers, its prompt stays in the KV cache."""

    def sequences(task: Task) -> list[SequenceRequest]:
        query, targets = task
        forks = [
            query.line(choice, _patch(query, choice, layer), keep=bool(tapped))
            for choice in targets
            for layer in layers
        ]
        if not tapped:
            return forks + [query.line(choice, keep=False) for choice in targets]
        return forks + [query.line(c, taps=tapped_span(query, c, tapped)) for c in query.choices]

    outputs = run_groups(model, map(sequences, tasks), layers=tapped)
    for (_, targets), output in zip(tasks, outputs, strict=True):
        n_forks = len(targets) * len(layers)
        patched, plain = output.scores[:n_forks].view(len(targets), -1), output.scores[n_forks:]
        baselines = plain[list(targets)] if tapped else plain
        yield Swept(plain, patched - baselines[:, None], output.activations)


def tapped_span(query: Query, choice: int, layers: Sequence[int]) -> range:
    """The positions that predict a choice, and its last token unless the query has that already."""
    span = query.span(choice)
    return (
        span if all(layer in query.ends for layer in layers) else range(span.start, span.stop + 1)
    )


def _patch(query: Query, choice: int, layer: int) -> Edit:
    if layer in query.ends:
        return Edit(layer=layer, positions=query.last, replace=query.ends[layer][choice])
    return Edit(layer=layer, positions=query.last, donor=len(query.sequences[choice]) - 1)
