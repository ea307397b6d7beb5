"""An edit: a change to a model's activations, as plain data."""

import math
import operator
import os
import random
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, Literal, NamedTuple, Self, TypeAlias

import numpy as np
import torch
from torch import Tensor

from tailrace.engine.changes import Change, ChangeKind, RowFunction, Shape, as_basis, as_entries
from tailrace.engine.errors import ModelError
from tailrace.engine.sites import Site, canonical

Positions: TypeAlias = int | Sequence[int] | Sequence[Sequence[int]] | str

_KINDS: tuple[ChangeKind, ...] = ("add", "replace", "scale", "project_out", "fn", "donor")
_OPEN_ENDED = ("all", "generated")
_COLUMN = re.compile(r"(last|span):(.+)", re.DOTALL)
_WHOLE_DONOR = Change("donor")
_uids = random.Random()  # not the shared generator, which users seed
os.register_at_fork(after_in_child=_uids.seed)


@dataclass(frozen=True, kw_only=True, eq=False)
class Edit:
    """A change to a model's activations. It takes `layer` or `site`, and one operation.

    Args:
        layer: A layer of the residual stream, a list of them, or "all" for 1 to the depth.
        site: A site, such as "blocks.9.attn.hook_z", a pattern with `*`, or a list of them.
        positions: The tokens that change. Negative numbers count from the end of the prompt.
            "all" is every token, and "generated" every one after the prompt. A list of lists has
            each item's own positions. In a job that reads data, "last:COLUMN" and "span:COLUMN"
            are where that column's text stands. A token that is named twice is edited once.
        heads: Change only these heads, of a site that has heads.
        neurons: Change only these neurons.
        add: Add this. It has the shape of what changes, or is one such for each position.
        replace: Put this in place. It is shaped as `add` is.
        scale: Multiply by this number.
        project_out: Remove this direction, or the span of these directions.
        fn: Replace float32 rows [n, ...] by what this returns. It must treat each row by itself.
        donor: Take the unedited value at this position of the same sequence.
    """

    layer: int | Sequence[int] | Literal["all"] | None = None
    site: Site | Sequence[Site] | None = None
    positions: Positions = -1
    heads: int | Sequence[int] | None = None
    neurons: int | Sequence[int] | None = None
    add: Tensor | None = None
    replace: Tensor | None = None
    scale: float | None = None
    project_out: Tensor | None = None
    fn: RowFunction | None = None
    donor: int | None = None
    # Sequences share their edited rows where they share this, so vectors are never compared.
    uid: int = field(init=False, repr=False)
    kind: ChangeKind = field(init=False, repr=False)
    names: tuple[Site, ...] = field(init=False, repr=False)  # its sites, and patterns of them
    prompt_length: int | None = field(default=None, init=False, repr=False)  # once it is tied
    # By the shape of a site. Its copies for each prompt share this.
    _changes: dict[Shape, Change] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        own = vars(self)  # it is frozen
        kinds = [kind for kind in _KINDS if own[kind] is not None]
        if len(kinds) != 1:
            raise ModelError(
                "An edit takes exactly one of add, replace, scale, project_out, fn and donor."
            )
        if (self.layer is None) == (self.site is None):
            raise ModelError("An edit takes either a layer or a site.")
        [kind] = kinds
        own.update(uid=_uids.getrandbits(128), kind=kind, _changes={})
        own[kind] = _as_operand(kind, own[kind])
        own["positions"] = _as_positions(self.positions)
        if self.layer is None:
            own["names"] = _as_sites(self.site)
        else:
            own["layer"], own["names"] = _as_layers(self.layer)
            self._check_residual_vector()
        if self.heads is not None:
            if self.neurons is not None:
                raise ModelError("An edit takes heads or neurons, and not both.")
            own["heads"] = _as_units("heads", self.heads)
        elif self.neurons is not None:
            own["neurons"] = _as_units("neurons", self.neurons)

    @property
    def vector(self) -> Tensor | None:
        """What is added or put in place, if that is what it does."""
        return self.replace if self.add is None else self.add

    @property
    def column(self) -> tuple[str, str] | None:
        """("last" or "span", a column's name), if a job must find its positions and call `at`."""
        match = _COLUMN.fullmatch(self.positions) if isinstance(self.positions, str) else None
        return (match[1], match[2]) if match else None

    @property
    def differs_by_item(self) -> bool:
        """Whether its positions are a list for each item."""
        positions = self.positions
        return isinstance(positions, tuple) and bool(positions) and type(positions[0]) is tuple

    @property
    def reaches_new_tokens(self) -> bool:
        """Whether it also edits every token that follows the prompt."""
        return self.positions in _OPEN_ENDED

    def at(self, positions: Iterable[int]) -> Self:
        """The same edit at other positions, of which there may be none."""
        moved = self._copy()
        vars(moved)["positions"] = tuple(map(int, positions))
        return moved

    def only_at(self, site: Site) -> Self:
        """The same edit at one of its sites."""
        narrowed = self._copy()
        vars(narrowed).update(layer=None, site=site, names=(site,))
        return narrowed

    def on_prompt(self, length: int, item: int | None = None) -> Self:
        """The same edit, tied to a prompt of `length` tokens so that more tokens may follow.

        `item` is the prompt's number, which picks its positions where those differ by item.
        """
        if self.prompt_length is not None:
            return self
        tied = self._copy()
        own = vars(tied)
        if self.differs_by_item and item is not None:
            if item >= len(own["positions"]):
                self.check_items(item + 1)
            own["positions"] = own["positions"][item]
        if not self.reaches_new_tokens:
            own["positions"] = tuple(tied.resolve(length))
        own["prompt_length"] = length
        return tied

    def check_items(self, count: int) -> None:
        """Refuse positions that differ by item, unless they are for this many items."""
        if self.differs_by_item and (listed := len(vars(self)["positions"])) != count:
            raise ModelError(f"An edit has positions for {listed} items, but there are {count}.")

    def check_length(self, length: int) -> None:
        """Refuse positions or a donor outside a sequence of `length` tokens."""
        self.resolve(length)
        if not 0 <= (self.donor or 0) < length:
            raise ModelError(f"The donor position {self.donor} is not among {length} tokens.")

    def resolve(self, length: int) -> Sequence[int]:
        """Its positions, from 0, in a sequence of `length` tokens. One may come twice."""
        positions: Any = self.positions
        if len(positions) == 1 and type(positions[0]) is int and 0 <= positions[0] < length:
            return positions  # type: ignore[no-any-return]  # as it is for thousands in a sweep
        if positions == "all":
            return range(length)
        if positions == "generated":
            return range(self.prompt_length or length, length)
        if isinstance(positions, str):
            raise ModelError(
                f"positions={positions!r} names a column, and only a job that reads data has "
                "those. Give a list of positions for each prompt."
            )
        if self.differs_by_item:
            raise ModelError("Here an edit takes one list of positions, and not one for each item.")
        resolved = [p % length for p in positions if -length <= p < length]
        if len(resolved) < len(positions):
            raise ModelError(f"Positions {positions} do not fit in {length} tokens.")
        return resolved

    def change(self, site: Site, shape: Shape) -> Change:
        """What it does to the rows of a site with this shape. It is refused if it does not fit."""
        if (change := self._changes.get(shape)) is None:
            change = self._changes[shape] = self._change(site, shape)
        return change

    def _copy(self) -> Self:
        """As `copy.copy`, in a fifth of the time."""
        copied = object.__new__(type(self))
        vars(copied).update(vars(self))
        return copied

    def _change(self, site: Site, shape: Shape) -> Change:
        chosen: Any = self.heads or self.neurons
        if self.kind == "donor" and not chosen:
            return _WHOLE_DONOR
        if chosen and max(chosen) >= shape[0]:
            name = "head" if self.heads else "neuron"
            raise ModelError(f"There is no {name} {max(chosen)}: {site} has 0 to {shape[0] - 1}.")
        part = (len(chosen), *shape[1:]) if chosen else shape
        values = None
        if self.scale is not None:
            values = torch.full([1] * (1 + len(part)), self.scale, device="cpu").float()
        elif self.vector is not None:
            values = as_entries(self.vector, part, self._position_count)
        elif self.project_out is not None:
            values = as_basis(self.project_out, part)
        if values is None and self.kind not in ("fn", "donor"):
            where = f"layer {site}" if isinstance(site, int) else site
            wanted = f"a vector of {part[0]} numbers" if len(part) == 1 else f"shape {list(part)}"
            several = "several" if self.vector is None else "one for each position"
            raise ModelError(
                f"This edit of {where} needs {wanted}, or {several}. "
                f"It has shape {list(vars(self)[self.kind].shape)}."
            )
        units = torch.tensor([chosen], device="cpu") if chosen else None
        if units is not None and values is not None:
            units = units.expand(len(values), -1)
        return Change(self.kind, values, units, self.fn)

    def _position_count(self) -> int | None:
        """How many positions it names in every item, if that is one number."""
        positions: Any = self.positions
        if isinstance(positions, str):
            return None
        counts = set(map(len, positions)) if self.differs_by_item else {len(positions)}
        return counts.pop() if len(counts) == 1 else None

    def _check_residual_vector(self) -> None:
        """A layer's row is a vector in any model, so this mistake shows at once."""
        vector = self.vector
        if (
            vector is not None
            and vector.ndim != 1
            and vector.shape[:-1] != (self._position_count(),)
        ):
            raise ModelError("An edit takes one finite vector, or one for each position.")


