"""What capturing costs in vLLM, beside vLLM with no capture and the native engine.

make bench-vllm
.venv-vllm/bin/python -m benchmarks.vllm_capture --model Qwen/Qwen3-8B --items 4096
"""

import argparse
import functools
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

import tailrace
from benchmarks.timing import print_race, race
from tailrace.engine.vllm.replica import ISOLATION
from tailrace.jobs.data.items import read_items
from tailrace.jobs.data.settings import DataSettings
from tailrace.jobs.data.tokens import tokenize_items
from tests.capture.questions import questions
from tests.models import relative_error

ON_GPU = torch.cuda.is_available()
# Three engines share the device.
MEMORY = {"gpu_memory_utilization": 0.3} if ON_GPU else {"kv_cache_memory_bytes": 1 << 30}
PLAIN = "vLLM, no capture"
IN_MODEL = []  # the times at which a forward pass began (negated) and ended


@functools.cache
def plain_engine(folder, dtype):
    """Stock vLLM, compiled on a GPU as it is by default. No part of Tailrace is in it."""
    os.environ.update(ISOLATION, VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_LOGGING_LEVEL="ERROR")
    from vllm import LLM

    engine = LLM(folder, dtype=dtype, enforce_eager=not ON_GPU, skip_tokenizer_init=True, **MEMORY)
    if not ON_GPU:  # interpreted Triton kernels add to both sides, and so flatter the ratio
        model = engine.llm_engine.model_executor.driver_worker.model_runner.get_model()
        model.register_forward_pre_hook(lambda *_: IN_MODEL.append(-time.perf_counter()))
        model.register_forward_hook(lambda *_: IN_MODEL.append(time.perf_counter()))
    return engine


def next_tokens(folder, dtype, prompts):
    engine = plain_engine(folder, dtype)
    from vllm import SamplingParams

    prompts = [{"prompt_token_ids": ids} for ids in prompts]
    IN_MODEL.clear()
    start = time.perf_counter()
    outputs = engine.generate(prompts, SamplingParams(max_tokens=1, temperature=0), use_tqdm=False)
    if IN_MODEL and len(prompts) > 4:
        share = sum(IN_MODEL) / (time.perf_counter() - start)
        print(f"{PLAIN}: {share:.0%} of the time was spent in the model", flush=True)
    return [output.outputs[0].token_ids[0] for output in outputs]


def check_agreement(ours, native, plain, folder):
    data = questions(4, seed=99)
    stores = [tailrace.capture(m, data, folder / m.backend) for m in (ours, native)]
    tolerance = 1e-4 if ours.dtype == torch.float32 else 5e-2
    for layer in stores[0].layers:
        assert relative_error(*(store.read(layer) for store in stores)) < tolerance
    head = ours.checkpoint.head()
    logits = head.normalize(stores[0].read(ours.checkpoint.depth)) @ head.unembed.float().T
    chosen = logits[range(4), plain(stores[0].tokens["prompt"].to_pylist())]
    assert torch.allclose(chosen, logits.amax(-1), rtol=tolerance)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--items", type=int, default=4096 if ON_GPU else 128)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    device = "cuda:0" if ON_GPU else "cpu"
    with (
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as apart,
        tempfile.TemporaryDirectory() as folder,
        tailrace.load(options.model, device=device) as native,
    ):
        stock = functools.partial(next_tokens, str(native.checkpoint.download()), native.dtype)

        def plain(prompts):
            return apart.submit(stock, prompts).result()

        starting = apart.submit(stock, [[1]])
        if ON_GPU:  # vLLM measures the free memory as it starts
            starting.result()
        with tailrace.load(
            options.model, device=device, backend="vllm", vllm_options=MEMORY
        ) as ours:
            check_agreement(ours, native, plain, Path(folder))
            compare(ours, native, plain, Path(folder), options)


def compare(ours, native, plain, folder, options):
    """Every round has new questions, so that no prefix cache holds them."""
    sets = [questions(options.items, seed) for seed in range(options.rounds)]

    def capturing(model, tokens):
        rounds = enumerate(sets)

        def run():
            index, data = next(rounds)
            tailrace.capture(
                model, data, folder / f"{model.backend}-{tokens}-{index}", tokens=tokens
            )

        return run

    prompts = [tokenized(native, data) for data in sets]
    mean = sum(len(ids) for one in prompts for ids in one) // len(sets)
    unseen = iter(prompts)
    contenders = {PLAIN: lambda: plain(next(unseen))}
    for model in (ours, native):
        for tokens in ("last", "all"):
            contenders[f"{model.backend}, {tokens} tokens to disk"] = capturing(model, tokens)
    title = f"{options.model}, {ours.dtype}, every layer: {options.items} prompts, {mean} tokens"
    print_race(title, race(contenders, options.rounds), ours=PLAIN)


def tokenized(model, data):
    settings = DataSettings()
    tokens = tokenize_items(read_items(data, settings), model.checkpoint, settings)
    return tokens["prompt"].to_pylist()


if __name__ == "__main__":
    main()
