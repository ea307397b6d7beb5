"""What a capture keeps of any items, and the contents of the segments that it makes of them."""

import math
import os
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import torch

from tailrace.engine.model import Model
from tailrace.engine.sites import Site, in_order
from tailrace.jobs.capture.identity import identity_of, provenance_of
from tailrace.jobs.capture.pieces import Piece
from tailrace.jobs.capture.reducers import Reducers
from tailrace.jobs.capture.rows import RowMap, chosen_sites
from tailrace.jobs.capture.settings import CaptureSettings
from tailrace.jobs.capture.shards import Pace, choose_shard_rows
from tailrace.jobs.capture.stored import head_of
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.store import Store
from tailrace.jobs.data.settings import DataSettings
from tailrace.store.identity import Identity, Provenance
from tailrace.store.schema import dtype_name
from tailrace.store.segment import SegmentContents


@dataclass(frozen=True, kw_only=True, eq=False)
class CaptureRecipe:
    """A capture's settings, as they apply to its model and to the `store` that is there, if any."""

    model: Model
    settings: CaptureSettings
    reading: DataSettings  # with its date settled
    reducers: Reducers
    format: str  # of the items
    store: Store | None

    def check(self) -> None:
        """Refuse settings that would keep nothing, or that the model cannot follow."""
        settings = self.settings
        if vllm := self.model.vllm:
            vllm.check_runs(edited=bool(settings.edits), sites=self._sites_read)
            if settings.upcast and self.model.needs_float32():
                raise InputError("--backend vllm cannot upcast. Pass --dtype float32.")
        if not self._sites_read:
            raise InputError(
                "there is nothing to keep. Pass --layers, --sites, --saes or --probes."
            )
        if self.format == "text" and any(x.positions == "generated" for x in settings.edits):
            raise InputError(
                'positions="generated" would change nothing, since no token follows these prompts.'
                "\nUse it with tailrace.generate, or edit other positions."
            )

    @cached_property
    def shapes(self) -> dict[Site, tuple[int, ...]]:
        """The sites to store, each with the shape of its rows."""
        settings, store, checkpoint = self.settings, self.store, self.model.checkpoint
        has_others = self.reducers.all or (store and settings.append)
        sites = chosen_sites(settings, checkpoint, all_by_default=not has_others)
        return {x: checkpoint.sites.shape(x) for x in [*sites, *(store.sites if store else ())]}

    def row_bytes(self, sites: Iterable[Site]) -> int:
        """What one row takes at these sites."""
        width = sum(math.prod(self.model.checkpoint.sites.shape(site)) for site in sites)
        return width * self._dtype.itemsize

    @cached_property
    def identity(self) -> Identity:
        """Every segment's, but for its `token_ids`."""
        # A store goes on in the precision that it began with.
        upcast = bool(self.store and self.store.identity["upcast"])
        if self.settings.upcast:
            upcast = self.model.needs_float32()
        return identity_of(self.model, self.settings, self.format, self.store, upcast=upcast)

    def identity_for(self, rows: RowMap) -> Identity:
        """That of a segment with these rows."""
        return self.identity | {"token_ids": rows.fingerprint()}

    @cached_property
    def provenance(self) -> Provenance:
        data = self.settings.data
        name = os.fspath(data) if isinstance(data, str | os.PathLike) else None
        return provenance_of(self.model, name, self.reading, self.settings)

    def contents(
        self, piece: Piece, pace: Pace | None = None, earlier: int | None = None
    ) -> SegmentContents:
        """A piece as a segment. `pace` and `earlier` are as in `choose_shard_rows`."""
        checkpoint, rows = self.model.checkpoint, piece.rows
        stored = self.store.compression if self.store else None
        # Any layer may be added later.
        row_bytes = max(map(self.row_bytes, [self._sites_read, range(checkpoint.depth)]))
        return {
            "items": piece.items.table,
            "tokens": rows.table,
            "rows": rows.record_batches(),
            "n_rows": rows.n_rows,
            "d_model": checkpoint.d_model,
            "dtype": dtype_name(self._dtype),
            "shard_rows": choose_shard_rows(rows, row_bytes, pace, earlier),
            "head": head_of(checkpoint, rows),
            "provenance": self.provenance,
            "identity": self.identity_for(rows),
            "compression": self.settings.compression or stored,
            "note": piece.note,
            "ended": piece.ended,
            "unhashed": piece.items.added,
        }

    @property
    def _sites_read(self) -> list[Site]:
        return in_order([*self.shapes, *(reducer.site for reducer in self.reducers.all)])

    @property
    def _dtype(self) -> torch.dtype:
        return torch.float32 if self.settings.pool or self.identity["upcast"] else self.model.dtype
