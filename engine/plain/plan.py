"""From a request to the lines that a model's own forward pass runs. No tensor work happens here.

A line is one row of a batch. A sequence that begins another, with the same edits, is read from that
one's line: so a question and all its one-token answers cost one line.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from tailrace.engine.edits import SiteEdit
from tailrace.engine.models.checkpoint import Checkpoint
from tailrace.engine.plain.lengths import LengthGroups
from tailrace.engine.request import Ints, Request, Sink
from tailrace.engine.resolved import Tokens, resolve
from tailrace.engine.sites import Site
from tailrace.engine.tree.forks import MARK_SHIFT
from tailrace.engine.tree.token_tree import runs, sort_by_prefix


class PlacedEdit(NamedTuple):
    """An edit at one site of one line."""

    edit: SiteEdit
    rows: dict[int, int]  # for each position that it changes, the row of its values


class Line(NamedTuple):
    """The tokens of one row of a batch, and their edits in order."""

    ids: Ints
    edits: list[PlacedEdit]
    group: int  # lines of two groups may not share a batch
    whole: Ints  # the sequence that it was cut from, which may hold a donor


@dataclass(frozen=True, kw_only=True)
class LinePlan:
    """What to run, and where in the lines each part of the output lies."""

    lines: list[Line]  # by group, and in each the longest first
    dtype: torch.dtype
    sites: list[Site]
    taps: Tokens  # of lines, as `targets` are
    pools: Ints | None
    logits: bool
    targets: Tokens  # for each scored token: the place that predicts it,
    target_tokens: Ints  # its id,
    score_sizes: Ints  # and for each score, how many of them it sums
    gradients: bool
    sink: Sink | None


def plan_lines(
    checkpoint: Checkpoint, dtype: torch.dtype, groups: LengthGroups, request: Request
) -> LinePlan:
    """The plan of a request, on a model whose weights are in `dtype`. A bad one is refused."""
    resolved = resolve(request, checkpoint)
    sequences, sizes, sites = resolved.sequences, resolved.sizes, resolved.sites
    taps, scored = resolved.taps, resolved.scored
    lengths = np.zeros_like(sizes)  # of each sequence, the tokens that anything depends on
    np.maximum.at(lengths, taps.sequences, taps.positions + 1)
    np.maximum.at(lengths, scored.sequences, sizes[scored.sequences] - 1)
    wants_head, layer_of = request.logits or len(scored.sequences), checkpoint.sites.layer
    depth = checkpoint.depth if wants_head else max(map(layer_of, sites), default=0)

    candidates = {}
    for index in np.flatnonzero(lengths).tolist():
        whole = sequences[index]
        group = groups.group(len(whole))
        ids = whole if group else whole[: lengths[index]]
        reached = (x for x in resolved.edits.get(index, ()) if layer_of(x.site) <= depth)
        candidates[index] = Line(ids, place_edits(reached, len(whole), len(ids)), group, whole)
    # Each score has a gradient of its own, so then no sequence shares a line.
    hosts = {index: index for index in candidates} if request.gradients else _hosts(candidates)
    kept = sorted(set(hosts.values()), key=lambda i: (candidates[i].group, -len(candidates[i].ids)))
    numbers = np.full(len(sizes), -1)
    numbers[kept] = range(len(kept))
    numbers[list(hosts)] = numbers[list(hosts.values())]

    counts = sizes[scored.sequences] - scored.positions
    answers = (sequences[index][start:] for index, start in zip(*scored, strict=True))
    return LinePlan(
        lines=[candidates[index] for index in kept],
        dtype=torch.float32 if request.float32 else dtype,
        sites=sites,
        taps=Tokens(numbers[taps.sequences], taps.positions),
        pools=request.pools,
        logits=request.logits,
        targets=Tokens(
            numbers[scored.sequences].repeat(counts), runs(scored.positions - 1, counts)
        ),
        target_tokens=np.concatenate([sizes[:0], *answers]),
        score_sizes=counts,
        gradients=request.gradients,
        sink=request.sink,
    )


def place_edits(edits: Iterable[SiteEdit], whole: int, wanted: int) -> list[PlacedEdit]:
    """Where `edits` fall among the first `wanted` tokens of a sequence of `whole`."""
    return within([PlacedEdit(edit, edit.rows_by_position(whole)) for edit in edits], range(wanted))


def within(edits: Iterable[PlacedEdit], positions: range) -> list[PlacedEdit]:
    """The part of each edit that lies at `positions`, counted from the first of them."""
    parts = (
        PlacedEdit(edit, {at - positions.start: row for at, row in rows.items() if at in positions})
        for edit, rows in edits
    )
    return [part for part in parts if part.rows]


def cut_batches(lines: Sequence[Line], max_tokens: int, overhead: int) -> list[range]:
    """Runs of a plan's lines that are padded to one length, each of `max_tokens` at most.

    A batch also ends once its padding would cost more than another batch, which is about as dear as
    `overhead` tokens.
    """
    batches, start, padding = [], 0, 0
    for number, line in enumerate(lines[1:], 1):
        first = lines[start]
        padding += len(first.ids) - len(line.ids)
        is_full = (number - start + 1) * len(first.ids) > max_tokens
        if is_full or padding > overhead or line.group != first.group:
            batches.append(range(start, number))
            start, padding = number, 0
    return [*batches, range(start, len(lines))] if lines else []


def _hosts(lines: dict[int, Line]) -> dict[int, int]:
    """For each line, one that begins with its tokens and their edits, and begins no other."""
    marks: dict[Hashable, int] = {}
    by_group = defaultdict(list)
    for index, line in lines.items():
        by_group[line.group].append(index)
    hosts = {}
    for indices in by_group.values():
        keys = [_marked(lines[index], marks) for index in indices]
        order, shared = sort_by_prefix(keys)
        host = indices[order[-1]]
        for place, shared_with_next in zip(order[::-1], [0, *shared[:0:-1]], strict=True):
            if shared_with_next < len(keys[place]):
                host = indices[place]
            hosts[indices[place]] = host
    return hosts


def _marked(line: Line, marks: dict[Hashable, int]) -> Ints:
    """A line's token ids, each with a number for the edits on it. New ones are added to `marks`."""
    if not line.edits:
        return line.ids
    at_position = defaultdict(list)
    for (site, edit, _), rows in line.edits:
        donor = None if edit.donor is None else line.whole[: edit.donor + 1].tobytes()
        for position, row in rows.items():
            at_position[position].append((site, edit.uid, row, donor))
    keys = line.ids.copy()
    for position, here in at_position.items():
        keys[position] |= marks.setdefault(tuple(here), len(marks) + 1) << MARK_SHIFT
    return keys
