"""One stage's weights: transformers' own blocks, filled straight from the checkpoint.

transformers takes seconds to import, so that waits until a model is built: readouts need none.
"""

import copy
from collections.abc import Callable
from dataclasses import replace
from functools import cache, cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tailrace.engine.errors import ModelError
from tailrace.engine.models.checkpoint import Checkpoint
from tailrace.engine.models.families import FAMILIES
from tailrace.engine.models.fused import make_lean
from tailrace.kernels.head import Head
from tailrace.kernels.linear import linear

# (query, key, value, scale, softcap, window), each tensor [rows, heads, d_head]
Attend = Callable[[Tensor, Tensor, Tensor, float, float | None, int | None], Tensor]
Rotary = dict[str | None, tuple[Tensor, Tensor]]

# Compiling takes about as long as a GPU needs for this many operations, so short jobs skip it.
COMPILE_AFTER_FLOP = 1e16
_COMPILE_MIN_ROWS = 1024


def _tree_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    attend: Attend,
    scaling: float,
    softcap: float | None = None,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    q, k, v = (x[0].transpose(0, 1) for x in (query, key, value))
    return attend(q, k, v, scaling, softcap, sliding_window)[None], None


@cache
def attention_name() -> str:
    """The `attn_implementation` under which a block hands its attention to an `attend` keyword."""
    from transformers import AttentionInterface

    AttentionInterface.register("tailrace_tree", torch.compiler.disable(_tree_attention))
    return "tailrace_tree"


def _linears(model: nn.Module) -> dict[str, Any]:
    from transformers.pytorch_utils import Conv1D

    return {name: m for name, m in model.named_modules() if isinstance(m, nn.Linear | Conv1D)}


class Linear(nn.Module):
    """A block's linear map. An adapter stays apart: merged, bfloat16 would round it away."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.weight = nn.Buffer(weight)
        self.bias = None if bias is None else nn.Buffer(bias)
        self.down: Tensor | None
        self.up: Tensor | None
        self.register_buffer("down", None)
        self.register_buffer("up", None)

    def forward(self, x: Tensor) -> Tensor:
        y = linear(x, self.weight, self.bias)
        if self.down is None or self.up is None:
            return y
        return y + linear(linear(x, self.down), self.up)


def skeleton(checkpoint: Checkpoint) -> Any:
    """Transformers' base model, with no memory behind its weights."""
    from transformers import AutoModel

    options = {"attn_implementation": attention_name(), "trust_remote_code": False}
    with torch.device("meta"):
        config = copy.deepcopy(checkpoint.config)
        return AutoModel.from_config(config, **options).eval()


