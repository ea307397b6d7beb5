"""The weights of a model that is larger than memory."""

from contextlib import nullcontext
from typing import cast

import torch
from torch import Tensor

from tailrace.engine.models.checkpoint import Checkpoint
from tailrace.engine.models.weights import Weights

_ROWS_PER_READ = 64  # the pages round each row are mapped too, until the file is closed


class StreamedWeights(Weights):
    """Weights of which only a few blocks are in memory at a time."""

    def __init__(
        self, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype, whole_tables: bool
    ) -> None:
        super().__init__(checkpoint, range(0), device, dtype)
        self._whole_tables = whole_tables
        # Copies on a stream of their own run beside the kernels.
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def read(self, layers: range) -> None:
        """Load these layers' blocks. It is safe beside a thread that computes with others."""
        for layer in layers:
            if layer and layer not in self.blocks:
                with torch.cuda.stream(self._stream) if self._stream else nullcontext():
                    block = self.load_block(layer)
                if self._stream:
                    self._stream.synchronize()
                self.blocks = self.blocks | {layer: block}

    def hold_only(self, layers: range) -> None:
        """Free every other block and the tables, and load what these layers lack."""
        if self._stream:  # the next read will reuse the memory that queued kernels still need
            torch.cuda.synchronize(self.like.device)
        for layer in [layer for layer in self.blocks if layer not in layers]:
            self.blocks.pop(layer).to("meta")  # at once, though the module may be in a cycle
        self._tables.clear()
        vars(self).pop("head", None)
        self.read(layers)

    def embed(self, tokens: Tensor, positions: Tensor, dtype: torch.dtype) -> Tensor:
        if self._whole_tables:
            return super().embed(tokens, positions, dtype)
        name = f"{self.family.embedding}.weight"
        ids, places = tokens.unique(return_inverse=True)
        table = _TableOnDisk(self.checkpoint, name, self.like)
        self._tables[name] = torch.cat([table[part.tolist()] for part in ids.split(_ROWS_PER_READ)])
        try:
            return super().embed(places, positions, dtype)
        finally:
            del self._tables[name]

    def _table(self, name: str, rows: int) -> Tensor:
        if self._whole_tables or name in self._tables or name != self.checkpoint.unembedding_name:
            return super()._table(name, rows)
        return cast(Tensor, _TableOnDisk(self.checkpoint, name, self.like))


class _TableOnDisk:
    """Stands in for a table of the vocabulary, which is only ever taken some rows at a time."""

    def __init__(self, checkpoint: Checkpoint, name: str, like: Tensor) -> None:
        self.checkpoint, self.name, self.like = checkpoint, name, like

    def __len__(self) -> int:
        return self.checkpoint.vocab_size

    def __getitem__(self, rows: slice | list[int]) -> Tensor:
        ids = list(range(len(self))[rows]) if isinstance(rows, slice) else rows
        return self.checkpoint.rows(self.name, ids).to(self.like)
