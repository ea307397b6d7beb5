"""The logit lens over the whole vocabulary, at each layer and position of one prompt."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from tailrace.engine.arguments import is_whole, require
from tailrace.engine.edits import Edit
from tailrace.engine.model import Model
from tailrace.jobs.core.result import Result

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_ROWS_PER_PRODUCT = 256  # their logits are held together
_MOST_DRAWN_POSITIONS = 24


def prompt_lens(
    model: Model, ids: np.ndarray, layers: list[int], top: int, edits: Sequence[Edit]
) -> Result:
    """The `top` likeliest next tokens, by each of `layers`, after each of the tokens `ids`."""
    most = model.checkpoint.vocab_size
    require(is_whole(top) and 0 < top <= most, "top", top, f"a number from 1 to {most}")
    rows = torch.cat(list(model.activations([ids], layers, tokens="all", edits=edits).values()))
    best = [model.unembed(x).softmax(-1).topk(int(top)) for x in rows.split(_ROWS_PER_PRODUCT)]
    token_ids = torch.cat([x.indices for x in best]).flatten().tolist()
    texts = {token: model.tokenizer.decode([token]) for token in {*token_ids, *ids.tolist()}}
    layer, position, rank = np.indices([len(layers), len(ids), top]).reshape(3, -1)
    details = pa.table(
        {
            "layer": np.array(layers)[layer],
            "position": position,
            "rank": rank + 1,
            "token_id": token_ids,
            "token": [texts[token] for token in token_ids],
            "probability": torch.cat([x.values for x in best]).flatten().numpy(),
        }
    )
    likeliest = details.filter(pc.field("rank") == 1)
    last = likeliest.filter(pc.field("position") == len(ids) - 1)
    return Result(
        last.select(["layer", "probability", "token_id", "token"]),
        details,
        {"model": model.checkpoint.name, "top": int(top), "layers": layers},
        title="Logit lens: the likeliest next token",
        draw=partial(_draw, likeliest, layers, [texts[token] for token in ids.tolist()]),
    )


def _draw(likeliest: pa.Table, layers: list[int], prompt: list[str]) -> "Figure":
    """A grid of layers by the last positions, with each one's likeliest token."""
    from tailrace.jobs.core import figures  # matplotlib is slow to import

    shown = slice(-_MOST_DRAWN_POSITIONS, None)
    tokens, probabilities = (
        np.array(likeliest[name].to_pylist(), kind).reshape(len(layers), -1)[:, shown]
        for name, kind in (("token", object), ("probability", float))
    )
    width, height = 2 + 0.7 * tokens.shape[1], 1.4 + 0.24 * len(layers)
    figure, (ax,) = figures.new_figure(width=width, height=height)
    image = ax.imshow(probabilities, cmap="Blues", vmin=0, vmax=1, aspect="auto", origin="lower")
    for (row, column), token in np.ndenumerate(tokens):
        color = "white" if probabilities[row, column] > 0.6 else figures.INK
        ax.text(column, row, figures.literal(token, 10), ha="center", va="center", size=7, c=color)
    labels = [figures.literal(token, 10) for token in prompt[shown]]
    ax.set_xticks(range(len(labels)), labels, rotation=45, ha="right")
    ax.set_yticks(range(len(layers)), list(map(str, layers)))
    ax.set(xlabel="After this token", ylabel="Layer")
    figure.colorbar(image, label="Probability")
    return figure
