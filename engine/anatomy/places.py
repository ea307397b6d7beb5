"""A place is where a site lies in a model's modules. Hooks read and edit rows there."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tailrace.engine.changes import Shape
from tailrace.engine.errors import ModelError
from tailrace.engine.sites import Site

# Given a site and its rows [tokens, *shape], it returns those same rows or new ones.
Visit: TypeAlias = Callable[[Site, Tensor], Tensor]
_LEADING = (0, 1)


class Columns(NamedTuple):
    """A part of a fused projection: in each of `groups` equal spans, from `start` to `stop`."""

    groups: int
    start: int
    stop: int

    def of(self, x: Tensor) -> Tensor:
        """A view [..., groups, stop - start] of `x` [..., d_out]."""
        return torch.unflatten(x, -1, (self.groups, -1))[..., self.start : self.stop]


class NormForm(NamedTuple):
    """What a norm computes: `normalize(x) * (its weight + offset)`, and then any bias."""

    centers: bool
    eps: float
    offset: float

    def normalize(self, x: Tensor) -> Tensor:
        """`x` [..., d_model] at unit scale, before the norm's weight."""
        norm = F.layer_norm if self.centers else F.rms_norm
        return norm(x.float(), x.shape[-1:], eps=self.eps).to(x.dtype)

    def gain(self, module: nn.Module) -> Tensor | float:
        weight = getattr(module, "weight", None)
        return 1.0 if weight is None else weight.float() + self.offset


@dataclass(frozen=True, kw_only=True)
class Place:
    """A site's rows are the `side` of the module at `path`, changed as the other fields say."""

    path: str  # in the causal language model
    shape: Shape
    layer: int  # the layer that is being made
    side: Literal["input", "output"] = "output"
    axes: tuple[int, int] = _LEADING  # of the batch and the tokens, unless those are flattened
    columns: Columns | None = None
    factor: float = 1.0  # by which the block multiplies it
    norm: NormForm | None = None  # the rows are this norm's, before its weight
    in_place: bool = False  # the block adds to this very tensor later, so an edit goes into it
    editable: bool = True  # whether the block goes on to use it
    reaches_later_tokens: bool = True  # whether an edit does so inside its block
    order: int = 0  # among its block's places, as they are computed

    def rows(self, x: Tensor) -> Tensor:
        """The site's rows [tokens, *shape], from the module's tensor."""
        x = x if self.axes == _LEADING else x.movedim(self.axes, _LEADING)
        rows = (self.columns.of(x) if self.columns else x).reshape(-1, *self.shape)
        return rows if self.factor == 1 else rows * self.factor

    def with_rows(self, x: Tensor, old: Tensor, new: Tensor) -> Tensor:
        """The module's tensor `x`, of which `old` were the rows, with the rows `new`."""
        if self.columns:
            x = x.clone()
            part = self.columns.of(x)
            part.copy_(new.reshape(part.shape))
            return x
        if self.axes != _LEADING:
            return new.reshape(x.movedim(self.axes, _LEADING).shape).movedim(_LEADING, self.axes)
        new = new.reshape(x.shape)
        if self.factor != 1:
            return _exact_where_same(new / self.factor, x, new == old.view_as(x))
        return x.copy_(new) if self.in_place else new


def first_tensor(value: Any) -> Tensor | None:
    """What a module gives, if that is a tensor or a tuple that begins with one."""
    value = value[0] if isinstance(value, tuple | list) and value else value
    return value if isinstance(value, Tensor) else None


def with_first_tensor(value: Any, x: Tensor) -> Any:
    return x if isinstance(value, Tensor) else type(value)((x, *value[1:]))


def input_of(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Tensor | None:
    """The activations that a module is called with."""
    return first_tensor(args or kwargs.get("hidden_states"))


def with_input(args: tuple[Any, ...], kwargs: dict[str, Any], x: Tensor) -> Any:
    """What a pre-hook returns so that the module is called with `x`."""
    return ((x, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": x})


@contextmanager
def hooked(
    modules: Callable[[str], nn.Module],
    places: Mapping[Site, Place],
    visit: Visit,
    blocks: Mapping[str, list[Site]],
) -> Iterator[None]:
    """Call `visit` at `places`, in their order. `modules` gives the module at a path.

    `blocks` has, by path, the sites that must have been visited when that module returns.
    """
    visited: set[Site] = set()

    def counted(site: Site, rows: Tensor) -> Tensor:
        visited.add(site)
        return visit(site, rows)

    with ExitStack() as handles:
        for site, place in places.items():
            module, at_site = modules(place.path), partial(counted, site)
            if place.side == "input":
                hook = partial(_at_input, place, at_site)
                handles.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
            else:
                hook = partial(_at_norm if place.norm else _at_output, place, at_site)
                handles.enter_context(module.register_forward_hook(hook))
        for path, sites in blocks.items():
            check = partial(_require_visited, sites, visited)
            handles.enter_context(modules(path).register_forward_hook(check))
        yield


def _visited(place: Place, visit: Callable[[Tensor], Tensor], x: Tensor | None) -> Tensor | None:
    """The module's tensor after a visit, or None if it was only read."""
    assert x is not None
    # A copy, since autograd may have saved the rows by the time that they are overwritten.
    old = place.rows(x.clone() if place.in_place and torch.is_grad_enabled() else x)
    new = visit(old)
    return None if new is old else place.with_rows(x, old, new)


def _at_input(
    place: Place, visit: Callable[[Tensor], Tensor], _: nn.Module, args: Any, kwargs: Any
) -> Any:
    x = _visited(place, visit, input_of(args, kwargs))
    return None if x is None else with_input(args, kwargs, x)


def _at_output(
    place: Place, visit: Callable[[Tensor], Tensor], _: nn.Module, __: Any, output: Any
) -> Any:
    x = _visited(place, visit, first_tensor(output))
    return None if x is None else with_first_tensor(output, x)


def _at_norm(
    place: Place, visit: Callable[[Tensor], Tensor], module: nn.Module, args: Any, output: Tensor
) -> Tensor | None:
    assert place.norm is not None
    old = place.rows(place.norm.normalize(args[0]))
    if (new := visit(old)) is old:
        return None
    gain = place.norm.gain(module)
    bias = getattr(module, "bias", None)
    scaled = new.view_as(output) * gain + (0.0 if bias is None else bias)
    return _exact_where_same(scaled.to(output.dtype), output, (new == old).view_as(output))


def _exact_where_same(rebuilt: Tensor, original: Tensor, same: Tensor) -> Tensor:
    """`rebuilt`, with its gradient, but without its own rounding where nothing was changed."""
    exact = torch.where(same, original, rebuilt).detach()
    return exact + (rebuilt - rebuilt.detach()) if rebuilt.requires_grad else exact


def _require_visited(sites: list[Site], visited: set[Site], *_: Any) -> None:
    if missed := [site for site in sites if site not in visited]:
        raise ModelError(
            f"{missed[0]} is not computed apart on this device: a fused kernel passes over its "
            "module. Ask for a site that comes after it, or use --device cpu."
        )
    visited.difference_update(sites)
