"""Edits as a store records them: as JSON, which is never code and never large."""

from collections.abc import Sequence
from typing import Any, cast

from torch import Tensor

from tailrace.engine.edits import Edit
from tailrace.jobs.core import function_hash
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.store import Store
from tailrace.kernels.hashing import array_digest, digest
from tailrace.store.identity import StoredEdit

_MOST_NUMBERS = 1 << 14  # of a vector or of positions. Of more, only a hash is recorded


def describe_edits(edits: Sequence[Edit]) -> list[StoredEdit]:
    """What tells these edits from any others. It is exact: every float32 is a float64."""
    return [cast(StoredEdit, _as_released(edit) or _described(edit)) for edit in edits]


def edits_of(store: Store, given: Sequence[Edit] = ()) -> list[Edit]:
    """The edits under which the store was made. `given` are the caller's, which must be the same.

    Without those they are built from the store, unless it has only a hash of one.
    """
    stored = cast(list[dict[str, Any]], store.edits)
    if given:
        if digest(describe_edits(given)) != digest(stored):
            raise InputError(f"{store.path} was made under other edits than these.")
        return list(given)
    for edit in stored:
        if hashed := [name for name, value in edit.items() if isinstance(value, dict)]:
            raise InputError(
                f"{store.path} was made under an edit of whose {hashed[0]} it keeps only a hash.\n"
                "Run the Python call that made it again, with the same edits."
            )
    return [Edit(**edit) for edit in stored]  # it makes tensors of the lists


def _as_released(edit: Edit) -> dict[str, Any] | None:
    """The record of an edit that version 0.2 could make. Its stores' identities hash this."""
    is_one_layer = len(edit.names) == 1 and isinstance(edit.names[0], int)
    has_new_positions = edit.differs_by_item or edit.column or edit.positions == "generated"
    if not is_one_layer or has_new_positions or edit.kind not in ("add", "replace", "donor"):
        return None
    return {
        "layer": edit.names[0],
        "positions": edit.positions,
        "add": None if edit.add is None else edit.add.tolist(),
        "replace": None if edit.replace is None else edit.replace.tolist(),
        "donor": edit.donor,
    }


def _described(edit: Edit) -> dict[str, Any]:
    """`Edit`'s own keywords. A value that is a dict stands for what is not recorded."""
    positions: Any = edit.positions
    if edit.differs_by_item and sum(1 + len(own) for own in positions) > _MOST_NUMBERS:
        positions = {"hash": digest(positions)}
    units = {"heads": edit.heads, "neurons": edit.neurons}
    return {
        "site": list(edit.names),
        "positions": positions,
        **{name: chosen for name, chosen in units.items() if chosen},
        edit.kind: _operand(getattr(edit, edit.kind)),
    }


def _operand(value: Any) -> Any:
    if isinstance(value, Tensor):
        if value.numel() <= _MOST_NUMBERS:
            return value.tolist()
        return {"shape": list(value.shape), "hash": array_digest(value.numpy())}
    if not callable(value):
        return value
    try:
        return {"hash": function_hash.digest(value)}
    except InputError as error:
        cause = str(error).partition(" Pass version")[0]
        raise InputError(
            f"a store cannot record this edit: {cause}\nGive it only tensors and plain values."
        ) from None
