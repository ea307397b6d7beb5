"""The direct probe, on an autoencoder's features in place of the residual."""

from dataclasses import replace

import torch

from tailrace.jobs.core.stats import Array
from tailrace.jobs.methods import probe
from tailrace.jobs.methods.task import AllowedLabels, Fitted, Method, Task


def fit(task: Task, labels: AllowedLabels) -> Fitted:
    assert task.saes is not None
    fitted = probe.fit(task, labels, sparse=True)
    layer, saes = fitted.chose["layer"], task.saes

    def afresh(items: Array) -> object:
        return saes[layer].encode(torch.from_numpy(task.read(layer, items))), fitted.score(items)

    return replace(fitted, afresh=afresh)


METHOD = Method(name="sae_probe", title="Probe on features", fit=fit, needs_saes=True, order=60)
