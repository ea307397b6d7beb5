"""Peak memory of `tailrace capture` for 2,000 and for 20,000 prompts.

python -m benchmarks.capture_memory

The prompts are ParaRel's, in `text` format: real, and short enough to run ten times as many.
"""

import os
import sys
import tempfile
import time
from pathlib import Path

PARAREL = Path(__file__).parents[2] / "shared" / "data" / "pararel"


def measure(count):
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "tailrace", "capture", "HuggingFaceTB/SmolLM2-135M"]
        command += [str(PARAREL), folder, "--format", "text", "--sample", str(count)]
        start = time.perf_counter()
        quiet = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
        _, status, usage = os.wait4(
            os.posix_spawn(command[0], command, os.environ, file_actions=quiet), 0
        )
        assert status == 0
        return usage.ru_maxrss / 1024, time.perf_counter() - start


if __name__ == "__main__":
    peaks = {count: measure(count) for count in (2_000, 20_000)}
    for count, (peak, took) in peaks.items():
        print(
            f"{count:>7,} prompts: {peak:.0f} MiB ({peak / peaks[2_000][0]:.2f}×) in {took:.0f} s"
        )
