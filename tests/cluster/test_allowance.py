"""What a process may use, read from made-up /proc and /sys folders and from real limits."""

import os
import subprocess
import sys

import pytest

import tailrace
from tailrace.kernels import allowance
from tests.models import relative_error

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's /proc")

GIB = 2**30
HOST = {
    "proc/meminfo": f"MemTotal: {64 * 2**20} kB\nMemAvailable: {48 * 2**20} kB\n",
    "proc/self/status": "Name:\tpython\nVmSize:\t 900 kB\nVmData:\t 500 kB\nVmRSS:\t 300 kB\n",
}
VERSION_2 = "30 20 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"


def machine(root, files):
    for name, text in (HOST | files).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}")
    return root


def test_with_no_limit_a_process_has_its_host(tmp_path):
    root = machine(tmp_path, {})
    assert (allowance.total_memory(root), allowance.free_memory(root)) == (64 * GIB, 48 * GIB)
    assert allowance.cores(root) == len(os.sched_getaffinity(0))
    assert allowance.resident_memory(root) == 300 * 1024


def test_a_slurm_step_is_held_by_its_jobs_group_and_cached_files_are_free(tmp_path):
    files = {
        "proc/self/cgroup": "0::/job/step\n",
        "proc/self/mountinfo": VERSION_2,
        "sys/fs/cgroup/job/step/memory.max": "max\n",
        "sys/fs/cgroup/job/step/memory.current": GIB,
        "sys/fs/cgroup/job/step/cpu.max": "max 100000\n",
        "sys/fs/cgroup/job/memory.max": 16 * GIB,
        "sys/fs/cgroup/job/memory.high": 8 * GIB,
        "sys/fs/cgroup/job/memory.current": 7 * GIB,
        "sys/fs/cgroup/job/memory.stat": f"active_file {GIB}\ninactive_file {3 * GIB}\n",
        "sys/fs/cgroup/job/cpu.max": "50000 100000\n",
    }
    root = machine(tmp_path, files)
    assert (allowance.total_memory(root), allowance.free_memory(root)) == (8 * GIB, 5 * GIB)
    assert allowance.cores(root) == 1


def test_a_container_on_version_1_sees_only_its_own_part_of_the_hierarchy(tmp_path):
    files = {
        "proc/self/cgroup": "4:memory:/docker/abc\n3:cpuset:/\n2:cpu,cpuacct:/docker/abc\n0::/\n",
        "proc/self/mountinfo": (
            "1 0 0:1 /docker/abc /sys/fs/cgroup/memory ro - cgroup cgroup rw,memory\n"
            "2 0 0:2 /docker/abc /sys/fs/cgroup/cpu,cpuacct ro - cgroup cgroup rw,cpu,cpuacct\n"
        ),
        "sys/fs/cgroup/memory/memory.limit_in_bytes": 9223372036854771712,
        "sys/fs/cgroup/memory/memory.usage_in_bytes": 3 * GIB,
        "sys/fs/cgroup/memory/memory.stat": (
            f"hierarchical_memory_limit {4 * GIB}\ntotal_inactive_file {2 * GIB}\n"
        ),
        "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "150000\n",
        "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000\n",
    }
    root = machine(tmp_path, files)
    assert (allowance.total_memory(root), allowance.free_memory(root)) == (4 * GIB, 3 * GIB)
    assert allowance.cores(root) == 1


@pytest.mark.parametrize("limit", ["RLIMIT_AS", "RLIMIT_DATA", "RLIMIT_RSS"])
def test_the_limits_and_the_affinity_of_a_process_count_and_torch_is_not_imported(limit):
    program = f"""
import os, resource, sys
from tailrace.kernels import allowance
resource.setrlimit(resource.{limit}, (2**28, 2**28))
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
assert 2**27 < allowance.free_memory() < allowance.total_memory() == 2**28
assert allowance.cores() == 1 and "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)


UNDER_LIMITS = """
import re, resource, sys, tailrace
small, large, folder, room = sys.argv[1:]
tailrace.capture(small, ["a"], f"{folder}/warm", device="cpu")  # which imports what a capture needs
for limit, line in (resource.RLIMIT_DATA, "VmData"), (resource.RLIMIT_AS, "VmSize"):
    used = 1024 * int(re.search(rf"{line}:\\s*(\\d+)", open("/proc/self/status").read())[1])
    resource.setrlimit(limit, (used + int(room), resource.RLIM_INFINITY))
    assert tailrace.plan(large, ["a"], device="cpu", tflops=1)["streaming"]
    tailrace.capture(large, ["a b c", "d e"], f"{folder}/{line}", device="cpu")
    resource.setrlimit(limit, (resource.RLIM_INFINITY,) * 2)
"""


def test_a_capture_with_less_memory_than_its_weights_streams(checkpoint, tmp_path):
    large = checkpoint(hidden_size=512, intermediate_size=4096, num_hidden_layers=16)
    room = int(0.8 * (large / "model.safetensors").stat().st_size)
    arguments = [checkpoint(), large, tmp_path, str(room)]
    subprocess.run([sys.executable, "-c", UNDER_LIMITS, *arguments], check=True)
    whole = tailrace.capture(large, ["a b c", "d e"], tmp_path / "whole", device="cpu")
    for name in "VmData", "VmSize":
        assert relative_error(tailrace.open(tmp_path / name).read(16), whole.read(16)) < 1e-5
