"""Ray: starting a private one or joining a cluster, and running tasks on it."""

import atexit
import contextlib
import logging
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import ray
from ray._private import ray_constants
from ray._private.authentication_test_utils import reset_auth_token_state
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tailrace.engine.errors import ModelError
from tailrace.engine.parallel import janitor
from tailrace.kernels import allowance

A = TypeVar("A")
R = TypeVar("R")

RETRIES = 3  # of work whose process or node died; an exception in the work is never retried
PLACEMENT_S = 300.0  # how long to wait for room, as when a pre-empted node is being replaced
_OBJECT_STORE_BYTES = 2 << 30  # past this, Ray spills to disk
_QUIET: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}


class ClusterError(ModelError):
    """Ray cannot be reached, or cannot do what was asked."""


@dataclass(frozen=True)
class Node:
    """One machine of a cluster, and what it offers to Ray."""

    id: str
    cpus: int
    gpus: int
    memory: int


@dataclass(frozen=True)
class _Connection:
    """One that Tailrace made, and so may close. A private Ray has a janitor and no address."""

    session: str
    address: str | None
    janitor: subprocess.Popen[bytes] | None


_ours: _Connection | None = None


def connect(address: str | None = None) -> None:
    """Join the cluster at `address`.

    With none, keep the Ray that this process is connected to, or else start a private one, which
    lasts until the process ends.
    """
    if ray.is_initialized():
        if address in (None, ray.get_runtime_context().gcs_address):
            return
        if address == "auto" and not _is_private():
            return
        if _ours is None or _ours.session != session():
            raise ClusterError(
                f"this process is connected to another Ray than {address}. "
                "Leave out the address to use it, or call ray.shutdown() first."
            )
        if address == _ours.address:
            return
    disconnect()
    # Otherwise Ray finds this machine's address by aiming a socket at a public DNS server. A
    # driver that joins a cluster takes its address from its node, so this costs it nothing.
    ray_constants.ENABLE_RAY_CLUSTER = False
    ray_constants.RAY_DISABLE_FAILURE_SIGNAL_HANDLER = True  # it prints a C++ trace on SIGTERM
    # Under `uv run`, Ray would upload the working folder, which can hold secrets.
    ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV = False
    if address is None:
        _start_private()
    else:
        _join(address)


def disconnect() -> None:
    """Close a connection that Tailrace made. A private Ray ends, and its folder is removed."""
    global _ours
    ours, _ours = _ours, None
    if ours is None:
        return
    if ours.session == session():
        ray.shutdown(wait_for_processes=True)
    if ours.janitor is not None:
        ours.janitor.communicate(b"\n")
        if not ray.is_initialized():
            reset_auth_token_state()


atexit.register(disconnect)


def session() -> str | None:
    """Names this connection, so that actors of an earlier one can be told apart."""
    if not ray.is_initialized():
        return None
    context = ray.get_runtime_context()
    return f"{context.get_node_id()}/{context.get_job_id()}"


def nodes() -> list[Node]:
    """The living nodes that take work."""
    found = []
    for node in ray.nodes():
        cpus, gpus, memory = (int(node["Resources"].get(k, 0)) for k in ("CPU", "GPU", "memory"))
        if node["Alive"] and (cpus or gpus):
            found.append(Node(node["NodeID"], cpus, gpus, memory))
    if not found:
        raise ClusterError("the Ray cluster has no node with a CPU or a GPU. Start its workers.")
    return found


def gpu_memory() -> int:
    """The bytes of the smallest GPU in the cluster, asked of each node that has one."""
    tasks = [_gpu_memory.options(**_on(node)).remote() for node in nodes() if node.gpus]
    return int(min(map(_result, tasks)))


def isolating_environment(folder: Path) -> dict[str, str]:
    """Prepare `folder`, and return the variables under which a new Ray keeps to this machine."""
    # Without this file in its home, Ray asks metadata addresses which cloud it is on.
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    (folder / "token").write_text(secrets.token_hex(32))
    return {
        "HOME": str(folder),
        "RAY_TMPDIR": str(folder),
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": "",
        "RAY_AUTH_TOKEN_PATH": str(folder / "token"),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system: listen on loopback only
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "off",  # `ray start` would report that reporting is off
    }


