"""The causal knowledge score: the slope of an answer's score along a direction (Eq. 2 and 7)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tailrace.engine.model import Model, Prompt
from tailrace.engine.request import Edit
from tailrace.jobs.core.common_settings import ModelOrName
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.scoring import Line, run_groups
from tailrace.jobs.papers.mechelk.settings import Settings, load_keywords
from tailrace.jobs.patching.queries import Query, borrowed, choice_index, typed_query


@dataclass(frozen=True, eq=False)
class Slopes:
    """The slopes that are wanted of one choice's score, at the prompt's last token."""

    query: Query
    choice: int
    layer: int
    directions: Tensor  # float32 [n, d_model], of unit length

    def involved(self, metric: str) -> Sequence[int]:
        """The choices whose scores the metric depends on."""
        return self.query.choices if metric == "choice" else [self.choice]

    def measure(self, scores: Tensor, metric: str) -> Tensor:
        """The metric [...] from those choices' scores [..., involved]."""
        if metric == "choice":
            return scores.log_softmax(-1)[..., self.choice]
        return scores[..., 0].exp() if metric == "prob" else scores[..., 0]


def cks(
    model: ModelOrName,
    prompt: Prompt,
    choices: Sequence[Prompt],
    answer: int | str,
    *,
    layer: int,
    directions: Tensor,
    method: str = "exact",
    metric: str = "logprob",
    epsilon: float = Settings.epsilon,
    chat: bool = False,
    **options: Any,
) -> Tensor:
    """The slope of the answer's score along each of `directions` [n, d_model], made unit length.

    method: "exact" differentiates; "central" takes the difference over ±`epsilon`, in float32.
    metric: the answer's "logprob", its "prob", or "choice", its log-softmax over the choices.
    """
    settings = Settings(cks=method, metric=metric, epsilon=epsilon)
    with borrowed(model, load_keywords(options, "cks")) as ours:
        query = typed_query(ours, prompt, choices, chat=chat)
        ours.checkpoint.check_layer(layer)
        vectors, d_model = torch.as_tensor(directions).detach(), ours.checkpoint.d_model
        shaped = vectors.ndim in (1, 2) and vectors.numel() and vectors.shape[-1] == d_model
        if not shaped or not vectors.isfinite().all():
            raise InputError(f"directions must be finite, and [n, {d_model}] or [{d_model}].")
        wanted = Slopes(
            query, choice_index(choices, answer), layer, unit(torch.atleast_2d(vectors))
        )
        return measure_slopes(ours, [wanted], settings)[0].float().reshape(vectors.shape[:-1])


def unit(vectors: Tensor) -> Tensor:
    """Float32 and on the CPU. A vector of zeros stays one."""
    return F.normalize(vectors.cpu().double(), dim=-1, eps=1e-300).float()


def measure_slopes(model: Model, wanted: Sequence[Slopes], settings: Settings) -> list[Tensor]:
    """Float64 [n] for each, since the probability of a long answer is 0 in float32."""
    # Half precision blurs a score by a tenth or so. That swamps a finite difference, and a
    # probability, being its exponential, is off by a tenth of itself.
    delicate = settings.cks == "central" or settings.metric != "logprob"
    upcast = delicate and model.dtype != torch.float32
    method = _central if settings.cks == "central" else _exact
    return method(model, wanted, settings, upcast)


def _exact(
    model: Model, wanted: Sequence[Slopes], settings: Settings, upcast: bool
) -> list[Tensor]:
    """One backward pass gives every direction, and serves all who involve that choice."""
    needs: dict[Query, dict[tuple[int, int], Line]] = {}
    for one in wanted:
        query, own = one.query, needs.setdefault(one.query, {})
        zero = Edit(layer=one.layer, positions=query.last, add=torch.zeros_like(one.directions[0]))
        for choice in one.involved(settings.metric):
            # An edit that changes nothing tells the backward pass where this line may stop.
            edits = (not upcast and query.resume(choice, one.layer)) or (zero,)
            own[one.layer, choice] = query.line(choice, *edits, taps=[query.last])
    groups, layers = (list(own.values()) for own in needs.values()), {one.layer for one in wanted}
    shares = run_groups(model, groups, layers=sorted(layers), gradients=True, float32=upcast)
    found = {
        (query, layer, choice): (share.scores[row], share.gradient(layer, row))
        for (query, own), share in zip(needs.items(), shares, strict=True)
        for row, (layer, choice) in enumerate(own)
    }
    slopes = []
    for one in wanted:
        parts = [found[one.query, one.layer, choice] for choice in one.involved(settings.metric)]
        scores, gradients = (torch.stack(part).double() for part in zip(*parts, strict=True))
        with torch.enable_grad():
            value = one.measure(scores.requires_grad_(), settings.metric)
            (weights,) = torch.autograd.grad(value, scores)
        slopes.append(one.directions.double() @ (weights @ gradients))
    return slopes


def _central(
    model: Model, wanted: Sequence[Slopes], settings: Settings, upcast: bool
) -> list[Tensor]:
    def forks(one: Slopes) -> list[Line]:
        query, choices = one.query, one.involved(settings.metric)
        steps = settings.epsilon * torch.cat([one.directions, -one.directions])
        edits = [Edit(layer=one.layer, positions=query.last, add=step) for step in steps]
        starts = {choice: () if upcast else query.resume(choice, one.layer) for choice in choices}
        return [query.line(choice, *starts[choice], edit) for edit in edits for choice in choices]

    slopes = []
    for one, share in zip(
        wanted, run_groups(model, map(forks, wanted), float32=upcast), strict=True
    ):
        ahead, behind = one.measure(share.scores.view(2, len(one.directions), -1), settings.metric)
        slopes.append((ahead - behind) / (2 * settings.epsilon))
    return slopes
