"""The part of `gpu_check` that fits probes on the GPU and on the CPU, and compares them."""

from functools import partial

import numpy as np

from tailrace.jobs.probe.attention import fit_attention, window_scores
from tailrace.jobs.probe.pipeline import fit_logistic
from tailrace.jobs.probe.solver import Target
from tailrace.kernels import rates

FOLDS = 5
BLOCK_ROWS = 4096


def vectors(signal, width):
    """With a falling spectrum, as a model's have. `signal` [rows] moves some of the directions."""
    rng, rank = np.random.default_rng(0), min(width, 600)
    latent = rng.standard_normal((len(signal), rank), np.float32)
    latent[:, :8] += signal[:, None]
    mixing = rng.normal(size=(rank, width)) * np.arange(1, rank + 1)[:, None] ** -0.5
    return latent @ mixing.astype(np.float32) + rng.standard_normal(
        (len(signal), width), np.float32
    )


def in_blocks(span, x):
    return [(span[i : i + BLOCK_ROWS], x[i : i + BLOCK_ROWS]) for i in range(0, len(x), BLOCK_ROWS)]


def on_both(run, name, fit):
    """Time `fit(device)`, from vectors in the host's memory. Return the GPU's, then the CPU's."""
    fitted = {}

    def keep(device):
        fitted[device] = fit(device)

    if not run.toy:
        fit(run.device)  # the first use of each CUDA library loads it
    on_gpu = rates.seconds(partial(keep, run.device), run.device)
    on_cpu = rates.seconds(partial(keep, "cpu"), run.device)
    run.figure(name, on_gpu, "s")
    run.figure(f"{name}, against the CPU", on_cpu / on_gpu, "×")
    return fitted[run.device], fitted["cpu"]


def logistic(run, n, width):
    y, folds = np.arange(n) % 2, np.arange(n) % FOLDS
    x = vectors(0.3 * y, width)
    blocks, components = in_blocks(np.arange(n), x), run.size(256, 4)
    fit = partial(fit_logistic, blocks.copy, [Target(y, 2)], folds, range(FOLDS), C=1)
    name = f"logistic, {n:,} × {width:,}, {FOLDS} folds"
    both = on_both(run, name, lambda device: fit(components=components, device=device)[0][0])
    on_gpu, on_cpu = (x[folds == 0] @ weights[:-1] + weights[-1] for weights in both)
    # In probability, where each is within 0.001 of the exact fit.
    assert np.abs(np.tanh(on_gpu / 2) - np.tanh(on_cpu / 2)).max() / 2 < 2e-3


def attention(run, n, length, width, window):
    """The loss has several minima, so two devices need agree only on what the probe predicts."""
    y, folds, span = np.arange(n) % 2, np.arange(n) % FOLDS, np.arange(n * length) // length
    x = vectors(3.0 * y[span] * (np.arange(len(span)) % length < 4), width)
    fit = partial(fit_attention, in_blocks(span, x).copy, Target(y, 2), folds, [0], window=window)
    name = f"attention, {n:,} items of {length} tokens × {width:,}"
    for weights in on_both(run, name, lambda device: fit(device=device)[0]):
        scores = window_scores(x @ weights[:-1] + weights[-1], span, window).items
        assert ((scores > 0) == y)[folds == 0].mean() > 0.9


def part(run):
    for shape in run.size([(2000, 4096), (50_000, 4096)], [(20, 24)]):
        logistic(run, *shape)
    attention(run, *run.size((500, 128, 4096, 10), (20, 8, 8, 2)))
