"""What `doctor` runs on one device. Using a kernel is what has it checked."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tailrace.engine.attention import attend_over
from tailrace.engine.edits import Edit
from tailrace.engine.model import Model
from tailrace.engine.models.build import whole_model
from tailrace.engine.models.random_weights import RandomCheckpoint
from tailrace.engine.request import Request
from tailrace.engine.settings import ModelSettings
from tailrace.jobs.doctor.disk import disk_rates
from tailrace.kernels import checks, encoder, gate, options, rates, rms_norm, rotary
from tailrace.kernels.attention_call import AttentionCall

_DEPTH, _PROMPT_TOKENS = 2, 32
_REPEATS_FOR_GRAPHS = 6  # a pass is recorded only once its shape has come up a few times
# The largest relative error of a residual against transformers in float32.
_MODEL_TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}


class DoctorRow(NamedTuple):
    """One row of the report. A kernel's has the name under which it is checked."""

    name: str
    rate: float | None = None
    unit: Literal["TFLOP/s", "GB/s", "tokens/s"] | None = None
    times_pytorch: float | None = None  # how much faster than plain PyTorch it is
    error: float | None = None
    fault: str | None = None


@dataclass(frozen=True, kw_only=True)
class Examination:
    """Every size follows from `d_model`. At 4096 a block is Llama-3-8B's."""

    device: torch.device
    d_model: int
    folder: Path

    def steps(self) -> dict[str, Callable[[], Iterator[DoctorRow]]]:
        """By name, so that one that raises can be reported while the others still run."""
        return {
            "the device's limits": self.limits,
            "disk": self.disk,
            "block kernels": self.block_kernels,
            "tree attention": self.tree_attention,
            "option projection": self.option_projection,
            "encoders": self.encoders,
            "engine against transformers": self.engine,
            "small capture": self.capture,
        }

    @property
    def dtype(self) -> torch.dtype:
        """The precision that a bfloat16 checkpoint runs in on this device."""
        return self.model.dtype

    @property
    def rows(self) -> int:
        return 2 * self.d_model if self.device.type == "cuda" else self.d_model // 2

    @cached_property
    def checkpoint(self) -> RandomCheckpoint:
        heads = 32 if self.d_model % 1024 == 0 else 4 * (self.d_model // 64)
        return RandomCheckpoint(
            "Llama-3-8B",
            hidden_size=self.d_model,
            intermediate_size=7 * self.d_model // 2,
            num_attention_heads=heads,
            num_key_value_heads=heads // 4,
            num_hidden_layers=_DEPTH,
            vocab_size=2 * self.d_model,
        )

    @cached_property
    def model(self) -> Model:
        return Model.named(self.checkpoint, ModelSettings(device=self.device))

    def limits(self) -> Iterator[DoctorRow]:
        flops = rates.multiply_rate(self.device, self.dtype)
        yield DoctorRow("matrix multiply", flops / 1e12, "TFLOP/s")
        n_bytes = min(256 * self.d_model**2, 1 << 30)
        yield DoctorRow("memory read", rates.memory_bandwidth(self.device, n_bytes) / 1e9, "GB/s")
        if self.device.type != "cuda":
            return
        for to_host, direction in ((False, "from"), (True, "to")):
            for pinned, memory in ((True, "pinned"), (False, "pageable")):
                rate = rates.copy_rate(self.device, n_bytes // 8, to_host=to_host, pinned=pinned)
                yield DoctorRow(f"copy {direction} {memory} memory", rate / 1e9, "GB/s")

    def disk(self) -> Iterator[DoctorRow]:
        found = disk_rates(self.folder, min(256 * self.d_model**2, 1 << 30))
        yield DoctorRow("disk write", found.write / 1e9, "GB/s")
        yield DoctorRow("disk read", found.read / 1e9, "GB/s")

    def block_kernels(self) -> Iterator[DoctorRow]:
        config = self.checkpoint.config
        kv_heads, d_head = config.num_key_value_heads, config.head_dim
        x = self._random(self.rows, self.d_model)
        ours, plain = (
            partial(f, eps=1e-5, plus_one=False) for f in (rms_norm.rms_norm, rms_norm.reference)
        )
        yield self._race("RMS norm", ours, plain, x, x[0], n_bytes=2 * x.nbytes)
        heads = config.num_attention_heads, kv_heads
        query, key = (self._random(1, self.rows, count, d_head) for count in heads)
        angles = self._random(2, self.rows, d_head // 2).repeat(1, 1, 2)
        moved = 2 * (query.nbytes + key.nbytes)
        yield self._race(
            "rotary embedding", rotary.rotate, rotary.reference, query, key, *angles, n_bytes=moved
        )
        both = self._random(self.rows, 2 * config.intermediate_size)
        yield self._race(
            "SwiGLU gate", gate.swiglu, gate.reference, both, n_bytes=1.5 * both.nbytes
        )

    def tree_attention(self) -> Iterator[DoctorRow]:
        """Separate prompts of one length, for which PyTorch's causal attention needs no mask."""
        config = self.checkpoint.config
        kv_heads, d_head = config.num_key_value_heads, config.head_dim
        heads = config.num_attention_heads, kv_heads, kv_heads
        prompt, position = np.divmod(np.arange(self.rows), _PROMPT_TOKENS)
        mixer = attend_over((prompt + 1) * _PROMPT_TOKENS, position, self.device)

        def batched(*qkv: Tensor) -> Tensor:
            q, k, v = (x.unflatten(0, (-1, _PROMPT_TOKENS)).transpose(1, 2) for x in qkv)
            return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

        def ours(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            return mixer.attend(q, k, v, AttentionCall(d_head**-0.5))

        q, k, v = (self._random(self.rows, count, d_head) for count in heads)
        yield self._race(
            "tree attention", ours, batched, q, k, v, n_bytes=2 * (q.nbytes + k.nbytes)
        )

    def option_projection(self) -> Iterator[DoctorRow]:
        x = self._random(4 * self.rows, self.d_model)
        head = self.checkpoint.head(range(4)).to(self.device)
        ours, plain = (partial(f, head=head) for f in (options.project_options, options.reference))
        name = f"{'fused' if x.is_cuda else 'blocked'} option projection"
        yield self._race(name, ours, plain, x, n_bytes=x.nbytes)

    def encoders(self) -> Iterator[DoctorRow]:
        x, n_latents = self._random(self.rows // 2, self.d_model), 16 * self.d_model
        weight = self._random(n_latents, self.d_model).mul_(self.d_model**-0.5)
        bias, flop = weight.new_zeros(n_latents, dtype=torch.float32), 2 * len(x) * weight.numel()
        top_k = encoder.Encoder(weight=weight, bias=bias, k=64)
        yield self._race(
            "top-k encoder",
            partial(encoder.top_k, encoder=top_k),
            lambda x: F.linear(x, weight).topk(64, sorted=False),
            x,
            flop=flop,
        )
        jump_relu = encoder.Encoder(weight=weight, bias=bias, threshold=bias + 3)
        yield self._race(
            "JumpReLU encoder",
            partial(encoder.encode, encoder=jump_relu),
            lambda x: F.threshold(F.linear(x, weight), 3.0, 0.0, inplace=True).to_sparse(),
            x,
            flop=flop,
        )

    def engine(self) -> Iterator[DoctorRow]:
        """A small request, with a fork and gradients, as often as it takes to record its graphs."""
        ids = torch.arange(2, 2 + _PROMPT_TOKENS)
        request = Request(
            sequences=[ids.numpy()] * 2,
            sites=[1],
            taps=[(index, position) for index in (0, 1) for position in range(len(ids))],
            scored=[(1, len(ids) - 4)],
            edits={1: [Edit(layer=1, positions=-6, donor=3)]},
            gradients=True,
        )
        *_, output = (self.model.run_one(request) for _ in range(_REPEATS_FOR_GRAPHS))
        theirs = whole_model(self.checkpoint, self.device, torch.float32).get_decoder()
        expected = theirs(ids[None].to(self.device), output_hidden_states=True).hidden_states[1][0]
        error = checks.relative_error(output.activations[1][: len(ids)], expected)
        fault = f"it differs by {error:.2g}" if error > _MODEL_TOLERANCES[self.dtype] else None
        yield DoctorRow("engine against transformers", error=error, fault=fault)

    def capture(self) -> Iterator[DoctorRow]:
        """Every token at every layer, into a real store, after a capture that warms up."""
        # The other steps run without pyarrow.
        from tailrace.jobs.capture.job import prepare
        from tailrace.jobs.capture.settings import CaptureSettings

        def run(name: str, count: int) -> None:
            texts = self.checkpoint.texts([_PROMPT_TOKENS - 1] * count, seed=count)
            path = self.folder / f"{name}-{self.device}"
            store = prepare(CaptureSettings(self.model, texts, path, tokens="all")).run()
            store.read(_DEPTH, range(_PROMPT_TOKENS))

        prompts = 4 * self.rows // _PROMPT_TOKENS
        run("warm", prompts // 4)
        seconds = rates.seconds(lambda: run("timed", prompts), self.device)
        yield DoctorRow("small capture", prompts * _PROMPT_TOKENS / seconds, "tokens/s")

    def _random(self, *shape: int) -> Tensor:
        generator = torch.Generator(self.device).manual_seed(sum(shape))
        return torch.empty(shape, device=self.device, dtype=self.dtype).normal_(generator=generator)

    def _race(
        self,
        name: str,
        ours: Callable[..., object],
        plain: Callable[..., object],
        *inputs: Tensor,
        n_bytes: float = 0,
        flop: float = 0,
    ) -> DoctorRow:
        """Our rate, by the bytes that must be moved or by the operations that must be done."""
        ours_s, plain_s = (rates.fastest(partial(f, *inputs), self.device) for f in (ours, plain))
        if flop:
            return DoctorRow(name, flop / ours_s / 1e12, "TFLOP/s", plain_s / ours_s)
        return DoctorRow(name, n_bytes / ours_s / 1e9, "GB/s", plain_s / ours_s)
