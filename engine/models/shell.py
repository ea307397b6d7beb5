"""transformers' own model with its blocks taken out.

Running it shows what the model does round its blocks: how it embeds tokens, which arguments it
hands each block, and how it makes logits of the last residual. None of that is written again here.
"""

import copy
import inspect
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tailrace.engine.errors import ModelError
from tailrace.engine.models.skeleton import tensors_of


class Paths(NamedTuple):
    """Where a model keeps its parts, as names of modules in transformers' causal model."""

    decoder: str  # the text model, which holds the next three
    embedding: str
    blocks: str
    final_norm: str | None  # None unless one norm is all that precedes the unembedding
    unembedding: str


class BlockCall(NamedTuple):
    """How the model called one block. The residual comes first, and is not among the others."""

    block: int
    hidden: Tensor
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]


class _LastBlockReached(Exception):
    """Leaves the model before its final norm."""


class _BlockStandIn:
    """Stands where a block stood. It has that block's attributes, which a loop may read."""

    def __init__(self, block: nn.Module, index: int, listeners: list[Any]) -> None:
        self._block, self._index, self._listeners = block, index, listeners

    def __getattr__(self, name: str) -> Any:
        return getattr(self._block, name)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        hidden = arguments[0] if arguments else keywords.pop("hidden_states")
        return self._listeners[-1](BlockCall(self._index, hidden, arguments[1:], keywords))


class Shell:
    """A copy of a skeleton whose blocks only report how they are called.

    `tensor_for` gives what each tensor outside the blocks becomes, from its name and the empty one.
    The modules at the paths in `towers` never see text, and stay empty. `copies` gives, by id, what
    else is replaced and not copied.
    """

    def __init__(
        self,
        skeleton: Any,
        paths: Paths,
        tensor_for: Callable[[str, Tensor], Any],
        *,
        towers: Iterable[str] = (),
        copies: Mapping[int, Any] | None = None,
    ) -> None:
        blocks = skeleton.get_submodule(paths.blocks)
        left_out = {path: skeleton.get_submodule(path) for path in (paths.blocks, *towers)}
        memo = {id(module): module for module in left_out.values()} | dict(copies or {})
        self.model = copy.deepcopy(skeleton, memo)
        self._listeners: list[Callable[[BlockCall], Any]] = []
        self._depth = len(blocks)
        # A plain list, since a loop slices it and a ModuleList takes long to slice.
        left_out[paths.blocks] = [
            _BlockStandIn(b, i, self._listeners) for i, b in enumerate(blocks)
        ]
        # As attributes and not as modules, or the model would take theirs for its own device.
        for path, value in left_out.items():
            parent_path, _, name = path.rpartition(".")
            parent = self.model.get_submodule(parent_path)
            delattr(parent, name)
            vars(parent)[name] = value
        for path, module in self.model.named_modules():
            for name, empty in list(tensors_of(module, own=True)):
                holder = module._parameters if name in module._parameters else module._buffers
                holder[name] = tensor_for(f"{path}.{name}".lstrip("."), empty)
        self._decoder = self.model.get_submodule(paths.decoder)
        # Its decorators only gather outputs that are never asked for here.
        self._forward = inspect.unwrap(type(self._decoder).forward)

    def run(self, tokens: Tensor, on_block: Callable[[BlockCall], Any]) -> Any:
        """The whole model's output for `tokens` [batch, length]. `on_block` answers for a block."""
        self._listeners.append(on_block)
        try:
            return self.model(input_ids=tokens, use_cache=False, return_dict=True)
        finally:
            self._listeners.pop()

    def calls(self, tokens: Tensor, positions: Tensor, n_outputs: int) -> list[BlockCall]:
        """Each block's call for packed rows, whose `tokens` and `positions` are each [rows]."""
        calls: list[BlockCall] = []

        def on_block(call: BlockCall) -> Any:
            calls.append(call)
            if len(calls) == self._depth:
                raise _LastBlockReached
            return block_output(call.hidden, n_outputs)

        self._listeners.append(on_block)
        try:
            with suppress(_LastBlockReached):
                self._forward(
                    self._decoder,
                    input_ids=tokens[None],
                    position_ids=positions[None],
                    # With none, transformers would wait for the device to look for packed prompts.
                    attention_mask=tokens.new_ones(1, len(tokens), dtype=torch.bool),
                    use_cache=False,
                )
        finally:
            self._listeners.pop()
        return calls


def block_output(hidden: Tensor, n_outputs: int, other: Any = None) -> Any:
    """`hidden` as a model's blocks return it: alone if `n_outputs` is 0, or first in a tuple."""
    return (hidden, *[other] * (n_outputs - 1)) if n_outputs else hidden


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """`value` with `function` applied to each tensor in its tuples, lists and dicts."""
    kind = type(value)
    if kind is dict:
        return {key: map_tensors(function, each) for key, each in value.items()}
    if kind is tuple or kind is list:
        return kind([map_tensors(function, each) for each in value])
    return function(value) if isinstance(value, Tensor) else value


class BlockInputs:
    """What a model hands its blocks for some rows. `hidden` [rows, d_model] is layer 0."""

    def __init__(
        self, hidden: Tensor, calls: list[BlockCall], n_rows: int, rows: Tensor | None = None
    ) -> None:
        self.hidden, self._calls, self._n_rows, self._rows = hidden, calls, n_rows, rows
        self._taken: dict[int, Tensor] = {}  # by the whole tensor's id, since blocks share them

    def take(self, rows: Tensor) -> "BlockInputs":
        """The blocks' arguments for some of these rows."""
        rows = rows if self._rows is None else self._rows.index_select(0, rows)
        return BlockInputs(self.hidden.new_empty(0), self._calls, self._n_rows, rows)

    def of(self, layer: int) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments and keywords that follow the residual, for the block that makes `layer`."""
        call = self._calls[layer - 1]
        given = call.arguments, call.keywords
        return given if self._rows is None else map_tensors(self._take, given)

    def _take(self, whole: Tensor) -> Tensor:
        assert self._rows is not None
        if id(whole) not in self._taken:
            # The batch is 1 and the rows come next, in [1, rows, width] as in [1, 1, rows, 1].
            axes = [axis for axis, size in enumerate(whole.shape) if size != 1]
            if self._n_rows == 1 and whole.ndim > 1:
                axes = [1]
            if axes and whole.shape[axes[0]] != self._n_rows:
                raise ModelError(
                    f"its blocks take a tensor of shape {list(whole.shape)} for {self._n_rows} "
                    "tokens, which cannot be divided among them"
                )
            self._taken[id(whole)] = whole.index_select(axes[0], self._rows) if axes else whole
        return self._taken[id(whole)]
