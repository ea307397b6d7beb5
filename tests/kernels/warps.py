"""Runs the CUDA C kernel's own source on the CPU: g++ compiles it, and a warp is 32 coroutines.

A shuffle hands over to the other lanes, as lock step would. The run fails if a lane misses a
shuffle that the others reach, or makes a misaligned load.
"""

import ctypes
import functools
import subprocess
import tempfile
from pathlib import Path

from tailrace.kernels.options_cuda import WARPS

BEFORE = r"""
#include <ucontext.h>
#define __device__
#define __global__
#define __launch_bounds__(threads)
#define asm(...) value = (float)__builtin_bit_cast(_Float16, bits)
#define fmaxf __builtin_fmaxf
#define rsqrtf(value) (1 / __builtin_sqrtf(value))
#define __uint_as_float(bits) __builtin_bit_cast(float, (unsigned)(bits))
static struct { int x; } threadIdx, blockIdx;
static ucontext_t scheduler, contexts[32];
static char stacks[32][1 << 16];
static double mail[2][32];
static int shuffles[32];
static bool ended[32];

template <typename T> T __shfl_sync(unsigned, T value, int source) {
    const int lane = threadIdx.x % 32, turn = shuffles[lane]++ % 2;
    mail[turn][lane] = value;
    swapcontext(&contexts[lane], &scheduler);
    return (T)mail[turn][source];
}
template <typename T> T __shfl_xor_sync(unsigned mask, T value, int lanes) {
    return __shfl_sync(mask, value, threadIdx.x % 32 ^ lanes);
}
"""
AFTER = r"""
static void** given;
template <typename... T> void call(void (*kernel)(T...)) {
    int next = 0;
    struct InOrder { InOrder(void (*kernel)(T...), T... arguments) { kernel(arguments...); } };
    InOrder{kernel, *(T*)given[next++]...};
}
static void lane_main() {
    call(project_options);
    ended[threadIdx.x % 32] = true;
}
extern "C" int run(int blocks, int threads, void** arguments) {
    given = arguments;
    for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++) {
        for (int warp = 0; warp < threads / 32; warp++) {
            for (int lane = 0; lane < 32; lane++) {
                getcontext(&contexts[lane]);
                contexts[lane].uc_stack = {stacks[lane], 0, sizeof stacks[lane]};
                contexts[lane].uc_link = &scheduler;
                makecontext(&contexts[lane], lane_main, 0);
                ended[lane] = shuffles[lane] = 0;
            }
            while (!ended[0]) {
                for (int lane = 0; lane < 32; lane++) {
                    threadIdx.x = 32 * warp + lane;
                    swapcontext(&scheduler, &contexts[lane]);
                    if (ended[lane] != ended[0]) return 1;
                }
            }
        }
    }
    return 0;
}
"""
FLAGS = "-std=c++17 -shared -fPIC -w -fsanitize=alignment,bounds -fsanitize-undefined-trap-on-error"


@functools.cache
def _library(source):
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "kernel.so")
        command = ["g++", *FLAGS.split(), "-x", "c++", "-", "-o", file]
        subprocess.run(command, input=BEFORE + source + AFTER, text=True, check=True)
        return ctypes.CDLL(str(file))


def run(source, blocks, arguments, device):
    """Stands in for `options_cuda.run`. Arguments go by their bytes, as they do to a GPU."""
    buffers = [ctypes.create_string_buffer(argument.tobytes()) for argument in arguments]
    pointers = (ctypes.c_void_p * len(buffers))(*map(ctypes.addressof, buffers))
    assert _library(source).run(blocks, 32 * WARPS, pointers) == 0, "a warp diverged at a shuffle"
