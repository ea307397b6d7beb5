"""The memory and the cores that this process may use, which can be far less than its machine has.

Containers and Slurm jobs are held by a control group (cgroup), shells by `ulimit`, and `taskset`
by affinity, while the system's own totals go on describing the whole host. This module imports no
torch. In each function, `root` is the folder that holds `proc` and `sys`.
"""

import os
import resource
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_ROOT = Path("/")
# Each limit on a process, with the line of /proc/self/status that counts against it. Linux does
# not enforce the last, but batch systems set it to what they will enforce themselves.
_PROCESS_LIMITS = {
    resource.RLIMIT_AS: "VmSize",
    resource.RLIMIT_DATA: "VmData",
    resource.RLIMIT_RSS: "VmRSS",
}


class _Bound(NamedTuple):
    """One limit on memory, and what counts against it now, in bytes."""

    limit: int
    used: int


def total_memory(root: Path = _ROOT) -> int:
    """The most bytes that this process could hold, if nothing else held any."""
    return min(bound.limit for bound in _memory_bounds(root))


def free_memory(root: Path = _ROOT) -> int:
    """The bytes that this process can still take. Cached files count as free."""
    return max(0, min(bound.limit - bound.used for bound in _memory_bounds(root)))


def resident_memory(root: Path = _ROOT) -> int:
    """The bytes of this process that are in memory now."""
    if sys.platform != "linux":
        import psutil

        return int(psutil.Process().memory_info().rss)
    return _read_sizes(root / "proc/self/status")["VmRSS"]


def cores(root: Path = _ROOT) -> int:
    """The cores that this process can keep busy: at least 1."""
    if sys.platform != "linux":
        return os.cpu_count() or 1
    counts = [len(os.sched_getaffinity(0))]
    for group in _control_groups(root, "cpu"):
        words = _read_words(group / "cpu.max") or [  # version 2, and else version 1
            *_read_words(group / "cpu.cfs_quota_us"),
            *_read_words(group / "cpu.cfs_period_us"),
        ]
        if words and words[0].isdecimal():  # no limit is written "max" or "-1"
            quota, period = map(int, words)
            # Rounded down: threads that outrun the quota are all paused until the period ends.
            counts.append(quota // period)
    return max(1, min(counts))


def _memory_bounds(root: Path) -> Iterator[_Bound]:
    if sys.platform != "linux":
        import psutil

        memory = psutil.virtual_memory()
        yield _Bound(memory.total, memory.total - memory.available)
        return
    host = _read_sizes(root / "proc/meminfo")
    yield _Bound(host["MemTotal"], host["MemTotal"] - host["MemAvailable"])
    status = _read_sizes(root / "proc/self/status")
    for kind, line in _PROCESS_LIMITS.items():
        limit, _ = resource.getrlimit(kind)
        if limit != resource.RLIM_INFINITY:
            yield _Bound(limit, status[line])
    for group in _control_groups(root, "memory"):
        yield from _group_bounds(group)


def _group_bounds(group: Path) -> Iterator[_Bound]:
    stat = _read_sizes(group / "memory.stat")
    if usage := _read_words(group / "memory.current"):  # version 2
        limits = [*_read_words(group / "memory.max"), *_read_words(group / "memory.high")]
        cached = stat.get("active_file", 0) + stat.get("inactive_file", 0)
    elif usage := _read_words(group / "memory.usage_in_bytes"):  # version 1
        limits = _read_words(group / "memory.limit_in_bytes")
        # This one also covers the parents that a container cannot see.
        limits.append(str(stat.get("hierarchical_memory_limit")))
        cached = stat.get("total_active_file", 0) + stat.get("total_inactive_file", 0)
    else:
        return
    for limit in filter(str.isdecimal, limits):  # no limit is written "max"
        yield _Bound(int(limit), max(0, int(usage[0]) - cached))


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of this process's group and of its parents, any of which may set a limit."""
    paths: dict[str, Path] = {}  # by the type of the file system that shows the group
    for line in _read_lines(root / "proc/self/cgroup"):
        _, controllers, path = line.split(":", 2)
        if not controllers:
            paths["cgroup2"] = Path(path)
        elif controller in controllers.split(","):
            paths["cgroup"] = Path(path)
    for line in _read_lines(root / "proc/self/mountinfo"):
        mount, _, file_system = line.partition(" - ")
        kind, *_, options = file_system.split()
        if kind not in paths or (kind == "cgroup" and controller not in options.split(",")):
            continue
        # A container's mount shows only its own part of the hierarchy, which begins at `shown`.
        shown, mount_point = mount.split()[3:5]
        inner = paths[kind].relative_to(shown) if paths[kind].is_relative_to(shown) else Path()
        for folder in (inner, *inner.parents):
            yield root / mount_point.lstrip("/") / folder


def _read_sizes(path: Path) -> dict[str, int]:
    """The numbers in a file of lines like `MemTotal: 16 kB` or `inactive_file 4096`."""
    sizes = {}
    for words in map(str.split, _read_lines(path)):
        if len(words) > 1 and words[1].isdecimal():
            sizes[words[0].rstrip(":")] = int(words[1]) * (1024 if words[-1] == "kB" else 1)
    return sizes


def _read_words(path: Path) -> list[str]:
    return " ".join(_read_lines(path)).split()


def _read_lines(path: Path) -> list[str]:
    try:
        return path.read_text(errors="replace").splitlines()
    except OSError:  # a group has only the files of the controllers that are turned on for it
        return []
