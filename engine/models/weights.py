"""One stage's weights: transformers' own blocks, fused, and filled straight from the checkpoint."""

from functools import cached_property
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.func import functional_call

from tailrace.engine.errors import ModelError
from tailrace.engine.mixing import Mixer, mixing
from tailrace.engine.models.build import fill
from tailrace.engine.models.checkpoint import Checkpoint
from tailrace.engine.models.experts import is_experts, waits_for_counts
from tailrace.engine.models.fused import fuse
from tailrace.engine.models.projections import load_projections
from tailrace.engine.models.shell import BlockInputs, Shell
from tailrace.engine.models.tables import EmbeddingWeight, LazyTable
from tailrace.kernels.head import Head
from tailrace.kernels.precision import full_float32


class _Entrance(NamedTuple):
    """What comes before the first block, in one precision."""

    shell: Shell
    embeddings: list[EmbeddingWeight]


class Weights:
    """What it takes to make `layers`: the embedding for layer 0, and block ℓ for layer ℓ.

    Embeddings are read on first use, and without `whole_tables` only the rows that are used.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        layers: range,
        device: torch.device,
        dtype: torch.dtype,
        whole_tables: bool = True,
    ) -> None:
        if checkpoint.whole_only:
            raise ModelError(f"{checkpoint.name} cannot run by blocks: {checkpoint.whole_only}.")
        self.checkpoint, self.dtype, self._whole_tables = checkpoint, dtype, whole_tables
        self.like = torch.empty(0, device=device, dtype=dtype)
        self._tables: dict[str, LazyTable] = {}
        self._entrances: dict[torch.dtype, _Entrance] = {}
        positions = torch.tensor([1, 7, 100], device=device) % checkpoint.context
        self._sample = self._inputs(positions * 0, positions, torch.float32, blank=True)
        self.blocks = {layer: self.load_block(layer) for layer in layers if layer > 0}

    @full_float32()
    def load_block(self, layer: int) -> nn.Module:
        """Read the block that makes `layer`. It is not kept, and any thread may call this."""
        checkpoint = self.checkpoint
        block, path = checkpoint.empty_blocks.make(layer), checkpoint.empty_blocks.path(layer)
        # A CPU's half precision gains nothing, and so keeps transformers' own rounding.
        if self.like.is_cuda or self.dtype == torch.float32:
            attention = (each for each in checkpoint.mixings[layer] if each.kind == "attention")
            d_head = next((each.shape[1] - each.d_value for each in attention), 0)
            fuse(block, self._sample_angles(layer), d_head, merges=not checkpoint.in_memory)
        load_projections(block, path, checkpoint, self.like)
        fill(block, path, checkpoint, self.like)
        return block

    def inputs(
        self, tokens: Tensor, positions: Tensor, dtype: torch.dtype, *, embed: bool = True
    ) -> BlockInputs:
        """Layer 0 and every block's arguments, from token ids and their positions, each [rows].

        Without `embed`, layer 0 is not wanted, and no embedding is read unless the arguments
        come from one.
        """
        reads = embed or self.checkpoint.structure.arguments_read_tokens
        return self._inputs(tokens, positions, dtype, blank=not reads)

    @cached_property
    def suits_graphs(self) -> bool:
        """Whether a pass can be recorded as a CUDA graph, in which the host reads nothing."""
        modules = (module for block in self.blocks.values() for module in block.modules())
        return not any(waits_for_counts(module, self.like) for module in modules)

    def outer_modules(self, dtype: torch.dtype) -> nn.Module:
        """The model that `inputs` runs in this precision, to hook by path. It has no blocks."""
        model: nn.Module = self._entrance(dtype).shell.model
        return model

    @full_float32()
    def run_block(self, layer: int, x: Tensor, inputs: BlockInputs, mixer: Mixer) -> Tensor:
        """Layer `layer` from the one before, for rows `x` [rows, d_model], in their precision."""
        block = self.blocks[layer]
        arguments, keywords = inputs.of(layer)
        arguments = x.unsqueeze(0), *arguments
        with mixing(mixer):
            if x.dtype == self.dtype:
                y = block(*arguments, **keywords)
            else:
                y = functional_call(block, _widened(block, x.dtype), arguments, keywords)
        hidden: Tensor = y if isinstance(y, Tensor) else y[0]
        return hidden.squeeze(0).to(x.dtype)  # Mamba's blocks give float32 at any precision

    @cached_property
    def head(self) -> Head:
        """The final norm and the whole unembedding."""
        checkpoint, n_tokens = self.checkpoint, self.checkpoint.vocab_size
        table = self._table(f"{checkpoint.paths.unembedding}.weight")
        unembed = table.tensor[:n_tokens] if table.whole else cast(Tensor, table)
        return checkpoint.whole_head(unembed, self.like.device)

    @full_float32()  # the angles are a product, and TF32 holds no position past 2,048 exactly
    def _inputs(
        self, tokens: Tensor, positions: Tensor, dtype: torch.dtype, blank: bool
    ) -> BlockInputs:
        entrance = self._entrance(dtype)
        for embedding in entrance.embeddings:
            embedding.is_blank = blank
        calls = entrance.shell.calls(tokens, positions, self.checkpoint.structure.n_outputs)
        hidden = calls[0].hidden.squeeze(0).to(dtype)
        if self.checkpoint.structure.arguments_read_tokens:  # one of them may be this very tensor
            hidden = hidden.clone()
        return BlockInputs(hidden, calls, len(tokens))

    def _entrance(self, dtype: torch.dtype) -> _Entrance:
        if dtype in self._entrances:
            return self._entrances[dtype]
        checkpoint, structure = self.checkpoint, self.checkpoint.structure
        embeddings: list[EmbeddingWeight] = []

        def tensor_for(name: str, empty: Tensor) -> Any:
            path, _, own_name = name.rpartition(".")
            if path not in structure.before_blocks:
                return empty
            module = checkpoint.skeleton.get_submodule(path)
            if isinstance(module, nn.Embedding) and own_name == "weight":
                embeddings.append(EmbeddingWeight(self._table(name), dtype))
                return embeddings[-1]
            if not isinstance(empty, nn.Parameter):
                return checkpoint.filled(name, self.like.to(dtype))
            # A weight is rounded to the model's own precision, even where it is then widened.
            return checkpoint.filled(name, self.like).to(checkpoint.dtype_of(name, dtype))

        shell = checkpoint.empty_blocks.shell(tensor_for)
        return self._entrances.setdefault(dtype, _Entrance(shell, embeddings))

    def _sample_angles(self, layer: int) -> tuple[Tensor, Tensor] | None:
        """A block's cosines and sines [1, rows, width] at a few positions, if it is given such."""
        match self._sample.of(layer)[1].get("position_embeddings"):
            case (Tensor(ndim=3) as cos, Tensor(ndim=3) as sin):
                return cos.cpu(), sin.cpu()
        return None

    def _table(self, name: str) -> LazyTable:
        """Tied tables are one."""
        name = self.checkpoint.holder(name)
        if name not in self._tables:
            self._tables[name] = LazyTable(self.checkpoint, name, self.like, self._whole_tables)
        return self._tables[name]


def _widened(block: nn.Module, dtype: torch.dtype) -> dict[str, Tensor]:
    """A block's parameters in `dtype`. Linear maps and experts widen their own, one at a time."""
    return {
        name: weight.to(dtype)
        for path, module in block.named_modules()
        if not is_experts(module)
        for name, weight in module.named_parameters(path, recurse=False)
    }
