"""What centring assumes: that a store's mean lies midway between its classes."""

import numpy as np
import pyarrow.compute as pc

from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.items import column
from tailrace.jobs.core.stats import FEWEST_ITEMS, Array
from tailrace.jobs.core.store import Store
from tailrace.jobs.probe.labels import Label
from tailrace.jobs.probe.vectors import Vectors
from tailrace.store.names import find_column

_LOPSIDED = 2 / 3  # the share of one of two classes


def require_several_items(vectors: Vectors) -> None:
    """Refuse to centre a store of one vector, which would leave nothing of it."""
    for index in np.flatnonzero(np.bincount(vectors.stores) == 1):
        raise InputError(
            f"centring subtracts a store's own mean, and {vectors.store.members()[index].path} "
            "has one item. Add more like it, or use a probe that was fitted without --center."
        )


def require_mixed_stores(label: Label, vectors: Vectors, truth: Array) -> None:
    """Refuse to fit on a centred store of one class, whose mean is all that tells it apart."""
    for path, own in _labels_by_store(vectors, truth).items():
        if label.kind == "class" and len(np.unique(own)) == 1:
            raise InputError(
                f"every item of {path} has the same {label.name!r}, so subtracting its mean would "
                "erase the label.\nCapture the classes into one store, or use the method logistic "
                "or mean_difference without --center."
            )


def require_unsorted(label: Label, store: Store, kept: Array) -> None:
    """Refuse a filter that picks one class out of a store, which would be centred on its labels."""
    if kept.all() or label.kind != "class" or not (name := find_column(store.columns, label.name)):
        return
    values = column(store.read_items(columns=[name]), name, "label")
    for member in store.members():
        own = slice(member.first_item, member.first_item + member.n_items)
        left, before = (
            pc.count_distinct(x).as_py() for x in (values[own].filter(kept[own]), values[own])
        )
        if left == 1 < before:
            raise InputError(
                f"the filter leaves one {name!r} in {member.path}, and centring on its mean would "
                "move it onto the threshold.\nScore the whole store, and filter the details."
            )


def centring_notes(label: Label, vectors: Vectors, truth: Array) -> list[str]:
    """That the stores were centred, and which of them suit that badly. `truth` is by item."""
    notes = ["Each store is centred on its own mean, so an item's score depends on the others."]
    if (sizes := np.bincount(vectors.stores))[sizes > 0].min() < FEWEST_ITEMS:
        notes.append(f"A mean of under {FEWEST_ITEMS} items is too noisy to centre on well.")
    for path, own in _labels_by_store(vectors, truth).items():
        if label.is_binary and (share := max(own.mean(), 1 - own.mean())) > _LOPSIDED:
            notes.append(
                f"Centring assumes that the classes are equally common, but {share:.0%} of {path} "
                "is of one class. That moves the threshold into it."
            )
    return notes


def _labels_by_store(vectors: Vectors, truth: Array) -> dict[str, Array]:
    """The labels that each store's spans have, for the stores that have any."""
    values = truth[vectors.spans.item]
    each = {
        member.path: values[(vectors.stores == index) & ~np.isnan(values)]
        for index, member in enumerate(vectors.store.members())
    }
    return {path: own for path, own in each.items() if len(own)}