class SiteEdit(NamedTuple):
    """An edit at one site of a model, which it fits. `checkpoint.sites.bind` makes these."""

    site: Site
    edit: Edit
    change: Change

    def rows_by_position(self, length: int) -> dict[int, int]:
        """Each token that it edits, once, with its entry in the tables of `change`."""
        positions, values = self.edit.resolve(length), self.change.values
        if values is None or values.shape[0] == 1:
            return dict.fromkeys(positions, 0)
        if len(positions) != len(values):
            raise ModelError(f"An edit has {len(values)} vectors for {len(positions)} positions.")
        rows: dict[int, int] = {}
        for row, position in enumerate(positions):
            first = rows.setdefault(position, row)
            if first != row and not torch.equal(values[first], values[row]):
                raise ModelError(
                    f"An edit names token {position} twice, with two different vectors. "
                    "Name it once, or give two edits."
                )
        return rows


def _as_operand(kind: ChangeKind, given: Any) -> Any:
    if kind == "fn":
        if not callable(given):
            raise ModelError("An edit's fn is a function from rows to rows.")
        return given
    try:
        if kind == "donor":
            return operator.index(given)  # such as an argmax
        if kind == "scale":
            operand = float(given)
            finite = math.isfinite(operand)
        else:
            if isinstance(given, list | tuple) and given and hasattr(given[0], "shape"):
                given = torch.stack([torch.as_tensor(one) for one in given])
            tensor = (given if isinstance(given, Tensor) else torch.as_tensor(given)).detach()
            tensor = tensor.to("cpu", torch.float32, copy=True).contiguous()
            if tensor.numel() and np.isfinite(tensor.numpy()).all():
                return tensor
            finite = False
    except (TypeError, ValueError, RuntimeError):
        finite = False
    if not finite:
        wanted = {"donor": "a position", "scale": "one finite number"}.get(kind, "a finite vector")
        raise ModelError(f"An edit's {kind} must be {wanted}.")
    return operand


