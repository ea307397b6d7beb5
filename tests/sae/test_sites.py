"""Autoencoders of sites inside a block, transcoders, and clamping a latent."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

import tailrace
from tailrace import InputError, load_sae
from tests.models import relative_error
from tests.sae.test_formats import D, N, X, assert_same, edit, gemma_scope, saelens, sparsify

Z, MLP_IN, MLP_OUT = (f"blocks.2.{name}" for name in ("attn.hook_z", "mlp.hook_in", "hook_mlp_out"))


def random_sae(width, out=None, **keywords):
    torch.manual_seed(width)
    out = out or width
    shapes = {"W_enc": (width, 64), "b_enc": (64,), "W_dec": (64, out), "b_dec": (out,)}
    return tailrace.SAE(**{n: 0.3 * torch.randn(s) for n, s in shapes.items()}, **keywords)


@pytest.fixture(scope="module")
def store(model, documents, tmp_path_factory):
    path = tmp_path_factory.mktemp("sites") / "store"
    return tailrace.capture(model, documents, path, sites=[Z, MLP_IN, MLP_OUT], tokens="all")


@pytest.mark.parametrize(
    ("write", "site", "output_site"),
    [
        (lambda at: saelens(at, site=MLP_OUT), MLP_OUT, None),
        (lambda at: saelens(at, site="model.layers.2.self_attn"), "model.layers.2.self_attn", None),
        (lambda at: sparsify(at / "layers.2.mlp"), "layers.2.mlp", None),
        (lambda at: sparsify(at / "layers.2.mlp", transcode=True), MLP_IN, "layers.2.mlp"),
        (lambda at: sparsify(at / "layers.2", transcode=True), 2, 3),
        (lambda at: gemma_scope(at / "gemma-scope-2b-pt-att/layer_2/w/average_l0_9"), Z, None),
        (
            lambda at: gemma_scope(at / "gemma-scope-2b-pt-transcoders/layer_2/w/average_l0_9"),
            "blocks.2.ln2.hook_normalized",
            MLP_OUT,
        ),
    ],
)
def test_a_checkpoint_names_its_site_and_is_never_taken_for_a_layers(
    tmp_path, model, write, site, output_site
):
    write(tmp_path)
    sae = load_sae(tmp_path)
    assert (sae.site, sae.output_site, sae.layer) == (site, output_site, None)
    with pytest.raises(InputError, match="not layer 3"):
        load_sae(tmp_path, layer=3)
    with pytest.raises(InputError, match="residual stream"):
        tailrace.audit(model, tmp_path, "a question", [" yes", " no"], 0)


@pytest.mark.parametrize("kind", ["", "skip_", "jumprelu_", "jumprelu_skip_"])
def test_transcoders_of_saelens(tmp_path, kind):
    theirs = saelens(tmp_path, f"{kind}transcoder", MLP_IN, d_out=10, apply_b_dec_to_input=False)
    sae = load_sae(tmp_path)
    assert (sae.d_model, sae.d_out, sae.output_site) == (D, 10, MLP_OUT)
    assert_same(sae, theirs.encode(X), theirs(X))


def test_a_transcoder_of_sparsify(tmp_path):
    theirs = sparsify(tmp_path / "layers.2.mlp", transcode=True, skip_connection=True)
    assert relative_error(load_sae(tmp_path).reconstruct(X), theirs(X, X).sae_out) < 1e-5


@pytest.mark.parametrize("has_config", [True, False])
@pytest.mark.parametrize(
    ("kind", "reads", "site"),
    [
        ("resid_post", "output", 3),
        ("attn_out_all", "self_attn.o_proj.input", Z),
        ("mlp_out", "post_feedforward_layernorm.output", MLP_OUT),
        ("transcoder", "pre_feedforward_layernorm.output", MLP_IN),
    ],
)
def test_gemma_scope_2(tmp_path, kind, reads, site, has_config):
    folder = tmp_path / ("copied" if has_config else f"{kind}/layer_2_width_16k_l0_small")
    folder.mkdir(parents=True)
    shapes = {"w_enc": (D, N), "b_enc": (N,), "threshold": (N,), "w_dec": (N, D), "b_dec": (D,)}
    shapes |= {"affine_skip_connection": (D, D)} if kind == "transcoder" else {}
    torch.manual_seed(0)
    w = {name: torch.randn(shape) for name, shape in shapes.items()}
    save_file(w, folder / "params.safetensors")
    writes = "post_feedforward_layernorm.output" if kind == "transcoder" else reads
    config = {"hf_hook_point_in": f"model.layers.2.{reads}", "architecture": "jump_relu"}
    if has_config:
        config["hf_hook_point_out"] = f"model.layers.2.{writes}"
        (folder / "config.json").write_text(json.dumps(config))
    sae, values = load_sae(tmp_path), X @ w["w_enc"] + w["b_enc"]
    assert (sae.site, sae.output_site) == (site, MLP_OUT if kind == "transcoder" else None)
    code = values.relu() * (values > w["threshold"])
    skip = X @ w.get("affine_skip_connection", torch.zeros(D, D))
    assert_same(sae, code, code @ w["w_dec"] + w["b_dec"] + skip)
    if has_config:
        edit(folder / "config.json", type="clt")
        with pytest.raises(InputError, match="several layers"):
            load_sae(tmp_path)


def test_a_store_is_encoded_at_each_site(store, tmp_path):
    heads, d_head = store.shape(Z)
    whole, one = random_sae(heads * d_head, site=Z), random_sae(d_head, site=Z, head=1)
    transcoder = random_sae(48, site=MLP_IN, output_site=MLP_OUT, subtract_b_dec=False)
    for sae, x in (whole, store.read(Z).flatten(1)), (one, store.read(Z)[:, 1]):
        tailrace.encode_sae(store, sae, out=tmp_path)
        code = tailrace.features(store, Z, sae=sae, out=tmp_path).read().toarray()
        expected = ((x - sae.b_dec) @ sae.W_enc + sae.b_enc).relu()
        np.testing.assert_allclose(code, expected, atol=1e-4)
    (row,) = tailrace.encode_sae(store, transcoder, out=tmp_path).summary.to_pylist()
    x, y = store.read(MLP_IN), store.read(MLP_OUT)
    error = (
        (x @ transcoder.W_enc + transcoder.b_enc).relu() @ transcoder.W_dec + transcoder.b_dec - y
    )
    fvu = error.square().sum() / (y - y.mean(0)).square().sum()
    assert (row["site"], row["with_outsized"]) == (MLP_IN, pytest.approx(float(fvu), rel=1e-4))
    with pytest.raises(InputError, match="width 7"):
        tailrace.encode_sae(store, random_sae(7, site=Z), out=tmp_path)


def test_a_modules_output_is_found_under_its_hook_only_where_they_are_equal(
    store, checkpoint, documents, tmp_path
):
    sae = random_sae(48, site="layers.2.mlp")
    assert tailrace.encode_sae(store, sae, out=tmp_path).summary["site"].to_pylist() == [MLP_OUT]
    gemma = tailrace.capture(checkpoint("gemma2"), documents[:3], tmp_path / "g", sites=[MLP_OUT])
    with pytest.raises(InputError, match="Capture one of those"):
        tailrace.encode_sae(gemma, sae)


def test_one_is_trained_on_a_site_and_saelens_reads_it(store, tmp_path):
    library = pytest.importorskip("sae_lens")
    result = tailrace.train_sae(store, tmp_path, sites=Z, latents=128, k=16, epochs=6)
    (row,) = result.summary.to_pylist()
    assert row["site"] == Z and row["unexplained_variance"] < 0.6
    assert row["spliced_loss"] == pytest.approx(row["loss"], rel=0.1)
    theirs, z = library.SAE.load_from_disk(tmp_path / Z), store.read(Z, slice(50))
    assert relative_error(load_sae(tmp_path).encode(z).to_dense(), theirs.encode(z)) < 1e-5


@pytest.mark.parametrize("keywords", [{}, {"k": 30}, {"normalize": "length"}])
def test_a_clamp_is_the_reconstruction_with_one_latent_set_plus_its_error(
    model, checkpoint, keywords
):
    sae, reference = (
        random_sae(48, layer=2, **keywords),
        AutoModelForCausalLM.from_pretrained(checkpoint()),
    )

    def hook(module, inputs, output):
        x = output[0]
        code = sae.encode_dense(x)
        error = x - sae.decode(code, x)
        code[:, 5] = 8.0
        return (sae.decode(code, x) + error)[None]

    reference.model.layers[1].register_forward_hook(hook)
    with torch.no_grad():
        expected = reference(
            torch.tensor(model.encode("some text")[0])[None], output_hidden_states=True
        )
    ours = model.residuals("some text", 3, edits=[sae.clamp(5, 8.0)])
    assert relative_error(ours[0], expected.hidden_states[3][:, -1]) < 1e-4
    with pytest.raises(InputError, match="no latent 64"):
        sae.clamp(64, 1.0)
