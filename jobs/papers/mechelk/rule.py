"""Blind mode's rule: a linear score of each choice's evidence, fitted on the calibration items."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from sklearn.linear_model import LogisticRegression

from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.stats import Array
from tailrace.jobs.core.summary import Row
from tailrace.jobs.papers.mechelk.signals import BlockColumns, Signals

_FOLDS, _C, _MOST_STEPS = 5, 1.0, 1000
_BLEND = "features, blended"
# A larger scale is a weaker penalty. `benchmarks/rule_scales.py` tunes these, on data that no
# published evaluation tests on.
SCALES = {"own": 10.0, "audit": 1.0, "verified": 3.0, "features": 10.0}


class HeldOut(NamedTuple):
    """How a rule did on each item, when it was fitted on the other folds."""

    losses: Array
    hits: Array

    def means(self) -> Row:
        return {"loss": self.losses.mean(), "accuracy": self.hits.mean()}


@dataclass(frozen=True)
class Rule:
    """A weight for each column of the blocks that it uses."""

    columns: dict[str, BlockColumns]
    weights: Array

    def log_probs(self, signals: Signals) -> list[Array]:
        """Return each item's log-probabilities, [its choices]."""
        return signals.log_probs(signals.matrix(self.columns) @ self.weights)


class RuleFitter:
    """Logistic regression on the difference between each right choice and each wrong one."""

    def __init__(
        self, signals: Signals, truth: Array, groups: Array, scales: Mapping[str, float] = SCALES
    ) -> None:
        self.signals, self.truth, self.scales = signals, truth, scales
        self.folds = np.unique(groups, return_inverse=True)[1] % _FOLDS  # [items]
        self.item_of_row = np.repeat(np.arange(len(truth)), np.diff(signals.starts))
        right_of_row = (signals.starts[:-1] + truth)[self.item_of_row]
        # There is a pair for each wrong choice: its row, its answer's row, and their item.
        self.wrong = np.flatnonzero(right_of_row != np.arange(len(right_of_row)))
        self.right, self.item_of_pair = right_of_row[self.wrong], self.item_of_row[self.wrong]

    def fit(self, blocks: Sequence[str]) -> Rule:
        """Fit a rule of these blocks on every item."""
        columns, every_pair = self._columns(blocks), np.ones(len(self.wrong), bool)
        return Rule(columns, self._solve(self.signals.matrix(columns), every_pair))

    def held_out(self, blocks: Sequence[str]) -> HeldOut:
        """Cross-validate a rule of these blocks."""
        return self._judge(self._out_of_fold(blocks))

    def choose(self, allowed: Collection[str]) -> tuple[Rule, list[Row]]:
        """Return the plainest rule within a standard error of the best, and how each one did."""
        if set(allowed) == {"features"}:
            return self._blend()
        candidates = _candidates(self.signals.feature_blocks, allowed)
        trials = {name: self.held_out(blocks) for name, blocks in candidates.items()}
        best = min((trial.losses for trial in trials.values()), key=np.mean)

        def is_close(trial: HeldOut) -> bool:
            excess = trial.losses - best
            return bool(excess.mean() <= excess.std() / np.sqrt(len(excess)))

        chosen = next(name for name, trial in trials.items() if is_close(trial))
        return self.fit(candidates[chosen]), _tried(trials, chosen)

    def _blend(self) -> tuple[Rule, list[Row]]:
        """Weight every layer's own rule by how surely it ranks held-out choices rightly.

        A few dozen items cannot tell which single layer is best.
        """
        layers = self.signals.feature_blocks
        logits = np.array([self._out_of_fold([name]) for name in layers])
        margins = logits[:, self.right] - logits[:, self.wrong]
        sureness = margins.mean(1).clip(0) / (margins.std(1) + 1e-9)
        shares = sureness**2 / (np.sqrt(np.square(margins).mean(1)) + 1e-9)
        shares = shares / shares.sum() if shares.any() else np.full(len(layers), 1 / len(layers))
        rules = [self.fit([name]) for name in layers]
        rule = Rule(
            {name: own.columns[name] for name, own in zip(layers, rules, strict=True)},
            np.concatenate([share * own.weights for share, own in zip(shares, rules, strict=True)]),
        )
        trials = {_BLEND: self._judge(shares @ logits)}
        trials |= zip(layers, map(self._judge, logits), strict=True)
        return rule, _tried(trials, _BLEND)

    def _out_of_fold(self, blocks: Sequence[str]) -> Array:
        matrix, logits = self.signals.matrix(self._columns(blocks)), np.empty(len(self.item_of_row))
        for fold in np.unique(self.folds):
            weights = self._solve(matrix, self.folds[self.item_of_pair] != fold)
            rows = self.folds[self.item_of_row] == fold
            logits[rows] = (matrix @ weights)[rows]
        return logits

    def _judge(self, logits: Array) -> HeldOut:
        log_probs = self.signals.log_probs(logits)
        errors = np.exp(np.concatenate(log_probs))
        errors[self.signals.starts[:-1] + self.truth] -= 1
        # The Brier score: the log loss would be decided by the few most confident mistakes.
        losses = np.bincount(self.item_of_row, errors**2)
        return HeldOut(losses, np.array([own.argmax() for own in log_probs]) == self.truth)

    def _columns(self, blocks: Sequence[str]) -> dict[str, BlockColumns]:
        columns, n_layers = {}, sum(name.startswith("features") for name in blocks)
        for name in blocks:
            block = self.signals.blocks[name]
            keys = np.unique(block.keys)
            scales = np.full(len(keys), self.scales[name.split()[0]])
            if name in ("own", "audit"):  # these are dense, and each column has its own unit
                table = block.values.reshape(-1, len(keys))
                spread = np.sqrt(np.square(table[self.right] - table[self.wrong]).mean(0))
                scales /= np.where(spread > 0, spread, np.inf)
            elif name != "verified":
                scales /= np.sqrt(n_layers)
            columns[name] = BlockColumns(keys, scales)
        return columns

    def _solve(self, matrix: Any, pairs: Array) -> Array:
        """Return the weights [columns] that best order the pairs in the mask `pairs`."""
        if not pairs.any() or not matrix.shape[1]:
            return np.zeros(matrix.shape[1])
        ahead = matrix[self.right[pairs]] - matrix[self.wrong[pairs]]
        n_wrong = (np.diff(self.signals.starts) - 1)[self.item_of_pair[pairs]]
        # Each pair is given in both orders, and each item counts once.
        both = sparse.vstack([ahead, -ahead], format="csr")
        both.indices, both.indptr = both.indices.astype(np.int32), both.indptr.astype(np.int32)
        solver = LogisticRegression(
            C=_C, fit_intercept=False, solver="liblinear", max_iter=_MOST_STEPS, random_state=0
        )
        solver.fit(both, np.repeat([1, 0], len(n_wrong)), sample_weight=np.tile(0.5 / n_wrong, 2))
        if solver.n_iter_.max() >= _MOST_STEPS:
            raise InputError("blind mode's rule did not converge. Try other calibration items.")
        return np.asarray(solver.coef_[0])


def _tried(trials: dict[str, HeldOut], chosen: str) -> list[Row]:
    return [
        {"value": name, **trial.means(), "chosen": name == chosen} for name, trial in trials.items()
    ]


def _candidates(layers: list[str], allowed: Collection[str]) -> dict[str, list[str]]:
    """Return the sets of blocks to try, by name, the plainest first."""
    blocks = {"own": ["own"], "audit": ["audit", "verified"], "features": layers}
    blocks |= {name: [name] for name in layers}
    sets = [["own"], ["own", "audit"], ["own", "features"], ["own", "audit", "features"]]
    if len(layers) > 1:
        sets += [["own", name] for name in layers]
    kept = ([name for name in names if name.split()[0] in allowed] for names in sets)
    return {
        " + ".join(names): [block for name in names for block in blocks[name]]
        for names in kept
        if names
    }
