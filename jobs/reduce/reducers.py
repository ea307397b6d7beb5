"""From the autoencoders and probes that a user names to the reducers that a job runs."""

import os
from collections.abc import Sequence
from typing import Any

from tailrace.engine.models.checkpoint import Checkpoint
from tailrace.jobs.capture.reducers import Reducer
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.probe.direction import Probe, load_probe
from tailrace.jobs.sae.load import open_saes
from tailrace.jobs.sae.reducer import CodeReducer


def reducers_of(
    saes: Sequence[Any], probes: Sequence[Any], checkpoint: Checkpoint
) -> list[Reducer]:
    """Each must be of this model's shape, and a probe of its weights too."""
    reducers: list[Reducer] = []
    for source in saes:
        opened = open_saes(source)
        for own_site in opened:
            (site,) = checkpoint.sites.expand(own_site)
            opened.check_shape(own_site, checkpoint.sites.shape(site))
            reducers.append(CodeReducer(site, opened.read(own_site).to("cpu")))
    for probe in open_probes(probes):
        probe.check_model(checkpoint)
        reducers += probe.scorers
    return list({reducer.name: reducer for reducer in reducers}.values())


def open_probes(probes: Sequence[Any]) -> list[Probe]:
    """Each is a probe, or a saved one's path."""
    opened = [load_probe(each) if isinstance(each, str | os.PathLike) else each for each in probes]
    if not all(isinstance(probe, Probe) for probe in opened):
        raise InputError("a probe is one from `result.probe()`, or the path of a saved one.")
    return opened
