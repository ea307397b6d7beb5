"""The logit lens over the whole vocabulary, at each layer and position of one prompt."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from tailrace.engine.arguments import is_whole, require
from tailrace.engine.edits import Edit
from tailrace.engine.model import Model
from tailrace.engine.parallel.devices import count_gpus, pick_device
from tailrace.engine.request import Ints
from tailrace.jobs.core.common_settings import StoreOrPath
from tailrace.jobs.core.lens_grid import (
    MOST_COLUMNS,
    LensGrid,
    TopTokens,
    ranked_columns,
    with_texts,
)
from tailrace.jobs.core.result import Result
from tailrace.jobs.core.token_texts import Speller, token_label
from tailrace.jobs.core.top_tokens import Likeliest, likeliest
from tailrace.jobs.core.translators import Translators
from tailrace.kernels.head import Head
from tailrace.kernels.precision import full_float32


def prompt_lens(
    model: Model,
    ids: Ints,
    head: Head,
    *,
    top: int,
    layers: list[int] | None,
    tuned: StoreOrPath | Result | None,
    edits: Sequence[Edit],
) -> TopTokens:
    """The `top` likeliest next tokens, by each of `layers`, after each of the tokens `ids`."""
    checkpoint = model.checkpoint
    device = pick_device(model.placement.device if count_gpus() else "cpu")  # Ray's may have some
    most, depth = checkpoint.vocab_size, checkpoint.depth
    require(is_whole(top) and 0 < top <= most, "top", top, f"a number from 1 to {most}")
    maps = None if tuned is None else Translators.open(tuned, checkpoint, layers or [])
    layers = layers or (maps.layers if maps else list(range(1, depth + 1)))
    residuals = model.activations([ids], layers, tokens="all", edits=edits)
    rows = [residuals[layer].float() for layer in layers]
    if maps:
        with full_float32():
            rows = [maps.at(layer, x.device)(x) for layer, x in zip(layers, rows, strict=True)]
    found = likeliest(torch.cat(rows), head, int(top), device)

    speller, shape = Speller.of(model.tokenizer), (len(layers), len(ids), int(top))
    layer, position, _ = np.indices(shape).reshape(3, -1)
    places = {"layer": np.array(layers)[layer], "position": position}
    details = with_texts(pa.table(places | ranked_columns(found)), speller)
    last = details.filter((pc.field("rank") == 1) & (pc.field("position") == len(ids) - 1))
    shown = slice(-MOST_COLUMNS, None)
    cut = f"Only the last of the {len(ids):,} positions are shown. The details have all."
    return TopTokens(
        last.select(["layer", "probability", "token_id", "token"]),
        details,
        {"model": checkpoint.name, "top": int(top), "layers": layers}
        | {"tuned": maps and maps.fingerprint},
        title=f"{'Tuned' if maps else 'Logit'} lens: the likeliest next token",
        notes=[cut] if len(ids) > MOST_COLUMNS else [],
        grid=LensGrid.of(
            Likeliest(*(each.reshape(shape)[:, shown] for each in found)),
            speller,
            layers=layers,
            depth=depth,
            after=list(map(token_label, speller.text(ids)[shown])),
            following=np.append(ids[1:], -1)[shown],
        ),
    )
