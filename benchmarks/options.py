"""Option projection on the CPU against its PyTorch reference and the memory's bandwidth."""

from functools import partial
from typing import NamedTuple

import torch

from tailrace.kernels import rates
from tailrace.kernels.head import Head
from tailrace.kernels.options import project_options, reference

D_MODEL = 4096


class Case(NamedTuple):
    dtype: torch.dtype
    norm: str
    n_options: int
    per_row_from: int | None = None  # each row draws its own options from this many tokens

    def __str__(self):
        precision = str(self.dtype).removeprefix("torch.")
        per_row = " per row" if self.per_row_from else ""
        return f"{precision}, {self.norm} norm, {self.n_options} options{per_row}"


CASES = [
    Case(torch.bfloat16, "rms", 4),
    Case(torch.float32, "rms", 4),
    Case(torch.bfloat16, "layer", 4),
    Case(torch.bfloat16, "rms", 26),
    Case(torch.bfloat16, "rms", 4, per_row_from=2000),
]


def inputs(rows, case, device):
    n_tokens = case.per_row_from or case.n_options
    head = Head(
        norm=case.norm,
        eps=1e-5,
        norm_weight=1 + torch.randn(D_MODEL) / 4,
        norm_bias=torch.randn(D_MODEL) if case.norm == "layer" else None,
        tokens=torch.arange(n_tokens),
        unembed=(torch.randn(n_tokens, D_MODEL) / D_MODEL**0.5).to(case.dtype),
        softcap=None,
    )
    options = None
    if case.per_row_from:
        rows //= 4  # the reference gathers [rows, options, d_model]
        options = torch.randint(n_tokens, (rows, case.n_options), device=device)
    return torch.randn(rows, D_MODEL, device=device, dtype=case.dtype), head.to(device), options


def compare(rows, case, device, rivals):
    """Our bytes of residuals per second, and how much faster that is than each rival."""
    x, head, options = inputs(rows, case, device)
    ours = partial(project_options, x, head, options)
    ours_s, speedups = rates.fastest(ours, device), {}
    for name, rival in rivals.items():
        theirs = partial(rival, x, head, options)
        torch.testing.assert_close(theirs(), ours(), atol=1e-4, rtol=1e-4)
        speedups[name] = rates.fastest(theirs, device) / ours_s
    return x.nbytes / ours_s, speedups


if __name__ == "__main__":
    cpu = torch.device("cpu")
    bandwidth = rates.memory_bandwidth(cpu)
    for case in CASES:
        rate, speedups = compare(8192, case, cpu, {"reference": reference})
        print(
            f"{case}: {rate / 1e9:.1f} GB/s, {rate / bandwidth:.0%} of bandwidth, "
            f"{speedups['reference']:.2f}× the reference",
            flush=True,
        )