def _as_layers(given: Any) -> tuple[Any, tuple[Site, ...]]:
    """`layer` in plain numbers, and the sites that it names."""
    if type(given) is int:  # a sweep makes thousands of these
        return given, (given,)
    if isinstance(given, str) and given == "all":
        return given, ("blocks.*.hook_resid_post",)
    layers = _whole_numbers(given)
    if not layers:
        raise ModelError(
            f"An edit's layer is a number, a list of them, or 'all'; for {given!r}, use site=."
        )
    return layers if np.ndim(given) else layers[0], layers


def _as_sites(given: Any) -> tuple[Site, ...]:
    is_one = isinstance(given, str | Integral) or not isinstance(given, Iterable)
    if not (sites := tuple(map(canonical, [given] if is_one else given))):
        raise ModelError("An edit's list of sites is empty.")
    return sites


def _as_units(name: str, given: Any) -> tuple[int, ...]:
    units = _whole_numbers(given)
    if not units or min(units) < 0 or len(set(units)) < len(units):
        raise ModelError(f"An edit's {name} are a number from 0, or a list of different ones.")
    return units


def _as_positions(given: Any) -> Any:
    if type(given) is int:
        return (given,)
    positions: Any = None
    if isinstance(given, str):
        positions = given if given in _OPEN_ENDED or _COLUMN.fullmatch(given) else None
    elif (positions := _whole_numbers(given)) is None and isinstance(given, Iterable):
        by_item = [_whole_numbers(one) for one in given]
        positions = None if None in by_item or not any(by_item) else tuple(by_item)
    if not positions:
        raise ModelError(
            "An edit's positions are a number, a list of them, a list for each item, 'all', "
            "'generated', 'last:COLUMN' or 'span:COLUMN'."
        )
    return positions


def _whole_numbers(given: Any) -> tuple[int, ...] | None:
    """A whole number or a flat list of them, from Python, NumPy or torch. None for all else."""
    given = given.tolist() if hasattr(given, "tolist") else given
    listed = given if isinstance(given, list | tuple | range) else [given]
    if all(type(one) is int for one in listed):
        return tuple(listed)
    plain = [one.tolist() if hasattr(one, "tolist") else one for one in listed]
    return tuple(plain) if all(type(one) is int for one in plain) else None
