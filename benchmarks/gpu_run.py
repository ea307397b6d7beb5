"""What each part of `gpu_check` gets: its device, its sizes, and the file for its figures."""

import json
import time
from functools import cached_property

import torch

from tailrace.engine.models.random_weights import RandomCheckpoint
from tailrace.engine.parallel.devices import pick_device
from tailrace.jobs.doctor.disk import disk_rates
from tailrace.jobs.doctor.job import versions
from tailrace.kernels import checks, rates
from tailrace.store.io.files import write_whole

TOY_MODEL = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 200,
}


class GpuRun:
    """A figure's bound is for Llama-3-8B on one H100, so it is saved and never printed."""

    def __init__(self, part, path, folder, device, toy):
        self.path, self.folder, self.toy = path, folder, toy
        self.device, self.dtype = pick_device(device), torch.bfloat16
        torch.cuda.set_device(self.device)
        self.started = time.perf_counter()
        self.report = {
            "part": part,
            "device": torch.cuda.get_device_name(self.device),
            "versions": versions(),
            "toy": toy,
            "finished": False,
            "figures": {},
        }
        self.save()

    def size(self, real, toy):
        return toy if self.toy else real

    def checkpoint(self, **changes):
        return RandomCheckpoint("Llama-3-8B", **self.size({}, TOY_MODEL) | changes)

    @cached_property
    def multiply_rate(self):
        rate = rates.multiply_rate(self.device, self.dtype)
        self.figure("matrix multiply", rate / 1e12, "TFLOP/s")
        return rate

    @cached_property
    def bandwidth(self):
        rate = rates.memory_bandwidth(self.device, self.size(1 << 31, 1 << 16))
        self.figure("memory read", rate / 1e9, "GB/s")
        return rate

    @cached_property
    def disk(self):
        found = disk_rates(self.folder, self.size(1 << 32, 1 << 16))
        self.figure("disk write", found.write / 1e9, "GB/s")
        self.figure("disk read", found.read / 1e9, "GB/s")
        return found

    def fastest(self, function):
        return rates.fastest(function, self.device, rounds=self.size(3, 1))

    def figure(self, name, value, unit="", *, at_least=None, at_most=None):
        """Print a figure and save it. A `unit` of "%" is for a share from 0 to 1."""
        entry = {"value": float(value), "unit": "share" if unit == "%" else unit}
        rounded = float(f"{value:.3g}")
        shown = f"{rounded:.0%}" if unit == "%" else f"{rounded:,.6g} {unit}".strip()
        print(f"  {name:<68}{shown:>18}", flush=True)
        if (bound := at_least or at_most) is not None:
            met = None if self.toy else bool(value >= bound if at_least else value <= bound)
            entry |= {"at_least" if at_least else "at_most": bound, "met": met}
        self.report["figures"][name] = entry
        self.save()

    def save(self, **facts):
        # A figure that was taken on a kernel's reference must say so.
        faults = {verdict.name: verdict.fault for verdict in checks.verdicts() if verdict.fault}
        seconds = time.perf_counter() - self.started
        self.report |= facts | {"kernels_not_used": faults, "seconds": seconds}
        self.path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(self.path, json.dumps(self.report, indent=1, default=str).encode())

    def finish(self):
        self.save(finished=True)
        wrong = [v.name for v in checks.verdicts() if v.fault and not v.missing]
        assert not wrong, f"these failed their checks: {wrong}"
