"""A MechELK query on Llama-3-8B's shape, beside its targets for an H100."""

import torch

from tailrace.cli.output import show
from tailrace.jobs.papers.mechelk.bench import bench_query

TARGET_MS, TARGET_RATIO = 25, 50


def main():
    if not torch.cuda.is_available():
        print("gpu_query needs a CUDA device.")
        return
    report = bench_query("Llama-3-8B", device="cuda:0", latents=65536, k=20, layer=16)
    show(report, as_json=False)
    median, ratio = report["latency"][-1]["median_ms"], report["beside"][-1]["times_ours"]
    print(f"{median:.1f} ms a query; the target on an H100 is {TARGET_MS} ms")
    print(f"{ratio:.0f}× Algorithm 1 as printed; the target is {TARGET_RATIO}×")


if __name__ == "__main__":
    main()
