"""Heads, MLPs, edges and logit attribution on trained models, against TransformerLens."""

import pytest
import torch

import tailrace
from tests.causal.ioi import ioi_pairs, lens_heads, lens_sweep, lens_task, load_lens

pytest.importorskip("transformer_lens")
ROWS = ioi_pairs(1)


@pytest.fixture(scope="module", params=["gpt2", "HuggingFaceTB/SmolLM2-135M"])
def both(request):
    with tailrace.load(request.param, device="cpu") as model:
        yield model, load_lens(request.param)


def by(table, *names):
    return {tuple(row[name] for name in names): row["effect"] for row in table.to_pylist()}


@torch.no_grad()
def test_heads_and_mlps(both):
    model, lens = both
    block, effect = model.checkpoint.depth - 3, lens_heads(lens, ROWS)
    options = {"pairs": ROWS, "blocks": block}
    together = by(tailrace.patch(model, site="head", **options).details, "head")
    last = by(tailrace.patch(model, site="head", positions="last", **options).details, "head")
    assert together[6,] == pytest.approx(float(effect(block, 6)), abs=1e-4)
    assert last[1,] == pytest.approx(float(effect(block, 1, -1)), abs=1e-4)

    clean, _, difference = lens_task(lens, ROWS)
    hook = "blocks.2.hook_mlp_out", lambda x, hook: 0 * x
    expected = difference(lens.run_with_hooks(clean, fwd_hooks=[hook])) - difference(lens(clean))
    found = tailrace.patch(model, pairs=ROWS, site="mlp_out", blocks=2, donor="zero").details
    assert found["effect"][0].as_py() == pytest.approx(float(expected), abs=1e-4)


@torch.no_grad()
def test_logit_attribution(both):
    model, lens = both
    clean, _, difference = lens_task(lens, ROWS)
    logits, cache = lens.run_with_cache(clean)
    found, block = by(tailrace.logit_attribution(model, pairs=ROWS).details, "node"), 9
    assert sum(found.values()) == pytest.approx(float(difference(logits)), abs=1e-4)
    right, wrong = (lens.to_single_token(f" {ROWS[0][name]}") for name in ("answer", "wrong"))
    direction = lens.ln_final.weight * (lens.W_U[:, right] - lens.W_U[:, wrong])
    z, last = cache[f"blocks.{block}.attn.hook_z"][0, -1], cache["resid_post", -1][0, -1]
    heads = torch.einsum("he,hed->hd", z, lens.blocks[block].attn.W_O)
    if model.checkpoint.name == "gpt2":
        heads, last = (x - x.mean(-1, keepdim=True) for x in (heads, last))
    expected = heads @ direction / (last.square().mean() + lens.cfg.eps).sqrt()
    ours = [found[f"a{block}.h{head}",] for head in range(len(z))]
    assert ours == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize("both", ["gpt2"], indirect=True)
def test_the_residual_sweep(both):
    (model, lens), layers, positions = both, [0, 7, 10], [4, 10, 11, 14]
    expected = lens_sweep(lens, ROWS, layers, positions)
    result = tailrace.patch(model, pairs=ROWS, layers=layers, positions=positions)
    found = torch.tensor(result.details["effect"].to_pylist()).view(3, 4)
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-4)
    assert expected[0, 1] > 3 and expected[2, 3] > 3  # the repeated name early, the end late


@pytest.mark.parametrize("both", ["gpt2"], indirect=True)
def test_edge_attribution(both):
    model, lens = both
    clean, corrupted, difference = lens_task(lens, ROWS)
    found = by(
        tailrace.circuit(model, pairs=ROWS, method="eap", best=[]).summary, "source", "target"
    )
    z = "blocks.8.attn.hook_z"
    with torch.no_grad():
        own, other = (lens.run_with_cache(ids, names_filter=z)[1][z] for ids in (clean, corrupted))
        change = (other - own)[:, :, 6] @ lens.blocks[8].attn.W_O[6]
    share = torch.zeros((), requires_grad=True)
    lens.set_use_split_qkv_input(True)
    try:
        mask = (torch.arange(12) == 9)[:, None]
        hook = "blocks.9.attn.hook_q_input", lambda x, hook: x + share * mask * change[:, :, None]
        [expected] = torch.autograd.grad(
            difference(lens.run_with_hooks(clean, fwd_hooks=[hook])), share
        )
    finally:
        lens.set_use_split_qkv_input(False)
    assert (
        found["a8.h6", "a9.h9<q>"] == pytest.approx(float(expected), abs=1e-4) and expected < -0.1
    )
