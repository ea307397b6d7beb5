"""What the trace of a dry run can show: which values are equal, and which feed which."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tailrace.engine.anatomy.dry_run import BATCH, TOKENS, Call, Value


class FoundSite(NamedTuple):
    """A site's tensor in the trace, and the fields of its place that are particular to it."""

    call: Call
    fields: dict[str, Any]

    @property
    def is_input(self) -> bool:
        return self.fields.get("side") == "input"

    @property
    def value(self) -> Value:
        value = self.call.input if self.is_input else self.call.output
        assert value is not None
        return value


def gradients_of(
    of: Value, at: Sequence[Value], *, token_axis: int = 1, cut: Value | None = None
) -> list[Tensor]:
    """The gradients of the last token's entries of `of`, along no path through `cut`."""
    results = [torch.zeros_like(value.data) for value in at]
    wanted = {index: value.edge for index, value in enumerate(at) if value.edge}
    if of.edge is None or not wanted:
        return results
    seed = torch.randn(of.data.shape, generator=torch.Generator().manual_seed(0)).to(of.data)
    by_token = seed.view(BATCH, TOKENS, -1) if token_axis == 1 else seed.movedim(token_axis, 1)
    by_token[:, :-1] = 0
    handle = None
    if cut is not None and cut.edge is not None:
        handle = cut.edge.node.register_prehook(lambda given: tuple(map(_zeroed, given)))
    edges = list(wanted.values())
    found = torch.autograd.grad([of.edge], edges, [seed], retain_graph=True, allow_unused=True)
    if handle is not None:
        handle.remove()
    for index, gradient in zip(wanted, found, strict=True):
        if gradient is not None:
            results[index] = gradient
    return results


def _zeroed(gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None else torch.zeros_like(gradient)


def reached_by(gradient: Tensor) -> Tensor:
    """Where a gradient is not zero, [TOKENS, the numbers in a row]."""
    return (gradient.reshape(BATCH, TOKENS, -1) != 0).any(0)


def is_inside(call: Call, outer: Call) -> bool:
    return outer.start <= call.start and call.end <= outer.end


def is_same(one: Value | None, other: Value) -> bool:
    return one is not None and torch.equal(one.data.flatten(), other.data.flatten())


def is_close(actual: Tensor, expected: Tensor) -> bool:
    if actual.numel() != expected.numel():
        return False
    return bool((actual.flatten() - expected.flatten()).norm() < 1e-5 * expected.norm())
