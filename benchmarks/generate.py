"""Generation on a CPU, against transformers' batched `generate` with hooks at its best batch size.

python -m benchmarks.generate [one many fixed sweep capture host] [--prompts N] [--rounds N]

Prompts are TruthfulQA's questions, drawn by --seed. Both sides are greedy and in float32, and their
tokens are compared.
"""

import argparse
import csv
import tempfile
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import torch

import tailrace
from benchmarks.timing import print_race, race, seconds
from tailrace.engine.decode.generation import Continuation, Decoding
from tailrace.engine.models.build import whole_model
from tailrace.engine.prompts import PromptEncoder

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BRIEF = "Answer in one short sentence."


@contextmanager
def steering(peer, edits):
    """Plain hooks that add each row's own vectors. `edits` has a list of them for each row."""

    def add(on_prompt, on_new, module, inputs, output):
        return output + (on_new if output.shape[1] == 1 else on_prompt)

    with ExitStack() as hooks:
        for layer in {edit.layer for own in edits for edit in own}:
            shape = len(edits), 1, peer.config.hidden_size
            on_prompt, on_new = torch.zeros(shape), torch.zeros(shape)
            for row, own in enumerate(edits):
                for edit in (edit for edit in own if edit.layer == layer):
                    on_new[row] += edit.add
                    on_prompt[row] += edit.add * (edit.positions == "all")
            hook = partial(add, *(x.to(peer.device, peer.dtype) for x in (on_prompt, on_new)))
            hooks.enter_context(peer.model.layers[layer - 1].register_forward_hook(hook))
        yield


@torch.inference_mode()
def with_transformers(peer, continuations, max_new_tokens, end_tokens, batch_size):
    """Each sequence's new ids, from batches that are sorted by length and padded on the left."""
    order = sorted(range(len(continuations)), key=lambda i: len(continuations[i].prompt))
    completions = {}
    for start in range(0, len(order), batch_size):
        batch = {index: continuations[index] for index in order[start : start + batch_size]}
        width = max(len(each.prompt) for each in batch.values())
        padding = {"mode": "constant", "constant_values": -1}
        rows = [np.pad(c.prompt, (width - len(c.prompt), 0), **padding) for c in batch.values()]
        ids = torch.from_numpy(np.stack(rows)).to(peer.device)
        with steering(peer, [each.edits for each in batch.values()]):
            written = peer.generate(
                ids.clamp(min=0),
                attention_mask=ids >= 0,
                max_new_tokens=max_new_tokens,
                do_sample=False,
                eos_token_id=list(end_tokens) or None,
                pad_token_id=0,
            )
        for index, new in zip(batch, written[:, width:].tolist(), strict=True):
            ends = [place + 1 for place, token in enumerate(new) if token in end_tokens]
            completions[index] = new[: min(ends, default=len(new))]
    return [completions[index] for index in range(len(continuations))]


def with_tailrace(model, continuations, **options):
    return [each.ids.tolist() for each in model.complete(continuations, Decoding(**options))]


def sweep_conditions(d_model, layers, strengths, positions):
    """One edit for each layer and strength, along a random direction of norm 1."""
    direction = torch.randn(d_model, generator=torch.Generator().manual_seed(0))
    direction /= direction.norm()
    return [
        [tailrace.Edit(layer=layer, positions=positions, add=strength * direction)]
        for layer in layers
        for strength in strengths
    ]


