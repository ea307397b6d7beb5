"""Generation on a GPU: its numbers, and that a step is one graph and one wait."""

import pytest
import torch

import tailrace
from tailrace.engine.decode.generation import Continuation
from tailrace.engine.edits import Edit
from tailrace.engine.models.twin import twin_config, twin_model
from tailrace.kernels import checks
from tests.decode.reference import assert_completes, complete, conditions, prompts, sweep
from tests.gpus import GPUS
from tests.models import DEPTH, load_eager, make_tokenizer
from tests.pretend_gpu.counts import counting

ENDS = range(0, 300, 11)  # so many that rows finish, move and start all the time


def step_graphs():
    return [each for each in checks.verdicts() if "decoding step" in str(each.variant)]


@pytest.mark.parametrize("device", GPUS)
def test_a_sweep_equals_plain_hooks(checkpoint, device):
    folder, before = checkpoint("gemma2"), len(step_graphs())
    model, asked = tailrace.load(folder, device=device, dtype="float32"), sweep()[8:]
    completions = complete(model, asked, sites=[0, 2, DEPTH], end_tokens=ENDS, max_rows=11)
    assert_completes(load_eager(folder), asked, completions)
    assert step_graphs()[before:] and not any(each.fault for each in step_graphs()[before:])


@pytest.mark.gpu
def test_a_recurrent_state_moves_on_once_a_step(tmp_path):
    twin, before = twin_model(twin_config("qwen3_5_text"), seed=0), len(step_graphs())
    twin.save_pretrained(tmp_path)
    make_tokenizer().save_pretrained(tmp_path)
    model = tailrace.load(tmp_path, device="cuda", dtype="float32")
    asked = [Continuation(prompt=ids) for ids in prompts()]
    completions = complete(model, asked, sites=[1], end_tokens=ENDS, max_rows=3)
    assert_completes(twin, asked, completions)
    assert step_graphs()[before:] and not any(each.fault for each in step_graphs()[before:])


@pytest.mark.gpu
def test_a_users_function_sees_every_step_and_only_its_own_rows(checkpoint):
    model, seen = tailrace.load(checkpoint(), device="cuda"), []
    edits = [Edit(layer=2, positions="generated", fn=lambda x: seen.append(len(x)) or x)]
    asked = [Continuation(prompt=[5, 6], edits=own) for own in ([], edits, [])]
    complete(model, asked, end_tokens=())
    assert seen == [1] * 11


@pytest.mark.gpu
def test_samples_are_those_of_a_cpu(checkpoint):
    options = {"max_new_tokens": 8, "temperature": 0.9, "top_p": 0.9, "seed": 5}
    models = (tailrace.load(checkpoint(), device=d, dtype="float32") for d in ("cuda", "cpu"))
    ours, expected = (model.generate(prompts(), **options) for model in models)
    assert ours == expected


@pytest.mark.gpu
@pytest.mark.pretend
def test_a_step_is_one_graph_and_one_wait(checkpoint):
    model = tailrace.load(checkpoint(dtype=torch.bfloat16), device="cuda")
    asked = [Continuation(prompt=prompts()[0], edits=edits) for edits in conditions()[:3]]
    options = {"temperature": 0.8, "top_k": 9, "top_p": 0.9, "end_tokens": (), "sites": [2]}
    totals = []
    for tokens in (6, 6, 11):  # the first also checks the kernels
        with counting() as counts:
            complete(model, asked, max_new_tokens=tokens, **options)
        totals.append({kind: len(counts.of(kind)) for kind in ("replay", "wait", "launch")})
    more = {kind: (totals[2][kind] - totals[1][kind]) / 5 for kind in totals[1]}
    # The launches are copies: the step's integers in, and its draws and its layer out.
    assert more == {"replay": 1, "wait": 1, "launch": 3}, counts
