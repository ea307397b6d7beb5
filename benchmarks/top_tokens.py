"""The lens over the whole vocabulary against the usual one: python -m benchmarks.top_tokens

The usual lens is transformers' final norm and head, a softmax and `topk`, in float32. For a prompt
it runs the model too. For a store both sides start from the same files, in batches of 256 rows.
"""

import argparse
import itertools
import subprocess
import sys
import tempfile
from functools import partial

import numpy as np
import torch
import transformers

import tailrace
from benchmarks.timing import matmul_rate, print_race, race

PROMPT = "The old mill stood by the river, and every spring the miller opened its gates. " * 2
TOP = 5
USUAL_SCRIPT = f"""
import sys, torch, transformers
name, prompt = sys.argv[1:]
ids = transformers.AutoTokenizer.from_pretrained(name)(prompt, return_tensors="pt").input_ids
model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
with torch.inference_mode():
    *early, last = model.base_model(ids, output_hidden_states=True).hidden_states[1:]
    normed = torch.cat([*map(model.base_model.norm, early), last])
    print(model.lm_head(normed).softmax(-1).topk({TOP}))
"""


def time_commands(name):
    """Whole processes, with their imports and their loading of the model."""
    ours = ["-m", "tailrace", "logit-lens", name, PROMPT, "--dtype", "float32", "--device", "cpu"]
    commands = {"tailrace": ours, "a script of the usual lens": ["-c", USUAL_SCRIPT, name, PROMPT]}
    calls = {
        title: partial(subprocess.run, [sys.executable, *words], check=True, capture_output=True)
        for title, words in commands.items()
    }
    print_race("One prompt, from the shell", race(calls, 1))


@torch.inference_mode()
def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    model = tailrace.load(args.model, dtype="float32", device="cpu")
    eager = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    ids, norm = torch.tensor(model.encode(PROMPT)[0])[None], eager.base_model.norm

    def top(normed):
        parts = normed.split(256)
        return torch.cat([eager.lm_head(x).softmax(-1).topk(TOP).values for x in parts]).ravel()

    def of_prompt():
        *early, last = eager.base_model(ids, output_hidden_states=True).hidden_states[1:]
        return top(torch.cat([*map(norm, early), last]).flatten(0, 1))  # the last is normed already

    def compare(title, ours, usual, n_rows):
        np.testing.assert_allclose(ours().details["probability"], usual(), atol=1e-3)
        times = race({"tailrace": ours, "norm, head, softmax, topk": usual}, args.rounds)
        times["the head's product, at the machine's best rate"] = (
            2 * n_rows * eager.lm_head.weight.numel() / rate
        )
        print_race(title, times)

    rate, depth = matmul_rate(), model.checkpoint.depth
    title = f"One prompt, {ids.numel()} tokens × {depth} layers"
    compare(title, lambda: model.logit_lens(PROMPT, top=TOP), of_prompt, ids.numel() * depth)

    with tempfile.TemporaryDirectory() as folder:
        options = {"tokens": "all", "layers": "even:2", "format": "letters", "sample": 16}
        store, fresh = (
            tailrace.capture(model, "facts", f"{folder}/store", **options),
            itertools.count(),
        )
        compare(
            f"A store of questions, {store.n_rows:,} rows × 2 layers",
            lambda: tailrace.lens(store, top=TOP, model=model, out=f"{folder}/{next(fresh)}"),
            lambda: torch.cat([top(norm(store.read(layer))) for layer in store.layers]),
            2 * store.n_rows,
        )
    time_commands(args.model)


if __name__ == "__main__":
    main()
