"""A model's structure, measured by running transformers' own code on stand-ins for its weights.

No weight is read. Every embedding gives NaN, so whatever comes out finite does not depend on the
tokens, and every block gives one known residual, from which the head's form is read.
"""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tailrace.engine.errors import ModelError
from tailrace.engine.models.head_form import LOGIT_PROBES, HeadForm, HeadSample, fit_head
from tailrace.engine.models.shell import BlockCall, Paths, Shell, block_output, map_tensors
from tailrace.engine.models.skeleton import configs_of, enclosing_model, is_within, tensors_of
from tailrace.kernels import checks
from tailrace.kernels.precision import full_float32

_BATCH, _LENGTH = 7, 5  # no residual has another axis of either size
_OUTPUT_COUNTS = (0, 2, 3)  # of a block: one tensor, or a tuple of these many things
_MOST_REAL_NUMBERS = 1 << 16  # a larger stand-in is one number, repeated with no memory
_SECOND_OUTPUT = object()


class Residual(NamedTuple):
    """The tensor that goes from block to block, which is nearly always [batch, length, d_model]."""

    axes: tuple[int, int]  # of the batch and of the length
    row_shape: tuple[int, ...]  # the others: several streams of one width, in a few models

    def from_rows(self, rows: Tensor) -> Tensor:
        """The blocks' own layout, from [batch, length, d_model]."""
        return torch.unflatten(rows, 2, self.row_shape).movedim((0, 1), self.axes)

    def to_rows(self, hidden: Tensor) -> Tensor:
        """[batch, length, d_model], from the blocks' own layout."""
        return hidden.movedim(self.axes, (0, 1)).flatten(2)


class BlockSizes(NamedTuple):
    """The sizes of one block, since a model's may all differ."""

    weights: int  # how many numbers it holds
    widest: int  # the longest side of any of its matrices


@dataclass(frozen=True, kw_only=True)
class Structure:
    """What one run of a model without its blocks shows."""

    paths: Paths
    residual: Residual
    vocab_size: int
    blocks: list[BlockSizes]
    n_outputs: int  # how many things a block returns in a tuple, or 0 for the residual alone
    before_blocks: list[str]  # the modules that run before the first block, by path
    after_blocks: list[str]  # those that run between the last block and the unembedding
    towers: list[str]  # the models of other modalities
    idle: list[str]  # the outermost modules that text never reaches, those among them
    arguments_read_tokens: bool  # whether a block's other arguments come from an embedding
    loop_fault: str | None  # why the blocks cannot be run one by one, outside the model's loop
    head: HeadForm


@dataclass
class _Run:
    """One run, in which each block returns `residual`."""

    n_outputs: int
    calls: list[BlockCall] = field(default_factory=list)
    residual: Tensor = field(default_factory=lambda: torch.empty(0))
    called: list[str] = field(default_factory=list)  # the modules, in order
    first_call: int = 0  # how many of them came before the first block
    last_call: int = 0  # and before the last
    unembedded: Tensor = field(default_factory=lambda: torch.empty(0))
    logits: Tensor = field(default_factory=lambda: torch.empty(0))

    def on_block(self, call: BlockCall) -> Any:
        if not self.calls:
            self.first_call = len(self.called)
            # From rows so small that a norm's epsilon counts, with a mean that it may subtract.
            layout = _layout_of(call.hidden)
            rows = _noise(_BATCH, _LENGTH, math.prod(layout.row_shape)) + 1
            self.residual = layout.from_rows(rows * torch.logspace(-4, 3, _LENGTH)[:, None].float())
        self.calls.append(call)
        self.last_call = len(self.called)
        return block_output(self.residual.clone(), self.n_outputs, _SECOND_OUTPUT)

    def unembed(self, x: Tensor, width: int) -> Tensor:
        self.unembedded = x
        logits = torch.zeros(*[1] * (x.ndim - 1), width, dtype=torch.float64, device="cpu")
        logits[..., : len(LOGIT_PROBES)] = logits.new_tensor(LOGIT_PROBES)[:width]
        return logits

    @property
    def is_chained(self) -> bool:
        """Whether each block was given what the one before it returned."""
        return all(torch.equal(call.hidden, self.residual) for call in self.calls[1:])

    @property
    def keeps_shapes(self) -> bool:
        """Whether the loop understood the blocks' outputs: it may take a tensor for a tuple."""
        same = all(call.hidden.shape == self.residual.shape for call in self.calls)
        return same and math.prod(self.unembedded.shape[:-1]) % (_BATCH * _LENGTH) == 0


