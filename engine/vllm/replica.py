"""One vLLM engine, in a process of its own: starting it, and running plans through it."""

import asyncio
import itertools
import os
import pickle
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from tailrace.engine.decode.generation import Completion
from tailrace.engine.decode.rows import Row
from tailrace.engine.errors import ModelError
from tailrace.engine.models.checkpoint import Checkpoint
from tailrace.engine.parallel.chunks import SequenceChunk
from tailrace.engine.request import Output, Request
from tailrace.engine.sites import Site
from tailrace.engine.tree.plan import Plan, Planner
from tailrace.engine.vllm.errors import NO_EDITS, require_layers
from tailrace.engine.vllm.plan import Branches
from tailrace.engine.vllm.worker import Extension, parse_name, prompt_name
from tailrace.engine.vllm.writing import Writing
from tailrace.kernels.log_probs import vocabulary_logits

# A replica lies on one machine, and under these it neither calls nor listens beyond it.
ISOLATION = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",  # or it finds its address by aiming a socket at a public server
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "FLASHINFER_CUBINS_REPOSITORY": "off",  # or on a GPU it asks NVIDIA's server for kernels
    "FLASHINFER_NO_DOWNLOAD": "1",
}
PLANS_AT_ONCE = 3  # one being written, one being computed, and one to fill the last batches

_PLAN_ROWS, _PLAN_BYTES = 4096, 4 << 30  # the most that a capture's shard holds
_GPU_SHARE, _CPU_CACHE_BYTES = 0.9, 1 << 30
_POLL_S = 0.2


@dataclass(frozen=True, kw_only=True)
class Launch:
    """Everything that it takes to start a replica."""

    checkpoint: Checkpoint
    dtype: torch.dtype
    device_type: str
    vllm_options: Mapping[str, Any]
    tensor_parallel: int = 1
    stages: int = 1
    memory: int | None = None  # for each device
    threads: int = 1  # for each worker
    gpu: str | None = None  # unless Ray chooses

    @property
    def n_workers(self) -> int:
        return self.stages * self.tensor_parallel

    def plan(self, request: Request) -> Plan:
        """The native engine's plan. Batching and caching are left to vLLM."""
        changed = any(request.edits.values()) or request.gradients
        self._require_plain(request.sites, changed=changed, float32=request.float32)
        return Planner(self.checkpoint, self.dtype, batch_rows=2**31, cache_rows=0).plan(request)

    def checked(self, chunk: SequenceChunk) -> SequenceChunk:
        """The same chunk of a generation, unless vLLM cannot write it."""
        decoding, changed = chunk.decoding, any(each.edits for each in chunk.continuations)
        self._require_plain(decoding.sites, changed=changed, float32=decoding.float32)
        return chunk

    def _require_plain(self, sites: Sequence[Site], *, changed: bool, float32: bool) -> None:
        if changed or (float32 and self.dtype != torch.float32):
            raise ModelError(NO_EDITS)
        require_layers(sites)


