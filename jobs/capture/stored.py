"""Computing what a store lacks from its own token ids, and so by the rules that made it."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from tailrace.engine.edits import Edit
from tailrace.engine.model import Model
from tailrace.engine.models.checkpoint import Checkpoint
from tailrace.jobs.capture.conveyor import Conveyor
from tailrace.jobs.capture.identity import require_single_edits
from tailrace.jobs.capture.kinds import stored_rows
from tailrace.jobs.capture.reducers import Reducers
from tailrace.jobs.capture.requests import SegmentWork
from tailrace.jobs.capture.rows import RowMap
from tailrace.jobs.capture.shards import Pace, fill
from tailrace.jobs.core.context import Context
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.store import Store
from tailrace.jobs.core.stored_edits import edits_of
from tailrace.kernels.head import Head
from tailrace.store.faults import Fault


def extend(
    store: Store,
    model: Model,
    sites: Iterable[object] = (),
    *,
    edits: Sequence[Edit] | None = None,
    reducers: Reducers | None = None,
    label: str = "capturing",
) -> None:
    """Add sites to every segment, and compute all that any lacks.

    `edits` are the store's own. They need be given only if one is a function, which is not stored.
    `reducers` are applied to each shard that lacks their results.
    """
    checkpoint, edits = model.checkpoint, edits_of(store) if edits is None else edits
    model.placement.require_visible(store)
    store.add_sites({x: checkpoint.sites.shape(x) for x in checkpoint.sites.expand(list(sites))})
    works = (
        SegmentWork(
            part,
            checkpoint,
            edits,
            reducers or Reducers(()),
            rows_to_come=store.n_rows - part.first_row - part.n_rows,
        )
        for part in store.parts()
    )
    with Conveyor() as conveyor:
        fill(model, works, label, conveyor, Pace())


def repair(context: Context, faults: list[Fault]) -> None:
    """Compute again what `store.verify` found missing or damaged."""
    store, backend = context.store, context.store.identity["backend"]
    if not isinstance(context.given_model, Model):
        loading = replace(context.loading, backend=context.loading.backend or backend)
        context = replace(context, loading=loading)
    with context:
        model, edits = context.model, edits_of(store)
        if model.backend != backend:
            raise InputError(f"{store.path} was captured with --backend {backend}. Pass that.")
        model.placement.require_visible(store)
        require_single_edits(store, stored_rows(store.part(0)))
        store.discard(faults)
        for part in store.parts():
            part.restore(head=head_of(model.checkpoint, stored_rows(part)))
        extend(store, model, edits=edits, label="repairing")


def head_of(checkpoint: Checkpoint, rows: RowMap) -> Head:
    """What a segment keeps of the model's head."""
    return checkpoint.head(np.unique(rows.first_tokens))
