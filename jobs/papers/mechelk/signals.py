"""What blind mode's rule may see of each choice, as blocks of columns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from tailrace.jobs.core.stats import Array
from tailrace.jobs.papers.mechelk.algorithm import Case, Finding


class SignalBlock(NamedTuple):
    """A sparse matrix of one kind of signal. The three arrays have an entry for each value."""

    rows: Array
    keys: Array  # of the columns, which differ from one set of items to another
    values: Array


class _Verified(NamedTuple):
    """The features that passed Verify, for some rows."""

    block: SignalBlock  # a 1 for each
    cks: Array  # for each of the block's values
    candidates: Array  # [rows]: how many features were tried


class BlockColumns(NamedTuple):
    """The columns of a block that a rule was fitted on."""

    keys: Array  # ascending
    scales: Array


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
        scores = np.array([finding.scores.numpy()[finding.choice] for finding in findings])
        own = _log_softmax_by_item(scores, starts)
        per_token = scores / [len(query.span(finding.choice)) for query, finding in cases]
        verified, cks, candidates = _verified(findings, threshold)
        counts = np.bincount(verified.rows, minlength=len(findings))
        # Times the residual's norm, the gradient is comparable from one layer to another.
        gradients = np.sqrt(np.bincount(verified.rows, cks**2, len(findings)))
        gradients = np.log1p(gradients * [finding.sites[0].norm for finding in findings])
        effects = np.array([finding.effects.numpy() for finding in findings])
        gains = np.zeros(len(findings)) if gains is None else gains
        blocks = {
            "own": _dense(own, per_token),
            "audit": _dense(effects.max(1), effects.mean(1), counts / candidates, gradients, gains),
            "verified": _unit_rows(verified),
        }
        for layer in findings[0].profile:
            features, differences = zip(*(f.profile[layer] for f in findings), strict=True)
            blocks[f"features {layer}"] = _unit_rows(_ragged(features, differences))
        return cls(starts, own, np.add.reduceat(counts, starts[:-1]) > 0, blocks)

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
        return np.split(_log_softmax_by_item(logits, self.starts), self.starts[1:-1])


def _log_softmax_by_item(logits: Array, starts: Array) -> Array:
    sums = np.logaddexp.reduceat(logits, starts[:-1])
    return np.asarray(logits - np.repeat(sums, np.diff(starts)))


def _verified(findings: Sequence[Finding], threshold: float) -> _Verified:
    """Gather the candidate features of every site whose CKS is above the threshold."""
    sites = [site for finding in findings for site in finding.sites]
    by_site = _ragged([site.features for site in sites], [site.cks for site in sites])
    rows = np.repeat(np.arange(len(findings)), [len(f.sites) for f in findings])[by_site.rows]
    keys = (np.array([site.layer for site in sites]) << 32)[by_site.rows] + by_site.keys
    passed = by_site.values > threshold
    block = SignalBlock(rows[passed], keys[passed], np.ones(passed.sum()))
    return _Verified(block, by_site.values[passed], np.bincount(rows))


def _dense(*columns: Array) -> SignalBlock:
    values = np.stack(columns, 1)
    rows, keys = np.indices(values.shape)
    return SignalBlock(rows.ravel(), keys.ravel(), values.ravel())


def _ragged(keys: Sequence[Tensor], values: Sequence[Tensor]) -> SignalBlock:
    """Make a block from each row's keys and values."""
    rows = np.repeat(np.arange(len(keys)), [own.numel() for own in keys])
    return SignalBlock(rows, torch.cat(list(keys)).numpy(), torch.cat(list(values)).numpy())


def _unit_rows(block: SignalBlock) -> SignalBlock:
    """Give each row unit norm, after a root that keeps one large feature from being all of it."""
    sums = np.bincount(block.rows, block.values)
    return block._replace(values=np.sqrt(block.values / sums[block.rows]))
