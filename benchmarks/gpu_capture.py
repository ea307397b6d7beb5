"""The parts of `gpu_check` that time a capture, on random weights in Llama-3-8B's shape."""

import shutil
import time

import numpy as np
import torch

import tailrace
from benchmarks import capture_peers
from benchmarks.timing import seconds
from tailrace.engine.models.build import whole_model
from tailrace.engine.request import Request
from tailrace.kernels.checks import relative_error

MMLU_QUESTIONS = 14_042
_PROMPTS_PER_REQUEST = 512


def mmlu_lengths(count):
    """Prompts' lengths as MMLU's: a median of about 85 tokens, a long tail, and 1.5M in all."""
    return np.random.default_rng(0).lognormal(4.45, 0.65, count).astype(int).clip(20, 1000)


def random_requests(checkpoint, count, prompts):
    """Requests for the last token at every layer. Their outputs are dropped."""
    rng = np.random.default_rng(0)
    for lengths in mmlu_lengths(count * prompts).reshape(count, prompts):
        yield Request(
            sequences=[rng.integers(0, checkpoint.vocab_size, length) for length in lengths],
            sites=range(1, checkpoint.depth + 1),
            taps=[(index, -1) for index in range(prompts)],
            sink=lambda output: None,
        )


def needed_flop(checkpoint, sequences, layer=None, *, every_token=False):
    """The least arithmetic that gives `layer`, by default the last. A shared prefix counts once.

    In the last block, a token that is not read is needed only for its keys and values.
    """
    (attention,), layer = checkpoint.mixings[1], layer or checkpoint.depth
    width = attention.heads * attention.d_value
    starts = np.array([ids[: min(map(len, sequences))] for ids in sequences])
    shared = int((starts == starts[0]).all(0).cumprod().sum())
    lengths = np.array([len(ids) for ids in sequences], float)
    tokens = (lengths - shared).sum() + shared
    block = checkpoint.block_sizes[0].weights
    whole = tokens * block + width * (lengths**2).sum()  # the second term is attention
    last = tokens * checkpoint.d_model * attention.size + len(lengths) * block
    return 2 * ((layer - 1) * whole + (whole if every_token else last))


def load(run, checkpoint):
    """The model with its blocks on the device. No kernel has run yet."""
    model, start = tailrace.load(checkpoint, device=run.device), time.perf_counter()
    _ = model.schedule, checkpoint.tokenizer
    torch.cuda.synchronize(run.device)
    run.figure("loading random weights", time.perf_counter() - start, "s")
    return model


def engine(run):
    """The last token at every layer, warm, to the host's memory."""
    checkpoint = run.checkpoint()
    rng, lengths = np.random.default_rng(0), mmlu_lengths(run.size(MMLU_QUESTIONS, 4))
    prompts = [rng.integers(checkpoint.vocab_size, size=length).tolist() for length in lengths]
    first = prompts[:_PROMPTS_PER_REQUEST]
    with load(run, checkpoint) as model:
        ours = model.residuals(first)
        ours_s = seconds(lambda: model.residuals(prompts))
    run.figure(f"{len(prompts):,} prompts, {lengths.sum():,} tokens", ours_s, "s", at_most=33)
    share = needed_flop(checkpoint, prompts) / ours_s / run.multiply_rate
    run.figure("share of the multiply rate", share, "%", at_least=0.8)

    peer = capture_peers.with_hooks(whole_model(checkpoint, run.device, run.dtype, "sdpa").model)

    def theirs(prompts, budget):
        wanted = [[len(ids) - 1] for ids in prompts]
        return capture_peers.run(peer, prompts, wanted, budget).cpu()

    # Two bfloat16 passes through 32 blocks differ by a few percent.
    error = relative_error(ours, theirs(first, 8192))
    run.figure("largest relative difference from transformers", error)
    budgets = run.size((4096, 8192, 16_384, 32_768), (256,))
    sample = prompts[: 4 * _PROMPTS_PER_REQUEST]
    best = min(budgets, key=lambda budget: seconds(lambda: theirs(sample, budget)))
    theirs_s = seconds(lambda: theirs(prompts, best))
    run.figure(f"hand-tuned transformers, at its best batch of {best:,} tokens", theirs_s, "s")
    run.figure("against hand-tuned transformers", theirs_s / ours_s, "×")
    assert error < 0.15, "the residuals are not transformers'"


def questions(checkpoint, count):
    """Four-choice questions. The choices and the prompt's pattern add 17 tokens to each."""
    texts = checkpoint.texts(mmlu_lengths(count) - 17)
    words = iter(checkpoint.texts([1] * 4 * count, seed=1))
    return [
        {"question": text, "choices": [next(words) for _ in "ABCD"], "answer": "ABCD"[index % 4]}
        for index, text in enumerate(texts)
    ]


def cold(run):
    """As a user's first job, after loading: reading, tokenising, compiling, computing, writing."""
    checkpoint, path = run.checkpoint(), run.folder / "mmlu"
    data = questions(checkpoint, run.size(MMLU_QUESTIONS, 4))
    with load(run, checkpoint) as model:
        cold_s = seconds(lambda: tailrace.capture(model, data, path))
        run.figure(f"{len(data):,} questions at every layer, cold", cold_s, "s", at_most=33)
        prompts = tailrace.open(path).tokens["prompt"].to_pylist()
        flop = needed_flop(checkpoint, prompts)
        run.figure(
            "share of the multiply rate", flop / cold_s / run.multiply_rate, "%", at_least=0.8
        )
        shutil.rmtree(path)
        run.figure(
            "the same again, warm", seconds(lambda: tailrace.capture(model, data, path)), "s"
        )


def capture_tokens(run, model, layers, most_tokens):
    """The store and the seconds for every token of long texts, in at most half the free disk."""
    checkpoint, length = model.checkpoint, run.size(1024, 16)
    row_bytes = len(layers) * checkpoint.d_model * run.dtype.itemsize
    shutil.rmtree(path := run.folder / "tokens", ignore_errors=True)
    tokens = min(most_tokens, shutil.disk_usage(run.folder).free // 2 // row_bytes)
    texts = checkpoint.texts([length - 1] * (tokens // length), seed=tokens)
    elapsed = seconds(lambda: tailrace.capture(model, texts, path, layers=layers, tokens="all"))
    return tailrace.open(path), elapsed


def every_token(run):
    checkpoint = run.checkpoint()
    middle, all_layers = checkpoint.depth // 2, list(range(1, checkpoint.depth + 1))
    with load(run, checkpoint) as model:
        capture_tokens(run, model, [middle], run.size(1 << 15, 32))  # which warms up
        store, elapsed = capture_tokens(run, model, [middle], run.size(1 << 21, 64))
        rate = store.n_rows / elapsed
        run.figure(f"{store.n_rows:,} tokens at layer {middle}", rate, "tokens/s", at_least=75_000)
        flop = needed_flop(checkpoint, store.tokens["prompt"].to_pylist(), middle, every_token=True)
        run.figure("share of the multiply rate", flop / elapsed / run.multiply_rate, "%")

        row_bytes = checkpoint.depth * checkpoint.d_model * run.dtype.itemsize
        in_a_minute = int(min(60 * run.disk.write, 64e9) / row_bytes)
        store, elapsed = capture_tokens(run, model, all_layers, run.size(in_a_minute, 64))
        rate = store.n_rows / elapsed
        run.figure(f"{store.n_rows:,} tokens at every layer", rate, "tokens/s")
        run.figure("share of the disk's rate", rate * row_bytes / run.disk.write, "%", at_least=0.8)
