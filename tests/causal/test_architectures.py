"""Patching, edges and MechELK on unusual models, executors, placements and stores."""

import numpy as np
import pytest
import torch

import tailrace
from tailrace.engine.parallel import cluster
from tailrace.jobs.patching.ioi_pairs import ioi_rows
from tests.capture.questions import questions
from tests.causal.reference import make_saes
from tests.models import load_eager

PAIRS = [
    {"clean": "ab cd ef gh ij", "corrupted": "ab cx ef gh ij", "answer": "A", "wrong": "B"},
    {"clean": "zz top", "corrupted": "zz tip", "answer": "C", "wrong": "A"},
]


def effects(result):
    """A circuit's edges come by their size, in which near ties may swap."""
    names = [name for name in ("source", "target") if name in result.summary.column_names]
    table = (
        result.summary.sort_by([(name, "ascending") for name in names]) if names else result.summary
    )
    return table["effect"].to_numpy()


def assert_same(found, expected):
    np.testing.assert_allclose(effects(found), effects(expected), atol=3e-5, rtol=1e-4)


# A norm that attention and the MLP share; scaled residuals; sinks and experts; no MLP module.
@pytest.mark.parametrize("kind", ["phi", "granite", "gpt_oss", "opt"])
def test_an_mlps_edges_sum_to_its_own_attribution(checkpoint, kind):
    model = tailrace.load(checkpoint(kind))
    result = tailrace.circuit(model, pairs=PAIRS, method="eap", best=[10**6])
    options = {"site": "mlp_out", "donor": "corrupted", "method": "gradient"}
    expected = effects(tailrace.patch(model, pairs=PAIRS, **options))
    sources, found = (result.summary[name].to_numpy() for name in ("source", "effect"))
    sums = [found[sources == f"m{block}"].sum() for block in range(len(expected))]
    np.testing.assert_allclose(sums, expected, atol=3e-5, rtol=1e-3)
    assert result.faithfulness["faithfulness"][0].as_py() == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("kind", ["qwen3_5_text", "mamba"])
def test_a_model_with_no_graph_is_still_patched_and_attributed(checkpoint, kind):
    model, row = tailrace.load(checkpoint(kind)), PAIRS[1]
    with pytest.raises(tailrace.ModelError, match=r"no graph of edges.*has no attn.hook_q"):
        tailrace.circuit(model, pairs=[row])
    clean, corrupted = (-model.score(row[x], [" C", " A"]).diff() for x in ("clean", "corrupted"))
    split = tailrace.logit_attribution(model, pairs=[row])
    assert effects(split).sum() == pytest.approx(float(clean), abs=1e-4)
    assert "Mixer" in [label.get_text() for label in split.plot().axes[0].get_xticklabels()]
    site = "head" if kind == "qwen3_5_text" else "attn_out"
    gaps = tailrace.patch(model, pairs=[row], site=site).details["gap"].to_numpy()
    np.testing.assert_allclose(gaps, float(clean - corrupted), atol=1e-4)


def test_a_model_in_memory_is_measured_as_it_is_now(pair, checkpoint):
    eager = load_eager(checkpoint())
    model = tailrace.load(eager, tokenizer=pair()[0].tokenizer)
    tailrace.circuit(model, pairs=PAIRS, method="eap")
    eager.load_state_dict(load_eager(checkpoint(seed=1)).state_dict())
    found, expected = (
        tailrace.circuit(each, pairs=PAIRS, method="eap") for each in (model, checkpoint(seed=1))
    )
    assert_same(found, expected)


def test_a_streamed_model_is_patched_and_its_edges_are_refused(pair, checkpoint):
    with tailrace.load(checkpoint(), memory="300KB") as streamed:
        for job, options in ((tailrace.patch, {"site": "head"}), (tailrace.logit_attribution, {})):
            assert_same(*(job(model, pairs=PAIRS, **options) for model in (streamed, pair()[0])))
        with pytest.raises(tailrace.ModelError, match="does not fit on one"):
            tailrace.circuit(streamed, pairs=PAIRS)


def test_ray_tasks_give_the_same_edges(pair, monkeypatch):
    model = pair()[0]
    here = tailrace.circuit(model, pairs=PAIRS)
    monkeypatch.setattr("tailrace.jobs.circuit.tasks.EdgeJob._here", None)
    try:
        found = tailrace.circuit(model, pairs=PAIRS, workers=1)
    finally:
        cluster.disconnect()
    assert_same(found, here)
    kept = [result.faithfulness["metric"].to_numpy() for result in (found, here)]
    np.testing.assert_allclose(*kept, atol=1e-4)


def test_mechelk_on_the_plain_executor_and_an_appended_store(pair, tmp_path):
    tree, plain, items = pair()[0], pair(executor="plain")[0], questions(8)
    whole = tailrace.capture(tree, items, tmp_path / "whole", format="cloze")
    tailrace.capture(plain, items[:3], tmp_path / "parts", format="cloze")
    parts = tailrace.capture(plain, items[3:], tmp_path / "parts", format="cloze", append=True)
    assert len(parts.segments) == 2
    assert_same(tailrace.patch(parts, model=plain), tailrace.patch(whole, model=tree))
    options = {"calibration": 0.4, "threshold": 0.01, "strength": 0.7}
    for mode in ("blind", "audit"):
        found, expected = (
            tailrace.elicit(store, make_saes([1, 3]), model=model, mode=mode, **options).details
            for store, model in ((parts, plain), (whole, tree))
        )
        assert found["features"] == expected["features"]
        for name in ("cks", "scores"):
            values = (torch.tensor(np.hstack(x[name].to_pylist())) for x in (found, expected))
            torch.testing.assert_close(*values, atol=1e-4, rtol=1e-3)


def test_ioi_names_heads_by_their_paths(checkpoint):
    words = " ".join(row["clean"] for row in ioi_rows("ioi", lambda _: 1))
    model = tailrace.load(checkpoint(texts=(words,)))
    result = tailrace.ioi(model, sample=2)
    direct = tailrace.path_patch(model, pairs="ioi/abc", sample=2).summary.to_pylist()
    heads = sorted((row for row in direct if row["head"] is not None), key=lambda x: x["effect"])
    expected = [row["node"] for row in (*heads[:3], heads[-1], heads[-2])]
    assert result.summary["node"].to_pylist()[:5] == expected
    assert f"{expected[0]}<q>" in result.settings["to_queries"]["receivers"]
    assert result.report()["task"][0]["n"] == 240 and len(result.plot().axes) == 4
