"""What an edit does to rows. Every executor edits through `Change.apply`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self, TypeAlias

import torch
from torch import Tensor

from tailrace.engine.errors import ModelError

ChangeKind: TypeAlias = Literal["add", "replace", "scale", "project_out", "fn", "donor"]
RowFunction: TypeAlias = Callable[[Tensor], Tensor]
Shape: TypeAlias = tuple[int, ...]


@dataclass(frozen=True, eq=False, slots=True)
class Change:
    """An operation on rows of one shape, with a table of operands from which each row takes one.

    values: float32 [entries, ...], each of which broadcasts to the part of a row that changes.
        For `project_out` an entry is an orthonormal basis, [rank, width].
    units: [entries, chosen]: the heads or neurons that change. None is all of them.
    """

    kind: ChangeKind
    values: Tensor | None = None
    units: Tensor | None = None
    fn: RowFunction | None = None

    @property
    def entries(self) -> int:
        return 1 if self.values is None else self.values.shape[0]

    @property
    def tables(self) -> list[Tensor]:
        return [table for table in (self.values, self.units) if table is not None]

    @property
    def overwrites(self) -> bool:
        """Whether nothing is left of a row's earlier value."""
        return self.units is None and self.kind in ("replace", "donor")

    def to(self, device: torch.device) -> Self:
        """The same with its tables on `device`, so that `apply` copies nothing."""
        return self.mapped(lambda table: table.to(device))

    def mapped(self, function: Callable[[Tensor], Tensor]) -> Self:
        """The same with what `function` makes of each table."""
        values, units = (x if x is None else function(x) for x in (self.values, self.units))
        return replace(self, values=values, units=units)

    def apply(
        self, rows: Tensor, which: Tensor | None = None, donors: Tensor | None = None
    ) -> Tensor:
        """New rows for `rows` [n, *shape], computed in float32 and rounded once.

        Args:
            which: [n], each row's entry in the tables. By default the first.
            donors: For a donor's edit, the unedited rows that are taken, [n or 1, *shape].
        """
        if self.units is None:
            return self._changed(rows, which, donors).to(rows.dtype)
        units = _entries(self.units, which, rows.device)
        index = units.view(*units.shape, *[1] * (rows.ndim - 2))
        index = index.expand(len(rows), -1, *rows.shape[2:])
        if donors is not None:
            donors = donors.expand_as(rows).gather(1, index)
        changed = self._changed(rows.gather(1, index), which, donors)
        return rows.scatter(1, index, changed.to(rows.dtype))

    def _changed(self, x: Tensor, which: Tensor | None, donors: Tensor | None) -> Tensor:
        if self.fn is not None:
            return _call(self.fn, x)
        if self.values is None:
            assert donors is not None
            return donors.expand_as(x)
        if self.kind == "project_out":
            basis = self.values[0].to(x.device)
            flat = x.float().reshape(-1, basis.shape[1])
            return (flat - flat @ basis.T @ basis).view(x.shape)
        values = _entries(self.values, which, x.device)
        if self.kind == "replace":
            return values if values.shape == x.shape else values.expand_as(x).contiguous()
        return values + x if self.kind == "add" else values * x


def as_entries(values: Tensor, part: Shape, count: Callable[[], int | None]) -> Tensor | None:
    """What is added or put in place, as a table for rows of shape `part`. None if it does not fit.

    It is one value for all rows or one for each of the positions, which `count` counts.
    """
    shape, flat = tuple(values.shape), (math.prod(part),)
    if shape in (part, flat):
        return values[None] if shape == part else values.view(1, *part)
    if shape in ((), part[1:]):  # one number, or one head's vector for every head
        return values.view(1, *[1] * (len(part) - len(shape)), *shape)
    return values.view(-1, *part) if shape[0] == count() and shape[1:] in (part, flat) else None


def as_basis(directions: Tensor, part: Shape) -> Tensor | None:
    """An orthonormal basis [1, rank, width] of one direction or several. None if they do not fit.

    One direction that is as wide as a head is taken out of each head.
    """
    shape, whole = tuple(directions.shape), (part, (math.prod(part),))
    if shape in whole or (len(part) > 1 and shape == part[1:]):
        matrix = directions.reshape(1, -1).double()
    elif shape[1:] in whole:
        matrix = directions.flatten(1).double()
    else:
        return None
    norms = matrix.norm(dim=1, keepdim=True)
    if not norms.all():
        raise ModelError("A direction to project out is zero, so it points nowhere.")
    _, sizes, basis = torch.linalg.svd(matrix / norms, full_matrices=False)
    # A direction that repeats others, up to float32's rounding, adds nothing.
    kept: Tensor = basis[sizes > 1e-6 * sizes[0]]
    return kept.float()[None].contiguous()


def stack_changes(changes: Sequence[Change]) -> Change:
    """One change whose tables are those of `changes`, which differ in nothing else."""
    first = changes[0]
    if len(changes) == 1:
        return first
    values = [change.values for change in changes if change.values is not None]
    units = [change.units for change in changes if change.units is not None]
    return Change(first.kind, torch.cat(values), torch.cat(units) if units else None)


def _entries(table: Tensor, which: Tensor | None, device: torch.device) -> Tensor:
    table = table.to(device)
    return table[:1] if which is None or table.shape[0] == 1 else table.index_select(0, which)


def _call(fn: RowFunction, x: Tensor) -> Tensor:
    """The function gets a copy, which it may change in place."""
    result = fn(x.to(torch.float32, copy=True))
    if not isinstance(result, Tensor) or result.shape != x.shape:
        given = list(result.shape) if isinstance(result, Tensor) else type(result).__name__
        raise ModelError(
            f"An edit's function was given rows of shape {list(x.shape)} and returned {given}. "
            "It must return a tensor of the same shape."
        )
    return result.to(x.device)
