"""The options that say where a job without a model runs."""

from dataclasses import dataclass

from tailrace.jobs.core.option_types import Count
from tailrace.jobs.core.settings import Settings


@dataclass(frozen=True, kw_only=True)
class WorkerSettings(Settings):
    """Where the work runs."""

    workers: Count | None = None
    """Run as this many Ray tasks at a time. By default it runs on threads in this process."""
    address: str | None = None
    """The Ray cluster to run on."""

    @property
    def on_ray(self) -> bool:
        return self.workers is not None or self.address is not None
