"""The option projection kernel against the reference, its compiled form and a device copy.

Targets for the first line on an H100: 80% of bandwidth, 3× the reference, over 1× compiled.
"""

import torch

from benchmarks.options import CASES, D_MODEL, compare
from tailrace.kernels.options import reference

if __name__ == "__main__":
    print(torch.cuda.get_device_name())
    # The reference needs some 12 bytes an element, so a smaller card gets fewer rows.
    rows = min(1 << 20, torch.cuda.mem_get_info()[0] // (16 * D_MODEL))
    compare(rows, CASES[0], "cuda", 9, compiled=torch.compile(reference))
    for case in CASES[1:]:
        compare(rows // 2, case, "cuda", 5)
