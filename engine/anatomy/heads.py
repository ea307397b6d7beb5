"""Finding the queries, keys, values and outputs of a block's heads in the trace of a dry run."""

import math
from typing import Literal

import torch
from torch import Tensor

from tailrace.engine.anatomy.dry_run import BATCH, TOKENS, Call, Softmax, Trace
from tailrace.engine.anatomy.evidence import (
    FoundSite,
    gradients_of,
    is_close,
    is_inside,
    reached_by,
)
from tailrace.engine.anatomy.places import Columns


class HeadFinder:
    """Starts from the block's one softmax over tokens. What it cannot show to be so is left out.

    `inner` are the block's modules that were called once, and `linears` its linear maps.
    """

    def __init__(self, trace: Trace, inner: list[Call], linears: list[Call]) -> None:
        self.inner, self.linears = inner, linears
        self.hooks: dict[str, FoundSite] = {}
        self.attention: Call | None = None
        self.mixing: Literal["plain", "gated"] | None = None
        if len(trace.patterns) == 1:
            self._find_heads(trace.patterns[0])

    def _find_heads(self, softmax: Softmax) -> None:
        """Queries and keys are the columns that the pattern depends on, and values the others."""
        for attention in self.inner:
            inside = [call for call in self.linears if is_inside(call, attention)]
            if (
                attention.start <= softmax.time < attention.end
                and inside
                and inside[-1].start > softmax.time
            ):
                break
        else:
            return
        pattern, out = softmax.result, inside[-1]
        heads = math.prod(pattern.data.shape[:-2]) // BATCH
        if not out.input or out.input.data.shape[-1] % heads:
            return
        later = [call.output for call in inside[:-1] if call.start > softmax.time and call.output]
        if any(gradients_of(output, [pattern])[0].any() for output in later):
            return  # the heads have been mixed by an earlier map, so this input is not theirs
        self.attention, d_value = attention, out.input.data.shape[-1] // heads
        self.hooks["attn.hook_z"] = FoundSite(out, {"side": "input", "shape": (heads, d_value)})
        projections = [call for call in inside if call.end <= softmax.time]
        outputs = [call.output for call in projections if call.output]
        by_pattern = list(map(reached_by, gradients_of(pattern, outputs, token_axis=-2)))
        by_z = list(map(reached_by, gradients_of(out.input, outputs)))
        keys = [reached[:-1].any(0) for reached in by_pattern]
        queries = [reached[-1] & ~k for reached, k in zip(by_pattern, keys, strict=True)]
        values = [reached[:-1].any(0) & ~k for reached, k in zip(by_z, keys, strict=True)]
        d_head, uneven = divmod(sum(int(mask.sum()) for mask in queries), heads)
        if d_head and not uneven and self._add_heads("q", projections, queries, d_head, heads):
            self._add_heads("k", projections, keys, d_head, heads)
        if self._add_heads("v", projections, values, d_value, heads):
            self._find_mixing(pattern.data.view(BATCH, heads, TOKENS, -1)[..., :TOKENS])

    def _add_heads(
        self, name: str, calls: list[Call], masks: list[Tensor], d_head: int, heads: int
    ) -> bool:
        """Add the hook of q, k or v, if its columns are whole heads of one projection."""
        holders = [(call, mask) for call, mask in zip(calls, masks, strict=True) if mask.any()]
        if len(holders) != 1:
            return False
        [(call, mask)] = holders
        count, uneven = divmod(int(mask.sum()), d_head)
        columns = _as_columns(mask)
        if uneven or heads % count or columns is None:
            return False
        fields = {"shape": (count, d_head), "columns": None if mask.all() else columns}
        self.hooks[f"attn.hook_{name}"] = FoundSite(call, fields)
        return True

    def _find_mixing(self, pattern: Tensor) -> None:
        v, z = self.hooks["attn.hook_v"], self.hooks["attn.hook_z"]
        values = v.fields["columns"].of(v.value.data) if v.fields["columns"] else v.value.data
        values = values.reshape(BATCH, TOKENS, *v.fields["shape"])
        values = values.repeat_interleave(pattern.shape[1] // values.shape[2], 2)
        if is_close(torch.einsum("bhqk,bkhd->bqhd", pattern, values), z.value.data):
            self.mixing = "plain"
        # Queries and keys are not found where tokens are mixed before attention, as values may be.
        elif "attn.hook_k" in self.hooks and is_close(
            pattern.sum(-1), torch.ones(pattern.shape[:-1])
        ):
            self.mixing = "gated"


def _as_columns(mask: Tensor) -> Columns | None:
    """The columns where `mask` is true, if they are one run in each of some equal spans."""
    groups = int(mask[0]) + int((mask[1:] & ~mask[:-1]).sum())
    start = int(mask.nonzero()[0])
    columns = Columns(groups, start, start + int(mask.sum()) // groups)
    if len(mask) % groups or columns.of(mask).sum() != mask.sum():
        return None
    return columns
