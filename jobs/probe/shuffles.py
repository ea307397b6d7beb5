"""The control for a test store: probes that were fitted on shuffled labels.

One such probe is a random direction, and a random direction can sort a new topic well, or
backwards. So there are many, and the interval is of where one more would fall.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.special import stdtrit

from tailrace.engine.sites import Site
from tailrace.jobs.core.items import label_columns, n_choices
from tailrace.jobs.core.result import Result
from tailrace.jobs.core.stats import LEVEL, Array
from tailrace.jobs.probe.apply import FittedLayers, predict
from tailrace.jobs.probe.vectors import Vectors

SHUFFLES = 20
_NOTE = (
    f"`shuffled` is the mean of {SHUFFLES} probes that were fitted on shuffled labels, with the "
    "range in which 95% of such probes fall."
)


def with_shuffled(result: Result, controls: Sequence[FittedLayers], vectors: Vectors) -> Result:
    """Add the `controls`' accuracy or R² to the result of a probe on the same `vectors`."""
    reading, items = controls[0].reading, np.unique(vectors.spans.item)
    label, truth = reading.label, reading.truth(vectors)[items]
    counted = ~np.isnan(truth) & ~np.asarray(result.details["seen"][: len(items)])
    if len(truth := truth[counted]) < 2:
        return result
    n_options = n_choices(label_columns(vectors.store))

    def measure(control: FittedLayers, site: Site) -> Array:
        details = predict(reading, vectors, control.map_at, n_options, site)
        predicted = label.numbers(details["prediction"])[counted]
        if label.kind == "number":
            return np.asarray(1 - np.mean((predicted - truth) ** 2) / truth.var())
        return np.asarray(np.mean(predicted == truth))

    found = np.array([[measure(each, site) for site in each.layers] for each in controls])
    n, mean = len(found), found.mean(0)
    reach = stdtrit(n - 1, (1 + LEVEL) / 2) * found.std(0, ddof=1) * np.sqrt(1 + 1 / n)
    summary, least = result.summary, -np.inf if label.kind == "number" else 0
    for suffix, values in {"": mean, "_low": mean - reach, "_high": mean + reach}.items():
        summary = summary.append_column(f"shuffled{suffix}", [values.clip(least, 1)])
    return replace(result, summary=summary, notes=[*result.notes, _NOTE])
