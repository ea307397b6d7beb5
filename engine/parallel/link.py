"""The way from one stage's process to its neighbours: NCCL between GPUs, Gloo between CPUs."""

import ipaddress
import os
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import ray
import torch
import torch.distributed as dist
from ray.experimental import internal_kv
from torch import Tensor
from torch._C._distributed_c10d import Store

# A stage may wait long for the one before it. It is the driver that finds a dead or frozen one.
_TIMEOUT = timedelta(days=7)
_SENDS_AHEAD = 4  # batches that a stage may finish before the next has taken them


class LinkLost(Exception):
    """A neighbour's process or node has gone."""


class Link:
    def __init__(self, name: str, rank: int, size: int, device: torch.device) -> None:
        """Blocks until all `size` stages have made the link called `name`."""
        self.rank, self.device = rank, device
        self._sending: deque[tuple[Any, Tensor]] = deque()
        self._rendezvous = _RendezvousStore(name)
        address = ray.util.get_node_ip_address()
        backends: Any = dist
        with _watching():
            if device.type == "cuda":
                if ipaddress.ip_address(address).is_loopback:
                    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
                backend, options = backends.ProcessGroupNCCL, backends.ProcessGroupNCCL.Options()
            else:
                backend, options = backends.ProcessGroupGloo, backends.ProcessGroupGloo._Options()
                # Left to itself, Gloo looks up the host's name and listens wherever that leads.
                options._devices = [backend.create_device(hostname=address)]
            options._timeout = _TIMEOUT
            self._group = backend(self._rendezvous, rank, size, options)

    def send(self, x: Tensor, step: int) -> None:
        """Start sending `x` to the stage after (`step` 1) or before (-1)."""
        x = x.contiguous()
        with _watching():
            self._sending.append((self._group.send([x], self.rank + step, 0), x))
            if len(self._sending) > _SENDS_AHEAD:
                self._sending.popleft()[0].wait()

    def receive(self, rows: int, width: int, dtype: torch.dtype, step: int) -> Tensor:
        x = torch.empty(rows, width, dtype=dtype, device=self.device)
        with _watching():
            self._group.recv([x], self.rank + step, 0).wait()
        return x


def forget(name: str) -> None:
    """Remove what a link left with Ray."""
    internal_kv._internal_kv_del(name, del_by_prefix=True)


@contextmanager
def _watching() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise LinkLost(str(error).splitlines()[0]) from None


class _RendezvousStore(Store):
    """Where stages leave their addresses for each other: in Ray's own table, behind its token.

    torch's TCPStore would listen on every interface, and ask DNS for each client's name.
    """

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name

    def set(self, key: str, value: Any) -> None:
        internal_kv._internal_kv_put(f"{self.name}/{key}", bytes(value))

    def get(self, key: str) -> bytes:
        self.wait([key])
        return bytes(internal_kv._internal_kv_get(f"{self.name}/{key}"))

    def check(self, keys: list[str]) -> bool:
        return all(internal_kv._internal_kv_exists(f"{self.name}/{key}") for key in keys)

    def wait(self, keys: list[str], timeout: timedelta = _TIMEOUT) -> None:
        while not self.check(keys):
            time.sleep(0.02)

    def clone(self) -> "_RendezvousStore":
        return self
