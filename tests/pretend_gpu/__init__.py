"""A pretend CUDA device for a CPU build of torch: `make test-pretend-gpu`.

Its tensors are on `cuda:N` to torch, and keep real values on the host. It refuses mixed devices,
waits inside a graph, races between streams and memory that is freed or reused too early, and it
counts launches, waits and copies by source line. It cannot show a real kernel's rounding, cuDNN,
NCCL or time, so a run on it is never a run on a GPU.

    shim      tells torch's C++ side that the devices exist
    streams   streams, events, and the order that they put on memory
    graphs    CUDA graphs
    tensors   device tensors, and every operation on them
    kernels   launches of Triton and CuPy kernels; stand_ins has quick host versions of ours
    counts    what a stretch of code did, for budgets
    device    `install`, which puts all of this behind `torch.cuda`
    plugin    the pytest plugin
"""
