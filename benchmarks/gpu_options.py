"""The part of `gpu_check` that times option projection."""

import inspect

import torch

from benchmarks.options import CASES, D_MODEL, compare
from tailrace.kernels.options import reference


def kernel(run):
    # The reference needs some 12 bytes an element, so a smaller card gets fewer rows.
    rows = run.size(min(1 << 20, torch.cuda.mem_get_info()[0] // (16 * D_MODEL)), 8)
    for case in run.size(CASES, CASES[:1]):
        main = case is CASES[0]  # the targets are for this one
        rivals = {"reference": reference}
        if main and not run.toy:
            rivals["compiled reference"] = torch.compile(inspect.unwrap(reference))
        rate, speedups = compare(rows if main else rows // 2, case, run.device, rivals)
        share = rate / run.bandwidth
        run.figure(f"{case}: share of bandwidth", share, "%", at_least=0.8 if main else None)
        for rival, speedup in speedups.items():
            target = {"reference": 3, "compiled reference": 1}[rival] if main else None
            run.figure(f"{case}: against the {rival}", speedup, "×", at_least=target)
