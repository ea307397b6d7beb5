"""One stage's weights: transformers' own blocks, fused, and filled straight from the checkpoint."""

import copy
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tailrace.engine.attention import Attend
from tailrace.engine.models.build import empty_model
from tailrace.engine.models.checkpoint import Checkpoint
from tailrace.engine.models.fused import fuse
from tailrace.engine.models.projections import load_projections
from tailrace.kernels.head import Head
from tailrace.kernels.precision import full_float32

# Cosines and sines [1, rows, width], by the type of block. The key is None if all have the same.
Rotary: TypeAlias = dict[str | None, tuple[Tensor, Tensor]]


class BlockInputs:
    """What the model hands its blocks for some rows. `hidden` is layer 0, if it was asked for."""

    def __init__(self, hidden: Tensor, angles: Rotary) -> None:
        self.hidden, self.angles = hidden, angles

    def take(self, rows: Tensor) -> "BlockInputs":
        """The same for some of these rows."""
        angles = {k: (cos[:, rows], sin[:, rows]) for k, (cos, sin) in self.angles.items()}
        return BlockInputs(torch.empty(0), angles)


class Weights:
    """What it takes to make `layers`: the embedding for layer 0, and block ℓ for layer ℓ."""

    def __init__(
        self, checkpoint: Checkpoint, layers: range, device: torch.device, dtype: torch.dtype
    ) -> None:
        self.checkpoint, self.family, self.dtype = checkpoint, checkpoint.family, dtype
        self.like = torch.empty(0, device=device, dtype=dtype)
        self._tables: dict[str, Tensor] = {}
        self._empty_model = empty_model(checkpoint)
        # The angles' frequencies are computed and not stored, so the empty model lacks them.
        empty_rotary = getattr(self._empty_model, "rotary_emb", None)
        self._rotary = empty_rotary and type(empty_rotary)(self._empty_model.config)
        self._sample_rotary = self.rotary(torch.tensor([1, 7, 100]), torch.float32)
        self._rotary = self._rotary and self._rotary.to(device)
        self.blocks = {layer: self.load_block(layer) for layer in layers if layer > 0}

    @full_float32()
    def load_block(self, layer: int) -> nn.Module:
        """Read the block that makes `layer`. It is not kept, and any thread may call this."""
        path, config = f"{self.family.blocks}.{layer - 1}", self._empty_model.config
        shared = {id(config): config}  # not copied
        block: nn.Module = copy.deepcopy(self._empty_model.get_submodule(path), shared)
        # A CPU's half precision gains nothing, and so keeps transformers' own rounding.
        if self.like.is_cuda or self.dtype == torch.float32:
            fuse(block, self._angles(layer, self._sample_rotary), self.checkpoint.key_shape[1])
        load_projections(block, path, self.checkpoint, self.like)
        norms = {
            name: self.checkpoint.tensor(f"{path}.{name}", empty.shape, self.like)
            for name, empty in block.named_parameters()
        }
        block.load_state_dict(norms, strict=False, assign=True)
        return block.requires_grad_(False)

    def inputs(
        self, tokens: Tensor, positions: Tensor, dtype: torch.dtype, *, embed: bool = True
    ) -> BlockInputs:
        """Layer 0 and the blocks' arguments, from token ids and their positions, each [rows]."""
        hidden = self.embed(tokens, positions, dtype) if embed else torch.empty(0)
        return BlockInputs(hidden, self.rotary(positions, dtype))

    def embed(self, tokens: Tensor, positions: Tensor, dtype: torch.dtype) -> Tensor:
        """Layer 0, [rows, d_model], from token ids and their positions, each [rows]."""
        family, checkpoint = self.family, self.checkpoint
        table = self._table(f"{family.embedding}.weight", checkpoint.vocab_size)
        x = F.embedding(tokens, table).to(dtype)
        if family.scales_embedding:
            x *= torch.tensor(checkpoint.d_model**0.5).to(dtype)
        if family.position_embedding:
            table = self._table(f"{family.position_embedding}.weight", checkpoint.context)
            x += F.embedding(positions, table)
        return x

    @full_float32()  # the angles are a product, and TF32 holds no position past 2,048 exactly
    def rotary(self, positions: Tensor, dtype: torch.dtype) -> Rotary:
        """The rotary embedding's cosines and sines at `positions` [rows]."""
        if self._rotary is None:
            return {}
        like = positions.new_empty(0, dtype=dtype)
        block_types = getattr(self._rotary, "layer_types", None)
        if block_types is None:
            return {None: self._rotary(like, positions[None])}
        return {kind: self._rotary(like, positions[None], kind) for kind in block_types}

    @full_float32()
    def run_block(self, layer: int, x: Tensor, inputs: Any, attend: Attend) -> Tensor:
        """Layer `layer` from the one before, for rows `x` [rows, d_model], in their precision."""
        block = self.blocks[layer]
        rotary = inputs.angles if isinstance(inputs, BlockInputs) else inputs
        options: dict[str, Any] = {"attend": attend, "attention_mask": None}
        if angles := self._angles(layer, rotary):
            options["position_embeddings"] = angles
        if x.dtype == self.dtype:
            y: Tensor = block(x.unsqueeze(0), **options)
        else:  # the linear maps, which hold no parameters, widen their own weights one at a time
            norms = {name: weight.to(x.dtype) for name, weight in block.named_parameters()}
            y = torch.func.functional_call(block, norms, (x.unsqueeze(0),), options)
        return y.squeeze(0)

    @cached_property
    def head(self) -> Head:
        """The final norm and the whole unembedding."""
        checkpoint = self.checkpoint
        return replace(
            checkpoint.head([]).to(self.like.device),
            tokens=torch.arange(checkpoint.vocab_size),
            unembed=self._table(checkpoint.unembedding_name, checkpoint.vocab_size),
        )

    def _angles(self, layer: int, rotary: Rotary) -> tuple[Tensor, Tensor] | None:
        if not rotary:
            return None
        return rotary[None if None in rotary else self.checkpoint.config.layer_types[layer - 1]]

    def _table(self, name: str, rows: int) -> Tensor:
        """An embedding or the unembedding, read on first use and once if they are tied."""
        if name not in self._tables:
            shape = rows, self.checkpoint.d_model
            self._tables[name] = self.checkpoint.tensor(name, shape, self.like)
        return self._tables[name]
