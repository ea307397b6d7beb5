"""Edges, faithfulness, paths and logit attribution, against plain hooks."""

import functools
import json
from pathlib import Path

import numpy as np
import pytest
import torch

import tailrace
from tailrace.cli.main import main
from tailrace.engine.edges.graph import EdgeGraph
from tests.causal.hooked_graph import HookedGraph, HookedPair
from tests.models import eager_pass, load_eager, save_adapter

PAIRS = [
    {"clean": "ab cd ef gh", "corrupted": "ab cx ef gh", "answer": "A", "wrong": "B"},
    {"clean": "zz top 12 3", "corrupted": "zz tip 12 3", "answer": "C", "wrong": "A"},
    {"clean": "q w", "corrupted": "q e", "answer": "no", "wrong": "B"},  # an answer of three tokens
]
# Grouped keys; fused projections; post-norms; a parallel block; experts; a norm over all heads.
KINDS = ["llama", "gpt2", "gemma2", "gpt_neox", "mixtral", "olmo2"]
MODELS = [*((family, "tree") for family in KINDS), ("gemma2", "plain"), ("gpt_neox", "plain")]


def close(found, expected):
    expected = torch.as_tensor(expected).detach().float()
    torch.testing.assert_close(torch.tensor(found).float(), expected, atol=3e-5, rtol=1e-4)


def effects_of(result, item):
    rows = result.details.filter(result.details["item"].to_numpy() == item).to_pylist()
    return {(row["source"], row["target"]): row["effect"] for row in rows}


@pytest.fixture(scope="module")
def hooked(pair):
    @functools.cache
    def make(family, item):
        model, eager = pair(family)
        return HookedPair(HookedGraph(eager), model.tokenizer, PAIRS[item])

    return make


def test_gpt2_has_the_published_number_of_edges():
    assert EdgeGraph((12,) * 12, (False,) * 12).n_edges == 32_491


@pytest.mark.parametrize(("family", "executor"), MODELS)
def test_exact_edges_equal_hooks(pair, hooked, family, executor):
    item = 2 if family == "llama" else 0
    model = pair(family, executor=executor)[0]
    found = effects_of(tailrace.circuit(model, pairs=[PAIRS[item]], best=[]), 0)
    last = model.checkpoint.depth - 1
    edges = [("input", "a0.h1<k>"), ("a0.h2", "a1.h3<q>"), ("m0", "a2.h1<v>"), ("a0.h0", "m1")]
    edges += [("a1.h1", f"a{last}.h2<k>"), ("m1", f"m{last}"), (f"a{last}.h3", "logits")]
    close([found[edge] for edge in edges], hooked(family, item).exact(edges))
    assert (("a1.h0", "m1") in found) == (family != "gpt_neox")


@pytest.mark.parametrize(("family", "executor"), MODELS)
def test_estimates_and_their_faithfulness_equal_hooks(pair, hooked, family, executor):
    method, steps, item = ("eap-ig", 5, 1) if family in ("llama", "gpt2") else ("eap", 1, 0)
    model = pair(family, executor=executor)[0]
    result = tailrace.circuit(model, pairs=PAIRS[:2], method=method, best=[60, 10**6])
    found = effects_of(result, item)
    close(list(found.values()), hooked(family, item).attributed(found, steps))
    best = set(list(found)[:60])
    some, everything = result.faithfulness.to_pylist()
    close(some["metric"], np.mean([hooked(family, each).in_circuit(best) for each in (0, 1)]))
    assert everything["edges"] == len(found)
    assert everything["faithfulness"] == pytest.approx(1, abs=1e-3)


def test_patching_every_edge_gives_the_corrupted_run(pair):
    """One edge that leads nowhere is kept, so all that reaches the logits is corrupted."""
    model, row = pair("gemma2")[0], PAIRS[2]
    result = tailrace.circuit(model, pairs=[row], method="eap", best=[1])
    assert result.summary["target"][0].as_py() != "logits"
    right, wrong = model.score(row["corrupted"], [" no", " B"])
    [found] = result.faithfulness.to_pylist()
    close([found["metric"], found["faithfulness"]], [right - wrong, 0])


@pytest.mark.parametrize("metric", ["logprob", "prob", "prob_diff", "kl"])
def test_each_metric_of_the_edge_to_the_logits(pair, metric):
    model, eager = pair("gpt2")
    graph, ids = HookedGraph(eager), model.encode([PAIRS[0]["clean"], PAIRS[0]["corrupted"]])
    clean, corrupted = (graph.run(each.tolist()) for each in ids)
    change = corrupted.outputs["m0"] - clean.outputs["m0"]
    patched = graph.run(ids[0].tolist(), lambda target, _: change * (target == "logits"))
    before, after = (run.logits[-1].double().log_softmax(-1) for run in (clean, patched))
    right, wrong = model.tokenizer(" A B", add_special_tokens=False).input_ids
    gain = after.exp() - before.exp()
    expected = {
        "logprob": (after - before)[right],
        "prob": gain[right],
        "prob_diff": gain[right] - gain[wrong],
        "kl": before.exp() @ (before - after),
    }
    found = effects_of(tailrace.circuit(model, pairs=PAIRS[:1], metric=metric, best=[]), 0)
    assert found["m0", "logits"] == pytest.approx(float(expected[metric]), rel=2e-3)


def test_a_self_patch_changes_nothing(pair):
    same = [PAIRS[0] | {"corrupted": PAIRS[0]["clean"]}]
    result = tailrace.circuit(pair()[0], pairs=same)
    assert not result.summary["effect"].to_numpy().any()
    assert result.faithfulness["faithfulness"].null_count == len(result.faithfulness)


