"""The ways to fit a probe. `probe` and `evaluate` both take them from `PROBE_METHODS`.

Every method is a linear map of each vector, so all are saved, applied and steered by alike. Given
targets, it returns weights [width + 1, outputs] for each target and each fold that is held out,
with the bias last.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeAlias

import numpy as np

from tailrace.engine.sites import Site
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.stats import Array
from tailrace.jobs.probe.attention import WindowScores, fit_attention, window_scores
from tailrace.jobs.probe.fit import ProbeFitter
from tailrace.jobs.probe.passes import EVERYTHING, Blocks
from tailrace.jobs.probe.pipeline import fit_logistic
from tailrace.jobs.probe.settings import MethodName
from tailrace.jobs.probe.solver import Target
from tailrace.jobs.probe.vectors import GroupSums, group_sums

WeightsByFold: TypeAlias = dict[int, Array]

_NEVER = -1e30  # the bias of a class that no training vector has; float32 still holds it


@dataclass(frozen=True, kw_only=True)
class FitProblem:
    """One site's vectors, with their folds and the options of a fit."""

    fitter: ProbeFitter
    site: Site
    blocks: Blocks  # `fitter.read(site)`
    polarity: Array | None = None  # for ttpd: 0 or 1 for each span
    window: int | None = None  # for attention

    def training_sums(
        self, groups: Array, n_groups: int, weights: Array | None = None
    ) -> dict[int, GroupSums]:
        """For each fold that is held out, the sums by group of the other folds' vectors.

        `groups` and `weights` are by span. One pass serves every fold.
        """
        folds = self.fitter.folds
        n_folds = int(folds.max()) + 1
        counts, sums = group_sums(
            self.blocks(), folds * n_groups + groups, n_folds * n_groups, weights
        )
        counts, sums = counts.reshape(n_folds, n_groups), sums.reshape(n_folds, n_groups, -1)
        others = {fold: np.arange(n_folds) != fold for fold in self.fitter.held_out}
        return {fold: GroupSums(counts[i].sum(0), sums[i].sum(0)) for fold, i in others.items()}


def _logistic(problem: FitProblem, targets: Sequence[Target]) -> list[WeightsByFold]:
    """Standardise, keep the principal components, and regress."""
    return problem.fitter.fit(problem.blocks, targets)


def _mean_difference(problem: FitProblem, targets: Sequence[Target]) -> list[WeightsByFold]:
    """The class whose mean is nearest. Of two, that is a threshold midway between their means."""
    item, fitted = problem.fitter.vectors.spans.item, []
    for target in targets:
        assert target.n_classes is not None
        # An item's wrong choices share the weight of one, so what its choices share cancels.
        cells = item * target.n_classes + target.values
        _, cell, n_alike = np.unique(cells, return_inverse=True, return_counts=True)
        by_fold = problem.training_sums(target.values, target.n_classes, 1 / n_alike[cell])
        fitted.append({fold: _nearest_mean(sums) for fold, sums in by_fold.items()})
    return fitted


def _nearest_mean(classes: GroupSums) -> Array:
    present = classes.counts > 0
    if present.sum() < 2:
        raise _lacking("class")
    means = classes.means
    middle = means[present].mean(0)
    weight = np.where(present[:, None], means - middle, 0)
    bias = np.where(present, -weight @ middle - (weight**2).sum(1) / 2, _NEVER)
    weights = np.vstack([weight.T, bias])
    return np.diff(weights) if len(present) == 2 else weights


def _ttpd(problem: FitProblem, targets: Sequence[Target]) -> list[WeightsByFold]:
    """Regress on two numbers: the projections on the general truth and the polarity direction."""
    fitter, polarity = problem.fitter, problem.polarity
    assert polarity is not None
    if any(len(np.unique(polarity[fitter.folds != fold])) < 2 for fold in fitter.held_out):
        raise _lacking("polarity")
    # Polarity often goes by store, and then centring has removed it.
    raw = replace(fitter, vectors=replace(fitter.vectors, means=None))
    blocks = problem.blocks if fitter.vectors.means is None else raw.read(problem.site)
    (of_polarity,) = raw.fit(blocks, [Target(polarity, 2)])
    fitted = []
    for target in targets:
        planes = {
            fold: np.column_stack([truth, of_polarity[fold][:-1, 0]])
            for fold, truth in _general_truth(problem, polarity, target).items()
        }
        fitted.append(_regress_in_planes(problem, planes, target))
    return fitted


