"""Noticing related items that no rule could recognise.

If a true and a false statement about one town fall in different folds, the probe learns the town
from one and is wrong on the other. Nothing else puts a probe reliably below a blind guess.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from tailrace.engine.sites import Site
from tailrace.jobs.core.items import codes, column
from tailrace.jobs.core.layers import site_column
from tailrace.jobs.core.stats import Array, mean_intervals

_MOST_NAMED = 5


def layers_below_chance(
    layers: Sequence[Site], predicted: Array, truth: Array, groups: Array, chance: float
) -> list[Site]:
    """Those at which the whole interval of `predicted` [layers, items] is under a blind guess.

    With unequal classes `chance` is the commonest one's share, which any noisy probe falls short
    of. So the guess is also held to each layer's own mix of predictions.
    """
    size = max(predicted.max(), truth.max()) + 1
    shares = np.bincount(truth, minlength=size) / len(truth)
    guesses = np.minimum(shares[predicted].mean(1), chance)
    right = predicted == truth
    # Only an accuracy that is well under its guess is worth resampling.
    standard_errors = np.sqrt(guesses * (1 - guesses) / len(truth))
    suspects = np.flatnonzero(right.mean(1) < guesses - standard_errors).tolist()
    intervals = mean_intervals(right[suspects], clusters=groups)
    return [layers[i] for i, x in zip(suspects, intervals, strict=True) if x.high < guesses[i]]


def below_chance_note(layers: list[Site], items: pa.Table, truth: Array, n_folds: int) -> str:
    """The note for those layers. `items` has only the columns that might serve as `group`."""
    opposed = {name: _opposition(items, name, truth, n_folds) for name in items.column_names}
    names = sorted((name for name in opposed if opposed[name] > 0), key=lambda n: -opposed[n])
    advice = "Add a column that is equal for such items, and name it with --group."
    if names:
        listed = ", ".join(map(repr, names[:_MOST_NAMED]))
        advice = f"Keep them together with --group. Columns that would do: {listed}."
    where = (
        f"{site_column(layers)[0]}{'s' if len(layers) > 1 else ''} {', '.join(map(str, layers))}"
    )
    return (
        f"At {where} the probe's whole interval is below chance. That happens when related items "
        f"with different labels are in different folds. {advice}"
    )


def _opposition(items: pa.Table, name: str, truth: Array, n_folds: int) -> float:
    """How much more often labels differ among items with one value of `name` than among all."""
    if pa.types.is_nested(items[name].type):
        return 0.0
    values = codes(column(items, name, "group"))
    if not n_folds <= len(np.unique(values)) < len(values):
        return 0.0
    agreeing = _n_pairs(values * (truth.max() + 1) + truth) / _n_pairs(values)
    return _n_pairs(truth) / _n_pairs(np.zeros_like(truth)) - agreeing


def _n_pairs(values: Array) -> float:
    """The number of ordered pairs of items with equal values."""
    counts = np.unique(values, return_counts=True)[1].astype(np.float64)
    return float(counts @ (counts - 1))
