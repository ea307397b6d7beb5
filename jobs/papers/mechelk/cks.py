"""The causal knowledge score: an answer's score, differentiated along a direction (Eq. 2 and 7)."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from tailrace.engine.edits import Edit
from tailrace.engine.model import Model
from tailrace.engine.scoring import SequenceRequest, run_groups
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.models import closing_own, resolve_model
from tailrace.jobs.core.settings import public
from tailrace.jobs.papers.mechelk.cks_settings import CksSettings
from tailrace.jobs.papers.mechelk.settings import MechELKSettings, Metric
from tailrace.jobs.patching.queries import Query, choice_index, typed_query

_LEAST_NORM = 1e-12  # far from where float32's squares underflow


@dataclass(frozen=True, eq=False)
class CksTarget:
    """One choice's score, to be differentiated at the prompt's last token."""

    query: Query
    choice: int
    layer: int
    # Gives float32 [n, d_model], each of norm 1. The exact method asks only after its pass, by when
    # a GPU has sent them.
    directions: Callable[[], Tensor]

    def involved(self, metric: Metric) -> Sequence[int]:
        """The choices whose scores the metric depends on."""
        return self.query.choices if metric == "choice" else [self.choice]

    def measure(self, scores: Tensor, metric: Metric) -> Tensor:
        """The metric [...] from those choices' scores [..., involved]."""
        if metric == "choice":
            return scores.log_softmax(-1)[..., self.choice]
        return scores[..., 0].exp() if metric == "prob" else scores[..., 0]

    def derivative(self, scores: Tensor, metric: Metric) -> Tensor:
        """The metric's derivative by each of those choices' scores [involved]."""
        if metric != "choice":
            return scores.exp() if metric == "prob" else torch.ones_like(scores)
        derivative = -scores.softmax(0)
        derivative[self.choice] = 0
        # This is 1 - p, which as a difference would round to 0 for a choice that is nearly sure.
        derivative[self.choice] = -derivative.sum()
        return derivative


@public(CksSettings)
def cks(settings: CksSettings) -> Tensor:
    """Return the derivative of an answer's score along each of some directions, as [n]."""
    method = MechELKSettings(cks=settings.method, metric=settings.metric, epsilon=settings.epsilon)
    with closing_own(resolve_model(settings.model, settings), settings.model) as model:
        query = typed_query(model, settings.prompt, settings.choices, settings)
        model.checkpoint.sites.check_layer(settings.layer)
        vectors = _checked(settings.directions, model.checkpoint.d_model)
        answer = choice_index(settings.choices, settings.answer)
        target = CksTarget(query, answer, settings.layer, lambda: unit(torch.atleast_2d(vectors)))
        (found,) = measure_cks(model, [target], method)
        return found.float().reshape(vectors.shape[:-1])


def _checked(directions: object, d_model: int) -> Tensor:
    problem = InputError(f"directions must be finite numbers, as [n, {d_model}] or [{d_model}].")
    try:
        if isinstance(directions, list | tuple):
            directions = torch.stack([torch.as_tensor(each) for each in directions])
        vectors = torch.as_tensor(directions)
    except (TypeError, ValueError, RuntimeError):
        raise problem from None
    shaped = vectors.ndim in (1, 2) and vectors.numel() and vectors.shape[-1] == d_model
    if not shaped or not vectors.isfinite().all():
        raise problem
    return vectors.detach()


def unit(vectors: Tensor) -> Tensor:
    """Each vector with a norm of 1, in float32 and on the CPU. A vector of zeros stays one."""
    vectors = vectors.cpu()
    if vectors.dtype != torch.float64:
        single = vectors.float()
        norms = torch.linalg.vector_norm(single, dim=-1, keepdim=True)
        if all(_LEAST_NORM < norm < 1 / _LEAST_NORM for norm in norms.flatten().tolist()):
            return torch.div(single, norms)
    return F.normalize(vectors.double(), dim=-1, eps=1e-300).float()


def measure_cks(
    model: Model, targets: Sequence[CksTarget], settings: MechELKSettings
) -> list[Tensor]:
    """Float64 [n] for each target, since the probability of a long answer is 0 in float32."""
    metric = settings.metric or "logprob"
    # Half precision blurs a score by a tenth or so. That swamps a finite difference, and a
    # probability, being its exponential, is off by a tenth of itself.
    float32 = (settings.cks == "central" or metric != "logprob") and model.needs_float32()
    if settings.cks == "central":
        return list(_central(model, targets, metric, settings.epsilon, float32=float32))
    return list(_exact(model, targets, metric, float32=float32))


def _exact(
    model: Model, targets: Sequence[CksTarget], metric: Metric, *, float32: bool
) -> Iterator[Tensor]:
    """One backward pass gives every direction, and serves all targets that involve that choice."""
    needs: dict[Query, dict[tuple[int, int], SequenceRequest]] = defaultdict(dict)
    for target in targets:
        query, layer = target.query, target.layer
        for choice in target.involved(metric):
            # An edit that changes nothing tells the backward pass where this sequence may stop.
            edits = () if float32 else query.resume(choice, layer)
            if not edits:
                zero = torch.zeros(model.checkpoint.d_model)
                edits = (Edit(layer=layer, positions=query.last, add=zero),)
            needs[query][layer, choice] = query.line(choice, *edits, taps=[query.last])
    groups, layers = (list(own.values()) for own in needs.values()), {t.layer for t in targets}
    outputs = run_groups(model, groups, layers=sorted(layers), gradients=True, float32=float32)
    scores, gradients = {}, {}
    for (query, own), output in zip(needs.items(), outputs, strict=True):
        for row, (layer, choice) in enumerate(own):
            scores[query, layer, choice] = output.scores[row]
            gradients[query, layer, choice] = output.gradient(layer, row)
    for target in targets:
        keys = [(target.query, target.layer, choice) for choice in target.involved(metric)]
        weights = target.derivative(torch.stack([scores[key] for key in keys]), metric)
        gradient = weights @ torch.stack([gradients[key] for key in keys]).double()
        yield target.directions().double() @ gradient


def _central(
    model: Model, targets: Sequence[CksTarget], metric: Metric, epsilon: float, *, float32: bool
) -> Iterator[Tensor]:
    def forks(target: CksTarget) -> list[SequenceRequest]:
        query, layer, choices = target.query, target.layer, target.involved(metric)
        directions = target.directions()
        steps = epsilon * torch.cat([directions, -directions])
        edits = [Edit(layer=layer, positions=query.last, add=step) for step in steps]
        starts = {choice: () if float32 else query.resume(choice, layer) for choice in choices}
        return [query.line(choice, *starts[choice], edit) for edit in edits for choice in choices]

    outputs = run_groups(model, map(forks, targets), float32=float32)
    for target, output in zip(targets, outputs, strict=True):
        scores = output.scores.view(2, -1, len(target.involved(metric)))
        ahead, behind = target.measure(scores, metric)
        yield (ahead - behind) / (2 * epsilon)