def test_an_adapter_and_half_precision(checkpoint, tmp_path):
    folder = checkpoint(dtype=torch.bfloat16)
    adapted = save_adapter(folder, tmp_path).cpu()
    model = tailrace.load(folder, adapter=tmp_path, dtype="bfloat16")
    merged = load_eager(folder)
    for name, module in adapted.named_modules():
        if hasattr(module, "lora_A"):
            merged.get_submodule(name).weight += module.get_delta_weight("default")
    found = effects_of(tailrace.circuit(model, pairs=PAIRS[:1], method="eap"), 0)
    expected = HookedPair(HookedGraph(merged), model.tokenizer, PAIRS[0]).attributed(found, 1)
    torch.testing.assert_close(torch.tensor([*found.values()]), expected, atol=2e-3, rtol=0.01)
    rough = effects_of(tailrace.circuit(model, pairs=PAIRS[:1], method="eap", upcast=False), 0)
    assert np.corrcoef([rough[edge] for edge in found], expected)[0, 1] > 0.99


def test_a_stopped_circuit_computes_only_what_it_lacks(pair, tmp_path):
    run = functools.partial(tailrace.circuit, pair()[0], pairs=PAIRS[:1], out=tmp_path)
    whole = run()
    *kept, lost = sorted(Path(whole.path).glob("*.parquet"))
    written = [part.stat().st_mtime_ns for part in kept]
    lost.unlink()
    resumed = run()
    assert (resumed.details, resumed.faithfulness) == (whole.details, whole.faithfulness)
    assert [part.stat().st_mtime_ns for part in kept] == written and lost.exists()
    assert run(metric="prob").path != whole.path


@pytest.mark.parametrize(
    ("family", "executor", "receivers"),
    [
        ("gemma2", "tree", ["logits"]),
        ("llama", "tree", ["a1.h1<k>", "a3.h0<q>", "a3.h2<v>"]),
        ("gpt_neox", "plain", ["m1", "a2.h1<v>"]),
    ],
)
def test_paths_equal_hooks(pair, hooked, family, executor, receivers):
    model = pair(family, executor=executor)[0]
    details = tailrace.path_patch(model, pairs=PAIRS, receivers=receivers).details.to_pylist()
    found = {row["node"]: row["effect"] for row in details if row["item"] == 1}
    senders = ["a0.h1", "m0", "a1.h2", "m1", *list(found)[-2:]]
    close([found[name] for name in senders], hooked(family, 1).paths(senders, receivers))


@pytest.mark.parametrize(("family", "executor"), MODELS)
def test_attributions_sum_to_the_logit_difference(pair, family, executor):
    model, eager = pair(family, executor=executor)
    result = tailrace.logit_attribution(model, pairs=PAIRS[:1])
    found = dict(zip(*(result.summary[x].to_pylist() for x in ("node", "effect")), strict=True))
    ids = model.encode(PAIRS[0]["clean"])[0].tolist()
    right, wrong = model.tokenizer(" A B", add_special_tokens=False).input_ids
    residuals, logits = eager_pass(eager, ids)
    if cap := getattr(eager.config, "final_logit_softcapping", None):
        logits = (logits / cap).atanh() * cap
    close(sum(found.values()), logits[-1, right] - logits[-1, wrong])
    if family in (
        "llama",
        "gemma2",
        "mixtral",
        "olmo2",
    ):  # their last norm is a gain for each channel
        last, outputs = residuals[-1, -1], HookedGraph(eager).run(ids).outputs
        gain = (
            eager.model.norm(last)
            / last
            * (eager.lm_head.weight[right] - eager.lm_head.weight[wrong])
        )
        close([found[name] for name in outputs], [x[0, -1] @ gain for x in outputs.values()])


@pytest.mark.parametrize(
    ("job", "options", "message"),
    [
        ("circuit", {"method": "eap", "metric": "kl"}, "no gradient"),
        ("circuit", {"steps": 3}, "eap-ig"),
        ("circuit", {"best": [-1]}, "numbers of edges"),
        ("circuit", {"pairs": [PAIRS[0] | {"corrupted": "a"}]}, "do not line up"),
        ("circuit", {"pairs": [{"clean": "a", "answer": "b"}]}, "no column 'corrupted'"),
        ("path_patch", {"receivers": ["a9.h0"]}, "no receiver"),
        ("path_patch", {"receivers": "a0.h0"}, "no head or MLP comes before"),
        ("path_patch", {"receivers": "logits,m1"}, "only alone"),
        ("logit_attribution", {"pairs": [PAIRS[2] | {"wrong": "not"}]}, "begin with one token"),
    ],
)
def test_mistakes_are_named(pair, job, options, message):
    with pytest.raises(tailrace.InputError, match=message):
        getattr(tailrace, job)(pair()[0], **{"pairs": PAIRS} | options)


@pytest.mark.parametrize("command", ["circuit", "path-patch", "attribute"])
def test_the_commands_print_and_draw(checkpoint, tmp_path, capsys, command):
    (file := tmp_path / "pairs.json").write_text(json.dumps(PAIRS[:1]))
    words = [command, str(checkpoint()), "--pairs", str(file)]
    words += ["--method", "eap", "--best", "50"] if command == "circuit" else []
    assert main([*words, "--json", "--plot", str(tmp_path / "a.svg")]) == 0
    rows = json.loads(capsys.readouterr().out)["summary"]
    assert main(words) == 0 and (tmp_path / "a.svg").stat().st_size
    best, shown = max(rows, key=lambda row: abs(row["effect"])), capsys.readouterr().out
    assert best.get("target", best.get("node")) in shown and len(shown.splitlines()) < 40
