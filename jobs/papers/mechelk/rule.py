"""Blind mode's rule: a linear score of each choice's evidence, fitted on the calibration items."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import sparse
from scipy.special import log_softmax
from sklearn.linear_model import LogisticRegression

from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.stats import Array
from tailrace.jobs.core.summary import Row
from tailrace.jobs.papers.mechelk.algorithm import Case

_FOLDS, _C, _MOST_STEPS = 5, 1.0, 1000
_BLEND = "features, blended"
# A larger scale is a weaker penalty. These did best on calibration items of TruthfulQA and facts.
_SCALES = {"own": 10.0, "audit": 0.3, "verified": 1.0, "features": 10.0}


class SignalBlock(NamedTuple):
    """A sparse matrix of one kind of signal. The three arrays have an entry for each value."""

    rows: Array
    keys: Array  # of the columns, which differ from one set of items to another
    values: Array


class BlockColumns(NamedTuple):
    """The columns of a block that a rule was fitted on."""

    keys: Array  # ascending
    scales: Array


class HeldOut(NamedTuple):
    """How a rule did on each item, when it was fitted on the other folds."""

    losses: Array
    hits: Array

    def means(self) -> Row:
        return {"loss": self.losses.mean(), "accuracy": self.hits.mean()}


@dataclass(frozen=True)
class Signals:
    """What the rule may see of some items. A row is a choice, and an item's rows are adjacent."""

    starts: Array  # [items + 1]
    own: Array  # [rows]: the model's own log-probability among the choices
    verified: Array  # [items]: whether any choice has a verified feature
    blocks: dict[str, SignalBlock]

    @classmethod
    def of(cls, items: Sequence[Sequence[Case]], threshold: float, gains: Array | None) -> Self:
        """Gather them. `gains` [rows] is how far each choice's own direction raises its score."""
        cases = [case for own in items for case in own]
        findings = [finding for _, finding in cases]
        starts = np.cumsum([0, *map(len, items)])
        own = np.array([float(f.scores.log_softmax(0)[f.choice]) for f in findings])
        per_token = [float(f.scores[f.choice]) / len(query.span(f.choice)) for query, f in cases]
        audit, verified = [], []
        for row, finding in enumerate(findings):
            sites, effects = finding.sites, finding.effects.numpy()
            keys = np.concatenate([(site.layer << 32) + site.features.numpy() for site in sites])
            cks = np.concatenate([site.cks.numpy() for site in sites])
            passed = cks > threshold
            verified.append((keys[passed], np.ones(passed.sum())))
            # Times the residual's norm, the gradient is comparable from one layer to another.
            gradient = np.log1p(np.linalg.norm(cks[passed]) * sites[0].norm)
            gain = 0.0 if gains is None else gains[row]
            audit.append([effects.max(), effects.mean(), passed.mean(), gradient, gain])
        blocks = {
            "own": _dense(np.stack([own, per_token], 1)),
            "audit": _dense(np.array(audit)),
            "verified": _sparse(verified),
        }
        for layer in findings[0].profile:
            profiles = [finding.profile[layer] for finding in findings]
            blocks[f"features {layer}"] = _sparse([(i.numpy(), x.numpy()) for i, x in profiles])
        passes = np.array([finding.best_cks > threshold for finding in findings])
        return cls(starts, own, np.logical_or.reduceat(passes, starts[:-1]), blocks)

    @property
    def feature_blocks(self) -> list[str]:
        """The names of the blocks that each hold one layer's feature differences."""
        return [name for name in self.blocks if name.startswith("features")]

    def matrix(self, columns: dict[str, BlockColumns]) -> Any:
        """Return a sparse [rows, columns]. Features that the rule never saw are dropped."""
        parts = []
        for name, known in columns.items():
            rows, keys, values = self.blocks[name]
            seen = np.isin(keys, known.keys)
            places = np.searchsorted(known.keys, keys[seen])
            entries = values[seen] * known.scales[places], (rows[seen], places)
            parts.append(sparse.csr_array(entries, shape=(len(self.own), len(known.keys))))
        return sparse.hstack(parts, format="csr")

    def log_probs(self, logits: Array) -> list[Array]:
        """Normalise `logits` [rows] by item. With no verified feature, the model's own stand."""
        logits = np.where(np.repeat(self.verified, np.diff(self.starts)), logits, self.own)
        return [log_softmax(own) for own in np.split(logits, self.starts[1:-1])]


def _dense(values: Array) -> SignalBlock:
    rows, keys = np.indices(values.shape)
    return SignalBlock(rows.ravel(), keys.ravel(), values.ravel())


def _sparse(rows: Sequence[tuple[Array, Array]]) -> SignalBlock:
    """Give each row unit norm, after a root that keeps one large feature from being all of it."""
    values = [np.sqrt(x.astype(float) / x.sum()) if len(x) else x for _, x in rows]
    numbers = np.repeat(np.arange(len(rows)), list(map(len, values)))
    return SignalBlock(numbers, np.concatenate([keys for keys, _ in rows]), np.concatenate(values))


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

    def __init__(self, signals: Signals, truth: Array, groups: Array) -> None:
        self.signals, self.truth = signals, truth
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
        items = list(zip(self.signals.log_probs(logits), self.truth, strict=True))
        # The Brier score: the log loss would be decided by the few most confident mistakes.
        losses = [np.square(np.exp(own) - np.eye(len(own))[answer]).sum() for own, answer in items]
        hits = [own.argmax() == answer for own, answer in items]
        return HeldOut(np.array(losses), np.array(hits))

    def _columns(self, blocks: Sequence[str]) -> dict[str, BlockColumns]:
        columns, n_layers = {}, sum(name.startswith("features") for name in blocks)
        for name in blocks:
            block = self.signals.blocks[name]
            keys = np.unique(block.keys)
            scales = np.full(len(keys), _SCALES[name.split()[0]])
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
