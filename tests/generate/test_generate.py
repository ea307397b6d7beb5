"""`generate` against transformers with plain hooks, and its store against a capture."""

import json

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

import tailrace
from tailrace import Edit, InputError, StoreError
from tailrace.cli.main import main
from tailrace.jobs.generate import job
from tests.gpus import GPUS
from tests.models import load_eager, save_model

PROMPTS = [f"Tell me about {topic}" for topic in ("rivers", "the old mill", "a", "rain", "it all")]
VECTOR = 3 * torch.randn(48, generator=torch.Generator().manual_seed(0))
CONDITIONS = {"plain": [], "sad": [Edit(layer=2, positions="generated", add=VECTOR)]}
Z = "blocks.2.attn.hook_z"


@pytest.fixture(scope="module")
def model(checkpoint):
    return tailrace.load(checkpoint(), device="cpu")


@pytest.fixture(scope="module")
def reference(checkpoint):
    return AutoModelForCausalLM.from_pretrained(checkpoint()).requires_grad_(False)


@pytest.fixture(scope="module")
def store(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("generated")
    return tailrace.generate(
        model, PROMPTS, path, max_new_tokens=9, layers=[3], sites=Z, conditions=CONDITIONS
    )


@pytest.fixture(scope="module")
def probe(model, tmp_path_factory):
    items = [
        {"prompt": f"{word} {n}", "label": n % 2} for n in range(20) for word in ["ab"[n % 2] * 4]
    ]
    return tailrace.probe(
        tailrace.capture(model, items, tmp_path_factory.mktemp("p"), layers=3)
    ).probe()


def forward(reference, ids, n_prompt, vector):
    """The whole sequence in one pass, with `vector` added at layer 2 after the prompt."""
    shift = torch.zeros(len(ids), 48)
    shift[n_prompt:] = vector
    with reference.model.layers[1].register_forward_hook(lambda module, inputs, y: y + shift):
        return reference(torch.tensor([ids]), output_hidden_states=True)


def test_tokens_log_probabilities_and_vectors_are_those_of_plain_hooks(store, model, reference):
    items, rows = store.items.to_pylist(), store.rows
    assert [(x["prompt"], x["condition"]) for x in items] == [
        (p, c) for p in PROMPTS for c in CONDITIONS
    ]
    assert items[0]["completion_ids"] != items[1]["completion_ids"]
    for number, item in enumerate(items):
        prompt, new = model.encode(item["prompt"])[0].tolist(), item["completion_ids"]
        output = forward(
            reference, prompt + new, len(prompt), VECTOR * (item["condition"] == "sad")
        )
        log_probs = output.logits[0, len(prompt) - 1 : -1].log_softmax(-1)
        own = np.flatnonzero(np.asarray(rows["item"]) == number)
        assert new == log_probs.argmax(-1).tolist() == rows["token"].take(own).to_pylist()
        np.testing.assert_allclose(item["log_probs"], log_probs.max(-1).values, atol=1e-4)
        assert rows["log_prob"].take(own).to_pylist() == item["log_probs"]
        expected = output.hidden_states[3][0, len(prompt) :]
        torch.testing.assert_close(store.read(3, own), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("killed_in", ["add_segment", "write"])
def test_a_killed_run_resumes_to_the_same_store(store, model, tmp_path, monkeypatch, killed_in):
    options = {"max_new_tokens": 9, "layers": [3], "sites": Z, "conditions": CONDITIONS}
    monkeypatch.setattr(job, "SEGMENT_BYTES", 1)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(tailrace.Store, killed_in, lambda *_, **__: 1 / 0)
        tailrace.generate(model, PROMPTS, tmp_path, **options)
    with pytest.raises(StoreError):
        tailrace.probe(tmp_path, "condition")
    resumed = tailrace.generate(model, PROMPTS, tmp_path, **options)
    assert len(resumed.segments) == len(PROMPTS) and resumed.verify() == []
    assert resumed.items["completion_ids"] == store.items["completion_ids"]
    for site in 3, Z:
        torch.testing.assert_close(resumed.read(site), store.read(site), atol=1e-4, rtol=1e-4)


def test_a_layer_that_is_added_later_is_the_one_that_generating_would_have_kept(
    store, model, tmp_path
):
    options = {"max_new_tokens": 9, "conditions": CONDITIONS}
    assert tailrace.generate(model, PROMPTS, tmp_path, **options).sites == []
    later = tailrace.generate(model, PROMPTS, tmp_path, layers=3, **options)
    torch.testing.assert_close(later.read(3), store.read(3), atol=1e-4, rtol=1e-4)


def test_a_sample_depends_on_the_seed_and_its_prompt_alone(model, tmp_path):
    def sampled(name, prompts, **options):
        options |= {"temperature": 1.5, "top_p": 0.95, "samples": 2, "max_new_tokens": 6}
        return (
            tailrace.generate(model, prompts, tmp_path / name, **options)
            .items["completion_ids"]
            .to_pylist()
        )

    together = sampled("all", [*PROMPTS, PROMPTS[3]])
    assert sampled("one", PROMPTS[3:4]) == together[6:8]
    assert len({tuple(ids) for ids in together[6:8] + together[10:]}) == 4
    assert sampled("other", PROMPTS[3:4], seed=1) != together[6:8]


def test_other_settings_or_prompts_are_refused_and_prompts_can_be_appended(store, model, tmp_path):
    options = {"max_new_tokens": 9, "layers": 3, "conditions": CONDITIONS}
    tailrace.generate(model, PROMPTS[:2], tmp_path, **options)
    renamed = dict(zip(CONDITIONS, reversed(CONDITIONS.values()), strict=True))
    for change in {"max_new_tokens": 8}, {"conditions": renamed}, {"stop": "x"}:
        with pytest.raises(StoreError, match="generation"):
            tailrace.generate(model, PROMPTS[:2], tmp_path, **options | change)
    with pytest.raises(StoreError, match="other prompts"):
        tailrace.generate(model, PROMPTS[2:], tmp_path, **options)
    with pytest.raises(StoreError):
        tailrace.capture(model, PROMPTS[:2], tmp_path, append=True)
    for _ in range(2):
        whole = tailrace.generate(model, PROMPTS[2:], tmp_path, append=True, **options)
    assert whole.items["completion"] == store.items["completion"]
    with pytest.raises(InputError, match="list of Edits"):
        tailrace.generate(model, PROMPTS, tmp_path / "new", conditions={"a": CONDITIONS["sad"][0]})
    with pytest.raises(InputError, match="temperature above 0"):
        tailrace.generate(model, PROMPTS, tmp_path / "new", samples=3)


def test_a_conversation_with_tools_and_a_column_of_our_name(model, tmp_path):
    messages = [{"role": "user", "content": "Hello"}]
    items = [
        {"messages": messages, "Completion": "a reference"},
        {"messages": [*messages, {"role": "assistant", "content": "Well,"}]},
    ]
    generated = tailrace.generate(model, items, tmp_path, max_new_tokens=5).items
    assert generated["given_Completion"].to_pylist() == ["a reference", None]
    assert generated["completion"].to_pylist() == model.generate(
        [x["messages"] for x in items], max_new_tokens=5
    )


def test_vectors_are_one_pass_even_where_rotary_scaling_sets_in(tmp_path):
    rotary = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 8.0}
    folder = save_model(tmp_path / "model", max_position_embeddings=8, rope_parameters=rotary)
    model = tailrace.load(folder, device="cpu")
    store = tailrace.generate(model, ["abcd"], tmp_path / "store", max_new_tokens=9, layers=[3])
    prompt, new = model.encode("abcd")[0].tolist(), store.items["completion_ids"][0].as_py()
    assert len(prompt) < 8 < len(prompt + new)
    whole = forward(load_eager(folder), prompt + new, len(prompt), 0).hidden_states[3]
    torch.testing.assert_close(store.read(3), whole[0, len(prompt) :], atol=1e-4, rtol=1e-4)


def test_readouts_work_on_it(store, probe):
    assert tailrace.lens(store, tokens=[5, 6]).summary["n"].to_pylist() == [10]
    assert tailrace.probe(store, "condition").summary["accuracy"][0].as_py() == 1
    scores = probe.apply(store, per_token=True).details["score"]
    np.testing.assert_allclose(scores, probe(store.read(3)), atol=1e-4)


def test_a_sweep_scores_each_condition_beside_a_random_direction(model, reference, probe, tmp_path):
    options = {"steer": probe, "steer_layers": [2], "strengths": [-5, 5], "max_new_tokens": 6}
    result = tailrace.steering_sweep(model, PROMPTS, tmp_path, **options)
    summary = result.summary.to_pylist()
    kinds = [(row["direction"], row["strength"]) for row in summary]
    assert kinds == [("none", 0), ("given", -5), ("given", 5), ("random", -5), ("random", 5)]
    norms = [np.linalg.norm(edit["add"]) for edit in tailrace.open(tmp_path).edits]
    np.testing.assert_allclose(norms, 5, rtol=1e-5)
    expected = []
    for item in tailrace.open(tmp_path).items.to_pylist()[2::5]:
        prompt, new = model.encode(item["prompt"])[0].tolist(), item["completion_ids"]
        steered, plain = (
            forward(reference, prompt + new, len(prompt), s * probe.direction) for s in (5, 0)
        )
        scores = [probe(x.hidden_states[3][0, len(prompt) :]).mean() for x in (steered, plain)]
        loss = torch.nn.functional.cross_entropy(
            plain.logits[0, len(prompt) - 1 : -1], torch.tensor(new)
        )
        expected.append([*scores, loss])
    found = [summary[2][name] for name in ("score", "text_score", "loss")]
    np.testing.assert_allclose(found, np.mean(expected, 0), atol=1e-3)
    assert [len(ax.lines) for ax in result.plot().axes] == [2, 2, 2]


def test_the_command_sweeps_a_latent(checkpoint, model, tmp_path, capsys):
    (tmp_path / "prompts.txt").write_text("\n".join(PROMPTS * 4 + [f"{p} now" for p in PROMPTS]))
    corpus = tailrace.capture(
        model, tmp_path / "prompts.txt", tmp_path / "all", layers=2, tokens="all"
    )
    tailrace.train_sae(corpus, tmp_path / "saes", latents=32, k=8, splice=False)
    command = [
        "generate",
        str(checkpoint()),
        str(tmp_path / "prompts.txt"),
        str(tmp_path / "run"),
        "--sample",
        "3",
    ]
    command += ["--steer", str(tmp_path / "saes"), "--latent", "4", "--strengths", "-40,40"]
    assert not main([*command, "--max-new-tokens", "4", "--device", "cpu", "--json"])
    report = json.loads(capsys.readouterr().out)
    scores = {(row["direction"], row["strength"]): row["score"] for row in report["summary"]}
    assert scores["given", 40] > max(scores["none", 0], scores["random", 40])
    assert (tmp_path / "run/results/steering.png").stat().st_size


@pytest.mark.parametrize("device", GPUS)
def test_on_a_gpu_it_writes_what_the_cpu_does(store, checkpoint, probe, tmp_path, device):
    options = {"device": device, "dtype": "float32", "max_new_tokens": 9, "conditions": CONDITIONS}
    ours = tailrace.generate(checkpoint(), PROMPTS, tmp_path, layers=3, probes=probe, **options)
    assert ours.items["completion_ids"] == store.items["completion_ids"]
    torch.testing.assert_close(ours.read(3), store.read(3), atol=1e-4, rtol=1e-4)
