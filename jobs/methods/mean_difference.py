"""Difference of means: the mean residual of right choices, less that of wrong ones."""

from functools import partial

from tailrace.jobs.methods import probe
from tailrace.jobs.methods.task import Method

METHOD = Method(
    name="mean_difference",
    title="Difference of means",
    fit=partial(probe.fit, method="mean_difference"),
    order=20,
)
