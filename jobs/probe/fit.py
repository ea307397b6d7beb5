"""A probe's fit on a store's site: reading its vectors, and sharing memory and cores."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from threading import Event

import torch
from scipy import sparse
from threadpoolctl import threadpool_limits

from tailrace.engine.settings import Device
from tailrace.engine.sites import Site
from tailrace.jobs.core.stats import Array
from tailrace.jobs.probe.passes import Blocks, check_stop
from tailrace.jobs.probe.pipeline import at_once, fit_logistic, is_wide
from tailrace.jobs.probe.solver import TOLERANCE, Target
from tailrace.jobs.probe.vectors import Block, Vectors

HELD_BYTES = 256 << 20  # a layer up to this size is read once; a larger one, at every pass


@dataclass(frozen=True, kw_only=True)
class ProbeFitter:
    """Fits a probe for each fold in `held_out`, on the vectors of the other folds."""

    vectors: Vectors
    folds: Array  # each span's fold
    held_out: Sequence[int]
    components: int | None  # None: no PCA, which is the same as keeping every component
    C: float
    tolerance: float = TOLERANCE
    device: Device | None = None
    threads: int = 1  # for folds side by side
    stop: Event | None = None  # Ctrl-C reaches only the main thread; this ends the others

    @property
    def wide(self) -> bool:
        """Whether the vectors are dense, and a fold trains on fewer than their dimensions."""
        n, width = len(self.vectors), self.vectors.width
        return not self.vectors.codes and is_wide(n, width, len(self.held_out))

    def most_at_once(self) -> int:
        """How many layers or folds can be fitted side by side in the memory that is free."""
        shape = len(self.vectors), self.vectors.width
        return at_once(*shape, len(self.held_out), bool(self.vectors.codes), self.device)

    def read(self, layer: Site) -> Blocks:
        """The layer's vectors: held in memory if they are small, or else read at every pass."""

        def stream() -> Iterator[Block]:
            return self._until_stopped(self.vectors.blocks(layer))

        held, size = [], 0
        for span, x in stream():  # how large sparse codes are is known only by reading them
            held.append((span, x))
            size += 3 * x.data.nbytes if sparse.issparse(x) else x.nbytes
            if size > HELD_BYTES and not self.wide:
                return stream
        return lambda: self._until_stopped(held)

    def fit(self, blocks: Blocks, targets: Sequence[Target]) -> list[dict[int, Array]]:
        """For each target and each fold held out, weights [width + 1, outputs], the bias last."""
        return fit_logistic(
            blocks,
            targets,
            self.folds,
            self.held_out,
            components=self.components,
            C=self.C,
            tolerance=self.tolerance,
            device=self.device,
            threads=self.threads,
            stop=self.stop,
        )

    def _until_stopped(self, blocks: Iterable[Block]) -> Iterator[Block]:
        for block in blocks:
            check_stop(self.stop)
            yield block


@contextmanager
def side_by_side() -> Iterator[Event]:
    """One BLAS thread for each of ours, and an event that stops any that outlives the block.

    At these sizes, a BLAS with several threads spends most of its time waiting on them.
    """
    threads, stop = torch.get_num_threads(), Event()
    torch.set_num_threads(1)
    try:
        with threadpool_limits(1, "blas"):
            yield stop
    finally:
        stop.set()
        torch.set_num_threads(threads)
