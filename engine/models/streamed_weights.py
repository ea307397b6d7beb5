"""The weights of a model that is larger than memory."""

from contextlib import nullcontext

import torch

from tailrace.engine.models.checkpoint import Checkpoint
from tailrace.engine.models.weights import Weights


class StreamedWeights(Weights):
    """Weights of which only a few blocks are in memory at a time."""

    def __init__(
        self, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype, whole_tables: bool
    ) -> None:
        super().__init__(checkpoint, range(0), device, dtype, whole_tables)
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
        for table in self._tables.values():
            table.forget()
        vars(self).pop("head", None)
        self.read(layers)
