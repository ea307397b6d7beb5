"""A dry run: a model's own code at its real sizes, on a few tokens and with no weights.

Every weight is a view of one short run of noise, and a product with one has a low rank. So it takes
little time or memory at any size, and yet its values and gradients show what feeds what.
"""

import inspect
import math
from collections import Counter, OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.overrides import TorchFunctionMode

from tailrace.engine.anatomy.places import first_tensor, input_of, with_first_tensor, with_input
from tailrace.engine.quiet import quiet

BATCH, TOKENS = 2, 11  # no model has 11 heads, so a tensor's token axis shows in its shape
_RANK = 16
_NOISE = 1 << 20
_SUMS = ("add", "add_", "__add__", "__iadd__", "__radd__")
_PRODUCTS = ("matmul", "__matmul__", "mm", "bmm")


class Value(NamedTuple):
    """A tensor as it was when it was made, whatever is done to it later."""

    data: Tensor
    edge: GradientEdge | None  # its place in autograd's graph
    address: int

    @classmethod
    def of(cls, x: Tensor) -> Self:
        edge = get_gradient_edge(x) if x.requires_grad else None
        return cls(x.detach().clone(), edge, x.data_ptr())


@dataclass(eq=False)
class Call:
    """One call of a module. Its times count all the calls' starts and ends."""

    path: str
    module: nn.Module
    input: Value | None
    start: int
    end: int = 0
    output: Value | None = None  # what its caller got, so its gradient is of later uses alone
    gives_tuple: bool = False


class Sum(NamedTuple):
    terms: tuple[Value, Value]
    result: Value


class Softmax(NamedTuple):
    result: Value
    time: int


@dataclass(eq=False)
class Trace:
    """What a block did, or what the model did before or after its blocks."""

    calls: list[Call] = field(default_factory=list)  # as they ended, so a block's own is the last
    sums: list[Sum] = field(default_factory=list)  # of two tensors that are shaped as the residual
    patterns: list[Softmax] = field(default_factory=list)  # over the tokens


def dry_run(
    model: nn.Module, blocks: Sequence[str], examine: Callable[[int, Trace], None]
) -> tuple[Trace, Trace]:
    """Run a causal model from the meta device, which this spoils. Returns the traces outside.

    `examine` is called with each block's number and trace, while its gradients can be taken.
    """
    with quiet(), torch.inference_mode(False), torch.enable_grad(), torch.device("cpu"):
        recorder = _Recorder(model, blocks, examine)
        positions = torch.arange(TOKENS).repeat(BATCH, 1)
        options: dict[str, Any] = {"use_cache": False}
        if "position_ids" in inspect.signature(model.forward).parameters:
            options["position_ids"] = positions
        with recorder:
            model(input_ids=positions + 5, **options)
    return recorder.before, recorder.trace