@full_float32()
@torch.no_grad()
def measure(skeleton: Any, name: str) -> Structure:
    """The structure of the model called `name`, from its skeleton."""
    paths = _find_paths(skeleton, name)
    towers = _towers(skeleton, paths)
    configs = {id(config): config for config in configs_of(skeleton)}
    tables = {
        f"{path}.weight" for path, m in skeleton.named_modules() if isinstance(m, nn.Embedding)
    }

    def tensor_for(name: str, empty: Tensor) -> Tensor:
        return stand_in(empty, math.nan if name in tables else 0.0, seed=len(name))

    shell = Shell(skeleton, paths, tensor_for, towers=towers, copies=configs)
    run = _best_run(shell, paths, name)
    residual = _layout_of(run.residual)
    after = [path for path in run.called[run.last_call :] if path != paths.unembedding]
    sample = HeadSample(residual.to_rows(run.residual), run.unembedded, run.logits)
    head = fit_head(shell.model, after, paths, sample)
    blocks = skeleton.get_submodule(paths.blocks)
    if head.fault and not run.is_chained and len(run.calls) == len(blocks):
        # As in XLM, whose lists hold parts of blocks: their outputs would pass for layers.
        raise _no_blocks(name, f"{paths.blocks} do not return the residual")
    return Structure(
        paths=paths._replace(final_norm=head.final_norm),
        residual=residual,
        vocab_size=run.logits.shape[-1],
        blocks=[_sizes_of(block) for block in blocks],
        n_outputs=run.n_outputs,
        before_blocks=run.called[: run.first_call],
        after_blocks=after,
        towers=towers,
        idle=_never_called(skeleton, [*run.called, paths.blocks]),
        arguments_read_tokens=any(_has_nan(call[2:]) for call in run.calls),
        loop_fault=_loop_fault(run, len(blocks)) or head.fault,
        head=head,
    )


def stand_in(
    empty: Tensor, value: float = 0.0, seed: int = 0, device: torch.device | str = "cpu"
) -> Tensor:
    """A tensor like `empty` that costs little: noise for a vector, or else all `value`."""
    if empty.ndim <= 1 and empty.is_floating_point():
        return _noise(empty.numel(), seed=seed).view(empty.shape).to(device)
    dtype = torch.float32 if empty.is_floating_point() else empty.dtype
    repeated = torch.full((), value, dtype=dtype, device=device).expand(empty.shape)
    return repeated.clone() if empty.numel() <= _MOST_REAL_NUMBERS else repeated


def _find_paths(model: Any, name: str) -> Paths:
    """The blocks are the largest list of modules in the model that holds the embedding."""
    by_id = {id(module): path for path, module in model.named_modules()}
    embedding = by_id.get(id(model.get_input_embeddings()))
    unembedding = by_id.get(id(model.get_output_embeddings()))
    if embedding is None or unembedding is None:
        raise ModelError(
            f"{name} is not supported, since {type(model).__name__} has no embedding and "
            "unembedding of one vocabulary. Give a whole causal language model, with its head."
        )
    decoder = enclosing_model(model, embedding)
    lists = {
        path: sum(weight.numel() for weight in module.parameters())
        for path, module in model.get_submodule(decoder).named_modules(prefix=decoder)
        if isinstance(module, nn.ModuleList) and enclosing_model(model, path) == decoder
    }
    if not any(lists.values()):
        raise ModelError(f"{name} is not supported, since it has no list of blocks.")
    return Paths(decoder, embedding, max(lists, key=lists.__getitem__), None, unembedding)