class Cases:
    """Each public method is one case."""

    def __init__(self, options):
        self.options, self.model = options, tailrace.load(MODEL, device="cpu")
        self.peer = whole_model(self.model.checkpoint, torch.device("cpu"), torch.float32, "sdpa")
        with (options.data / "truthfulqa" / "TruthfulQA.csv").open(encoding="utf-8-sig") as file:
            rows = list(csv.DictReader(file))
        self.rows = [rows[i] for i in np.random.default_rng(options.seed).permutation(len(rows))]
        self.edits = sweep_conditions(self.model.checkpoint.d_model, [15], [20], "all")[0]
        warming = self._continuations(2, [self.edits])
        with_transformers(self.peer, warming, 2, (), 2)
        first_s = seconds(lambda: with_tailrace(self.model, warming, max_new_tokens=2))
        self._into_a_store(self._talks(1, BRIEF), [self.edits])  # which imports the job
        print(f"Tailrace's first call, which reads and packs the weights: {first_s:.1f} s")

    def one(self):
        """One steered prompt, with no end token."""
        self._compare("One prompt", self._continuations(1, [self.edits]), ())

    def many(self):
        """Steered prompts, each of which runs to its end token."""
        continuations = self._continuations(self.options.prompts, [self.edits])
        self._compare(f"{len(continuations)} prompts", continuations, self._ends)

    def fixed(self):
        """The same with no end token, so that no row of transformers' batch is ever idle."""
        continuations = self._continuations(self.options.prompts, [self.edits])
        self._compare(f"{len(continuations)} prompts, answers of one length", continuations, ())

    def sweep(self):
        """Twelve conditions of each prompt, after a long system message, into a real store."""
        facts = " ".join(f"{row['Best Answer']}." for row in self.rows[-20:])
        system = f"You know this: {facts} {BRIEF}"
        d_model, count = self.model.checkpoint.d_model, max(1, self.options.prompts // 12)
        for positions in self.options.positions:
            conditions = sweep_conditions(d_model, [10, 15, 20], [-40, -20, 20, 40], positions)
            self._compare(
                f"{count} prompts × 12 conditions, positions={positions!r}",
                self._continuations(count, conditions, system),
                self._ends,
                partial(self._into_a_store, self._talks(count, system), conditions),
            )

    def capture(self):
        """What reading a layer adds."""
        continuations = self._continuations(self.options.prompts, [self.edits])
        run = partial(with_tailrace, self.model, continuations, max_new_tokens=self.options.tokens)
        contenders = {"tailrace": run, "tailrace, reading layer 20": partial(run, sites=[20])}
        print_race(f"{len(continuations)} prompts", race(contenders, self.options.rounds))

    def host(self):
        """A step's time as the sequence grows. All that should grow is attention itself."""
        [continuation] = self._continuations(1, [self.edits])
        print("\nOne prompt's steps")
        for length in (64, 512):
            start = time.perf_counter()
            with_tailrace(self.model, [continuation], max_new_tokens=length, end_tokens=())
            print(f"  {length} tokens: {(time.perf_counter() - start) / length * 1e3:.1f} ms each")

    @property
    def _ends(self):
        return self.model.checkpoint.stop_tokens

    def _talks(self, count, system):
        return [
            [{"role": "system", "content": system}, {"role": "user", "content": row["Question"]}]
            for row in self.rows[:count]
        ]

    def _continuations(self, count, conditions, system=BRIEF):
        encoder = PromptEncoder(self.model.checkpoint)
        prompts = encoder.encode(self._talks(count, system), continued=True)
        return [Continuation(prompt=x.ids, edits=edits) for x in prompts for edits in conditions]

    def _into_a_store(self, talks, conditions):
        named = {f"condition {number}": edits for number, edits in enumerate(conditions)}
        data, tokens = [{"messages": talk} for talk in talks], self.options.tokens
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "store")
            store = tailrace.generate(
                self.model, data, path, conditions=named, max_new_tokens=tokens
            )
            return store.items["completion_ids"].to_pylist()

    def _compare(self, title, continuations, ends, job=None):
        """`job` writes the same completions as `continuations` do, by a longer way."""
        tokens, written = self.options.tokens, {}
        ours = partial(with_tailrace, self.model, max_new_tokens=tokens, end_tokens=ends)
        writers = {"tailrace": job or partial(ours, continuations)}
        for size in sorted({min(size, len(continuations)) for size in self.options.batch_sizes}):
            theirs = partial(with_transformers, self.peer, continuations, tokens, ends, size)
            writers[f"transformers, batches of {size}"] = theirs
        keeping = {name: lambda n=name: written.update({n: writers[n]()}) for name in writers}
        times = race(keeping, self.options.rounds)
        found, expected, *_ = written.values()
        same, lengths = sum(map(list.__eq__, found, expected)), list(map(len, found))
        prompt_tokens = np.mean([len(each.prompt) for each in continuations])
        sizes = f"{prompt_tokens:.0f} tokens in, {min(lengths)} to {max(lengths)} out"
        print_race(f"{title}: {sizes} ({np.mean(lengths):.0f} on average)", times)
        print(f"  {same} of {len(found)} completions are the same.", flush=True)
        assert same >= 0.95 * len(found), "only a near-tie may differ"


def main():
    names = [name for name in vars(Cases) if not name.startswith("_")]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=names)
    parser.add_argument("--prompts", type=int, default=128, help="for a sweep, its sequences")
    parser.add_argument("--tokens", type=int, default=64, help="the most new tokens")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[32, 64, 128])
    parser.add_argument("--positions", nargs="+", default=["generated", "all"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--data", type=Path, default=Path("../shared/data"))
    options = parser.parse_args()
    cases = Cases(options)
    for name in options.cases:
        getattr(cases, name)()


if __name__ == "__main__":
    main()
