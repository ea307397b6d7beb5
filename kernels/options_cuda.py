"""Option projection in CUDA C: one warp reads a few residuals once, for the norm and the logits."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

WARPS = 4  # per thread block

# Compiled with D (d_model), K (options), ROWS (per warp), WIDE (16-byte loads), PER_ROW (options
# differ by row), LAYER_NORM, and one of FLOAT32, FLOAT16 and BFLOAT16. It needs no header.
SOURCE = r"""
#if FLOAT32
typedef float Element;
__device__ inline float widen(Element bits) { return bits; }
#else
typedef unsigned short Element;
__device__ inline float widen(Element bits) {
#if BFLOAT16
    return __uint_as_float((unsigned)bits << 16);
#else
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
#endif
}
#endif

constexpr int WIDTH = WIDE ? 16 / sizeof(Element) : 1;  // elements that a lane loads at once
constexpr int STEPS = D / WIDTH;
template <typename T> struct alignas(WIDE ? 16 : sizeof(T)) Run { T at[WIDTH]; };

__device__ inline float warp_sum(float value) {
#pragma unroll
    for (int lanes = 16; lanes; lanes /= 2) value += __shfl_xor_sync(0xffffffffu, value, lanes);
    return value;
}

extern "C" __global__ void __launch_bounds__(32 * WARPS) project_options(
    const Element* __restrict__ x,          // [n_rows, D], rows `stride` apart
    const float* __restrict__ weights,      // [n_weights, D]
    const float* __restrict__ offsets,      // [n_weights], or null
    const long long* __restrict__ options,  // [n_rows, K] if PER_ROW
    float* __restrict__ logits,             // [n_rows, K]
    long long n_rows, long long stride, long long n_weights, float eps
) {
    const int lane = threadIdx.x % 32;
    const long long first = ((long long)blockIdx.x * WARPS + threadIdx.x / 32) * ROWS;
    if (first >= n_rows) return;  // whole warps only, so every shuffle below has all its lanes

    // Past the end a warp reads the last row again, and stores nothing.
    const Run<Element>* rows[ROWS];
#pragma unroll
    for (int r = 0; r < ROWS; r++) {
        rows[r] = (const Run<Element>*)(x + (first + r < n_rows ? first + r : n_rows - 1) * stride);
    }
    // Lane k finishes option k. Padding reads row 0, and the caller masks it.
    long long mine = lane < K ? lane : 0;
    if (PER_ROW) mine = options[first * K + mine];
    const bool known = mine < n_weights;
    if (mine < 0 || !known) mine = 0;
    int chosen[K];
#pragma unroll
    for (int k = 0; k < K; k++) chosen[k] = PER_ROW ? __shfl_sync(0xffffffffu, (int)mine, k) : k;

    // Variance as E[x²] - E[x]² cancels when the mean is large. Taking a pivot near the mean from
    // x prevents that, and changes no logit, since rows of weights sum to 0.
    float pivots[ROWS] = {}, sums[ROWS] = {}, squares[ROWS] = {}, dots[ROWS][K] = {};
    if (LAYER_NORM) {
#pragma unroll
        for (int r = 0; r < ROWS; r++) {
            if (lane < STEPS) {
                const Run<Element> run = rows[r][lane];
#pragma unroll
                for (int i = 0; i < WIDTH; i++) pivots[r] += widen(run.at[i]);
            }
            pivots[r] = warp_sum(pivots[r]) / (D < 32 * WIDTH ? D : 32 * WIDTH);
        }
    }

#pragma unroll(K <= 4 ? 2 : 1)
    for (int step = lane; step < STEPS; step += 32) {
        float values[ROWS][WIDTH];
#pragma unroll
        for (int r = 0; r < ROWS; r++) {
            const Run<Element> run = rows[r][step];
#pragma unroll
            for (int i = 0; i < WIDTH; i++) {
                const float value = LAYER_NORM ? widen(run.at[i]) - pivots[r] : widen(run.at[i]);
                values[r][i] = value;
                squares[r] += value * value;
                if (LAYER_NORM) sums[r] += value;
            }
        }
        // Weights come from the cache, and each load of them serves ROWS rows.
#pragma unroll
        for (int k = 0; k < K; k++) {
            const Run<float> run = ((const Run<float>*)(weights + (long long)chosen[k] * D))[step];
#pragma unroll
            for (int r = 0; r < ROWS; r++) {
#pragma unroll
                for (int i = 0; i < WIDTH; i++) dots[r][k] += values[r][i] * run.at[i];
            }
        }
    }

#pragma unroll
    for (int r = 0; r < ROWS; r++) {
        const float mean = LAYER_NORM ? warp_sum(sums[r]) / D : 0.0f;
        const float scale = rsqrtf(fmaxf(warp_sum(squares[r]) / D - mean * mean, 0.0f) + eps);
        float dot = 0.0f;
#pragma unroll
        for (int k = 0; k < K; k++) {
            const float total = warp_sum(dots[r][k]);
            if (lane == k) dot = total;
        }
        if (lane < K && first + r < n_rows) {
            const float logit = dot * scale + (offsets ? offsets[mine] : 0.0f);
            logits[(first + r) * K + lane] = known ? logit : __uint_as_float(0x7fc00000u);  // NaN
        }
    }
}
"""


def launch(
    x: Tensor,
    weights: Tensor,
    offsets: Tensor | None,
    options: Tensor | None,
    logits: Tensor,
    *,
    layer_norm: bool,
    eps: float,
) -> None:
    """Fill `logits` [rows, K] from every row of `weights`, or from each row's own `options`."""
    (n_rows, d_model), n_options, size = x.shape, logits.shape[1], x.element_size()
    wide_loads = d_model * size % 16 == 0
    # An odd view is copied, so that it runs the kernel that was checked and not one of its own.
    if x.stride(1) != 1 or (wide_loads and (x.data_ptr() % 16 or x.stride(0) * size % 16)):
        x = x.clone(memory_format=torch.contiguous_format)
    options = None if options is None else options.contiguous()
    weights = weights.contiguous()
    # Each row of a warp takes one register a lane for each option.
    rows = 1 if options is not None else 4 if n_options <= 8 else 2
    constants = {
        "D": d_model,
        "K": n_options,
        "ROWS": rows,
        "WARPS": WARPS,
        "WIDE": wide_loads,
        "PER_ROW": options is not None,
        "LAYER_NORM": layer_norm,
        str(x.dtype).removeprefix("torch.").upper(): True,
    }
    source = "".join(f"#define {name} {int(value)}\n" for name, value in constants.items()) + SOURCE
    tensors = x, weights, offsets, options, logits
    arguments = (
        *(np.uint64(0 if tensor is None else tensor.data_ptr()) for tensor in tensors),
        *map(np.int64, (n_rows, x.stride(0), len(weights))),
        np.float32(eps),
    )
    run(source, -(-n_rows // (rows * WARPS)), arguments, x.device)


def run(source: str, blocks: int, arguments: Sequence[Any], device: torch.device) -> None:
    """On torch's current stream, so that it is ordered with torch's own work and allocations."""
    import cupy

    with cupy.cuda.Device(device.index):
        ours = torch.cuda.current_stream(device)
        if hasattr(cupy.cuda.Stream, "from_external"):  # from CuPy 14, which deprecates the other
            stream = cupy.cuda.Stream.from_external(ours)
        else:
            stream = cupy.cuda.ExternalStream(ours.cuda_stream, device.index)
        with stream:
            _kernel(source)((blocks,), (32 * WARPS,), tuple(arguments))


@cache
def _kernel(source: str) -> Any:
    import cupy

    return cupy.RawKernel(source, "project_options")
