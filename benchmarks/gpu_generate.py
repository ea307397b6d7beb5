"""The part of `gpu_check` that times generation, on random weights in Llama-3-8B's shape.

Random weights name no end token, so every answer has one length. That favours transformers, whose
batch otherwise waits for its longest answer.
"""

import gc
import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.util import find_spec

import numpy as np
import torch

from benchmarks.generate import sweep_conditions, with_tailrace, with_transformers
from benchmarks.gpu_capture import load
from benchmarks.timing import seconds
from tailrace.engine.decode.generation import Continuation, Decoding
from tailrace.engine.models.build import whole_model
from tailrace.engine.parallel.memory import Sizes


def random_prompts(run, checkpoint, count, *, shared=0, seed=0):
    """Prompts of mixed lengths, after `shared` tokens that they all begin with."""
    rng = np.random.default_rng(seed)
    tokens = partial(rng.integers, 0, checkpoint.vocab_size)
    stem, lengths = tokens(shared), rng.integers(*run.size((32, 128), (2, 5)), count)
    return [np.concatenate([stem, tokens(length)]) for length in lengths]


def plain_work(run, checkpoint):
    """By title, prompts that share nothing. Each has a first run of other prompts, to warm up."""
    return {
        f"{count} prompts" if count > 1 else "one prompt": [
            random_prompts(run, checkpoint, count, seed=2 * count + turn) for turn in range(2)
        ]
        for count in run.size((1, 32, 256), (1, 2))
    }


def floor_s(run, checkpoint, prompts, new_tokens):
    """The time to read the weights, and each row's keys and values, once for every step."""
    sizes, layers = Sizes.of(checkpoint), range(1, checkpoint.depth + 1)
    keys = sum(map(len, prompts)) + len(prompts) * new_tokens / 2
    numbers = sizes.weights(layers) + keys * sizes.cached(layers)
    return new_tokens * numbers * run.dtype.itemsize / run.bandwidth


def time_plain_work(run, model, work, new_tokens):
    """Tailrace's seconds, by title."""
    times = {}
    for title, turns in work.items():
        for prompts in turns:
            continuations = [Continuation(prompt=ids) for ids in prompts]
            write = partial(with_tailrace, model, continuations, max_new_tokens=new_tokens)
            times[title] = seconds(partial(write, end_tokens=()))
        run.figure(title, len(prompts) * new_tokens / times[title], "tokens/s")
    return times


def part(run):
    """Whole calls, with their prompts: plain ones, and a sweep of twelve conditions."""
    checkpoint, new_tokens = run.checkpoint(), run.size(128, 5)
    work, depth = plain_work(run, checkpoint), checkpoint.depth
    layers = depth // 4 or 1, depth // 2, 3 * depth // 4
    conditions = sweep_conditions(checkpoint.d_model, layers, [-8, -4, 4, 8], "generated")
    prompts = random_prompts(run, checkpoint, run.size(20, 1), shared=run.size(512, 4))
    sweep = [Continuation(prompt=ids, edits=edits) for ids in prompts for edits in conditions]
    with load(run, checkpoint) as model:
        times = time_plain_work(run, model, work, new_tokens)
        for title, (_, prompts) in work.items():
            share = floor_s(run, checkpoint, prompts, new_tokens) / times[title]
            run.figure(f"{title}: the bandwidth floor over the whole call", share, "%")
        write = partial(with_tailrace, model, sweep, max_new_tokens=new_tokens, end_tokens=())
        times["sweep"] = run.fastest(write)
        reading = run.fastest(partial(write, sites=[depth // 2])) / times["sweep"]
        run.figure("a sweep that reads a layer, against one that does not", reading, at_most=1.05)
        [ours] = model.complete(sweep[:1], Decoding(max_new_tokens=new_tokens, end_tokens=()))

    cases = {title: [Continuation(prompt=ids) for ids in last] for title, (_, last) in work.items()}
    against_transformers(run, checkpoint, cases | {"sweep": sweep}, times, ours)
    if find_spec("vllm") and not run.toy:
        against_vllm(run, checkpoint, work, times, new_tokens)


def against_transformers(run, checkpoint, cases, times, ours):
    """`ours` is Tailrace's completion of the sweep's first sequence."""
    peer, new_tokens = whole_model(checkpoint, run.device, run.dtype, "sdpa"), len(ours.ids)
    check_log_probs(run, peer, cases["sweep"][0], ours)
    for title, continuations in cases.items():
        write = partial(with_transformers, peer, continuations, new_tokens, ())
        sizes = {min(size, len(continuations)) for size in run.size((64, 128, 256), (12,))}
        theirs_s = min(seconds(partial(write, size)) for size in sizes)
        target = {"one prompt": 1.8, "sweep": 4}.get(title, 2.2)
        run.figure(f"{title}, against transformers", theirs_s / times[title], "×", at_least=target)


def check_log_probs(run, peer, continuation, completion):
    """Random weights are full of near-ties, so transformers is given our tokens to score."""
    ids = torch.from_numpy(np.concatenate([continuation.prompt, completion.ids])).to(peer.device)
    (edit,), start = continuation.edits, len(continuation.prompt)
    shift = (torch.arange(len(ids))[:, None] >= start) * edit.add
    block = peer.model.layers[edit.layer - 1]
    with block.register_forward_hook(lambda _, __, y: y + shift.to(y)):
        logits = peer(ids[None], use_cache=False).logits[0, start - 1 : -1].float()
    expected = logits.log_softmax(-1).gather(1, ids[start:, None])[:, 0].cpu()
    error = float((completion.log_probs - expected).norm() / expected.norm())
    run.save(log_prob_error=error)
    assert error < 0.05, "the log-probabilities are not transformers'"


def against_vllm(run, checkpoint, work, ours, new_tokens):
    """The same unsteered work in stock vLLM, compiled and with its graphs, in another process."""
    gc.collect()
    torch.cuda.empty_cache()
    checkpoint.config.architectures = ["LlamaForCausalLM"]
    checkpoint.config.save_pretrained(run.folder)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        theirs = process.submit(time_vllm, run.folder, run.device.index, work, new_tokens).result()
    for title in work:
        run.figure(f"{title}: share of vLLM's rate", theirs[title] / ours[title], "%", at_least=0.8)


def time_vllm(folder, gpu, work, new_tokens):
    """vLLM's seconds, by title, with random weights of its own for the config in `folder`."""
    from tailrace.engine.vllm.replica import ISOLATION

    if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
        gpu = visible.split(",")[gpu]
    os.environ.update(ISOLATION, CUDA_VISIBLE_DEVICES=str(gpu), VLLM_ENABLE_V1_MULTIPROCESSING="0")
    from vllm import LLM, SamplingParams

    engine = LLM(
        str(folder),
        dtype="bfloat16",
        load_format="dummy",
        skip_tokenizer_init=True,
        gpu_memory_utilization=0.8,
    )
    sampling = SamplingParams(max_tokens=new_tokens, temperature=0, ignore_eos=True)
    times = {}
    for title, turns in work.items():
        for prompts in turns:
            inputs, start = [{"prompt_token_ids": x.tolist()} for x in prompts], time.perf_counter()
            engine.generate(inputs, sampling, use_tqdm=False)
            times[title] = time.perf_counter() - start
    return times
