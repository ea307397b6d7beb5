"""Checking that rows are finite before they are committed."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

_PIECE_BYTES = 1 << 20  # so that the second look at a piece finds it in cache


def all_finite(x: "Tensor") -> bool:
    """Whether a tensor of floats has no infinity and no NaN.

    Read as integers, those are the largest values of either sign, so two maxima decide it with no
    mask. NumPy takes them, since torch would start a team of threads for each writer that asks.
    """
    import torch

    if not x.numel():
        return True
    data = x.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
    infinities = torch.tensor([torch.inf, -torch.inf], dtype=x.dtype).view(torch.uint8).numpy()
    signed, unsigned = f"i{x.itemsize}", f"u{x.itemsize}"
    plus_infinity, minus_infinity = infinities.view(unsigned)
    pieces = (data[start : start + _PIECE_BYTES] for start in range(0, len(data), _PIECE_BYTES))
    return all(
        piece.view(signed).max() < plus_infinity and piece.view(unsigned).max() < minus_infinity
        for piece in pieces
    )
