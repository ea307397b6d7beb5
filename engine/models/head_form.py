"""The form of a model's head, fitted to what its own code made of a known residual.

Nearly every head is a norm, the unembedding, a scale and a soft cap. Which norm, and which scale
and cap, is found by trying each against the model, since names and attributes can mislead.
"""

import itertools
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from tailrace.engine.models.skeleton import tensors_of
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


def fit_head(
    model: nn.Module, called: list[str], unembedding: str, sample: HeadSample
) -> HeadForm | str:
    """The head's form, or why it has none. `called` are the modules that ran after the blocks."""
    if not sample.unembedded.isfinite().all():
        return "its logits depend on more than its last block's output"
    if sample.unembedded.shape[:-1].numel() != sample.residual.shape[:-1].numel():
        return "it makes several predictions for each token"
    if type(model.get_submodule(unembedding)) is not nn.Linear:
        return f"its {unembedding} is not a plain linear map"
    given = torch.tensor(LOGIT_PROBES, dtype=torch.float64, device="cpu")
    logits = sample.logits.flatten().double()
    scale, largest = _tidy(logits[0] / given[0]), _tidy(logits[1].abs())
    softcap = largest if largest < _NO_CAP else None
    expected = given * scale if softcap is None else torch.tanh(given * scale / softcap) * softcap
    expected = torch.cat([expected, expected.new_zeros(len(logits))])[: len(logits)]
    if not torch.allclose(logits, expected, rtol=_TOLERANCE, atol=0):
        return "it does more to its logits than scale and cap them"
    return replace(_fit_norm(model, called, sample), scale=scale, softcap=softcap)


def _fit_norm(model: nn.Module, called: list[str], sample: HeadSample) -> HeadForm:
    x, normed = sample.residual.flatten(0, 1), sample.unembedded.flatten(0, -2)
    if x.shape != normed.shape:
        return HeadForm(norm="own")
    candidates = [form for path in called for form in _norms_at(model, path, x.shape[1])]
    tensors = {name: t for path in called for name, t in _own_tensors(model, path).items()}
    for form in (*candidates, HeadForm(norm="none")):
        weight = tensors[form.weight] if form.weight else torch.ones_like(x[0])
        ours = form.norm_alone(weight, tensors[form.bias] if form.bias else None)
        expected = ours.normalize(x).double()
        factor = _tidy((normed * expected).sum() / expected.square().sum())
        if checks.relative_error(normed, factor * expected) < _TOLERANCE:
            return replace(form, input_scale=factor)
    return HeadForm(norm="own")


def _norms_at(model: nn.Module, path: str, d_model: int) -> list[HeadForm]:
    """Each norm that the module at `path` could be."""
    module = model.get_submodule(path)
    names = {
        name.rpartition(".")[2]: name
        for name, tensor in _own_tensors(model, path).items()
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


def _own_tensors(model: nn.Module, path: str) -> dict[str, Tensor]:
    return dict(tensors_of(model.get_submodule(path), path, own=True))


def _tidy(measured: Tensor) -> float:
    """A measured constant without its rounding, so that 1 is 1 and a cap of 30 is 30."""
    short = float(f"{measured.item():.4g}")
    return short if abs(short - measured) <= 1e-6 * abs(short) else measured.item()
