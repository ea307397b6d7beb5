"""Sites have TransformerLens's meanings, on trained weights."""

from functools import partial

import pytest
import torch

import tailrace
from tailrace.engine.sites import HOOKS
from tests.models import relative_error

TEXT = "When Mary and John went to the store, John gave a drink to"


@torch.no_grad()
@pytest.mark.parametrize("name", ["gpt2", "HuggingFaceTB/SmolLM2-135M"])
def test_reads_patterns_and_edits_equal_transformer_lens(name):
    bridge = pytest.importorskip("transformer_lens.model_bridge").TransformerBridge
    theirs = bridge.boot_transformers(name, device="cpu", dtype=torch.float32)
    model = tailrace.load(name, device="cpu")
    [ids], blocks = model.encode(TEXT), (0, 9, model.checkpoint.depth - 1)
    tokens = torch.tensor(ids)[None]
    sites = [f"blocks.{block}.{hook}" for block in blocks for hook in HOOKS]
    _, cache = theirs.run_with_cache(tokens)

    for site, rows in model.activations(TEXT, sites, tokens="all").items():
        assert relative_error(rows.flatten(1), cache[site][0].flatten(1)) < 1e-4, site
        assert rows.shape == cache[site][0].shape, site
    pattern = cache["blocks.9.attn.hook_pattern"][0]
    assert relative_error(model.attention(TEXT, block=9), pattern) < 1e-4

    def halve(x, hook, heads):
        # In place, or its hook_resid_mid would change what the MLP reads and not the residual.
        x[0, 3:, heads] *= 0.5
        return x

    # Late in the model. Halving SmolLM2's residual in block 9 makes the logits 30 to 100 times
    # as sensitive to rounding, in transformers too.
    block = 3 * model.checkpoint.depth // 4
    for hook in HOOKS:
        site, heads = f"blocks.{block}.{hook}", [1, 2] if hook.startswith("attn") else None
        edit = tailrace.Edit(site=site, positions=range(3, len(ids)), heads=heads, scale=0.5)
        hooks = [(site, partial(halve, heads=heads or slice(None)))]
        expected = theirs.run_with_hooks(tokens, fwd_hooks=hooks)[0, -1:]
        assert relative_error(model.logits(TEXT, edits=[edit]), expected) < 1e-4, site
