"""Generation on the plain executor, against transformers run on each whole sequence alone."""

import numpy as np
import pytest
import torch

import tailrace
from benchmarks.coverage import eager_values
from tailrace import Edit
from tailrace.engine.decode.generation import Continuation, Decoding
from tailrace.engine.selfcheck.verdict import caching_of
from tests.engine.reference import vector
from tests.models import load_eager, relative_error
from tests.plain.making import LONGROPE, random_prompts, save_twin

ENDS = range(0, 384, 9)  # so that rows finish at many different steps


def assert_greedy(folder, model, prompts, decoding):
    depth, blocks, eager = model.checkpoint.depth, model.checkpoint.paths.blocks, load_eager(folder)
    completions = list(model.complete([Continuation(prompt=x) for x in prompts], decoding))
    for prompt, written in zip(prompts, completions, strict=True):
        for count, token in enumerate(written.ids):
            layers, logits = eager_values(eager, blocks, np.append(prompt, written.ids[:count]))
            assert token == logits[-1].argmax()
            assert abs(written.log_probs[count] - logits[-1].log_softmax(0).max()) < 1e-4
            if count:
                assert (
                    relative_error(written.activations[depth][count - 1], layers[depth][-1]) < 1e-4
                )
    return completions


@pytest.mark.parametrize(
    ("kind", "caching"), [("bloom", "padded"), ("mamba", None), ("rwkv", None)]
)
def test_greedy_tokens_come_from_the_models_own_cache(twin, kind, caching):
    model = tailrace.load(twin(kind), device="cpu", executor="plain")
    decoding = Decoding(max_new_tokens=6, sites=[3], end_tokens=ENDS, max_rows=4)
    completions = assert_greedy(twin(kind), model, random_prompts(5, 12, 5, 8, 3, 12), decoding)
    assert len({len(each.ids) for each in completions}) > 1
    assert caching in (None, caching_of(model.checkpoint))


def test_a_sequence_that_outgrows_its_rotary_factors(tmp_path):
    folder = save_twin(tmp_path, "phi3", rope_parameters=dict(LONGROPE))
    decoding = Decoding(max_new_tokens=5, sites=[3], end_tokens=())
    assert_greedy(
        folder, tailrace.load(folder, device="cpu"), random_prompts(4, 14, 20, 6), decoding
    )


def test_steered_samples_are_the_trees(checkpoint):
    conditions = [
        [],
        [Edit(layer=1, positions="generated", add=vector(0))],
        [Edit(layer=2, positions="all", donor=1), Edit(layer=2, positions=-1, scale=2)],
        [Edit(site="blocks.1.attn.hook_z", heads=[0], positions="all", scale=0)],
    ]
    continuations = [
        Continuation(prompt=prompt, edits=edits, seed=seed)
        for seed, prompt in enumerate(random_prompts(4, 11))
        for edits in conditions
    ]
    sites = [2, "blocks.2.mlp.hook_post"]
    decoding = Decoding(max_new_tokens=10, temperature=1, sites=sites, end_tokens=ENDS)
    plain, tree = (
        tailrace.load(checkpoint("mistral"), device="cpu", executor=executor).complete(
            continuations, decoding
        )
        for executor in ("plain", "tree")
    )
    for found, expected in zip(plain, tree, strict=True):
        assert found.ids.tolist() == expected.ids.tolist()
        torch.testing.assert_close(found.log_probs, expected.log_probs, rtol=1e-4, atol=1e-4)
        for site in sites:
            assert relative_error(found.activations[site], expected.activations[site]) < 1e-4