def run_tasks(
    fn: Callable[[A], R],
    arguments: Iterable[A],
    *,
    workers: int | None,
    address: str | None,
    gpus: int = 0,
) -> Iterator[R]:
    """`fn(argument)` for each argument, in order, as at most `workers` one-core tasks at a time.

    Each task also has `gpus` GPUs to itself.
    """
    connect(address)
    room = sum(node.gpus // gpus if gpus else node.cpus for node in nodes())
    if not room:
        raise ClusterError("the Ray cluster has no node with room for a task. Use --device cpu.")
    workers, call = workers or room, _call.options(num_gpus=gpus)
    shipped = ray.put(pack(fn))
    require_reachable(shipped)
    waiting: deque[Any] = deque()  # submitted and not yet yielded
    running: list[Any] = []
    # If the caller stops early, running tasks are left to end: ray.cancel can abort the driver.
    for argument in arguments:
        if len(running) >= workers:
            _, running = ray.wait(running, fetch_local=False)
        # A slow task holds back the order, but not the others until they are far ahead.
        while waiting and (waiting[0] not in running or len(waiting) >= 4 * workers):
            yield _result(waiting.popleft())
        waiting.append(call.remote(shipped, argument))
        running.append(waiting[-1])
    while waiting:
        yield _result(waiting.popleft())


def pack(work: object) -> bytes:
    """`work` as bytes for another process of this job. They are never written to a file."""
    try:
        return ray.cloudpickle.dumps(work)  # type: ignore[no-any-return]
    except TypeError as error:
        raise ClusterError(
            f"the work cannot be sent to Ray's workers: {error}. "
            "Open files and connections inside the function, not outside it."
        ) from None


def unpack(packed: bytes) -> Any:
    """The work, on a worker. Stores open as they are unpacked, so this finds a missing path."""
    try:
        return ray.cloudpickle.loads(packed)
    except (OSError, ValueError, ImportError) as error:
        raise ClusterError(
            f"the Ray node at {ray.util.get_node_ip_address()} cannot see what the job needs: "
            f"{error}\nEvery node needs the same packages, and the store on a shared file system "
            "or on s3:// with its keys."
        ) from None


def require_reachable(shipped: Any) -> None:
    """Have every node unpack the work before any of it is done."""
    if _is_private():
        return
    for task in [_check.options(**_on(node)).remote(shipped) for node in nodes()]:
        _result(task)


def cause_of(error: ray.exceptions.RayTaskError) -> BaseException:
    """What a worker raised, as it would be raised here, with the worker's traceback as a note."""
    cause: BaseException = error.cause
    cause.add_note(f"On a Ray worker:\n{error}")
    return cause


# Without max_calls, Ray would end a GPU's worker, and the model that it holds, after each task.
@ray.remote(num_cpus=1, max_retries=RETRIES, max_calls=0)
def _call(packed: bytes, argument: Any) -> Any:
    return unpack(packed)(argument)


@ray.remote(num_cpus=0, max_retries=RETRIES)
def _check(packed: bytes) -> None:
    unpack(packed)


@ray.remote(num_cpus=0, max_retries=RETRIES)
def _gpu_memory() -> int:
    # Through NVML, which needs no GPU reserved and leaves no context on one.
    from ray._private.thirdparty import pynvml

    pynvml.nvmlInit()
    gpus = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
    return min(int(pynvml.nvmlDeviceGetMemoryInfo(gpu).total) for gpu in gpus)


def _on(node: Node) -> dict[str, Any]:
    return {"scheduling_strategy": NodeAffinitySchedulingStrategy(node.id, soft=True)}


def _result(task: Any) -> Any:
    try:
        return ray.get(task)
    except ray.exceptions.RayTaskError as error:
        raise cause_of(error) from None
    except ray.exceptions.RayError as error:
        raise ClusterError(
            f"a Ray task was lost {RETRIES + 1} times ({type(error).__name__}). If its node ran "
            "out of memory, use fewer workers; the same command resumes."
        ) from error


def _is_private() -> bool:
    return _ours is not None and _ours.janitor is not None and _ours.session == session()


def _start_private() -> None:
    global _ours
    # Ray's sockets lie 70 characters below this folder, and their paths may have 107.
    parent = tempfile.gettempdir() if len(tempfile.gettempdir()) <= 16 else "/tmp"
    folder = Path(tempfile.mkdtemp(prefix="tailrace-", dir=parent))
    home = str(Path.home())
    try:
        with _environment(isolating_environment(folder)):
            reset_auth_token_state()
            ray.init(
                address="local",
                include_dashboard=False,
                num_cpus=allowance.cores(),  # Ray's own count ignores affinity and parent cgroups
                object_store_memory=_object_store_bytes(),
                runtime_env={"env_vars": {"HOME": home}},  # where workers find models and keys
                _temp_dir=str(folder),
                **_QUIET,
            )
    except BaseException:
        ray.shutdown(wait_for_processes=True)
        shutil.rmtree(folder, ignore_errors=True)
        raise
    node: Any = ray._private.worker._global_node
    pids = [str(info.process.pid) for infos in node.all_processes.values() for info in infos]
    command = [sys.executable, "-P", janitor.__file__, str(folder), *pids]
    # In a session of its own, so that a signal to our process group does not end it too.
    process = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
    _ours = _Connection(str(session()), None, process)


def _object_store_bytes() -> int:
    """Ray would set aside 30% of the host's memory. Only plans and small results pass through."""
    wanted = min(_OBJECT_STORE_BYTES, allowance.free_memory() // 4)
    return max(wanted, int(ray_constants.OBJECT_STORE_MINIMUM_MEMORY_BYTES))


def _join(address: str) -> None:
    global _ours
    try:
        if address != "auto":
            host, _, port = address.rpartition(":")
            if not port.isdigit() or "/" in host:
                raise ValueError("an address is HOST:PORT or auto")
            # Ray itself would try a wrong address for minutes.
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        ray.init(address=address, **_QUIET)
    except (OSError, OverflowError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        reason = str(error).strip().splitlines()[0].rstrip(".")
        raise ClusterError(
            f"cannot join the Ray cluster at {address}: {reason}.\n"
            "Run the command on one of its nodes, with its token in RAY_AUTH_TOKEN."
        ) from None
    _ours = _Connection(str(session()), address, None)


@contextlib.contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
