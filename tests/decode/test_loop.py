"""Generation on the tree: its numbers, its stop rules, and the work that it does not do."""

import dataclasses
import gc
import itertools
from collections import Counter

import numpy as np
import pytest
import torch

import tailrace
from tailrace.engine.decode.generation import Continuation, Decoding
from tailrace.engine.edits import Edit
from tailrace.engine.errors import ModelError
from tailrace.engine.models.twin import twin_config, twin_model
from tailrace.engine.request import Request
from tailrace.engine.tree.kv_cache import PrefixPool
from tailrace.kernels.packed_linear import PackedWeights
from tests.decode.reference import assert_completes, complete, conditions, prompts, sweep, vector
from tests.models import CONTEXT, DEPTH, FAMILIES, load_eager, make_tokenizer, relative_error

LAYERS = [0, 2, DEPTH]


@pytest.fixture(scope="module")
def model(checkpoint):
    return tailrace.load(checkpoint("qwen2"), device="cpu")


@pytest.fixture(scope="module")
def eager(checkpoint):
    return load_eager(checkpoint("qwen2"))


@pytest.fixture
def rows_run(model):
    """By layer, how many rows each pass has sent into the block that makes it."""
    counts = {layer: [] for layer in range(1, DEPTH + 1)}
    hooks = [
        block.register_forward_pre_hook(lambda _, x, own=counts[layer]: own.append(x[0].shape[1]))
        for layer, block in model.schedule.stage.weights.blocks.items()
    ]
    yield counts
    for hook in hooks:
        hook.remove()


def with_pool_of(slots, model, monkeypatch):
    budget = dataclasses.replace(model.schedule.budget, cache_rows=slots)
    monkeypatch.setattr(model.schedule, "budget", budget)


def plain(some=None):
    return [Continuation(prompt=ids, seed=seed) for seed, ids in enumerate(some or prompts())]


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_equals_plain_hooks(checkpoint, family):
    folder, asked = checkpoint(family), sweep()[8:]
    completions = complete(tailrace.load(folder, device="cpu"), asked, sites=LAYERS, max_rows=11)
    assert all(list(each.activations) == LAYERS for each in completions)
    assert_completes(load_eager(folder), asked, completions)


@pytest.mark.parametrize(
    "kind", ["qwen3_moe", "gpt_oss", "qwen3_5_text", "deepseek_v3", "llama4_text", "lfm2"]
)
def test_experts_sinks_chunks_and_states(kind, tmp_path, monkeypatch):
    twin = twin_model(twin_config(kind), seed=0)
    twin.save_pretrained(tmp_path)
    make_tokenizer().save_pretrained(tmp_path)
    model, depth = tailrace.load(tmp_path, device="cpu"), twin.config.num_hidden_layers
    asked = sweep(twin.config.hidden_size, depth)[19:3:-1]  # short prompts first: the pool grows
    with_pool_of(200, model, monkeypatch)
    # So many tokens end a row that rows finish, move and start at every step.
    ends = range(0, twin.config.vocab_size, 6)
    completions = complete(model, asked, sites=[1, depth], max_rows=6, end_tokens=ends)
    assert model.executor == "tree"
    assert_completes(twin, asked, completions)


def test_weights_that_were_saved_in_16_bits_give_float32_numbers(checkpoint):
    folder, asked = checkpoint("qwen2", dtype=torch.bfloat16), sweep()[:8]
    for options in ({"dtype": "float32"}, {"dtype": "bfloat16"}):
        model = tailrace.load(folder, device="cpu", **options)
        completions = complete(model, asked, sites=LAYERS, float32=True)
        assert_completes(load_eager(folder), asked, completions)


