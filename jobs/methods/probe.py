"""Direct probing: logistic regression tells right choices from wrong ones by their residuals."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tailrace.engine.parallel.devices import cpu_threads
from tailrace.jobs.core.stats import Array
from tailrace.jobs.methods.task import FOLDS, AllowedLabels, Fitted, Method, Task, fit_linear
from tailrace.jobs.probe.fit import ProbeFitter, side_by_side
from tailrace.jobs.probe.methods import PROBE_METHODS, FitProblem
from tailrace.jobs.probe.settings import MethodName
from tailrace.jobs.probe.solver import Target

C, COMPONENTS = 1.0, 256
_TO_PICK_A_LAYER = 1e-3  # about the error of a logit. The chosen layer's probe is exact


def fit(
    task: Task,
    labels: AllowedLabels,
    *,
    method: MethodName = "logistic",
    sparse: bool = False,
    polarity: Array | None = None,
) -> Fitted:
    """Fit one of `probe`'s methods on each choice's last token, or if `sparse` on its code.

    `polarity` is for TTPD: 0 or 1 for each choice of the training items.
    """
    known, threads = labels.training, cpu_threads()
    target = Target(task.is_right(known).astype(int), n_classes=2)
    exact = ProbeFitter(
        vectors=task.vectors(known.items, sparse=sparse),
        folds=task.folds(known),
        held_out=range(FOLDS),
        components=None if sparse else COMPONENTS,
        C=C,
        device=task.device,
    )

    def directions(layer: int, held_out: Sequence[int]) -> Array:
        tolerance = _TO_PICK_A_LAYER if len(held_out) > 1 else exact.tolerance
        probe = replace(exact, held_out=held_out, tolerance=tolerance, stop=stop)
        problem = FitProblem(fitter=probe, site=layer, blocks=probe.read(layer), polarity=polarity)
        (weights,) = PROBE_METHODS[method](problem, [target])
        return np.hstack([weights[fold][:-1] for fold in held_out])

    with side_by_side() as stop:
        at_once = min(threads, exact.most_at_once())
        return fit_linear(task, known, directions, sparse=sparse, threads=at_once)


METHOD = Method(name="probe", title="Direct probing", fit=fit, order=10)
