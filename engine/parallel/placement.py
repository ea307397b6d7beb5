"""Where a model runs and in what precision, and the schedule that follows from that."""

import pickle
import re
from dataclasses import dataclass, replace
from itertools import pairwise
from numbers import Integral

import torch

from tailrace.engine.errors import ModelError
from tailrace.engine.models.checkpoint import Checkpoint
from tailrace.engine.models.in_memory import InMemory
from tailrace.engine.parallel.devices import check_device_name, count_gpus, free_bytes, pick_device
from tailrace.engine.parallel.local_replicas import LocalReplicas, PlainReplicas
from tailrace.engine.parallel.memory import Arrangement, Budget, Sizes
from tailrace.engine.parallel.schedule import OneDevice, PlainDevice, Schedule
from tailrace.engine.parallel.streaming import Streaming
from tailrace.engine.selfcheck.verdict import ExecutorVerdict, verdict_for
from tailrace.engine.settings import PlacementSettings

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}

# The most of a device's memory that weights may take, by choice and when the stages are given.
_WEIGHTS_SHARE, _FORCED_WEIGHTS_SHARE = 0.8, 0.9
_RUNTIME_BYTES = 700_000_000  # Python and torch, or a CUDA context


@dataclass(frozen=True)
class Devices:
    """What there is to run on. Of the "cpu" kind, each is a machine."""

    kind: str
    count: int
    memory: int  # that is free on the smallest

    @classmethod
    def gpus(cls, count: int, total_memory: int) -> "Devices":
        return cls("cuda", count, _usable(total_memory))