def test_any_site_is_read_and_edited_as_in_a_capture(model):
    sites = [
        "model.embed_tokens",
        "blocks.1.attn.hook_k",
        "blocks.1.attn.hook_z",
        "blocks.2.mlp.hook_post",
        "blocks.3.hook_resid_mid",
        "model.norm",
    ]
    edit_lists = [
        [Edit(site="blocks.1.attn.hook_z", heads=[1], positions="all", scale=0)],
        [Edit(site="blocks.*.attn.hook_k", positions="generated", scale=2)],
        [Edit(site="blocks.1.hook_mlp_out", positions=-1, replace=vector(1))],
        [Edit(site="blocks.1.hook_mlp_out", positions=0, add=vector(1))],
        [Edit(site="blocks.2.mlp.hook_post", positions="all", donor=1)],
        [Edit(layer="all", positions="all", project_out=vector(2))],
        [Edit(site=["model.embed_tokens", "model.norm"], positions="all", add=vector(3))],
        [Edit(layer=1, positions="generated", fn=lambda x: x.clamp(max=0.5))],
    ]
    prompt = prompts()[0]
    asked = [Continuation(prompt=prompt, edits=edits) for edits in edit_lists]
    for edits, found in zip(edit_lists, complete(model, asked, sites=sites), strict=True):
        request = Request(
            sequences=[[*prompt, *found.ids]],
            sites=sites,
            taps=[(0, len(prompt) + place) for place in range(len(found.ids))],
            scored=[(0, len(prompt))],
            edits={0: [edit.on_prompt(len(prompt)) for edit in edits]},
        )
        expected = model.run_one(request)
        torch.testing.assert_close(found.log_probs.sum(), expected.scores[0])
        for site in sites:
            ours, theirs = (each.activations[site] for each in (found, expected))
            assert ours.shape == theirs.shape
            assert relative_error(ours.flatten(1), theirs.flatten(1)) < 1e-5, site


def test_long_shared_prefixes_that_are_read_together(model, eager):
    rng = np.random.default_rng(1)
    system, *questions = (rng.integers(4, 300, length).tolist() for length in (70, 150, 130))
    some = [system + question + [9 + own] for question in questions for own in range(5)]
    completions = complete(model, plain(some), sites=[DEPTH], end_tokens=range(0, 300, 9))
    assert_completes(eager, plain(some), completions)


def test_a_sample_depends_on_its_seed_alone(model, eager):
    options = {"temperature": 1.3, "top_k": 200, "top_p": 0.95, "end_tokens": range(0, 300, 9)}
    together = complete(model, plain(), **options)
    assert_completes(eager, plain(), together, greedy=False)
    alone = complete(model, plain()[::-1], max_rows=1, sites=[1], **options)[::-1]
    assert [x.ids.tolist() for x in together] == [x.ids.tolist() for x in alone]
    assert together[0].ids.tolist() != together[4].ids.tolist()  # one prompt, with two seeds


def test_a_prompts_sample_does_not_depend_on_the_others(model):
    texts = model.generate(["the", "What", "What"], temperature=1.0, seed=3)
    assert model.generate("What", temperature=1.0, seed=3) == texts[1] != texts[2]


def test_each_token_goes_through_each_block_once(model, rows_run):
    prompt, steer = prompts()[0], conditions()[1]
    above = [Edit(layer=3, positions="all", add=vector(0))]
    asked = [Continuation(prompt=prompt, edits=edits) for edits in ([], steer, steer, above)]
    complete(model, asked, max_new_tokens=5, end_tokens=())
    assert rows_run[1] == rows_run[3] == [len(prompt), 4, 4, 4, 4]
    assert sum(rows_run[DEPTH]) == 2 * len(prompt) + 4 * 4
    rows_run[1].clear()
    complete(model, asked, max_new_tokens=5, end_tokens=(), sites=[1])
    assert rows_run[1] == [len(prompt), 4, 4, 4, 4, 4]  # the last token is read at its own place


def test_a_small_edit_in_half_precision_computes_nothing_twice(checkpoint):
    half, counts = tailrace.load(checkpoint(), dtype="bfloat16", device="cpu"), []
    block = half.schedule.stage.weights.blocks[1]
    block.register_forward_pre_hook(lambda _, inputs: counts.append(inputs[0].shape[1]))
    edits = [Edit(layer=1, positions="all", add=1e-3 * vector(0))]
    for upcast in (False, True):
        counts.clear()
        half.generate(prompts()[:1], max_new_tokens=6, edits=edits, upcast=upcast)
        assert counts == [len(prompts()[0]), 1, 1, 1, 1, 1]


def test_waiting_prompts_take_the_places_of_finished_rows(model, rows_run):
    stem = prompts()[3]
    asked = plain([[*stem, own] for own in range(10, 40)])
    completions = complete(model, asked, max_rows=4, temperature=2.0, end_tokens=range(0, 300, 5))
    lengths = [len(each.ids) for each in completions]
    assert len(set(lengths)) > 4 and max(rows_run[1][1:]) == 4
    assert sum(rows_run[1]) == len(stem) + sum(lengths)  # the stem, once, and each row's own


