"""A block's linear maps, read from the checkpoint. Those with one input become one product."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tailrace.engine.models.checkpoint import Checkpoint
from tailrace.engine.models.lora import LowRank, is_linear_map
from tailrace.kernels.linear import linear

# Siblings with these names are stacked into one matrix, under the key's name.
MERGED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
}


class Projection(nn.Module):
    """A linear map. An adapter stays apart: merged, bfloat16 would round it away."""

    def __init__(self, weight: Tensor, bias: Tensor | None, lora: LowRank | None) -> None:
        super().__init__()
        self.weight = nn.Buffer(weight)  # [d_out, d_in]
        self.bias = None if bias is None else nn.Buffer(bias)
        self.down = None if lora is None else nn.Buffer(lora.down)
        self.up = None if lora is None else nn.Buffer(lora.up)

    def forward(self, x: Tensor) -> Tensor:
        y = linear(x, self.weight, self.bias)
        if self.down is None or self.up is None:
            return y
        # Added by the multiply itself, so that the update is never held beside y.
        add = torch.addmm if y.requires_grad else Tensor.addmm_
        rows, reduced = y.flatten(0, -2), linear(x, self.down).flatten(0, -2)
        return add(rows, reduced, self.up.T.to(x.dtype)).view(y.shape)


class SharedProduct:
    """Hands out the columns of one product: whichever part is asked for first computes them all."""

    def __init__(self, merged: Projection, widths: Sequence[int]) -> None:
        self.merged, self.widths = merged, list(widths)
        self._input: Tensor | None = None
        self._waiting: dict[int, Tensor] = {}

    def part(self, index: int, x: Tensor) -> Tensor:
        if x is not self._input or index not in self._waiting:
            # Not `split`, whose parts autograd lets nobody change in place, as OLMo's clip does.
            parts = self.merged(x).unsafe_split_with_sizes(self.widths, -1)
            self._waiting = dict(enumerate(parts))
        part = self._waiting.pop(index)
        self._input = x if self._waiting else None
        return part


class ProjectionPart(nn.Module):
    """Stands where `q_proj` or its like stood, so that its callers and hooks see no change."""

    def __init__(self, product: SharedProduct, index: int) -> None:
        super().__init__()
        self.product, self.index = product, index

    @property
    def weight(self) -> Tensor:
        """Its rows of the merged weight, for a block that reads their type or shape."""
        return torch.split(self.product.merged.weight, self.product.widths)[self.index]

    def forward(self, x: Tensor) -> Tensor:
        return self.product.part(self.index, x)


def load_projections(block: nn.Module, path: str, checkpoint: Checkpoint, like: Tensor) -> None:
    """Replace the empty linear maps of the block at `path`, on the device and type of `like`."""
    for parent_path, parent in list(block.named_modules(prefix=path)):
        children = parent.named_children()
        maps = {name: child for name, child in children if is_linear_map(child)}
        for merged_name, names in MERGED.items():
            # Merging copies, and the weights of a model in memory are shared with its owner.
            if not checkpoint.in_memory and _can_merge([maps.get(name) for name in names]):
                members = {f"{parent_path}.{name}": maps.pop(name) for name in names}
                merged = _load_stacked(members, checkpoint, like)
                product = SharedProduct(merged, [_shape(m).d_out for m in members.values()])
                parent.add_module(merged_name, merged)
                for index, name in enumerate(names):
                    parent.add_module(name, ProjectionPart(product, index))
        for name, empty in maps.items():
            parent.add_module(name, _load_alone(f"{parent_path}.{name}", empty, checkpoint, like))


class _Shape(NamedTuple):
    d_out: int
    d_in: int


def _shape(empty: Any) -> _Shape:
    """GPT-2's `Conv1D` keeps its weight transposed."""
    return _Shape(*(empty.weight if isinstance(empty, nn.Linear) else empty.weight.T).shape)


def _can_merge(members: Sequence[Any]) -> bool:
    return None not in members and len({_shape(member).d_in for member in members}) == 1


def _load_alone(path: str, empty: Any, checkpoint: Checkpoint, like: Tensor) -> Projection:
    like = like.new_empty(0, dtype=checkpoint.dtype_of(f"{path}.weight", like.dtype))
    if not checkpoint.in_memory:
        return _load_stacked({path: empty}, checkpoint, like)
    weight = checkpoint.filled(f"{path}.weight", like)
    bias = None if empty.bias is None else checkpoint.filled(f"{path}.bias", like)
    lora = _stacked_lora({path: _shape(empty)}, checkpoint, like)
    return Projection(weight if isinstance(empty, nn.Linear) else weight.T, bias, lora)


def _load_stacked(members: dict[str, Any], checkpoint: Checkpoint, like: Tensor) -> Projection:
    """One map whose outputs are those of `members`, which are by path, side by side."""
    shapes = [_shape(empty) for empty in members.values()]
    widths, d_in = [shape.d_out for shape in shapes], shapes[0].d_in
    # Each is read straight into its rows, so no weight is ever in memory twice.
    weight, bias = like.new_empty(sum(widths), d_in), like.new_zeros(sum(widths))
    places = zip(members.items(), weight.split(widths), bias.split(widths), strict=True)
    for (path, empty), rows, bias_part in places:
        checkpoint.read_into(f"{path}.weight", rows if isinstance(empty, nn.Linear) else rows.T)
        if empty.bias is not None:
            checkpoint.read_into(f"{path}.bias", bias_part)
    has_bias = any(empty.bias is not None for empty in members.values())
    lora = _stacked_lora(dict(zip(members, shapes, strict=True)), checkpoint, like)
    return Projection(weight, bias if has_bias else None, lora)


def _stacked_lora(
    shapes: dict[str, _Shape], checkpoint: Checkpoint, like: Tensor
) -> LowRank | None:
    """The members' updates as one, whose `up` is block diagonal. One with no update has rank 0."""
    found = [checkpoint.updates.factors(path) for path in shapes] if checkpoint.updates else []
    if not any(found):
        return None
    updates = [
        update or LowRank(torch.empty(0, shape.d_in), torch.empty(shape.d_out, 0))
        for update, shape in zip(found, shapes.values(), strict=True)
    ]
    down = torch.cat([update.down for update in updates])
    return LowRank(down.to(like), torch.block_diag(*(update.up for update in updates)).to(like))
