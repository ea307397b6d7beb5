"""The next token of each row, drawn on the logits' device and with no wait for it.

The random numbers are a hash of the row's seed and of how many tokens it has drawn, so a sample
does not depend on its batch or its device.

A draw is a race: the token with the largest probability over its own exponential noise wins.
Rounding in the logits then changes the winner only at a near-tie. Inverting the cumulative
distribution would not do, since rounding shifts every boundary by more than a rare token's width.
The race has two rounds, among groups of tokens and then inside one, so it needs little noise.
"""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

_GROUP = 256
_LOGITS_IN_CACHE = 1 << 19  # a CPU takes this many at a time, since a draw passes over them often
_LEAST_TEMPERATURE = 1e-30  # float32 can still divide by it
# SplitMix64's constants, as signed integers. Products wrap round, on every device.
_INCREMENT = 0x9E3779B97F4A7C15 - 2**64
_MULTIPLIERS = 0xBF58476D1CE4E5B9 - 2**64, 0x94D049BB133111EB - 2**64


class Sampling(NamedTuple):
    """How tokens are drawn. Temperature comes first, then top-k and then top-p."""

    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0


class Draw(NamedTuple):
    tokens: Tensor  # int64 [rows]
    log_probs: Tensor  # float32 [rows], before temperature and cuts


def draw(logits: Tensor, seeds: Tensor, counts: Tensor, sampling: Sampling) -> Draw:
    """A token for each row of float32 `logits` [rows, vocab_size].

    `seeds` and `counts` are int64 [rows]: each row's seed, and how many tokens it has drawn before.
    A row whose logits are not finite gets some token, and a log-probability that is not finite.
    """
    rows = max(2, _LOGITS_IN_CACHE // logits.shape[1])
    if logits.is_cpu and len(logits) > rows:
        chunks = zip(logits.split(rows), seeds.split(rows), counts.split(rows), strict=True)
        draws = [draw(*chunk, sampling) for chunk in chunks]
        return Draw(*map(torch.cat, zip(*draws, strict=True)))
    if sampling.temperature == 0:
        groups = _in_groups(logits, -torch.inf)
        group = groups.amax(-1).argmax(-1)  # on a CPU, argmax is several times slower than amax
        member = _members(groups, group).argmax(-1)
    else:
        groups = _in_groups(probabilities(logits, sampling), 0.0)
        noise = _exponential_noise(seeds, counts, groups.shape[1] + _GROUP)
        group = (groups.sum(-1) / noise[:, _GROUP:]).argmax(-1)
        member = (_members(groups, group) / noise[:, :_GROUP]).argmax(-1)
    tokens = group * _GROUP + member
    return Draw(tokens, logits.log_softmax(-1).gather(1, tokens[:, None])[:, 0])


def probabilities(logits: Tensor, sampling: Sampling) -> Tensor:
    """The distribution that each row is drawn from. A token that ties with a kept one is kept."""
    scaled = _tempered(logits, sampling.temperature)
    top_k = min(sampling.top_k or logits.shape[1], logits.shape[1])
    if top_k < logits.shape[1] or sampling.top_p < 1:
        best = _descending(logits, top_k)
        least = best[:, -1:]
        if sampling.top_p < 1:
            masses = _tempered(best, sampling.temperature).softmax(-1).cumsum(-1)
            least = best.gather(1, (masses[:, :-1] < sampling.top_p).sum(-1, keepdim=True))
        scaled.masked_fill_(logits < least, -torch.inf)
    return scaled.softmax(-1)


def _tempered(logits: Tensor, temperature: float) -> Tensor:
    return (logits - logits.amax(-1, keepdim=True)).div_(max(temperature, _LEAST_TEMPERATURE))


def _descending(logits: Tensor, count: int) -> Tensor:
    """The `count` largest of each row, in order."""
    if logits.is_cuda:
        whole = count == logits.shape[1]
        return (logits.sort(descending=True) if whole else logits.topk(count)).values
    # NumPy sorts values alone, with vector instructions: twenty times as fast as torch.
    negated = np.negative(logits.numpy())
    if count < logits.shape[1]:
        negated.partition(count - 1)
    return torch.from_numpy(np.sort(negated[:, :count])).neg_()


def _in_groups(values: Tensor, fill: float) -> Tensor:
    """[rows, groups, _GROUP], with `fill` after the last token."""
    if missing := -values.shape[1] % _GROUP:
        values = F.pad(values, (0, missing), value=fill)
    return values.reshape(len(values), -1, _GROUP)


def _members(groups: Tensor, group: Tensor) -> Tensor:
    return groups.gather(1, group[:, None, None].expand(-1, 1, _GROUP))[:, 0]


def _exponential_noise(seeds: Tensor, counts: Tensor, width: int) -> Tensor:
    """Float64 [rows, width], above 0. In float32 the rarest tokens could never win."""
    streams = _mix(_mix(seeds) + (counts + 1) * _INCREMENT)
    bits = _mix(streams[:, None] + torch.arange(1, width + 1, device=seeds.device) * _INCREMENT)
    return _shift(bits, 12).double().add_(0.5).mul_(2.0**-52).log_().neg_()


def _mix(x: Tensor) -> Tensor:
    """SplitMix64's finaliser: each bit of the result depends on every bit of `x`."""
    x = (x ^ _shift(x, 30)) * _MULTIPLIERS[0]
    x = (x ^ _shift(x, 27)) * _MULTIPLIERS[1]
    return x ^ _shift(x, 31)


def _shift(x: Tensor, bits: int) -> Tensor:
    """To the right, as if `x` had no sign."""
    return (x >> bits) & ((1 << (64 - bits)) - 1)