@pytest.mark.parametrize("slots", [0, 70, 150])
def test_prompts_wait_for_room_in_the_pool(model, eager, monkeypatch, slots):
    with_pool_of(slots, model, monkeypatch)
    sizes, grow = [], type(model.schedule.stage.pool).grow
    spy = lambda pool, count, *rest: sizes.append(count) or grow(pool, count, *rest)  # noqa: E731
    monkeypatch.setattr(type(model.schedule.stage.pool), "grow", spy)
    completions = complete(model, sweep(), sites=[DEPTH], end_tokens=range(0, 300, 9))
    assert_completes(eager, sweep(), completions)
    assert not slots or max(sizes) <= slots


def test_an_endless_input_is_read_as_it_is_needed(model):
    read = itertools.count()
    endless = (Continuation(prompt=[5, 6 + next(read) % 200]) for _ in itertools.count())
    completions = model.complete(endless, Decoding(max_new_tokens=3, max_rows=4))
    for index, completion in enumerate(itertools.islice(completions, 20)):
        assert completion.index == index
        model.residuals("What")  # the model is free between two completions
    assert next(read) <= 20 + 2 * 4


def test_the_pool_goes_with_its_generation_and_the_packed_weights_with_the_model(checkpoint):
    def count(kind):
        return sum(type(each) is kind for each in gc.get_objects())

    model = tailrace.load(checkpoint(), device="cpu")
    model.residuals("What")
    gc.collect()
    gc.disable()  # a GPU's memory cannot wait for the collector
    try:
        pools, packed = count(PrefixPool), count(PackedWeights)
        model.generate(prompts(), max_new_tokens=8, edits=conditions()[2])
        assert (count(PrefixPool), count(PackedWeights)) == (pools, packed + 1)
    finally:
        gc.enable()
    model.close()
    gc.collect()
    assert count(PackedWeights) == packed


def test_each_reason_to_stop(model):
    [free] = complete(model, plain()[:1], end_tokens=())
    assert (len(free.ids), free.stop_reason) == (12, "max_new_tokens")
    last = max(free.ids.tolist().index(token) for token in free.ids)
    [ended] = complete(model, plain()[:1], end_tokens=[free.ids[last]], sites=[1])
    assert (ended.ids.tolist(), ended.stop_reason) == (free.ids[: last + 1].tolist(), "end_token")
    assert ended.text == model.tokenizer.decode(free.ids[:last])
    assert len(ended.activations[1]) == len(ended.log_probs) == last + 1

    [full] = complete(model, plain([[7] * (CONTEXT - 2)]), end_tokens=(), sites=[1])
    assert (len(full.activations[1]), full.stop_reason) == (2, "context")
    with pytest.raises(ModelError, match="Prompt 1 fills all 512 tokens"):
        complete(model, plain([[7], [7] * CONTEXT]))
    assert isinstance(model.generate([[7] * CONTEXT], max_new_tokens=1)[0], str)


def test_stop_strings_across_and_inside_tokens(model):
    decode, kinds = model.tokenizer.decode, Counter()
    asked = [Continuation(prompt=model.encode("What is")[0], seed=seed) for seed in range(12)]
    options = {"temperature": 1.0, "end_tokens": (), "max_new_tokens": 20}
    for one, free in zip(asked, complete(model, asked, **options), strict=True):
        pairs = [free.text[at : at + 2] for at in range(8, len(free.text) - 1)]
        stop = next(pair for pair in pairs if "\ufffd" not in pair)
        # The prompt holds the second string, which is no reason to stop.
        [found] = complete(model, [one], stop=[stop, "What is"], **options)
        assert (found.text, found.stop_reason) == (free.text.partition(stop)[0], "stop_string")
        assert stop in decode(found.ids) and stop not in decode(found.ids[:-1])
        kinds[stop in decode(found.ids[-1:])] += 1
    assert kinds[False], "no string lay across two tokens"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"top_p": 0}, "top_p cannot be 0"),
        ({"top_p": "0.9"}, "top_p cannot be"),
        ({"top_k": 0}, "top_k cannot be 0"),
        ({"top_k": 2.5}, "a whole number"),
        ({"stop": ["\n", ""]}, "not empty"),
        ({"stop": 13}, "stop cannot be 13"),
        ({"edits": [Edit(layer=9, positions="generated", add=vector(0))]}, "no layer 9"),
        ({"edits": [Edit(layer=1, positions="generated", donor=9)]}, "donor position 9"),
        ({"edits": [Edit(layer=1, positions="generated", add=vector(0, 3))]}, "48"),
        ({"edits": [Edit(layer=1, positions="generated", fn=lambda x: x / 0)]}, "not finite"),
    ],
)
def test_mistakes_are_named(model, options, cause):
    with pytest.raises(ModelError, match=cause):
        model.generate("What", **options)
