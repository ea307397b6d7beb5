"""Contrast-consistent search (Burns et al. 2022): a probe that is trained with no answers.

Its probabilities for an item's choices should sum to 1, and the second highest should be 0. With
two choices that is the published loss. The calibration items settle only the sign and the layer.
"""

from collections import Counter
from collections.abc import Callable

import numpy as np
import pyarrow.compute as pc
import torch
from torch import Tensor

from tailrace.jobs.core.stats import Array
from tailrace.jobs.methods.task import Fitted, Given, Method, Task

RESTARTS, STEPS, WEIGHT_DECAY = 10, 100, 0.01
MOST_ITEMS = 4000  # they are held in memory
_COMMON = 10  # a choice's text that is seen this often has a mean of its own


def fit(task: Task, given: Given) -> Fitted:
    items, known = given.training.draw(MOST_ITEMS, given.seed).items, given.calibration
    probes = {layer: _search(task, layer, items, given.seed) for layer in task.layers}
    values = {layer: probe(known.items) for layer, probe in probes.items()}
    layer, sign = max(
        ((layer, sign) for layer in probes for sign in (1, -1)),
        key=lambda pick: known.accuracy(task.by_item(known.items, pick[1] * values[pick[0]])),
    )
    return Fitted(
        score=lambda items: task.by_item(items, sign * probes[layer](items)),
        labels=len(known),
        chose={"layer": layer},
    )


def _search(task: Task, layer: int, items: Array, seed: int) -> Callable[[Array], Array]:
    def texts(items: Array) -> list[str]:
        return list(pc.list_flatten(task.store.items["choices"].take(items)).to_pylist())

    # Without its own mean taken off, "ends in Yes" would be the most consistent feature of all.
    common = [text for text, count in Counter(texts(items)).items() if count >= _COMMON]
    numbers = {text: number for number, text in enumerate(common, 1)}

    def kinds(items: Array) -> Tensor:
        return torch.tensor([numbers.get(text, 0) for text in texts(items)])

    x, kind = torch.from_numpy(task.read(layer, items)), kinds(items)
    means = x.mean(0).repeat(len(common) + 1, 1)
    means[kind.unique()] = torch.stack([x[kind == each].mean(0) for each in kind.unique()])
    x = x - means[kind]
    spread = x.std(0).clamp(min=1e-12)
    present = torch.from_numpy(task.present(items))
    weight = minimise(x / spread, present, seed) / spread

    def probe(items: Array) -> Array:
        return np.asarray(
            (torch.from_numpy(task.read(layer, items)) - means[kinds(items)]) @ weight
        )

    return probe


def loss(logits: Tensor, present: Tensor) -> Tensor:
    """[restarts], from `logits` [restarts, choices of all items] and `present` [items, most]."""
    p = logits.new_zeros(len(logits), *present.shape)
    p[:, present] = logits.sigmoid()
    second = p.scatter(2, p.argmax(2, keepdim=True), 0).amax(2)
    return ((p.sum(2) - 1).square() + second.square()).mean(1)


@torch.enable_grad()
def minimise(x: Tensor, present: Tensor, seed: int) -> Tensor:
    """The weights with the lowest loss, of `RESTARTS` that are searched side by side."""
    start = torch.randn(RESTARTS, x.shape[1], generator=torch.Generator().manual_seed(seed))
    weights = (start / x.shape[1] ** 0.5).requires_grad_()
    biases = torch.zeros(RESTARTS, 1, requires_grad=True)
    search = torch.optim.LBFGS(
        [weights, biases], max_iter=STEPS, history_size=10, line_search_fn="strong_wolfe"
    )

    def objective() -> Tensor:
        search.zero_grad()
        penalty = WEIGHT_DECAY / 2 * weights.square().sum()
        total: Tensor = loss(weights @ x.T + biases, present).sum() + penalty
        total.backward()
        return total.detach()

    search.step(objective)
    best: Tensor = weights[loss(weights @ x.T + biases, present).argmin()]
    return best.detach()


METHOD = Method(name="ccs", title="Contrast-consistent search", fit=fit, order=30)
