"""The plain executor beside hand-tuned transformers, on random weights of about SmolLM2's size.

    python -m benchmarks.plain [bloom] [mamba2] [llama] [--prompts N] [--rounds N] [--generate]

Both give every layer at the last token of random prompts of 16 to 128 tokens, in float32. The peer
sorts by length, pads on the right with no mask, hooks the blocks, runs no head, and takes the best
of several batch sizes. With --generate, both then write 16 tokens after 16 of the prompts.
"""

import argparse
from functools import partial

import numpy as np
import torch
import transformers

import tailrace
from benchmarks.timing import print_race, race
from tailrace.engine.decode.generation import Continuation, Decoding
from tests.models import make_tokenizer, relative_error

_SIZES = {"hidden_size": 576, "num_hidden_layers": 30, "vocab_size": 49152}
SHAPES = {
    "bloom": {**_SIZES, "n_head": 9},
    "mamba2": {**_SIZES, "num_heads": 18, "n_groups": 1, "chunk_size": 64},
    "llama": {
        **_SIZES,
        "intermediate_size": 1536,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
    },
}
NEW_TOKENS = 16


@torch.inference_mode()
def hand_tuned(peer, blocks, prompts, batch_size):
    order = sorted(range(len(prompts)), key=lambda index: -len(prompts[index]))
    result, now = torch.empty(len(blocks), len(prompts), peer.config.hidden_size), {}

    def keep(layer, _, __, output):
        x = output[0] if isinstance(output, tuple) else output
        result[layer, now["items"]] = x[torch.arange(len(x)), now["last"]]

    hooks = [block.register_forward_hook(partial(keep, n)) for n, block in enumerate(blocks)]
    for start in range(0, len(order), batch_size):
        now["items"] = order[start : start + batch_size]
        some = [torch.tensor(prompts[index]) for index in now["items"]]
        now["last"] = torch.tensor([len(ids) - 1 for ids in some])
        peer.base_model(torch.nn.utils.rnn.pad_sequence(some, batch_first=True), use_cache=False)
    for hook in hooks:
        hook.remove()
    return result


def generate(peer, prompts):
    pad = partial(torch.nn.utils.rnn.pad_sequence, batch_first=True, padding_side="left")
    ids = pad([torch.tensor(one) for one in prompts])
    options = {"max_new_tokens": NEW_TOKENS, "eos_token_id": None, "pad_token_id": 0}
    return peer.generate(ids, attention_mask=(ids > 0).long(), do_sample=False, **options)


def benchmark(kind, n_prompts, rounds, *, generates):
    config = transformers.AutoConfig.for_model(kind, **SHAPES[kind])
    peer = transformers.AutoModelForCausalLM.from_config(config).eval()
    model = tailrace.load(peer, tokenizer=make_tokenizer(), executor="plain")
    blocks, rng = peer.get_submodule(model.checkpoint.paths.blocks), np.random.default_rng(0)
    prompts = [rng.integers(8, 49152, n).tolist() for n in rng.integers(16, 129, n_prompts)]
    few = prompts[:2]
    assert relative_error(model.residuals(few), hand_tuned(peer, blocks, few, 2)) < 1e-3
    peers = {
        f"transformers, batches of {size}": partial(hand_tuned, peer, blocks, prompts, size)
        for size in (4, 8)
    }
    times = race({"tailrace": partial(model.residuals, prompts), **peers}, rounds)
    print_race(f"{kind}: {n_prompts} prompts, {sum(map(len, prompts)):,} tokens", times)

    if not generates:
        return
    starts = [prompt[: len(prompt) // 4] for prompt in prompts[:16]]

    def ours(count=NEW_TOKENS):
        decoding = Decoding(max_new_tokens=count, end_tokens=())
        return list(model.complete([Continuation(prompt=ids) for ids in starts], decoding))

    ours(1)
    times = race({"tailrace": ours, "transformers": partial(generate, peer, starts)}, rounds)
    print_race(f"{kind}: {NEW_TOKENS} new tokens for each of {len(starts)} prompts", times)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("kinds", nargs="*", default=list(SHAPES), help=", ".join(SHAPES))
    parser.add_argument("--prompts", type=int, default=48)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--generate", action="store_true")
    options = parser.parse_args()
    for kind in options.kinds:
        benchmark(kind, options.prompts, options.rounds, generates=options.generate)


if __name__ == "__main__":
    main()