def _towers(model: Any, paths: Paths) -> list[str]:
    """The outermost models of other modalities that this one holds."""
    from transformers import PreTrainedModel

    return [
        path
        for path, module in model.named_modules()
        if isinstance(module, PreTrainedModel)
        and is_within(paths.blocks, enclosing_model(model, path.rpartition(".")[0]))
        and not (is_within(paths.blocks, path) or is_within(path, paths.blocks))
    ]


def _best_run(shell: Shell, paths: Paths, name: str) -> _Run:
    """The run in which the blocks' stand-ins return what the model's loop expects of a block."""
    run = _Run(0)
    for path, module in shell.model.named_modules():
        module.register_forward_pre_hook(lambda *_, path=path: run.called.append(path))
    unembedding = shell.model.get_submodule(paths.unembedding)
    unembedding.forward = lambda x: run.unembed(x, len(unembedding.weight))
    tokens = torch.full((_BATCH, _LENGTH), 3, device="cpu")
    runs, errors = [], []
    for n_outputs in _OUTPUT_COUNTS:
        run = _Run(n_outputs)
        try:
            run.logits = shell.run(tokens, run.on_block).logits
        except Exception as error:  # the model's own code, given what it may not expect
            errors.append(" ".join(str(error).split()))
            continue
        if run.calls and run.keeps_shapes:
            runs.append(run)
            if run.is_chained:
                return run
    if not runs:
        raise _no_blocks(name, errors[0] if errors else f"{paths.blocks} change its shape")
    return runs[0]


def _no_blocks(name: str, cause: str) -> ModelError:
    return ModelError(
        f"{name} is not supported, since it does not pass one residual through one list of "
        f"blocks, and so has no layers ({cause})."
    )


def _sizes_of(block: nn.Module) -> BlockSizes:
    shapes = [weight.shape for weight in block.parameters()]
    widest = max((size for shape in shapes for size in shape), default=0)
    return BlockSizes(sum(shape.numel() for shape in shapes), widest)


def _layout_of(hidden: Tensor) -> Residual:
    sizes = list(hidden.shape)
    if not {_BATCH, _LENGTH} <= set(sizes):
        raise ValueError("its blocks are given more rows than it has tokens")
    axes = sizes.index(_BATCH), sizes.index(_LENGTH)
    return Residual(axes, tuple(size for axis, size in enumerate(sizes) if axis not in axes))


def _loop_fault(run: _Run, depth: int) -> str | None:
    if [call.block for call in run.calls] != list(range(depth)):
        return "it does not run each block once, in order"
    if run.residual.shape[:-1] != (_BATCH, _LENGTH):
        return "its residual is not one vector for each token"
    if not run.is_chained:
        return "it changes the residual between blocks"
    given = (x for call in run.calls for x in (*call.arguments, *call.keywords.values()))
    if any(x is _SECOND_OUTPUT for x in given):
        return "its blocks hand each other more than the residual"
    return None


def _has_nan(arguments: Any) -> bool:
    tensors: list[Tensor] = []
    map_tensors(tensors.append, arguments)
    return any(x.isnan().any() for x in tensors)


def _never_called(module: nn.Module, called: list[str], path: str = "") -> list[str]:
    """The outermost modules with weights in which nothing ran. `called` ends with the blocks."""
    found = []
    for name, child in module.named_children():
        inner = f"{path}.{name}".lstrip(".")
        if not any(is_within(each, inner) for each in called):
            found += [inner] if any(True for _ in tensors_of(child)) else []
        elif inner != called[-1]:
            found += _never_called(child, called, inner)
    return found


def _noise(*shape: int, seed: int = 0) -> Tensor:
    return checks.noise(*shape, like=torch.empty(0, dtype=torch.float32, device="cpu"), seed=seed)
