"""Blind mode's rule: a linear score of each choice's evidence, fitted on the calibration items."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

import numpy as np
from scipy import sparse
from scipy.special import log_softmax
from sklearn.linear_model import LogisticRegression

from tailrace.jobs.core.stats import Array
from tailrace.jobs.papers.mechelk.algorithm import Case

SIGNALS = ("own", "audit", "features")
_FOLDS, _C = 5, 1.0
_BLEND = "features, blended"
# A larger scale is a weaker penalty. These did best on calibration items of TruthfulQA and facts.
_SCALES = {"own": 10.0, "audit": 0.3, "verified": 1.0, "features": 10.0}

Block: TypeAlias = tuple[Array, Array, Array]  # each entry's row, column key and value


@dataclass(frozen=True)
class Signals:
    """What the rule may see of some items. A row is a choice, and an item's rows are adjacent."""

    starts: Array  # [items + 1]
    own: Array  # [rows]: the model's own log-probability among the choices
    verified: Array  # [items]: whether any choice has a verified feature
    blocks: dict[str, Block]

    @classmethod
    def of(cls, items: Sequence[Sequence[Case]], threshold: float, gains: Array | None) -> Self:
        """`gains` [rows] is how far each choice's own direction raises its score."""
        cases = [case for own in items for case in own]
        starts = np.cumsum([0, *map(len, items)])
        own = np.array([float(f.scores.log_softmax(0)[f.choice]) for _, f in cases])
        per_token = [float(f.scores[f.choice]) / len(q.span(f.choice)) for q, f in cases]
        audit, verified = [], []
        for row, (_, finding) in enumerate(cases):
            keys = np.concatenate([(s.layer << 32) + s.features.numpy() for s in finding.sites])
            cks = np.concatenate([site.cks.numpy() for site in finding.sites])
            passed, effects = cks > threshold, finding.effects.numpy()
            verified.append((keys[passed], np.ones(passed.sum())))
            # The slope per residual length, which is comparable from one layer to another.
            slope = np.log1p(np.linalg.norm(cks[passed]) * finding.sites[0].length)
            gain = 0.0 if gains is None else gains[row]
            audit.append([effects.max(), effects.mean(), passed.mean(), slope, gain])
        blocks = {
            "own": _dense(np.stack([own, per_token], 1)),
            "audit": _dense(np.array(audit)),
            "verified": _sparse(verified),
        }
        for layer in cases[0][1].profile:
            profiles = [finding.profile[layer] for _, finding in cases]
            blocks[f"features {layer}"] = _sparse([(i.numpy(), x.numpy()) for i, x in profiles])
        passes = np.array([finding.best_cks > threshold for _, finding in cases])
        return cls(starts, own, np.logical_or.reduceat(passes, starts[:-1]), blocks)

    def log_probs(self, values: Array) -> list[Array]:
        """Each item's, from its rows' values. With no verified feature, the model's own stand."""
        values = np.where(np.repeat(self.verified, np.diff(self.starts)), values, self.own)
        return [log_softmax(own) for own in np.split(values, self.starts[1:-1])]


def _dense(values: Array) -> Block:
    rows, keys = np.indices(values.shape)
    return rows.ravel(), keys.ravel(), values.ravel()


def _sparse(rows: Sequence[tuple[Array, Array]]) -> Block:
    """Each row at unit length, after a root that keeps one large feature from being all of it."""
    values = [np.sqrt(x.astype(float) / x.sum()) if len(x) else x for _, x in rows]
    numbers = np.repeat(np.arange(len(rows)), list(map(len, values)))
    return numbers, np.concatenate([keys for keys, _ in rows]), np.concatenate(values)


@dataclass(frozen=True)
class Rule:
    columns: dict[str, tuple[Array, Array]]  # for each block that it uses: its keys, their scales
    weights: Array

    def log_probs(self, signals: Signals) -> list[Array]:
        return signals.log_probs(_matrix(signals, self.columns) @ self.weights)


def _matrix(signals: Signals, columns: dict[str, tuple[Array, Array]]) -> Any:
    parts = []
    for name, (known, scales) in columns.items():
        rows, keys, values = signals.blocks[name]
        seen = np.isin(keys, known)
        places = np.searchsorted(known, keys[seen])
        entries = values[seen] * scales[places], (rows[seen], places)
        parts.append(sparse.csr_array(entries, shape=(len(signals.own), len(known))))
    return sparse.hstack(parts, format="csr")


