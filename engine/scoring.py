"""Scoring choices, and reading activations or gradients beside them.

A job lists groups of sequences. They are packed into a stream of requests, and each group gets its
own part of the outputs.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from tailrace.engine.edits import Edit
from tailrace.engine.errors import ModelError
from tailrace.engine.parallel.placement import Placement
from tailrace.engine.request import Ints, Output, Request
from tailrace.engine.sites import Site

# Enough rows to fill a device, and few enough that a round gives every replica some requests.
_ROWS_PER_REQUEST = {"cpu": 2048, "cuda": 16384}


class RunsRequests(Protocol):
    """What is needed of a `Model`, whose own `score` is built on this module."""

    @property
    def placement(self) -> Placement: ...

    def run(self, requests: Iterable[Request]) -> Iterator[Output]: ...


class SequenceRequest(NamedTuple):
    """One sequence, and what is wanted of it."""

    ids: Ints
    start: int | None = None  # the log-probabilities of its tokens are summed from here on
    edits: Sequence[Edit] = ()
    taps: Sequence[int] = ()  # the positions whose activations are read
    keep: int = 0  # how many of its first tokens a later pass will share

    @property
    def own_rows(self) -> int:
        """About how many rows it adds to a tree that has its prompt."""
        edited = [first for edit in self.edits for first in edit.resolve(len(self.ids))[:1]]
        return len(self.ids) - min([self.start or len(self.ids), *edited, *self.taps[:1]])


@dataclass(frozen=True)
class GroupOutput:
    """One group's part of an output, in the order of its sequences."""

    scores: Tensor  # float64 [scored sequences]
    activations: dict[Site, Tensor]  # each [taps, *its shape]
    gradients: dict[Site, Tensor]  # the same, and NaN below a sequence's edit
    logits: Tensor | None  # [taps, vocab_size]

    def gradient(self, site: Site, taps: int | slice = slice(None)) -> Tensor:
        """The gradients at these taps, which must be finite."""
        gradients = self.gradients[site][taps]
        if not np.isfinite(gradients.numpy()).all():
            raise ModelError("The model's gradients are not finite. Try --dtype float32.")
        return gradients


def choice_sequences(
    prompt: Ints | Sequence[int],
    answers: Iterable[Ints | Sequence[int]],
    edits: Sequence[Edit] = (),
    taps: Sequence[int] = (),
    item: int | None = None,
) -> list[SequenceRequest]:
    """The prompt and each answer, to be scored. The edits' positions are those of the prompt.

    `item` is the prompt's number, for edits whose positions differ by item.
    """
    tied = [edit.on_prompt(len(prompt), item) for edit in edits]
    return [
        SequenceRequest(np.concatenate([prompt, answer]), len(prompt), tied, taps)
        for answer in answers
    ]


def score_choices(
    model: RunsRequests,
    questions: Iterable[tuple[Ints | Sequence[int], Iterable[Ints | Sequence[int]]]],
    *,
    edits: Sequence[Edit] = (),
    float32: bool = False,
) -> Iterator[Tensor]:
    """For each prompt and its answers, as token ids: the summed log-probabilities, in float64."""
    groups = (
        choice_sequences(prompt, answers, edits, item=item)
        for item, (prompt, answers) in enumerate(questions)
    )
    return (output.scores for output in run_groups(model, groups, float32=float32))


def run_groups(
    model: RunsRequests,
    groups: Iterable[Sequence[SequenceRequest]],
    *,
    layers: Sequence[Site] = (),
    logits: bool = False,
    gradients: bool = False,
    float32: bool = False,
) -> Iterator[GroupOutput]:
    """An output for each group. A group is never split, so its sequences are rounded alike.

    `layers` are the sites that are read at the taps, and `logits` adds the logits there.
    """
    sent: deque[list[Sequence[SequenceRequest]]] = deque()

    def requests() -> Iterator[Request]:
        for pack in _packs(groups, _ROWS_PER_REQUEST[model.placement.device_type()]):
            sent.append(pack)
            members = list(enumerate(one for group in pack for one in group))
            yield Request(
                sequences=[one.ids for _, one in members],
                sites=layers,
                taps=[(i, position) for i, one in members for position in one.taps],
                scored=[(i, one.start) for i, one in members if one.start is not None],
                edits={i: one.edits for i, one in members if one.edits},
                keep=[one.keep for _, one in members],
                logits=logits,
                gradients=gradients,
                float32=float32,
            )

    for output in model.run(requests()):
        yield from _by_group(output, sent.popleft())


def _packs(
    groups: Iterable[Sequence[SequenceRequest]], most_rows: int
) -> Iterator[list[Sequence[SequenceRequest]]]:
    pack: list[Sequence[SequenceRequest]] = []
    rows = 0
    for group in groups:
        if pack:  # counted only now, so that a lone query pays nothing for it
            rows += sum(len(one.ids) for one in pack[-1][:1]) + sum(x.own_rows for x in pack[-1])
        if rows >= most_rows:
            yield pack
            pack, rows = [], 0
        pack.append(group)
    if pack:
        yield pack


def _by_group(output: Output, pack: list[Sequence[SequenceRequest]]) -> Iterator[GroupOutput]:
    scores = (torch.empty(0) if output.scores is None else output.scores).double()
    if len(pack) == 1:
        yield GroupOutput(scores, output.activations, output.gradients, output.logits)
        return
    scored = tapped = slice(0, 0)
    for group in pack:
        scored = slice(scored.stop, scored.stop + sum(one.start is not None for one in group))
        tapped = slice(tapped.stop, tapped.stop + sum(len(one.taps) for one in group))
        yield GroupOutput(
            scores[scored],
            {site: x[tapped] for site, x in output.activations.items()},
            {site: x[tapped] for site, x in output.gradients.items()},
            None if output.logits is None else output.logits[tapped],
        )
