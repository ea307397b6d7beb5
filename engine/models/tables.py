"""Embeddings and the unembedding: tables of which a pass may need only a few rows."""

from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tailrace.engine.models.checkpoint import Checkpoint

_ROWS_PER_READ = 64  # the pages round each row are mapped too, until the file is closed


class LazyTable:
    """A table that is read on first use: all of it if `whole`, and else the rows that are used."""

    def __init__(self, checkpoint: Checkpoint, name: str, like: Tensor, whole: bool) -> None:
        self.checkpoint, self.name, self.like, self.whole = checkpoint, name, like, whole
        self.shape = checkpoint.shape_of(name)

    @cached_property
    def tensor(self) -> Tensor:
        return self.checkpoint.tensor(self.name, self.shape, self.like)

    def forget(self) -> None:
        vars(self).pop("tensor", None)

    def __len__(self) -> int:
        return self.checkpoint.vocab_size

    def __getitem__(self, rows: slice | list[int]) -> Tensor:
        """Some rows, from the checkpoint. So a head can use this in place of its unembedding."""
        ids = list(range(len(self))[rows]) if isinstance(rows, slice) else rows
        return self.checkpoint.rows(self.name, ids).to(self.like)

    def look_up(self, ids: Tensor) -> Tensor:
        """The rows [*ids.shape, width]."""
        if self.whole:
            return F.embedding(ids, self.tensor)
        distinct, places = ids.unique(return_inverse=True)
        rows = [self[part.tolist()] for part in distinct.split(_ROWS_PER_READ)]
        return F.embedding(places, torch.cat(rows))


class EmbeddingWeight:
    """Stands in for an embedding module's weight, so that the module's own code still runs.

    It gives a table's rows in `dtype`. While `is_blank` it gives zeros, and reads nothing.
    """

    def __init__(self, table: LazyTable, dtype: torch.dtype) -> None:
        self.table, self.dtype, self.is_blank = table, dtype, False
        self.device, self.shape = table.like.device, table.shape

    def __getitem__(self, ids: Tensor) -> Tensor:
        if self.is_blank:
            return ids.new_zeros(*ids.shape, self.shape[1], dtype=self.dtype)
        return self.table.look_up(ids).to(self.dtype)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, arguments: tuple[Any, ...], keywords: Any = None
    ) -> Any:
        if function is not F.embedding or (keywords or {}).get("max_norm") is not None:
            return NotImplemented
        ids, weight = arguments[:2]
        return weight[ids]
