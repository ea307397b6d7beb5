"""How much memory a model's parts take, from its config alone, and what fits beside them."""

from dataclasses import dataclass

import psutil
import torch

from tailrace.engine.checkpoint import Checkpoint
from tailrace.engine.families import FAMILIES
from tailrace.engine.weights import skeleton

# Past these, a batch is no faster: a CPU's falls out of cache, and a GPU is already full.
_MAX_BATCH_ROWS = {"cpu": 1024, "cuda": 16384}
_MIN_BATCH_ROWS = 16


@dataclass(frozen=True, kw_only=True)
class Sizes:
    """Counts of numbers, not of bytes."""

    block: int
    embedding: int
    unembedding: int
    keys_and_values: int  # for one token in one block
    activations: int  # the most that one row holds while it is inside a block

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Sizes":
        family = FAMILIES[checkpoint.config.model_type]
        weights = list(getattr(skeleton(checkpoint), family.blocks)[0].parameters())
        widest = max(max(weight.shape) for weight in weights)
        positions = checkpoint.context if family.position_embedding else 0
        kv_heads, d_head = checkpoint.key_shape
        return cls(
            block=sum(weight.numel() for weight in weights),
            embedding=(checkpoint.vocab_size + positions) * checkpoint.d_model,
            unembedding=checkpoint.vocab_size * checkpoint.d_model,
            keys_and_values=2 * kv_heads * d_head,
            activations=4 * widest + 8 * checkpoint.d_model,
        )

    def batch_rows(self, spare_bytes: int, device_type: str, dtype: torch.dtype) -> int:
        """A batch may take a quarter of the memory that the weights leave."""
        rows = spare_bytes // 4 // (self.activations * dtype.itemsize)
        return max(_MIN_BATCH_ROWS, min(rows, _MAX_BATCH_ROWS[device_type]))

    def cache_rows(self, spare_bytes: int, blocks: int, dtype: torch.dtype) -> int:
        """So may the prefix cache of a stage with this many blocks."""
        return max(0, spare_bytes // 4 // (self.keys_and_values * max(blocks, 1) * dtype.itemsize))


def free_bytes(device: torch.device) -> int:
    if device.type == "cpu":
        return int(psutil.virtual_memory().available)
    idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + idle