class Fitting:
    """Logistic regression on the difference between each right choice and each wrong one."""

    def __init__(self, signals: Signals, truth: Array, groups: Array) -> None:
        self.signals, self.truth = signals, truth
        self.folds = np.unique(groups, return_inverse=True)[1] % _FOLDS
        owners = np.repeat(np.arange(len(truth)), np.diff(signals.starts))
        rights = (signals.starts[:-1] + truth)[owners]
        self.wrong = np.flatnonzero(rights != np.arange(len(owners)))
        self.right, self.item, self.owners = rights[self.wrong], owners[self.wrong], owners

    def fit(self, blocks: Sequence[str]) -> Rule:
        columns = self._columns(blocks)
        return Rule(columns, self._solve(_matrix(self.signals, columns), self.item >= 0))

    def held_out(self, blocks: Sequence[str]) -> tuple[Array, Array]:
        """Each item's loss and whether it is answered rightly, by a rule fitted on other folds."""
        return self._judge(self._out_of_fold(blocks))

    def choose(self, allowed: Collection[str]) -> tuple[Rule, list[dict[str, Any]]]:
        """The plainest rule that does within a standard error of the best, and how each did."""
        if set(allowed) == {"features"}:
            return self._blend()
        options = candidates(self.signals, allowed)
        trials = {name: self.held_out(blocks) for name, blocks in options.items()}
        best = min((losses for losses, _ in trials.values()), key=np.mean)

        def close(losses: Array) -> bool:
            excess = losses - best
            return bool(excess.mean() <= excess.std() / np.sqrt(len(excess)))

        chosen = next(name for name, (losses, _) in trials.items() if close(losses))
        return self.fit(options[chosen]), _tried(trials, chosen)

    def _blend(self) -> tuple[Rule, list[dict[str, Any]]]:
        """Every layer's own rule, each weighted by how surely it ranks held-out choices rightly.

        A few dozen items cannot tell which single layer is best.
        """
        layers = [name for name in self.signals.blocks if name.startswith("features")]
        values = np.array([self._out_of_fold([name]) for name in layers])
        leads = values[:, self.right] - values[:, self.wrong]
        sureness = leads.mean(1).clip(0) / (leads.std(1) + 1e-9)
        shares = sureness**2 / (np.sqrt(np.square(leads).mean(1)) + 1e-9)
        shares = shares / shares.sum() if shares.any() else np.full(len(layers), 1 / len(layers))
        rules = [self.fit([name]) for name in layers]
        rule = Rule(
            {name: own.columns[name] for name, own in zip(layers, rules, strict=True)},
            np.concatenate([share * own.weights for share, own in zip(shares, rules, strict=True)]),
        )
        trials = dict(
            zip([_BLEND, *layers], map(self._judge, [shares @ values, *values]), strict=True)
        )
        return rule, _tried(trials, _BLEND)

    def _out_of_fold(self, blocks: Sequence[str]) -> Array:
        matrix, values = _matrix(self.signals, self._columns(blocks)), self.signals.own.copy()
        for fold in np.unique(self.folds):
            rows = self.folds[self.owners] == fold
            values[rows] = (matrix @ self._solve(matrix, self.folds[self.item] != fold))[rows]
        return values

    def _judge(self, values: Array) -> tuple[Array, Array]:
        found = list(zip(self.signals.log_probs(values), self.truth, strict=True))
        # The Brier score: the log loss would be decided by the few most confident mistakes.
        losses = [np.square(np.exp(own) - np.eye(len(own))[answer]).sum() for own, answer in found]
        return np.array(losses), np.array([own.argmax() == answer for own, answer in found])

    def _columns(self, blocks: Sequence[str]) -> dict[str, tuple[Array, Array]]:
        columns, n_layers = {}, sum(name.startswith("features") for name in blocks)
        for name in blocks:
            _, keys, values = self.signals.blocks[name]
            known = np.unique(keys)
            scales = np.full(len(known), _SCALES[name.split()[0]])
            if name in ("own", "audit"):
                table = values.reshape(-1, len(known))
                spread = np.sqrt(np.square(table[self.right] - table[self.wrong]).mean(0))
                scales /= np.where(spread > 0, spread, np.inf)
            elif name != "verified":
                scales /= np.sqrt(n_layers)
            columns[name] = known, scales
        return columns

    def _solve(self, matrix: Any, pairs: Array) -> Array:
        if not pairs.any() or not matrix.shape[1]:
            return np.zeros(matrix.shape[1])
        ahead = matrix[self.right[pairs]] - matrix[self.wrong[pairs]]
        weights = 0.5 / (np.diff(self.signals.starts) - 1)[self.item[pairs]]  # an item counts once
        both = sparse.vstack([ahead, -ahead], format="csr")
        both.indices, both.indptr = both.indices.astype(np.int32), both.indptr.astype(np.int32)
        solver = LogisticRegression(C=_C, fit_intercept=False, solver="liblinear", random_state=0)
        solver.fit(both, np.repeat([1, 0], ahead.shape[0]), sample_weight=np.tile(weights, 2))
        return np.asarray(solver.coef_[0])


def _tried(trials: dict[str, tuple[Array, Array]], chosen: str) -> list[dict[str, Any]]:
    return [
        {"value": name, "loss": loss.mean(), "accuracy": hit.mean(), "chosen": name == chosen}
        for name, (loss, hit) in trials.items()
    ]


def candidates(signals: Signals, allowed: Collection[str]) -> dict[str, list[str]]:
    """The sets of blocks to try, by name, the plainest first. Of single layers, the earliest."""
    layers = [name for name in signals.blocks if name.startswith("features")]
    blocks = {"own": ["own"], "audit": ["audit", "verified"], "features": layers}
    blocks |= {name: [name] for name in layers}
    sets = [["own"], ["own", "audit"], ["own", "features"], ["own", "audit", "features"]]
    sets += [["own", name] for name in layers if len(layers) > 1]
    kept = ([name for name in names if name.split()[0] in allowed] for names in sets)
    return {" + ".join(own): [b for name in own for b in blocks[name]] for own in kept if own}
