"""`capture` as users call it: with any autoencoders and probes applied as it goes."""

from functools import partial
from typing import Any

from tailrace.engine.models.checkpoint import Checkpoint
from tailrace.jobs.capture.job import prepare
from tailrace.jobs.capture.reducers import Reducer
from tailrace.jobs.capture.settings import CaptureSettings
from tailrace.jobs.core.option_types import listed
from tailrace.jobs.core.settings import public
from tailrace.jobs.core.store import Store


@public(CaptureSettings)
def capture(settings: CaptureSettings) -> Store:
    """Run a model over data, into a store. The same call resumes, and can add layers or sites."""
    return prepare(
        settings, reducers_for=partial(reducers_for, settings.saes, settings.probes)
    ).run()


def reducers_for(saes: Any, probes: Any, checkpoint: Checkpoint) -> list[Reducer]:
    """What the options `saes` and `probes` stand for."""
    if saes is None and probes is None:
        return []
    from tailrace.jobs.reduce.reducers import reducers_of  # SciPy is slow to import

    return reducers_of(listed(saes), listed(probes), checkpoint)
