"""TTPD (Bürger et al. 2024): a direction of truth that holds for negated statements too."""

import pyarrow as pa

from tailrace.jobs.core.items import column
from tailrace.jobs.methods import probe
from tailrace.jobs.methods.task import AllowedLabels, Fitted, Method, Task
from tailrace.jobs.probe.polarity import read_polarity
from tailrace.store.names import find_column


def fit(task: Task, labels: AllowedLabels) -> Fitted:
    items = labels.training.items
    polarity = task.by_choice(items, read_polarity(task.store, None, items).values)
    return probe.fit(task, labels, method="ttpd", polarity=polarity)


def has_polarity(items: pa.Table) -> bool:
    """Return whether a column says of every item which of two polarities it has."""
    if not find_column(items.column_names, "polarity"):
        return False
    values = column(items, "polarity", "ttpd")
    return not values.null_count and len(values.unique()) == 2


METHOD = Method(
    name="ttpd",
    title="TTPD",
    fit=fit,
    order=22,
    applies=has_polarity,
    needs="a column `polarity` with two values, for affirmative and negated statements",
)
