"""Where a probe of two classes draws its line: setting it on a control, and noticing a shift."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa

from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.stats import LEVEL, Array
from tailrace.jobs.core.summary import Row
from tailrace.jobs.probe.labels import Label
from tailrace.jobs.probe.settings import Pool

_HIGH_AUROC = 0.7
# A threshold that is well placed turns about 0.8 of AUROC's lead over chance into accuracy.
_LEAST_SHARE_OF_LEAD = 1 / 3
_ROUNDING = 1e-6  # of a saved score, which must not lift a control item over its own threshold
_MOST_NAMED = 8


@dataclass(frozen=True, kw_only=True)
class Threshold:
    """The score above which an item is flagged, and what it was set on."""

    value: float
    false_positives: float  # the share that was asked for
    n: int  # control items
    low: float  # the 95% interval of the share of new items like those that it flags
    high: float
    pool: Pool  # how their tokens were pooled

    @classmethod
    def of(cls, scores: Array, groups: Array, false_positives: float, pool: Pool) -> Self:
        """From the `scores` of control items, of which related ones have equal `groups`.

        A new item is as likely to fall in any of the n + 1 gaps between n scores. So with k above
        the threshold, (k + 1) / (n + 1) of new items are flagged on average, and the share follows
        a beta distribution. The plain quantile would flag more than was asked.
        """
        from scipy.special import betaincinv  # here, since it is slow to import

        n, n_groups = len(scores), len(np.unique(groups))
        if n_groups < (fewest := math.ceil(round(1 / false_positives, 6)) - 1):
            raise InputError(
                f"a threshold for {_percent(false_positives)} false positives needs at least "
                f"{fewest:,} control items that are not related to each other or to the training "
                f"items, and there are {n_groups:,}.\nCapture more, or raise --false-positives."
            )
        above = math.floor(round(false_positives * (n + 1), 6)) - 1
        value = float(np.sort(scores)[n - 1 - above])
        shape = np.array([above + 1, n - above]) * n_groups / n  # related items count as one
        low, high = betaincinv(*shape, [(1 - LEVEL) / 2, (1 + LEVEL) / 2]).tolist()
        value += _ROUNDING * max(1, abs(value))
        return cls(value=value, false_positives=false_positives, n=n, low=low, high=high, pool=pool)

    def notes(self, pool: Pool | None = None) -> list[str]:
        """How far it can be trusted, on items that are scored with `pool`."""
        notes = [
            f"The threshold is set for {_percent(self.false_positives)} false positives on "
            f"{self.n:,} control items. Of new items like those, it flags between "
            f"{_percent(self.low)} and {_percent(self.high)}."
        ]
        if pool not in (None, self.pool):
            notes.append(f"That rate holds for pool {self.pool}, and these have pool {pool}.")
        return notes


def with_threshold(label: Label, details: pa.Table, thresholds: float | Array) -> pa.Table:
    """`details`, with the positive class predicted where its score is above the row's threshold."""
    flagged = (label.margins(details) > thresholds).astype(np.int64)
    place = details.column_names.index("prediction")
    return details.set_column(place, "prediction", pa.array(label.classes).take(flagged))


def has_shifted(auroc: float, auroc_low: float, accuracy: float, chance: float = 0.5) -> bool:
    """Whether scores rank the classes well, and the predictions' accuracy does not show it."""
    lead = (accuracy - chance) / (1 - chance)
    ranks_well = auroc >= _HIGH_AUROC and auroc_low > 0.5
    return ranks_well and lead < _LEAST_SHARE_OF_LEAD * (2 * auroc - 1)


def shift_notes(
    label: Label, rows: dict[str, Row], predicted: Array, truth: Array, remedy: str
) -> list[str]:
    """A note on where the scores rank the classes well, and the predictions do not show it.

    `rows` are the summary's, by the name of their site, and `predicted` is [sites, items]. Each
    class's accuracy counts equally, so that unequal classes do not pass for a shift.
    """
    shifted = {}
    for (name, row), own in zip(rows.items(), predicted, strict=True):
        balanced = np.mean([(own[truth == value] == value).mean() for value in np.unique(truth)])
        if has_shifted(row.get("auroc") or 0, row.get("auroc_low") or 0, float(balanced)):
            shifted[name] = row["auroc"], own
    if not shifted:
        return []
    clearest = max(shifted, key=lambda name: shifted[name][0])
    auroc, own = shifted[clearest]
    counts = np.bincount(own.astype(np.int64))
    favoured = counts.argmax() if label.of_choices else label.classes[counts.argmax()]
    more = f" and {len(shifted) - _MOST_NAMED} more" if len(shifted) > _MOST_NAMED else ""
    return [
        f"The threshold has shifted at {', '.join(list(shifted)[:_MOST_NAMED])}{more}: AUROC is "
        f"high and accuracy is near chance. At {clearest}, AUROC is {auroc:.2f} but "
        f"{counts.max() / len(own):.0%} of the items are called {favoured!r}. {remedy}"
    ]


def excess_notes(threshold: Threshold, rows: dict[str, Row]) -> list[str]:
    """A note on where a control's threshold flags clearly more negatives than it was set for."""
    names = [
        name for name, row in rows.items() if (row.get("false_positives_low") or 0) > threshold.high
    ]
    note = (
        f"The threshold has shifted at {', '.join(names[:_MOST_NAMED])}: it flags more of these "
        "negatives than of the control's. Set it on a control that is more like them."
    )
    return [note] if names else []


def _percent(share: float) -> str:
    return f"{float(f'{100 * share:.2g}'):g}%"
