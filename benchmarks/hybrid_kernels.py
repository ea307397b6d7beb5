"""A Qwen3.5 layer's convolution and recurrence, beside the functions that transformers calls.

python -m benchmarks.hybrid_kernels [--rows N] [--device cuda]

The prompts have one length and share nothing, so both sides do the same work. On a GPU transformers
uses flash-linear-attention and causal-conv1d if they are installed.
"""

import argparse

import numpy as np
import torch
from transformers.models.qwen3_5 import modeling_qwen3_5 as theirs

from benchmarks.timing import print_race, race
from tailrace.engine.attention import attend_over
from tailrace.kernels.recurrence import RecurrenceRule, Update
from tests.models import relative_error

RULE = RecurrenceRule(
    16, 16, 128, 128, delta=True, normalises=True, scale=128**-0.5
)  # Qwen3.5-0.8B's
CHANNELS, WIDTH = 3 * 16 * 128, 4


def compare(title, ours, reference, dtype):
    tolerance = max(1e-4, 4 * torch.finfo(dtype).eps)
    assert relative_error(ours().flatten(1), reference().flatten(0, 1).flatten(1)) < tolerance
    print_race(title, race({"tailrace": ours, "transformers": reference}, rounds=5))


@torch.no_grad()
def benchmark(prompts, tokens, device):
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    prompt, position = np.divmod(np.arange(prompts * tokens), tokens)
    mixer = attend_over((prompt + 1) * tokens, position, device)
    title = f"{prompts} prompts of {tokens} tokens"

    def noise(*shape):
        return torch.randn(prompts, tokens, *shape, device=device, dtype=dtype)

    x, weight = noise(CHANNELS), torch.randn(CHANNELS, WIDTH, device=device, dtype=dtype)
    compare(
        f"Convolution, {title}",
        lambda: mixer.convolve(x.flatten(0, 1), weight, None),
        lambda: theirs.causal_conv1d_fn(x.mT, weight).mT,
        dtype,
    )
    query, key, value = (noise(RULE.heads, RULE.d_key) for _ in range(3))
    rate, log_decay = noise(RULE.heads).sigmoid(), -noise(RULE.heads).float().abs() / 4
    update = Update(*(each.flatten(0, 1) for each in (key, value, rate, log_decay)))
    options = {"g": log_decay, "beta": rate, "use_qk_l2norm_in_kernel": True}
    compare(
        f"Recurrence, {title}",
        lambda: mixer.recur(query.flatten(0, 1), update, RULE),
        lambda: theirs.torch_chunk_gated_delta_rule(query, key, value, **options)[0],
        dtype,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2048)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    for length in (16, 128, options.rows):
        benchmark(options.rows // length, length, torch.device(options.device))
