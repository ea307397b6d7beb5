"""Reducers turn a site's rows into something small while they are still on their device."""

import pickle
import threading
import uuid
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, Protocol, TypeAlias

import pyarrow as pa
import torch
from torch import Tensor

from tailrace.engine.sites import Site

# Its arguments are one shard's rows [rows, *shape] on the device, and on the host which of them
# begin a context [rows]. It runs beside the model, on another stream, so it may wait for its own.
Step: TypeAlias = Callable[[Tensor, Tensor], Mapping[str, Tensor]]


class Reducer(Protocol):
    """An autoencoder or a probe, as a capture applies it. It must be picklable."""

    @property
    def site(self) -> Site:
        """The site that it reads, in its canonical spelling."""

    @property
    def name(self) -> str:
        """The name of its results in each segment. Their units are the segment's shards."""

    @property
    def settings(self) -> Mapping[str, Any]:
        """Everything that decides its values."""

    def on(self, device: torch.device) -> Step:
        """Put its weights on a device. This is called once for each device."""

    def table(self, reduced: Mapping[str, Tensor], rows: pa.Table) -> pa.Table:
        """What to keep of a shard, from a step's tensors on the host and its part of `rows`.

        `rows` also has each row's number in its segment, as `row`.
        """


class Reducers:
    """A capture's reducers. They are sent to each process once, and put on each device once.

    With `through_ray`, a request carries only a reference to their weights.
    """

    def __init__(self, reducers: Sequence[Reducer], *, through_ray: bool = False) -> None:
        self.all = list(reducers)
        self._through_ray = through_ray
        self._steps: dict[tuple[int, torch.device], Step] = {}
        self._turns: dict[torch.device, threading.Lock] = {}

    def __reduce__(self) -> tuple[Callable[..., "Reducers"], tuple[str, Any]]:
        return _received, self._parcel

    def step(self, index: int, x: Tensor, first: Tensor) -> Mapping[str, Tensor]:
        """Run one reducer. Steps take turns on a device, so that their scratch memory is one's."""
        with self._turns.setdefault(x.device, threading.Lock()), torch.no_grad():
            if (key := (index, x.device)) not in self._steps:
                self._steps[key] = self.all[index].on(x.device)
            return self._steps[key](x, first)

    @cached_property
    def _parcel(self) -> tuple[str, Any]:
        contents: Any = pickle.dumps(self.all)
        if self._through_ray:
            import ray

            contents = ray.put(contents)
        return uuid.uuid4().hex, contents


_latest: dict[str, Reducers] = {}  # in a worker, which may outlive many captures
_receiving = threading.Lock()


def _received(key: str, contents: Any) -> Reducers:
    with _receiving:
        if key not in _latest:
            if not isinstance(contents, bytes):
                import ray

                contents = ray.get(contents)
            _latest.clear()
            _latest[key] = Reducers(pickle.loads(contents))  # from this job's own driver
        return _latest[key]
