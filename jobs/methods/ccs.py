"""Contrast-consistent search (CCS; Burns et al. 2022): a probe that is trained with no answers.

Its probabilities for an item's choices should sum to 1, and the second highest should be 0. With
two choices that is the published loss. The calibration items settle only the sign and the layer.
"""

from collections import Counter
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import TypeAlias

import numpy as np
import pyarrow.compute as pc
import torch
from torch import Tensor

from tailrace.engine.parallel.devices import cpu_threads
from tailrace.jobs.core.runner import fan_out
from tailrace.jobs.core.stats import Array
from tailrace.jobs.methods.task import AllowedLabels, Fitted, Method, Task
from tailrace.jobs.probe.fit import side_by_side
from tailrace.kernels.allowance import free_memory
from tailrace.kernels.precision import full_float32

RESTARTS, STEPS, WEIGHT_DECAY = 10, 100, 0.01
MOST_ITEMS = 4000  # they are held in memory
_COMMON = 10  # a choice's text that is seen this often has a mean of its own
_COPIES = 6  # of a layer's residuals that its fit may hold, with room to spare

Logits: TypeAlias = Callable[[Array], Array]  # from items to [choice rows], of either sign


def fit(task: Task, labels: AllowedLabels) -> Fitted:
    unlabelled, known = labels.training.draw(MOST_ITEMS, labels.seed).items, labels.calibration
    key = "ccs", labels.seed, unlabelled.tobytes()
    probes = task.once(key, partial(_train_probes, task, unlabelled, labels.seed))
    logits = {layer: probe(known.items) for layer, probe in probes.items()}
    accuracies = {
        (layer, sign): known.accuracy(task.by_item(known.items, sign * logits[layer]))
        for layer, sign in product(probes, (1, -1))
    }
    layer, sign = max(accuracies, key=accuracies.__getitem__)
    return Fitted(
        score=lambda items: task.by_item(items, sign * probes[layer](items)),
        labels=len(known),
        chose={"layer": layer},
    )


def _train_probes(task: Task, items: Array, seed: int) -> dict[int, Logits]:
    """Train each layer's probe on one thread, with layers side by side.

    The loss has many minima, and the order in which threads add up a product would choose one.
    """
    layer_bytes = 4 * int(task.n_choices[items].sum()) * task.store.d_model
    threads = max(1, min(cpu_threads(), free_memory() // (_COPIES * layer_bytes)))
    with side_by_side():
        train = partial(_train_probe, task, items, seed)
        return dict(zip(task.layers, fan_out(train, task.layers, threads=threads), strict=True))


def _train_probe(task: Task, items: Array, seed: int, layer: int) -> Logits:
    """Standardise one layer's residuals, and find the direction with the lowest loss."""

    def texts(items: Array) -> list[str]:
        return list(pc.list_flatten(task.store.items["choices"].take(items)).to_pylist())

    # Without its own mean taken off, "ends in Yes" would be the most consistent feature of all.
    common = [text for text, count in Counter(texts(items)).items() if count >= _COMMON]
    numbers = {text: number for number, text in enumerate(common, 1)}

    def kinds(items: Array) -> Tensor:
        """Return which mean is each choice's: that of its text, or 0 for all the rare texts."""
        return torch.tensor([numbers.get(text, 0) for text in texts(items)])

    x, kind = torch.from_numpy(task.read(layer, items)), kinds(items)
    means = x.mean(0).repeat(len(common) + 1, 1)
    means[kind.unique()] = torch.stack([x[kind == each].mean(0) for each in kind.unique()])
    x = x - means[kind]
    spread = x.std(0).clamp(min=1e-12)
    present = torch.from_numpy(task.present(items))
    weight = minimise(x / spread, present, seed) / spread

    def probe(items: Array) -> Array:
        centred = torch.from_numpy(task.read(layer, items)) - means[kinds(items)]
        return np.asarray(np.einsum("ij,j->i", centred, weight))  # which uses one thread

    return probe


def loss(logits: Tensor, present: Tensor) -> Tensor:
    """Return each restart's loss, from `logits` [restarts, choice rows] and [items, choices]."""
    p = logits.new_zeros(len(logits), *present.shape)
    p[:, present] = logits.sigmoid()
    second = p.scatter(2, p.argmax(2, keepdim=True), 0).amax(2)
    consistency, confidence = (p.sum(2) - 1).square(), second.square()
    return (consistency + confidence).mean(1)


@torch.enable_grad()
@full_float32()
def minimise(x: Tensor, present: Tensor, seed: int) -> Tensor:
    """Return the weights [d_model] with the lowest loss, of `RESTARTS` trained side by side."""
    start = torch.randn(RESTARTS, x.shape[1], generator=torch.Generator().manual_seed(seed))
    weights = (start / x.shape[1] ** 0.5).requires_grad_()
    biases = torch.zeros(RESTARTS, 1, requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [weights, biases], max_iter=STEPS, history_size=10, line_search_fn="strong_wolfe"
    )

    def objective() -> Tensor:
        optimizer.zero_grad()
        penalty = WEIGHT_DECAY / 2 * weights.square().sum()
        total: Tensor = loss(weights @ x.T + biases, present).sum() + penalty
        total.backward()
        return total.detach()

    optimizer.step(objective)
    best: Tensor = weights[loss(weights @ x.T + biases, present).argmin()]
    return best.detach()


METHOD = Method(name="ccs", title="CCS", fit=fit, order=30)