class Weights:
    """What it takes to make `layers`: the embedding for layer 0, block ℓ for layer ℓ."""

    def __init__(
        self, checkpoint: Checkpoint, layers: range, device: torch.device, dtype: torch.dtype
    ) -> None:
        self.checkpoint, self.dtype = checkpoint, dtype
        self.family = FAMILIES[checkpoint.config.model_type]
        self.flop = 0.0
        self.like = torch.empty(0, device=device, dtype=dtype)
        self._tables: dict[str, Tensor] = {}
        model = skeleton(checkpoint)
        self._check_adapter(model)
        rotary = getattr(model, "rotary_emb", None)
        self._rotary = None if rotary is None else type(rotary)(model.config).to(device)
        blocks = getattr(model, self.family.blocks)
        self.blocks = {layer: self._fill(blocks[layer - 1], layer - 1) for layer in layers if layer}
        self._compiled = torch.compile(_call, dynamic=True) if device.type == "cuda" else None

    def embed(self, tokens: Tensor, positions: Tensor, dtype: torch.dtype) -> Tensor:
        family, checkpoint = self.family, self.checkpoint
        table = self._table(f"{family.embedding}.weight", checkpoint.vocab_size)
        x = F.embedding(tokens, table).to(dtype)
        if family.scales_embedding:
            x *= torch.tensor(checkpoint.d_model**0.5).to(dtype)
        if family.position_embedding:
            table = self._table(f"{family.position_embedding}.weight", checkpoint.context)
            x += F.embedding(positions, table)
        return x

    def rotary(self, positions: Tensor, dtype: torch.dtype) -> Rotary:
        """The rotary angles' cosines and sines, for each kind of block that has its own."""
        if self._rotary is None:
            return {}
        like, kinds = self.like.to(dtype), getattr(self._rotary, "layer_types", None)
        if kinds is None:
            return {None: self._rotary(like, positions[None])}
        return {kind: self._rotary(like, positions[None], kind) for kind in kinds}

    def run_block(self, layer: int, x: Tensor, rotary: Rotary, attend: Attend) -> Tensor:
        """Layer `layer` from the one before, for rows `x` [rows, d_model], in their precision."""
        block = self.blocks[layer]
        options: dict[str, Any] = {"attend": attend, "attention_mask": None}
        if rotary:
            kind = None if None in rotary else self.checkpoint.config.layer_types[layer - 1]
            options["position_embeddings"] = rotary[kind]
        if x.dtype != self.dtype:
            upcast = {name: weight.to(x.dtype) for name, weight in block.state_dict().items()}
            y: Tensor = torch.func.functional_call(block, upcast, (x[None],), options)
            return y[0]
        self.flop += 2 * len(x) * self._block_size
        large = len(x) >= _COMPILE_MIN_ROWS and self.flop >= COMPILE_AFTER_FLOP
        call = self._compiled if self._compiled and large and not x.requires_grad else _call
        return call(block, x[None], options)[0]

    @cached_property
    def head(self) -> Head:
        checkpoint = self.checkpoint
        return replace(
            checkpoint.head([]).to(self.like.device),
            tokens=torch.arange(checkpoint.vocab_size),
            unembed=self._table(checkpoint.unembedding_name, checkpoint.vocab_size),
        )

    @cached_property
    def _block_size(self) -> int:
        return sum(x.numel() for x in next(iter(self.blocks.values())).state_dict().values())

    def _table(self, name: str, rows: int) -> Tensor:
        """An embedding or the unembedding, read on first use and once if they are tied."""
        if name not in self._tables:
            shape = rows, self.checkpoint.d_model
            self._tables[name] = self.checkpoint.tensor(name, shape, self.like)
        return self._tables[name]

    def _fill(self, block: nn.Module, index: int) -> nn.Module:
        prefix, adapter = f"{self.family.blocks}.{index}", self.checkpoint.adapter
        weights = {
            name: self.checkpoint.tensor(f"{prefix}.{name}", empty.shape, self.like)
            for name, empty in block.named_parameters()
        }
        block.load_state_dict(weights, assign=True)
        for name, module in _linears(block.requires_grad_(False)).items():
            transposed = not isinstance(module, nn.Linear)  # as GPT-2 keeps them
            weight = module.weight.T.contiguous() if transposed else module.weight
            plain = Linear(weight.detach(), weights.get(f"{name}.bias"))
            if adapter and f"{prefix}.{name}" in adapter.modules:
                down, up = adapter.factors(f"{prefix}.{name}")
                if (len(up), down.shape[1]) != weight.shape:
                    raise ModelError(f"{adapter.name} is an adapter for another size of model.")
                plain.down, plain.up = down.to(self.like), up.to(self.like)
            block.set_submodule(name, plain)
        if self.like.is_cpu and self.dtype == torch.float32:
            make_lean(block)
        return block

    def _check_adapter(self, model: nn.Module) -> None:
        adapter = self.checkpoint.adapter
        if adapter and (strays := sorted(adapter.modules.keys() - _linears(model).keys())):
            raise ModelError(
                f"{adapter.name} adapts {strays[0]}, which {self.checkpoint.name} does not have. "
                "Load it on the model that it was trained on."
            )


def _call(block: nn.Module, x: Tensor, options: dict[str, Any]) -> Tensor:
    y: Tensor = block(x, **options)
    return y
