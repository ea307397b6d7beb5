"""`capture` as users call it: with any autoencoders and probes applied as it goes."""

from functools import partial

from tailrace.engine.models.checkpoint import Checkpoint
from tailrace.jobs.capture.job import prepare
from tailrace.jobs.capture.reducers import Reducer
from tailrace.jobs.capture.settings import CaptureSettings
from tailrace.jobs.core.settings import public
from tailrace.jobs.core.store import Store


@public(CaptureSettings)
def capture(settings: CaptureSettings) -> Store:
    """Run a model over data, into a store. The same call resumes, and can add layers."""
    return prepare(settings, reducers_for=partial(_reducers, settings)).run()


def _reducers(settings: CaptureSettings, checkpoint: Checkpoint) -> list[Reducer]:
    if settings.saes is None and settings.probes is None:
        return []
    from tailrace.jobs.reduce.reducers import reducers_of  # SciPy is slow to import

    return reducers_of(settings.saes, settings.probes, checkpoint)
