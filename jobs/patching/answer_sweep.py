"""Patching a prompt's last token from the last token of prompt + answer, at each layer."""

from collections.abc import Iterator, Sequence
from typing import TypeAlias

from torch import Tensor

from tailrace.engine.model import Model
from tailrace.engine.request import Edit
from tailrace.jobs.core.scoring import Line, Share, run_groups
from tailrace.jobs.patching.queries import Query

Task: TypeAlias = tuple[Query, Sequence[int]]  # a query, and the choices to hand the algorithm


def sweep(
    model: Model, tasks: Sequence[Task], layers: Sequence[int], tapped: Sequence[int] = ()
) -> Iterator[tuple[Tensor, Tensor, Share]]:
    """Each task's unedited scores, its effects [its choices, layers] (Eq. 5), and residuals.

    With `tapped` layers, every choice is scored, and read from the prompt's last token on.
    """

    def lines(task: Task) -> list[Line]:
        query, targets = task
        keep, forks = bool(tapped), []
        for choice in targets:
            for layer in layers:
                if layer in query.ends:
                    edit = Edit(
                        layer=layer, positions=query.last, replace=query.ends[layer][choice]
                    )
                else:
                    donor = len(query.sequences[choice]) - 1
                    edit = Edit(layer=layer, positions=query.last, donor=donor)
                forks.append(query.line(choice, edit, keep=keep))
        if not tapped:
            return forks + [query.line(choice, keep=False) for choice in targets]
        ends = any(layer not in query.ends for layer in tapped)
        spans = [range(query.last, query.span(choice).stop + ends) for choice in query.choices]
        return forks + [query.line(choice, taps=span) for choice, span in enumerate(spans)]

    shares = run_groups(model, map(lines, tasks), layers=tapped)
    for (_, targets), share in zip(tasks, shares, strict=True):
        n_forks = len(targets) * len(layers)
        patched, plain = share.scores[:n_forks].view(len(targets), -1), share.scores[n_forks:]
        yield plain, patched - (plain[list(targets)] if tapped else plain)[:, None], share