class _Recorder(TorchFunctionMode):
    def __init__(
        self, model: Any, blocks: Sequence[str], examine: Callable[[int, Trace], None]
    ) -> None:
        super().__init__()
        self.examine, self.generator = examine, torch.Generator().manual_seed(0)
        self.noise = self._random(2 * _NOISE)
        self.before = self.trace = Trace()
        self.clock, self.recording = 0, True
        self.residual_shapes: tuple[torch.Size, ...] = ()
        self.open: list[Call] = []
        if hasattr(model, "set_experts_implementation"):
            model.set_experts_implementation("eager")  # the others would copy whole weights
        for module in model.modules():  # the hooks of a user's model must not be shown noise
            module._forward_hooks, module._forward_pre_hooks = OrderedDict(), OrderedDict()
        for path in blocks:
            model.get_submodule(path).register_forward_pre_hook(self._enter_block, with_kwargs=True)
        uses = Counter(id(module) for _, module in model.named_modules(remove_duplicate=False))
        inside_experts: tuple[str, ...] = ()
        for path, module in model.named_modules():
            self._fill(module)
            holds_blocks = not path or any(block.startswith(f"{path}.") for block in blocks)
            is_shared = uses[id(module)] > 1 and path not in blocks  # a hook would serve all
            if not (holds_blocks or is_shared or path.startswith(inside_experts)):
                module.register_forward_pre_hook(partial(self._enter, path), with_kwargs=True)
                module.register_forward_hook(self._leave)
                if (_routes_tokens(module) or path.endswith(".experts")) and path not in blocks:
                    inside_experts += (f"{path}.",)
        for number, path in enumerate(blocks):
            model.get_submodule(path).register_forward_hook(partial(self._leave_block, number))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if not self.recording:
            return func(*args, **kwargs)
        if func is F.linear and len(args) > 1 and self._is_weight(args[1]):
            bias = args[2] if len(args) > 2 else kwargs.get("bias")
            return _thin_product(args[0], args[1].T) + (0 if bias is None else bias)
        if name == "addmm" and self._is_weight(args[2]):
            return _thin_product(args[1], args[2]) + args[0]
        if name in _PRODUCTS and self._is_weight(args[1]):
            return _thin_product(args[0], args[1])
        if name in _SUMS and len(args) == 2 and all(map(self._is_like_residual, args)):
            terms = Value.of(args[0]), Value.of(args[1])
            result = func(*args, **kwargs)
            self.trace.sums.append(Sum(terms, Value.of(result)))
            return result
        result = func(*args, **kwargs)
        # A sink is one more key.
        if name == "softmax" and result.shape[-2:] in ((TOKENS, TOKENS), (TOKENS, TOKENS + 1)):
            self.trace.patterns.append(Softmax(Value.of(result), self.clock))
        return result

    def _fill(self, module: nn.Module) -> None:
        tables: list[Any] = [module._parameters, module._buffers]
        for table in tables:
            for name, empty in table.items():
                if empty is not None:
                    table[name] = self._stand_in(empty)
        if type(getattr(module, "chunk_size", None)) is int:  # a scan pads its tokens to a chunk
            vars(module)["chunk_size"] = 16
        config: Any = getattr(module, "config", None)
        if getattr(config, "attention_chunk_size", None):  # the last token must see the others
            config.attention_chunk_size = max(config.attention_chunk_size, TOKENS)

    def _stand_in(self, empty: Tensor) -> Tensor:
        if not empty.is_floating_point():
            return torch.tensor(empty.dtype == torch.bool, dtype=empty.dtype).expand(empty.shape)
        if empty.ndim < 2:
            return 0.5 + torch.rand(empty.shape, generator=self.generator, dtype=torch.float32) / 2
        offset = int(torch.randint(_NOISE // 2, (), generator=self.generator))
        if empty.numel() <= _NOISE:
            return self.noise[offset : offset + empty.numel()].view(empty.shape)
        if offset + sum(empty.shape) > len(self.noise):
            return self.noise[: empty.shape[-1]].expand(empty.shape)
        return self.noise.as_strided(empty.shape, [1] * empty.ndim, offset)

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, dtype=torch.float32)

    def _is_weight(self, x: Any) -> bool:
        is_matrix = isinstance(x, Tensor) and x.ndim > 1
        return is_matrix and x.untyped_storage().data_ptr() == self.noise.data_ptr()

    def _is_like_residual(self, x: Any) -> bool:
        return isinstance(x, Tensor) and x.shape in self.residual_shapes

    def _enter_block(self, _: nn.Module, args: Any, kwargs: Any) -> Any:
        """Give it an input of its own. The rows are nearly alike, so that few experts run."""
        given = input_of(args, kwargs)
        assert given is not None
        x = self._random(given.shape[-1]) + 0.05 * self._random(*given.shape)
        self.trace, self.residual_shapes = Trace(), (x.shape, x.flatten(0, 1).shape)
        return with_input(args, kwargs, x.requires_grad_().clone())

    def _leave_block(self, number: int, _: nn.Module, __: Any, output: Any) -> Any:
        self.recording = False
        self.examine(number, self.trace)
        self.trace, self.recording = Trace(), True
        x = first_tensor(output)
        return None if x is None else with_first_tensor(output, x.detach())

    def _enter(self, path: str, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if not self.recording:
            return None
        self.clock += 1
        x = input_of(args, kwargs)
        if x is not None and is_linear(module):  # so that its gradient is of this use alone
            x = x.clone()
        self.open.append(Call(path, module, None if x is None else Value.of(x), self.clock))
        return with_input(args, kwargs, x) if x is not None and is_linear(module) else None

    def _leave(self, _: nn.Module, __: Any, output: Any) -> Any:
        if not self.recording:
            return None
        self.clock += 1
        call = self.open.pop()
        call.end, call.gives_tuple = self.clock, not isinstance(output, Tensor)
        self.trace.calls.append(call)
        x = first_tensor(output)
        if x is None or not x.is_floating_point() or hasattr(output, "_fields"):
            return None
        x = x.clone()
        call.output = Value.of(x)
        return with_first_tensor(output, x)


def is_linear(module: nn.Module) -> bool:
    """Whether it holds one matrix, as `nn.Linear` and GPT-2's `Conv1D` do."""
    weight = getattr(module, "weight", None)
    return isinstance(weight, Tensor) and weight.ndim == 2 and not isinstance(module, nn.Embedding)


def _routes_tokens(module: nn.Module) -> bool:
    """Whether it holds experts, whose own modules see only some of the tokens."""
    stacked = any(x.ndim == 3 and min(x.shape) > 1 for x in module.parameters(recurse=False))
    return stacked or isinstance(module, nn.ModuleList | nn.ModuleDict)


def _thin_product(x: Tensor, weight: Tensor) -> Tensor:
    """As `x @ weight` [..., d_in, d_out], but through a few of its columns and rows."""
    d_in, rank = weight.shape[-2], min(_RANK, *weight.shape[-2:])
    return (x @ weight[..., :rank] / (2 * math.sqrt(d_in * rank))) @ weight[..., :rank, :]