@dataclass(frozen=True, kw_only=True)
class Placement(PlacementSettings):
    """What follows from the options that say where a model runs."""

    def __post_init__(self) -> None:
        for name, count in (("stages", self.stages), ("replicas", self.replicas)):
            if count is not None and not (isinstance(count, Integral) and count >= 1):
                raise ModelError(f"{name} must be a whole number from 1, not {count!r}.")
        if self.memory is not None:
            parse_bytes(self.memory)
        check_device_name(self.device)
        if self._is_pinned and (self.address or (self.stages or 1) * (self.replicas or 1) > 1):
            raise ModelError(
                f"{self.device} is one device, here. For several, leave out --device and choose "
                "them with CUDA_VISIBLE_DEVICES."
            )

    @property
    def _is_pinned(self) -> bool:
        return ":" in str(self.device)

    def device_type(self) -> str:
        if str(self.device) == "cpu":
            return "cpu"
        if self._count_gpus():
            return "cuda"
        if self.device is not None:
            where = f"the cluster at {self.address}" if self.address else "this machine"
            raise ModelError(f"There is no device {self.device} on {where}. Use --device cpu.")
        return "cpu"

    def precision(self, checkpoint: Checkpoint, device_type: str | None = None) -> torch.dtype:
        """Float32 on a CPU and the checkpoint's own on a GPU, unless one was asked for."""
        on_gpu = (device_type or self.device_type()) == "cuda"
        default = checkpoint.config.dtype if on_gpu else None
        name = str(self.dtype or default or "float32").removeprefix("torch.")
        if name not in DTYPES:
            raise ModelError(f"The precision is one of {', '.join(DTYPES)}, not {name}.")
        return DTYPES[name]

    def verdict(self, checkpoint: Checkpoint) -> ExecutorVerdict:
        """The model's executor, and the reason for it. One that is not causal is refused."""
        verdict = verdict_for(checkpoint, self.executor)
        if verdict.executor == "plain" and (self.stages or 1) > 1:
            raise _cannot_split(checkpoint, verdict, "Leave out --stages; --replicas works.")
        return verdict

    def devices(self) -> Devices:
        kind = self.device_type()
        if self.address:
            from tailrace.engine.parallel import cluster  # Ray is slow to import

            cluster.connect(self.address)
            if kind == "cuda":
                return Devices.gpus(self._count_gpus(), cluster.gpu_memory())
            nodes = cluster.nodes()
            return Devices(kind, len(nodes), min(node.memory for node in nodes))
        if kind == "cpu" or self._count_gpus() == 1:
            return Devices(kind, 1, free_bytes(pick_device(self.device or kind)))
        # Asking what is free would leave a CUDA context on every GPU, beside its stage's.
        gpus = [torch.cuda.get_device_properties(i) for i in range(self._count_gpus())]
        return Devices.gpus(len(gpus), min(gpu.total_memory for gpu in gpus))

    def arrange(self, checkpoint: Checkpoint, devices: Devices) -> Arrangement:
        """The fewest stages that fit, repeated over every device; streaming if none do."""
        sizes, dtype = Sizes.of(checkpoint), self.precision(checkpoint, devices.kind)
        weight_bytes = sizes.weights(range(sizes.depth + 1)) * dtype.itemsize
        if _is_already_on(checkpoint, devices, dtype):
            devices = replace(devices, memory=devices.memory + weight_bytes)
        if (self.stages or 1) > sizes.depth:
            raise ModelError(f"{checkpoint.name} has {sizes.depth} blocks: use fewer stages.")
        verdict = self.verdict(checkpoint)
        is_plain = verdict.executor == "plain"
        is_forced = self.stages or is_plain or checkpoint.in_memory
        share = _FORCED_WEIGHTS_SHARE if is_forced else _WEIGHTS_SHARE

        def fits(n_stages: int) -> bool:
            weights = max(map(sizes.weights, split_layers(sizes.depth, n_stages))) * dtype.itemsize
            return weights <= share * self._memory(devices, n_stages * (self.replicas or 1))

        if is_plain and not fits(1):
            raise _cannot_split(
                checkpoint,
                verdict,
                f"Its weights need {weight_bytes / 2**30:.3g} GiB on each. Raise --memory, or use "
                "fewer --replicas, a narrower --dtype or --backend vllm.",
            )
        most = min(devices.count // (self.replicas or 1), sizes.depth)
        n_stages = self.stages or next(filter(fits, range(1, most + 1)), 1)
        replicas = self.replicas or max(1, devices.count // n_stages)
        if self.stages is None and n_stages > 1:  # devices that are left over shorten the stages
            n_stages = min(devices.count // replicas, sizes.depth)
        if devices.kind == "cuda" and n_stages * replicas > devices.count:
            raise ModelError(
                f"{n_stages} stages × {replicas} replicas need {n_stages * replicas} GPUs, "
                f"and there are {devices.count}."
            )
        stages = split_layers(sizes.depth, n_stages)
        memory = self._memory(devices, n_stages * replicas)
        if fits(n_stages):
            budget = Budget.resident(sizes, stages, memory, devices.kind, dtype)
        elif n_stages > 1:
            raise ModelError(
                f"{checkpoint.name} does not fit in {n_stages} stages of {memory / 2**30:.3g} GiB. "
                "Use more, or leave out --stages to stream it."
            )
        elif sizes.block * dtype.itemsize > memory:
            raise ModelError(
                f"One block of {checkpoint.name} takes {sizes.block * dtype.itemsize:,} bytes, "
                f"and the memory leaves {memory:,}. Raise --memory, or use a narrower --dtype."
            )
        else:
            budget = Budget.streamed(sizes, memory, devices.kind, dtype)
        return Arrangement(
            device_type=devices.kind, dtype=dtype, stages=stages, replicas=replicas, budget=budget
        )

    def schedule(self, checkpoint: Checkpoint) -> Schedule:
        """Load the model. Ray is started only for what one process cannot do, or if asked."""
        if checkpoint.in_memory and (self.address or (self.stages or 1) * (self.replicas or 1) > 1):
            pickle.dumps(checkpoint)  # refuses it, before Ray is started
        devices = self.devices()
        arrangement = self.arrange(checkpoint, devices)
        if self._shares_local_gpus(arrangement):
            # This process will use that GPU anyway, so it can now ask what is really free there.
            free = min(devices.memory, free_bytes(pick_device()))
            arrangement = self.arrange(checkpoint, replace(devices, memory=free))
        dtype, budget = arrangement.dtype, arrangement.budget
        executor = self.verdict(checkpoint).executor
        if self._shares_local_gpus(arrangement):
            first = pick_device()
            others = [torch.device("cuda", i) for i in range(devices.count) if i != first.index]
            replicas = PlainReplicas if executor == "plain" else LocalReplicas
            return replicas(checkpoint, [first, *others], dtype, budget)
        if self.address or arrangement.n_devices > 1:
            from tailrace.engine.parallel.pipeline import RaySchedule

            return RaySchedule(checkpoint, arrangement, executor, self.address)
        kind = (
            PlainDevice if executor == "plain" else Streaming if arrangement.streams else OneDevice
        )
        return kind(checkpoint, pick_device(self.device or arrangement.device_type), dtype, budget)

    def require_visible(self, store: object) -> None:
        """Refuse, before any weights are read, a cluster with a node that cannot open `store`."""
        if self.address:
            from tailrace.engine.parallel import cluster

            cluster.connect(self.address)
            cluster.require_reachable(cluster.pack(store))

    def _shares_local_gpus(self, arrangement: Arrangement) -> bool:
        """Whether several GPUs of this machine each hold the whole model, without being told to."""
        is_whole = len(arrangement.stages) == 1 and not arrangement.streams
        is_default = self.address is None and self.replicas is None
        return is_whole and is_default and arrangement.replicas > 1

    def _count_gpus(self) -> int:
        if self.address:
            from tailrace.engine.parallel import cluster

            cluster.connect(self.address)
            return sum(node.gpus for node in cluster.nodes())
        if self._is_pinned:
            return 1 if torch.device(str(self.device)).index < count_gpus() else 0
        return count_gpus()

    def _memory(self, devices: Devices, n_processes: int) -> int:
        """What each of that many stages may spend. On CPUs, several may share a machine."""
        sharing = -(-n_processes // devices.count) if devices.kind == "cpu" else 1
        found = devices.memory // sharing
        return found if self.memory is None else min(found, _usable(parse_bytes(self.memory)))


def _cannot_split(checkpoint: Checkpoint, verdict: ExecutorVerdict, advice: str) -> ModelError:
    return ModelError(
        f"{checkpoint.name} runs on the plain executor, because {verdict.reason}.\n"
        f"That keeps the whole model on one device. {advice}"
    )


def _is_already_on(checkpoint: Checkpoint, devices: Devices, dtype: torch.dtype) -> bool:
    """Whether it is a model in memory whose weights the one device holds, and so counts as used."""
    if not (isinstance(checkpoint, InMemory) and devices.count == 1):
        return False
    return (checkpoint.device.type, checkpoint.dtype) == (devices.kind, dtype)


def split_layers(depth: int, n_stages: int) -> list[range]:
    """Even runs of blocks. The first stage also makes layer 0, the embedding."""
    ends = [depth * (stage + 1) // n_stages + 1 for stage in range(n_stages)]
    return [range(start, stop) for start, stop in pairwise([0, *ends])]


def parse_bytes(size: str | int) -> int:
    """A number of bytes, or a text such as 8GiB, 512 MB or 1.5G (which is GiB)."""
    match = re.fullmatch(r"(\d{1,15}\.?\d*) ?([kmgt]?)(i?b?)", str(size).strip().lower())
    if match is None or not float(match[1]):
        raise ModelError(f"memory is a size such as 8GiB or 500MB, not {size!r}.")
    base = 1000 if match[3] == "b" else 1024
    return int(float(match[1]) * base ** " kmgt".index(match[2] or " "))


def _usable(memory: int) -> int:
    """A limit under 1 GB could not hold the runtime too, so it counts only the model's tensors."""
    return memory - _RUNTIME_BYTES if memory >= 10**9 else memory
