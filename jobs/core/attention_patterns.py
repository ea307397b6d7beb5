"""One block's attention weights: a tensor that can also draw itself."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.token_texts import token_label
from tailrace.jobs.pages.page import in_notebook, render_view

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_SHOWN_WEIGHTS = 1 << 20  # in a notebook, where each takes about three bytes
_LEVELS = 2**16 - 1
_MOST_LABELS, _PANELS_PER_ROW = 48, 4


class AttentionPatterns(Tensor):
    """Float32 [heads, queries, keys]. What is computed, copied or saved from it is plain."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    tokens: list[str]
    block: int

    @staticmethod
    def of(weights: Tensor, tokens: list[str], block: int) -> "AttentionPatterns":
        patterns = weights.as_subclass(AttentionPatterns)
        patterns.tokens, patterns.block = tokens, block
        return patterns

    def plot(self, head: int | None = None) -> "Figure":
        """Draw every head's pattern or, with the tokens on its axes, that of one `head`."""
        from tailrace.jobs.core import figures  # matplotlib is slow to import

        if head not in (None, *range(len(self))):
            raise InputError(f"there is no head {head!r}: they are 0 to {len(self) - 1}.")
        heads = list(range(len(self))) if head is None else [head]
        n_tokens = len(self.tokens)
        labelled = len(heads) == 1 and n_tokens <= _MOST_LABELS
        side = max(5, 3 + 0.16 * n_tokens) if labelled else 5 if len(heads) == 1 else 2
        columns = min(len(heads), _PANELS_PER_ROW)
        figure, axes = figures.new_figure(
            len(heads), columns=columns, width=side, height=side - 0.3
        )
        figure.set_layout_engine("compressed")  # the panels are square
        labels = [figures.literal(token_label(token), 12) for token in self.tokens]
        for number, ax in zip(heads, axes, strict=True):
            image = ax.imshow(self[number].numpy(), "Blues", vmin=0, vmax=1)
            figures.title(ax, f"Head {self.block}.{number}")
            if labelled:
                ax.set_xticks(range(n_tokens), labels, rotation=90, size=8)
                ax.set_yticks(range(n_tokens), labels, size=8)
            else:
                ax.locator_params(integer=True, nbins=4)
        figure.supxlabel("Key: the position that is read", fontsize=9)
        figure.supylabel("Query: the position that reads", fontsize=9)
        scale = figures.color_scale(figure, axes, image, "Attention weight")
        figures.mark(scale, 1 / n_tokens, "Even, at the\nlast query")
        return figure

    def _repr_html_(self) -> str:
        n_heads, n_tokens, _ = self.shape
        n_queries = min(n_tokens, max(1, _MOST_SHOWN_WEIGHTS // (n_heads * n_tokens)))
        weights = (self[:, -n_queries:].numpy() * _LEVELS).round().astype(np.uint16)
        data = {"block": self.block, "tokens": self.tokens, "heads": n_heads}
        data |= {"queries": n_queries, "weights": weights, "levels": _LEVELS}
        page = render_view("attention", f"Attention in block {self.block}", data, ["attention"])
        return in_notebook(page, min(760, 360 + 92 * math.ceil(n_heads / 12) + n_tokens // 2))

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._plain())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)  # so that `torch.load` takes it

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    def _plain(self) -> Tensor:
        return self.as_subclass(Tensor)