class VllmReplica:
    """Several calls of `run` may be under way on one event loop, and then share vLLM's batches."""

    def __init__(self, launch: Launch) -> None:
        self.launch = launch
        self._keys = itertools.count()
        self._unfinished: Counter[int] = Counter()
        self._writing: dict[str, tuple[int, Writing, Row]] = {}  # by the name that vLLM has
        os.environ.update(_environment(launch))
        torch.set_num_threads(launch.threads)
        self.llm = _start(launch)
        launch.checkpoint.require_unchanged()
        self.engine = self.llm.llm_engine
        self.engine.collective_rpc("tailrace_attach", args=(launch.checkpoint.depth,))

    async def run(self, plan: Plan) -> Output:
        """The plan's output, once every worker's sink has returned."""
        key = self._submit(plan)
        await self._step_until_finished(key)
        self._call("close", key)
        # A call empties a pipeline, so it asks seldom, and leaves the other plans to go on.
        while self._unfinished:
            await asyncio.sleep(_POLL_S)
            if all(self._call("is_written", key)):
                break
        parts = [pickle.loads(part) for part in self._call("collect", key)]
        for part in parts:
            if isinstance(part, BaseException):
                raise part
        return Output.merge(parts)

    async def complete(self, chunk: SequenceChunk) -> list[Completion]:
        """The chunk's completions. Their layers are read in a second pass, once they are whole."""
        writing, key = Writing(self.launch.checkpoint, chunk), next(self._keys)
        for row in writing.rows:
            self._require_room(len(row.prompt) + row.limit - 1)
        for row in writing.rows:
            name = f"writing-{key}-{row.index}"
            prompt = {"type": "token", "prompt_token_ids": row.prompt.tolist()}
            self.engine.add_request(name, prompt, writing.sampling(row))
            self._writing[name] = key, writing, row
            self._unfinished[key] += 1
        await self._step_until_finished(key)
        completions = []
        size = max(1, _PLAN_ROWS // writing.decoding.max_new_tokens)
        for start in range(0, len(writing.rows), size):
            rows, read = writing.rows[start : start + size], Output()
            if writing.decoding.sites:
                read = await self.run(self.launch.plan(writing.reading(rows)))
            completions += writing.completions(rows, read)
        return completions

    async def check_head(self) -> None:
        """Refuse a model whose stored norm and rows do not turn our residuals into its logits.

        A block that returns two tensors gives the residual as their sum, or as the first. The
        logits tell which.
        """
        errors = {}
        for summed in (False, True):
            self._call("sum_terms", summed)
            errors[summed] = await self._head_error()
        best = min(errors, key=errors.__getitem__)
        self._call("sum_terms", best)
        if not errors[best] < (1e-3 if self.launch.dtype == torch.float32 else 5e-2):
            raise ModelError(
                f"The final norm and unembedding of {self.launch.checkpoint.name} do not give "
                f"vLLM's logits (relative error {errors[best]:.2g}), so its lens would be wrong. "
                "Use --backend native."
            )

    def close(self) -> None:
        self.engine.engine_core.shutdown()

    async def _head_error(self) -> float:
        model = self.launch.checkpoint
        tokens = np.unique(np.linspace(0, model.vocab_size - 1, 64).astype(int))
        prompt = tokens[1:5]
        taps = [(0, position) for position in range(len(prompt))]
        request = Request(sequences=[prompt], sites=[model.depth], taps=taps, logits=True)
        output, head = await self.run(self.launch.plan(request)), model.head(tokens)
        assert output.logits is not None
        ours = vocabulary_logits(head.normalize(output.activations[model.depth]), head)
        return float(((ours - output.logits[:, tokens]).norm() / ours.norm()).nan_to_num(torch.inf))

    async def _step_until_finished(self, key: int) -> None:
        while self._unfinished[key]:
            await asyncio.sleep(0)  # so that work that has arrived can join the queue
            if self._unfinished[key]:
                self._step()
        del self._unfinished[key]

    def _require_room(self, tokens: int) -> None:
        if tokens >= (most := self.engine.model_config.max_model_len):
            raise ModelError(
                f"A prompt has {tokens} tokens, and vLLM takes {most - 1} here. Shorten it or, "
                "if the model's context is longer, give vLLM more memory or devices."
            )

    def _submit(self, plan: Plan) -> int:
        from ray import cloudpickle
        from vllm import SamplingParams

        self._require_room(plan.positions.max(initial=0) + 1)
        key = next(self._keys)
        self._call("open", key, cloudpickle.dumps(plan))
        for leaf, (tokens, cached) in enumerate(Branches(plan).prompts()):
            extra = {"most_cached": cached}
            sampling = SamplingParams(max_tokens=1, temperature=0, extra_args=extra)
            prompt = {"type": "token", "prompt_token_ids": tokens}
            self.engine.add_request(prompt_name(key, leaf), prompt, sampling)
            self._unfinished[key] += 1
        return key

    def _step(self) -> None:
        for output in self.engine.step():
            if output.finished and (place := parse_name(output.request_id)):
                self._unfinished[place.key] -= 1
            elif output.request_id in self._writing:
                key, writing, row = self._writing[output.request_id]
                writing.follow(row, output.outputs[0])
                if row.stop_reason is not None:
                    self.engine.abort_request([output.request_id])
                    del self._writing[output.request_id]
                    self._unfinished[key] -= 1

    def _call(self, *arguments: Any) -> list[Any]:
        return list(self.engine.collective_rpc("tailrace_call", args=arguments))


def make_scheduler(*, vllm_config: Any, **keywords: Any) -> Any:
    """vLLM's `scheduler_cls`: its own scheduler, with a limit on each prompt's cached tokens."""
    from vllm.v1.core.sched.async_scheduler import AsyncScheduler
    from vllm.v1.core.sched.scheduler import Scheduler

    base: Any = AsyncScheduler if vllm_config.scheduler_config.async_scheduling else Scheduler

    class Limited(base):  # type: ignore[misc]
        def add_request(self, request: Any) -> None:
            if extra := request.sampling_params.extra_args:
                request.prefix_cache_hit_limit = extra["most_cached"]
            super().add_request(request)

    return Limited(vllm_config=vllm_config, **keywords)


def _environment(launch: Launch) -> dict[str, str]:
    return {
        **ISOLATION,
        **({} if launch.gpu is None else {"CUDA_VISIBLE_DEVICES": launch.gpu}),
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # this process is already apart from the caller's
        "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",  # or replicas would all bind to the same cores
        "OMP_NUM_THREADS": str(launch.threads),
    }


def _start(launch: Launch) -> Any:
    from vllm import LLM
    from vllm.platforms import current_platform

    if current_platform.device_type != launch.device_type:
        raise ModelError(
            f"The vLLM that is installed cannot run on {launch.device_type} here: PyPI's needs an "
            "NVIDIA GPU. Use --backend native."
        )
    options = {
        "max_model_len": -1,  # the model's context, or as much of it as there is memory for
        **_memory(launch, current_platform.get_device_total_memory()),
        **launch.vllm_options,
    }
    return LLM(
        str(launch.checkpoint.download()),  # a folder, so that vLLM never asks the hub
        dtype=launch.dtype,
        load_format="safetensors",
        config_format="hf",
        generation_config="vllm",
        trust_remote_code=False,
        skip_tokenizer_init=True,
        language_model_only=True,
        enforce_eager=True,  # a compiled graph skips the hooks
        tensor_parallel_size=launch.tensor_parallel,
        pipeline_parallel_size=launch.stages,
        distributed_executor_backend="mp" if launch.n_workers > 1 else "uni",
        worker_extension_cls=f"{Extension.__module__}.Extension",
        scheduler_cls=f"{__name__}.make_scheduler",
        **options,
    )


def _memory(launch: Launch, total: int) -> dict[str, Any]:
    """vLLM fills a device with keys and values, so it is told to leave room for the rows."""
    if launch.device_type == "cpu":
        return {"kv_cache_memory_bytes": launch.memory // 4 if launch.memory else _CPU_CACHE_BYTES}
    model = launch.checkpoint
    plan = min(_PLAN_ROWS * (model.depth + 1) * model.d_model * launch.dtype.itemsize, _PLAN_BYTES)
    allowed = min(launch.memory or total, _GPU_SHARE * total)
    return {"gpu_memory_utilization": (allowed - PLANS_AT_ONCE * plan / launch.n_workers) / total}
