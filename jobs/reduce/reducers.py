"""From the autoencoders and probes that a user names to the reducers that a job runs."""

import os
from typing import Any

from tailrace.engine.models.checkpoint import Checkpoint
from tailrace.jobs.capture.reducers import Reducer
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.probe.direction import Probe, load_probe
from tailrace.jobs.sae.load import open_saes
from tailrace.jobs.sae.reducer import CodeReducer


def reducers_of(saes: Any, probes: Any, checkpoint: Checkpoint) -> list[Reducer]:
    """Each is refused unless it is of this model's shape, and a probe unless it is of its weights."""
    reducers: list[Reducer] = []
    for source in _listed(saes):
        opened = open_saes(source)
        for own_site in opened:
            (site,) = checkpoint.sites.expand(own_site)
            opened.check_shape(own_site, checkpoint.sites.shape(site))
            reducers.append(CodeReducer(site, opened.read(own_site).to("cpu")))
    for probe in open_probes(probes):
        probe.check_model(checkpoint)
        reducers.append(probe.scorer)
    return list({reducer.name: reducer for reducer in reducers}.values())


def open_probes(probes: Any) -> list[Probe]:
    """A probe, a saved one's path, or a list of those."""
    opened = [
        load_probe(each) if isinstance(each, str | os.PathLike) else each
        for each in _listed(probes)
    ]
    if not all(isinstance(probe, Probe) for probe in opened):
        raise InputError("a probe is one from `result.probe()`, or the path of a saved one.")
    return opened


def _listed(given: Any) -> list[Any]:
    if given is None:
        return []
    return list(given) if isinstance(given, list | tuple) else [given]
