"""Option projection on the CPU against its PyTorch reference and the memory's bandwidth."""

import torch

from benchmarks.timing import race
from tailrace.kernels.head import Head
from tailrace.kernels.options import project_options, reference

D_MODEL = 4096
# dtype, norm, options, rows of the table, whether options differ by row
CASES = [
    (torch.bfloat16, "rms", 4, 4, False),
    (torch.float32, "rms", 4, 4, False),
    (torch.bfloat16, "layer", 4, 4, False),
    (torch.bfloat16, "rms", 26, 26, False),
    (torch.bfloat16, "rms", 4, 2000, True),
]


def inputs(rows, dtype, norm, n_options, n_table, own, device):
    head = Head(
        norm=norm,
        eps=1e-5,
        norm_weight=1 + torch.randn(D_MODEL) / 4,
        norm_bias=torch.randn(D_MODEL) if norm == "layer" else None,
        tokens=torch.arange(n_table),
        unembed=(torch.randn(n_table, D_MODEL) / D_MODEL**0.5).to(dtype),
        softcap=None,
    )
    options = torch.randint(n_table, (rows, n_options), device=device) if own else None
    return torch.randn(rows, D_MODEL, device=device, dtype=dtype), head.to(device), options


def compare(rows, case, device="cpu", rounds=3, **others):
    x, head, options = given = inputs(rows // 4 if case[-1] else rows, *case, device)
    calls = {"tailrace": project_options, "reference": reference, **others}
    calls = {name: lambda call=call: call(x, head, options) for name, call in calls.items()}
    for call in calls.values():
        torch.testing.assert_close(call(), project_options(*given), atol=1e-4, rtol=1e-4)
    words = x.view(torch.float32)  # a sum is the fastest read; its value does not matter
    times = race(calls | {"read": words.sum if device == "cpu" else words.clone}, rounds)
    ours, read = times.pop("tailrace"), times.pop("read") / (1 if device == "cpu" else 2)
    ratios = ", ".join(f"{time / ours:.2f}× {name}" for name, time in times.items())
    print(
        f"{len(x):,} rows of {case[0]}, {case[1]} norm, {case[2]} options"
        f"{' a row' if case[-1] else ''}: {ours * 1e3:.2f} ms, {x.nbytes / ours / 1e9:.1f} GB/s "
        f"({read / ours:.0%} of bandwidth); {ratios}",
        flush=True,
    )


if __name__ == "__main__":
    for each in CASES:
        compare(8192, each)
