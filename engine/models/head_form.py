"""The form of a model's head, fitted to what its own code made of a known residual.

Nearly every head is a norm, the unembedding, a scale and a soft cap. Which norm, and which scale
and cap, is found by trying each against the model, since names and attributes can mislead.
"""

import itertools
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tailrace.engine.models.shell import Paths
from tailrace.engine.models.skeleton import is_within, tensors_of
from tailrace.kernels import checks
from tailrace.kernels.head import Head

# The unembedding's stand-in gives these logits. The first shows a scale, the second a cap, and
# the rest that those two are all. The last is what every other token gets.
LOGIT_PROBES = (2.0**-30, 2.0**100, -7.0, 0.75, 31.0, 0.0)
_NO_CAP = 1e20
_TOLERANCE = 1e-5
_USUAL_EPSILONS = (1e-5, 1e-6)  # for a norm that has its own written into its code


@dataclass(frozen=True, kw_only=True)
class HeadForm:
    """logits = cap(scale × unembedding(input_scale × norm(x)))."""

    norm: Literal["rms", "layer", "none", "own"]  # "own": only the model's code can compute it
    final_norm: str | None = None  # the module's path
    eps: float = 0.0
    weight: str | None = None  # the name of the norm's weight, if it has one
    weight_offset: float = 0.0  # added to that weight, as Gemma adds 1
    bias: str | None = None
    input_scale: float = 1.0
    scale: float = 1.0
    softcap: float | None = None
    fault: str | None = None  # why not even that code can make the logits from one residual

    def norm_alone(self, weight: Tensor, bias: Tensor | None) -> Head:
        """A head of no tokens, from the norm's stored tensors. Both scales are folded into them."""
        factor = self.input_scale * self.scale
        return Head(
            norm=self.norm,
            eps=self.eps,
            norm_weight=(weight + self.weight_offset) * factor,
            norm_bias=None if bias is None else bias * factor,
            tokens=torch.empty(0, dtype=torch.int64, device=weight.device),
            unembed=weight.new_empty(0, len(weight)),
            softcap=self.softcap,
        )


class HeadSample(NamedTuple):
    """What a model made of one residual."""

    residual: Tensor  # [batch, length, d_model]
    unembedded: Tensor  # what its unembedding was given
    logits: Tensor  # what it made of LOGIT_PROBES


def fit_head(model: nn.Module, called: list[str], paths: Paths, sample: HeadSample) -> HeadForm:
    """The head's form. `called` are the modules that ran after the blocks."""
    # The sample was made with stand-ins for all of these, so no constant may be fitted to one.
    holders = [path for path, _ in model.named_modules() if is_within(paths.blocks, path)]
    tensors = {name: x for path in (*holders, *called) for name, x in _own(model, path).items()}
    scale, softcap = _fit_scale_and_cap(sample.logits.flatten().double())
    is_learned = scale != 1 and any(x.numel() == 1 for x in tensors.values())
    if not sample.unembedded.isfinite().all():
        fault = "its logits depend on more than its last block's output"
    elif sample.unembedded.shape[:-1].numel() != sample.residual.shape[:-1].numel():
        fault = "it makes several predictions for each token"
    elif type(model.get_submodule(paths.unembedding)) is not nn.Linear:
        fault = f"its {paths.unembedding} is not a plain linear map"
    elif scale is None or is_learned:
        fault = "it does more to its logits than scale and cap them by constants"
    else:
        return replace(_fit_norm(model, called, tensors, sample), scale=scale, softcap=softcap)
    return HeadForm(norm="own", fault=fault)


def _fit_scale_and_cap(logits: Tensor) -> tuple[float | None, float | None]:
    """From what became of LOGIT_PROBES. There is no scale if those two do not explain it."""
    given = F.pad(logits.new_tensor(LOGIT_PROBES), (0, len(logits) - len(LOGIT_PROBES)))
    scale, largest = _tidy(logits[0] / given[0]), _tidy(logits[1].abs())
    softcap = largest if largest < _NO_CAP else None
    expected = given * scale if softcap is None else torch.tanh(given * scale / softcap) * softcap
    fits = scale != 0 and torch.allclose(logits, expected, rtol=_TOLERANCE, atol=0)
    return (scale, softcap) if fits else (None, None)


def _fit_norm(
    model: nn.Module, called: list[str], tensors: dict[str, Tensor], sample: HeadSample
) -> HeadForm:
    x, normed = sample.residual.flatten(0, 1), sample.unembedded.flatten(0, -2)
    candidates = [form for path in called for form in _norms_at(model, path, x.shape[1])]
    for form in (*candidates, HeadForm(norm="none")) if x.shape == normed.shape else ():
        others = tensors.keys() - {form.weight, form.bias}
        if any(name.rpartition(".")[0] in called or tensors[name].numel() == 1 for name in others):
            continue
        weight = tensors[form.weight] if form.weight else torch.ones_like(x[0])
        expected = form.norm_alone(weight, tensors.get(form.bias or "")).normalize(x).double()
        factor = _tidy((normed * expected).sum() / expected.square().sum())
        if factor and checks.relative_error(normed, factor * expected) < _TOLERANCE:
            return replace(form, input_scale=factor)
    return HeadForm(norm="own")


def _norms_at(model: nn.Module, path: str, d_model: int) -> list[HeadForm]:
    """Each norm that the module at `path` could be."""
    module = model.get_submodule(path)
    names = {
        name.rpartition(".")[2]: name
        for name, tensor in _own(model, path).items()
        if tensor.shape == (d_model,)
    }
    stated = [value for value in vars(module).values() if isinstance(value, float)]
    kinds: tuple[Literal["rms", "layer"], ...] = "rms", "layer"
    options = itertools.product(kinds, (*stated, *_USUAL_EPSILONS), (0.0, 1.0))
    return [
        HeadForm(
            norm=kind,
            final_norm=path,
            eps=eps,
            weight=names.get("weight"),
            weight_offset=offset,
            bias=names.get("bias"),
        )
        for kind, eps, offset in options
        if "weight" in names or not (offset or isinstance(module, nn.Dropout))
    ]


def _own(model: nn.Module, path: str) -> dict[str, Tensor]:
    return dict(tensors_of(model.get_submodule(path), path, own=True))


def _tidy(measured: Tensor) -> float:
    """A measured constant without its rounding, so that 1 is 1 and a cap of 30 is 30."""
    short = float(f"{measured.item():.4g}")
    return short if abs(short - measured) <= 1e-6 * abs(short) else measured.item()
