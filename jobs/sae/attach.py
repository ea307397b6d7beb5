"""Autoencoders at work beside a model: on its device, kept loaded, and tried on its residuals."""

import os
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tailrace.engine.model import Model
from tailrace.engine.prompts import PromptEncoder
from tailrace.engine.request import Ints
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.sae.autoencoder import SAE
from tailrace.jobs.sae.find import StoredSAE
from tailrace.jobs.sae.load import SAEs, open_saes
from tailrace.jobs.sae.quality import POOR_FVU, later_tokens, outlier_norm
from tailrace.jobs.sae.settings import SAESource

# Ordinary prose, which any autoencoder of the residual stream should reconstruct.
_TEXT = (
    "The old mill stood where the river bends, about two miles north of the town. In 1874 a flood "
    "carried off its wheel, and the owners, who had no money for repairs, sold the land to a "
    'railway company. "We never thought that anyone would want it," their daughter wrote. Today '
    "children come here to learn how water can be turned into work, and why most of it is lost."
)
_MOST_PROMPTS, _MOST_TOKENS = 16, 128
_ROWS_PER_SAMPLE = 128
_TOLERABLE_FVU = 0.1  # below this, no other way of reading the autoencoder is looked for
_SCALES = [2.0**power for power in range(-12, 13)]


@dataclass
class _Attached:
    """The autoencoders that a model was last used with."""

    key: Any
    source: Any  # held, so that the ids in `key` are not given to other objects
    saes: SAEs
    fitting: set[int] = field(default_factory=set)  # the layers that have passed their trial


_attached: weakref.WeakKeyDictionary[Model, _Attached] = weakref.WeakKeyDictionary()


def saes_for(model: Model, source: SAESource) -> SAEs:
    """Its autoencoders of layers, on the model's device. Unchanged files are opened only once."""
    last = _attached.get(model)
    if last and source is last.saes:
        return last.saes
    key = _key(source)
    if last and last.key == key and last.saes.device == model.schedule.device:
        stored = (entry for entry in last.saes.entries.values() if isinstance(entry, StoredSAE))
        if all(entry.unchanged for entry in stored):
            return last.saes
    saes = open_saes(source).of_layers()
    saes.check(d_model=model.checkpoint.d_model, depth=model.checkpoint.depth)
    held = dict(source) if isinstance(source, dict) else source
    _attached[model] = _Attached(key, held, saes.to(model.schedule.device))
    return _attached[model].saes


def _key(source: Any) -> Any:
    """Equal for sources that name the same objects, or the same paths with the same folders."""
    if isinstance(source, dict):
        return [(layer, _key(member)) for layer, member in source.items()]
    if not isinstance(source, str | os.PathLike):
        return id(source)
    path = Path(source).expanduser().absolute()
    # Adding a layer changes its folder's time. A hub name has no folder.
    return path, path.stat().st_mtime_ns if path.exists() else None


def require_fit(
    saes: SAEs, model: Model, layers: Iterable[int], sequences: Iterable[Sequence[int] | Ints] = ()
) -> None:
    """Refuse any autoencoder of `layers` that cannot reconstruct the model's residuals.

    Each is tried once, on ordinary text and on some of the job's own token `sequences`.
    """
    last = _attached.get(model)
    fitting = last.fitting if last and last.saes is saes else set()
    todo = [layer for layer in layers if layer not in fitting and saes.entries[layer].check_fit]
    if not todo:
        return
    limit = min(_MOST_TOKENS, model.checkpoint.context)
    (text,) = PromptEncoder(model.checkpoint).documents([_TEXT])
    prompts = [ids for ids in islice(sequences, _MOST_PROMPTS) if len(ids) > 1]
    chosen = [np.array(ids, np.int32) for ids in (text[:limit], *prompts)]
    ends = np.cumsum([len(ids) - 1 for ids in chosen])
    samples = [
        np.arange(ends[0]),  # the text
        ends[1:] - 1,  # the prompts' last tokens
        np.arange(ends[0], ends[-1], max(1, ends[-1] // _ROWS_PER_SAMPLE)),  # and their others
    ]
    request = later_tokens(chosen, todo)
    taps = np.asarray(request.taps)[np.concatenate(samples)]
    residuals = model.run_one(replace(request, taps=taps)).activations
    for layer in todo:
        _Trial(saes[layer], residuals[layer].split(list(map(len, samples)))).require_fit()
        fitting.add(layer)


class _Scaled(NamedTuple):
    """A factor for an autoencoder's inputs, and the FVU that it gives."""

    scale: float
    fvu: float


class _Trial:
    """An autoencoder on samples of residuals, as it was loaded and as it may have been meant."""

    def __init__(self, sae: SAE, samples: Sequence[Tensor]) -> None:
        samples = [sample.to(sae.device).float() for sample in samples]
        limit = outlier_norm(torch.cat(samples))
        samples = [kept for x in samples if len(kept := x[x.norm(dim=1) <= limit])]
        self.sae, self.rows, self.sizes = sae, torch.cat(samples), list(map(len, samples))

    def fvu(self, *, scale: float = 1.0, center: bool = False) -> float:
        """Of the sample that fits best: one trained on last tokens alone need only fit those."""
        x = self.rows - self.rows.mean(1, keepdim=True) if center else self.rows
        errors = (self.sae.reconstruct(x * scale) / scale - x).square().sum(1).split(self.sizes)
        squares, variance = x.square().sum(1).split(self.sizes), self.rows.var(0).sum()
        # A sample of small norms must not pass on the variance of the others.
        fvus = [e.mean() / variance.minimum(s.mean()) for e, s in zip(errors, squares, strict=True)]
        return float(torch.stack(fvus).min().nan_to_num(torch.inf))

    def require_fit(self) -> None:
        if (as_loaded := self.fvu()) <= _TOLERABLE_FVU:
            return
        much_better = min(as_loaded / 2, POOR_FVU)
        if (centred := self.fvu(center=True)) < much_better:
            cause = (
                f"Centred, they give {centred:.2f}: it was trained on TransformerLens's centred "
                "residuals. Open it with center=True (--center)"
            )
        elif (scaled := self._better_scale(as_loaded)) and scaled.fvu < much_better:
            cause = (
                f"Times {scaled.scale:.3g}, they give {scaled.fvu:.2f}: it was trained on "
                "scaled inputs. Open it with its input_scale (--input-scale), which SAELens lists "
                "as norm_scaling_factor"
            )
        elif as_loaded > POOR_FVU:
            cause = "It may be of another model, layer or site, or need center or input_scale"
        else:
            return
        raise InputError(
            f"the autoencoder for layer {self.sae.layer} cannot reconstruct this model's "
            f"residuals: its FVU is {as_loaded:.2f}, where their mean alone gives 1.\n"
            f"{cause}. With check_fit=False (--no-check-fit) it is used as it is."
        )

    def _better_scale(self, as_loaded: float) -> _Scaled | None:
        """A factor for the inputs that is clearly better than both smaller and larger ones."""
        if as_loaded <= POOR_FVU and as_loaded <= min(self.fvu(scale=0.5), self.fvu(scale=2)):
            return None
        fvus = [self.fvu(scale=scale) for scale in _SCALES]
        best = int(np.argmin(fvus))
        # Ever larger inputs only drown a threshold, which says nothing of how it was trained.
        is_clear = min(fvus[0], fvus[-1]) > 1.2 * fvus[best]
        return _Scaled(_SCALES[best], fvus[best]) if is_clear else None