def _general_truth(problem: FitProblem, polarity: Array, target: Target) -> dict[int, Array]:
    """For each fold, t_G [width] of the least-squares fit of centred vectors as τ·t_G + τ·p·t_P.

    A store's affirmative statements are centred on their own mean, and so are its negated ones.
    The design has few distinct rows, so their sums are all that the fit needs.
    """
    sets = 2 * problem.fitter.vectors.stores + polarity
    n_sets = int(sets.max()) + 1
    tau, p = np.tile([-1, 1], n_sets), np.repeat(2 * (np.arange(n_sets) % 2) - 1, 2)
    design, found = np.column_stack([tau, tau * p]), {}
    for fold, (counts, sums) in problem.training_sums(2 * sets + target.values, 2 * n_sets).items():
        by_set = GroupSums(counts[::2] + counts[1::2], sums[::2] + sums[1::2])
        centred = sums - counts[:, None] * np.repeat(by_set.means, 2, axis=0)
        if not (counts[::2] * counts[1::2]).any():
            raise _lacking("class within each store and polarity")
        found[fold] = np.linalg.solve((design.T * counts) @ design, design.T @ centred)[0]
    return found


def _regress_in_planes(
    problem: FitProblem, planes: dict[int, Array], target: Target
) -> WeightsByFold:
    """Logistic regression on each fold's projections on its own plane [width, 2]."""
    fitter, axes = problem.fitter, np.hstack(list(planes.values()))
    spans, parts = zip(*((span, x @ axes) for span, x in problem.blocks()), strict=True)
    span, projections = np.concatenate(spans), np.hsplit(np.vstack(parts), len(planes))
    fitted = {}
    for (fold, plane), x in zip(planes.items(), projections, strict=True):
        training = fitter.folds[span] != fold
        points = [(span[training], x[training])]
        (by_fold,) = fit_logistic(
            points.copy,
            [target],
            np.zeros_like(fitter.folds),
            [EVERYTHING],
            components=None,
            C=fitter.C,
            device="cpu",  # two numbers a vector would not repay the copy
        )
        weights = by_fold[EVERYTHING]
        fitted[fold] = np.vstack([plane @ weights[:-1], weights[-1]])
    return fitted


def _attention(problem: FitProblem, targets: Sequence[Target]) -> list[WeightsByFold]:
    """Each token's value, which is its score, and then the logit of its weight."""
    fitter, window = problem.fitter, problem.window
    assert window is not None
    fit = partial(fit_attention, window=window, C=fitter.C, device=fitter.device, stop=fitter.stop)
    each = (fit(problem.blocks, target, fitter.folds, fitter.held_out) for target in targets)
    return [{fold: w[:, ::-1].copy() for fold, w in by_fold.items()} for by_fold in each]


def attend(outputs: Array, span: Array, window: int) -> WindowScores:
    """Pool an attention probe's `outputs` [rows, 2] over the windows of whole spans."""
    return window_scores(outputs[:, ::-1].copy(), span, window)


def span_outputs(outputs: Array, span: Array, window: int | None) -> Array:
    """A probe's outputs [spans, outputs]. Only an attention probe has several rows for a span."""
    return outputs if window is None else np.asarray(attend(outputs, span, window).items)[:, None]


def _lacking(what: str) -> InputError:
    return InputError(
        f"the items that a probe is fitted on have only one {what}. Add items of the other, or "
        "use another --group or fewer --folds."
    )


PROBE_METHODS: dict[MethodName, Callable[[FitProblem, Sequence[Target]], list[WeightsByFold]]] = {
    "logistic": _logistic,
    "mean_difference": _mean_difference,
    "ttpd": _ttpd,
    "attention": _attention,
}
