"""No kernel or graph is trusted unseen: on first use on a device it must equal its reference.

    if checks.passes("rotary embedding", x.device, trial, variant=(x.dtype, d_head)):
        return kernel(x)
    return reference(x)

`trial` runs both on a small, awkward input of its own. It runs once for each variant, which is
whatever makes the compiler build another kernel, so the kernel that was tried is the one that runs.
"""

import logging
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from tailrace.kernels.precision import full_float32

# The largest relative error of a row. In half precision it is four roundings. In float32 it is
# above the error of a long sum, and below that of one TF32 product, which is about 3e-4.
TOLERANCES = {
    torch.float64: 1e-10,
    torch.float32: 5e-5,
    torch.float16: 2**-9,
    torch.bfloat16: 2**-6,
}


class Comparison(NamedTuple):
    """What a kernel gave and what its reference gave: a tensor each, or as many of each."""

    actual: Tensor | Sequence[Tensor]
    expected: Tensor | Sequence[Tensor]
    tolerance: float | None = None  # by default from TOLERANCES, by the precision of `actual`


@dataclass(frozen=True, kw_only=True)
class TrialOutcome:
    """The outcome of one trial."""

    name: str
    device: torch.device
    variant: Hashable
    error: float | None  # the largest relative error of a row; None if the trial raised
    fault: str | None  # why the reference runs instead; None if the kernel passed
    missing: str | None  # the package whose absence is the fault, if one is
    seconds: float  # compiling included


_verdicts: dict[tuple[str, torch.device, Hashable], TrialOutcome] = {}
_lock = threading.RLock()  # re-entrant, since a graph's trial runs kernels that have their own


def passes(
    name: str, device: torch.device, trial: Callable[[], Comparison], *, variant: Hashable = ()
) -> bool:
    """Whether the kernel `name` equals its reference on `device`. A failure is logged once."""
    key = name, device, variant
    if key not in _verdicts:
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return False  # a trial waits for the device, which a graph cannot record
        with _lock:
            if key not in _verdicts:
                _record(_judge(name, device, variant, trial))
    return _verdicts[key].fault is None


def verdicts() -> list[TrialOutcome]:
    """Every trial that this process has made, in order."""
    return list(_verdicts.values())


def forget() -> None:
    """Have every kernel tried again on its next use."""
    _verdicts.clear()


def noise(*shape: int, like: Tensor, seed: int = 0) -> Tensor:
    """Normal values for a trial, the same on every device. The user's random state is untouched."""
    generator = torch.Generator().manual_seed(seed)
    values = torch.randn(shape, generator=generator, device="cpu", dtype=torch.float32)
    return values.to(like.device, like.dtype)


def against_float64(
    kernel: Callable[..., Tensor],
    reference: Callable[..., Tensor],
    x: Tensor,
    *others: Tensor,
    backward: bool = False,
) -> Comparison:
    """The trial of two functions of tensors. With `backward`, also of their gradients at `x`."""

    def run(function: Callable[..., Tensor], x: Tensor, *others: Tensor) -> list[Tensor]:
        with torch.set_grad_enabled(backward):
            x = x.detach().requires_grad_(backward)
            y = function(x, *others)
            if not backward:
                return [y]
            # Eighths, which every precision holds, so that both sides get the very same values.
            upstream = noise(*y.shape, like=torch.empty(0), seed=1).mul(8).round().div(8).to(y)
            return [y, *torch.autograd.grad(y, x, upstream)]

    expected = run(reference, *(tensor.cpu().double() for tensor in (x, *others)))
    return Comparison(run(kernel, x, *others), expected)


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """The largest relative L2 error over the last dimension. A NaN counts as infinite."""
    if actual.shape != expected.shape:
        return torch.inf
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    # Equal infinities, such as the logits of padding, are no error.
    errors = torch.where(actual == expected, 0, actual - expected).norm(dim=-1)
    norms = expected.nan_to_num(0, 0, 0).norm(dim=-1)
    ratios = torch.where(errors == 0, 0, errors / norms).nan_to_num(torch.inf, torch.inf)
    return float(ratios.max())


def out_of_memory(error: BaseException) -> bool:
    """Whether a device, or the host, had no memory left."""
    on_a_cpu = "allocate memory" in str(error)  # torch raises a plain RuntimeError there
    return on_a_cpu or isinstance(error, torch.OutOfMemoryError | MemoryError)


def describe(error: Exception) -> str:
    """An exception as a fault, in one line."""
    if isinstance(error, ModuleNotFoundError):
        return f"{str(error.name).partition('.')[0]} is not installed"
    first_line = str(error).strip().partition("\n")[0]
    return f"it raised {type(error).__name__}: {first_line.rstrip('.')}"


def _judge(
    name: str, device: torch.device, variant: Hashable, trial: Callable[[], Comparison]
) -> TrialOutcome:
    start, missing = time.perf_counter(), None
    try:
        # Outside inference mode, a trial may turn gradients on to check a backward pass.
        with torch.inference_mode(False), torch.no_grad(), full_float32():
            error, fault = _compare(trial())
    except Exception as raised:  # a compiler, a driver or a missing package can raise anything
        if out_of_memory(raised):
            raise  # no fault of the kernel's: the caller may free memory and come again
        error, fault = None, describe(raised)
        if isinstance(raised, ModuleNotFoundError):
            missing = str(raised.name).partition(".")[0]
            fault += ". It comes with `pip install 'tailrace[gpu]'`"
    return TrialOutcome(
        name=name,
        device=device,
        variant=variant,
        error=error,
        fault=fault,
        missing=missing,
        seconds=time.perf_counter() - start,
    )


def _compare(comparison: Comparison) -> tuple[float, str | None]:
    """The largest error, and the fault if some tensor's is beyond its tolerance."""
    sides = [[side] if isinstance(side, Tensor) else side for side in comparison[:2]]
    worst, fault = 0.0, None
    for actual, expected in zip(*sides, strict=True):
        error = relative_error(actual, expected)
        tolerance = comparison.tolerance or TOLERANCES.get(actual.dtype, 0.0)
        worst = max(worst, error)
        if error > tolerance:
            fault = f"it differs from its reference by {error:.2g}, above {tolerance:.2g}"
    return worst, fault


def _record(verdict: TrialOutcome) -> None:
    name, device = verdict.name, verdict.device
    earlier = (v for v in _verdicts.values() if (v.name, v.device) == (name, device))
    is_first_fault = verdict.fault and not any(v.fault for v in earlier)
    _verdicts[name, device, verdict.variant] = verdict
    if is_first_fault:
        logging.getLogger("tailrace").warning(
            f"The {name} is not used on {device}: {verdict.fault}. "
            "Plain PyTorch runs in its place, with the same results but more slowly. "
            "`tailrace doctor` prints a report."
        )
