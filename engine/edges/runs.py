"""Running many altered copies of some prompts from any layer on, on either executor.

A clean prompt and its corrupted one agree up to some token, and so does every patched run. Only
the rows from that token on are handled, as [lines, copies, rows, ...]. The tree computes the rows
before it once, and the plain executor once for each copy.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from tailrace.engine.anatomy.places import Visit
from tailrace.engine.edges.graph import NODE_HOOKS
from tailrace.engine.plain.forward import OwnForward
from tailrace.engine.request import Ints
from tailrace.engine.sites import HEAD_HOOKS, Hook, Site
from tailrace.kernels.tree_attention import to_device

Record: TypeAlias = dict[Site, Tensor]  # of one run, each [lines, copies, rows, *shape]

# Enough rows to multiply at full speed. On a CPU, larger buffers would be fresh pages every time.
ROWS_PER_PASS = {"cpu": 1280, "cuda": 16384}


class ContrastLine(NamedTuple):
    """A clean and a corrupted sequence of one length, and how a run of either is measured."""

    clean: Ints
    corrupted: Ints
    n_scored: int  # the measure reads this many of the last tokens
    # From some runs' last layer [copies, n_scored, d_model] to float64 [copies]. Its second
    # argument gives the clean run's, if it is wanted.
    measure: Callable[[Tensor, Callable[[], Tensor]], Tensor]

    @property
    def start(self) -> int:
        """The first token that differs or is scored."""
        n_shared = int(np.cumprod(self.clean == self.corrupted).sum())
        return min(n_shared, len(self.clean) - self.n_scored)

    @property
    def n_rows(self) -> int:
        return len(self.clean) - self.start


class Stopped(Exception):
    """A pass has gone as far as it was wanted."""


def unchanged(_: Site, rows: Tensor) -> Tensor:
    return rows


def site_of(block: int, hook: str) -> str:
    return str(Hook(block, hook))


class Runs(ABC):
    """Some lines that score equally many tokens. The shorter ones are padded at their end."""

    def __init__(self, lines: Sequence[ContrastLine], depth: int, like: Tensor) -> None:
        self.lines, self.depth, self.device, self.dtype = lines, depth, like.device, like.dtype
        self.n_rows = max(line.n_rows for line in lines)
        self.scored_rows = np.array([range(x.n_rows - x.n_scored, x.n_rows) for x in lines])
        self._scored_rows = to_device(self.scored_rows, self.device)

    @property
    @abstractmethod
    def rows_per_copy(self) -> int:
        """How many rows one more copy of the lines adds to a pass."""

    @abstractmethod
    def embed(self, *, corrupted: bool) -> Tensor:
        """Layer 0 of the clean or the corrupted sequences, [lines, 1, rows, d_model]."""

    @abstractmethod
    def run(
        self, layer: int, x: Tensor, sites: Collection[Site] = (), visit: Visit = unchanged
    ) -> Tensor:
        """The last layer, from `x` at `layer`. `visit` may raise `Stopped` at any of `sites`."""

    @property
    def copies_per_pass(self) -> int:
        return max(1, ROWS_PER_PASS[self.device.type] // self.rows_per_copy)

    def scored(self, x: Tensor) -> Tensor:
        """The rows that the measure reads, of `x` [lines, copies, rows, ...]."""
        rows = self._scored_rows.view(len(x), 1, -1, *[1] * (x.ndim - 3))
        return x.take_along_dim(rows, 2)

    def finish(self, layer: int, x: Tensor) -> Tensor:
        """The scored rows of the last layer, from `x` at `layer`."""
        return self.scored(self.run(layer, x))

    def record(self, x: Tensor) -> Record:
        """Every layer and every node's activations, from `x` at layer 0.

        If `x` needs a gradient, each is a step of its history.
        """
        seen: Record = {}

        def keep(site: Site, rows: Tensor) -> Tensor:
            # Only a tensor that is handed back lies on the way to the measure.
            seen[site] = rows.view_as(rows) if x.requires_grad else rows.clone()
            return seen[site] if x.requires_grad else rows

        hooks = [site_of(block, name) for block in range(self.depth) for name in NODE_HOOKS]
        self.run(0, x, [*range(self.depth + 1), *hooks], keep)
        return seen

    def attend(self, block: int, x: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """The z that a block's own attention makes of these q, k and v. `x` is any input to it."""
        sites: list[Site] = [site_of(block, name) for name in HEAD_HOOKS]
        given, found = dict(zip(sites, (q, k, v), strict=False)), []

        def swap(site: Site, rows: Tensor) -> Tensor:
            if site in given:
                return given[site].to(rows.dtype)
            found.append(rows)
            raise Stopped

        with suppress(Stopped):
            self.run(block, x[:, :1].expand(-1, q.shape[1], -1, -1), sites, swap)
        return found[0]


class PlainRuns(Runs):
    """One line on the model's own forward pass, which begins at its first token and layer."""

    def __init__(self, forward: OwnForward, line: ContrastLine) -> None:
        like = torch.empty(0, device=forward.device, dtype=forward.dtype)
        super().__init__([line], forward.checkpoint.depth, like)
        self._forward, self._start = forward, line.start
        self._ids = to_device(np.array([line.clean, line.corrupted], np.int64), self.device)

    @property
    def rows_per_copy(self) -> int:
        return self._ids.shape[1]

    def embed(self, *, corrupted: bool) -> Tensor:
        found = []

        def keep(_: Site, rows: Tensor) -> Tensor:
            found.append(rows[None, None, self._start :].clone())
            return rows

        self._forward.read(self._ids[int(corrupted), None], [0], keep, self.dtype)
        return found[0]

    def run(
        self, layer: int, x: Tensor, sites: Collection[Site] = (), visit: Visit = unchanged
    ) -> Tensor:
        copies, start, found = x.shape[1], self._start, list[Tensor]()

        def visit_own_rows(site: Site, rows: Tensor) -> Tensor:
            whole = rows.unflatten(0, (1, copies, -1))
            new = own = whole[:, :, start:]
            if site == layer:
                new = x.to(rows.dtype)
            if site in sites:
                new = visit(site, new)
            if site == self.depth:
                found.append(new)
            return rows if new is own else torch.cat([whole[:, :, :start], new], 2).flatten(0, 2)

        ids = self._ids[:1].expand(copies, -1)
        self._forward.read(ids, {layer, *sites, self.depth}, visit_own_rows, self.dtype)
        return found[0]
