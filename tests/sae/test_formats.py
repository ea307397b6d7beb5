"""Checkpoints that SAELens and sparsify write, and the two Scopes against their formulas."""

import json
import os
import pickle

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from tailrace import InputError, load_sae
from tailrace.jobs.sae.load import open_saes
from tests.models import relative_error

D, N = 24, 96
X = 3 * torch.randn(33, D, generator=torch.Generator().manual_seed(0)) + 1


def randomised(module):
    torch.manual_seed(1)
    for parameter in module.parameters():
        parameter.data = 0.4 * torch.randn(parameter.shape)
    return module.requires_grad_(False)


def saelens(folder, kind="standard", site="blocks.2.hook_resid_post", **settings):
    library = pytest.importorskip("sae_lens")
    config = {"architecture": kind, "d_in": D, "d_sae": N, "metadata": {"hook_name": site}}
    theirs = randomised(library.SAE.from_dict(config | settings))
    theirs.save_model(folder)
    return theirs


def sparsify(folder, **settings):
    library = pytest.importorskip("sparsify")
    theirs = randomised(library.Sae(D, library.SaeConfig(k=8, expansion_factor=4, **settings)))
    theirs.save_to_disk(folder)
    return theirs


def edit(file, drop=(), **changes):
    config = json.loads(file.read_text())
    file.write_text(json.dumps({k: v for k, v in config.items() if k not in drop} | changes))


def assert_same(sae, code, output, x=X):
    ours = sae.encode(x)
    assert ours.is_sparse and ours.is_coalesced()
    assert torch.equal(ours.to_dense() > 0, code > 0)
    assert relative_error(ours.to_dense(), code) < 1e-5
    assert relative_error(sae.encode_dense(x), code) < 1e-5
    assert relative_error(sae.decode(ours, x), output) < 1e-5


@pytest.mark.parametrize("normalize", ["none", "constant_norm_rescale", "layer_norm"])
@pytest.mark.parametrize("subtract", [True, False])
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("standard", {}),
        ("jumprelu", {}),
        ("gated", {}),
        ("topk", {"k": 7}),
        ("topk", {"k": 70}),
        ("topk", {"k": 7, "rescale_acts_by_decoder_norm": True}),
    ],
)
def test_saelens(tmp_path, kind, settings, subtract, normalize):
    theirs = saelens(
        tmp_path, kind, apply_b_dec_to_input=subtract, normalize_activations=normalize, **settings
    )
    sae = load_sae(tmp_path)
    assert (sae.layer, sae.d_model, sae.n_latents) == (3, D, N)
    assert_same(sae, theirs.encode(X), theirs(X))


def test_saelens_before_version_6_names_top_k_as_an_activation(tmp_path):
    theirs = saelens(tmp_path, "topk", k=5)
    old = {"activation_fn_str": "topk", "activation_fn_kwargs": {"k": 5}}
    old |= {"architecture": "standard", "hook_point": "blocks.2.hook_resid_pre"}
    edit(tmp_path / "cfg.json", drop=["metadata", "k"], normalize_activations=False, **old)
    sae = load_sae(tmp_path / "sae_weights.safetensors")
    assert sae.layer == 2
    assert_same(sae, theirs.encode(X), theirs(X))


@pytest.mark.parametrize("kind", ["standard", "gated"])
def test_a_scale_that_the_checkpoint_leaves_out_has_to_be_given(tmp_path, kind):
    theirs = saelens(tmp_path, kind, normalize_activations="expected_average_only_in")
    with pytest.raises(InputError, match="input_scale"):
        load_sae(tmp_path)
    assert_same(load_sae(tmp_path, input_scale=0.3), theirs.encode(0.3 * X), theirs(0.3 * X) / 0.3)


def test_an_autoencoder_of_centred_residuals_gets_them_centred(tmp_path):
    theirs, mean = saelens(tmp_path), X.mean(1, keepdim=True)
    assert_same(load_sae(tmp_path, center=True), theirs.encode(X - mean), theirs(X - mean) + mean)
    metadata = {"model_from_pretrained_kwargs": {"center_writing_weights": True}}
    edit(tmp_path / "cfg.json", metadata=metadata)
    assert load_sae(tmp_path).normalize == "center"


@pytest.mark.parametrize("settings", [{}, {"activation": "groupmax"}, {"skip_connection": True}])
def test_sparsify(tmp_path, settings):
    theirs = sparsify(tmp_path / "layers.4", **settings)(X)
    code = torch.zeros(len(X), N).scatter(1, theirs.latent_indices, theirs.latent_acts)
    sae = load_sae(tmp_path / "layers.4")
    assert sae.layer == 5
    assert_same(sae, code, theirs.sae_out)


def gemma_scope(folder):
    rng = np.random.default_rng(0)
    shapes = {"w_enc": (D, N), "W_dec": (N, D), "b_enc": N, "b_dec": D, "threshold": N}
    arrays = {name: rng.normal(size=shape).astype("float32") for name, shape in shapes.items()}
    folder.mkdir(parents=True)
    np.savez(folder / "params.npz", **arrays)
    return [torch.tensor(array).double() for array in arrays.values()]


@pytest.mark.parametrize(("place", "layer", "scale"), [("layer_7", 8, 1), ("embedding", 0, D**0.5)])
def test_gemma_scope(tmp_path, place, layer, scale):
    folder = tmp_path / "gemma-scope-2b-pt-res" / place / "width_16k" / "average_l0_9"
    W_enc, W_dec, b_enc, b_dec, threshold = gemma_scope(folder)
    values = X.double() / scale @ W_enc + b_enc
    code = values.relu() * (values > threshold)
    sae = load_sae(folder / "params.npz")
    assert sae.layer == layer
    assert_same(sae, code, (code @ W_dec + b_dec) * scale)


@pytest.mark.parametrize("by_norm", [True, False])
@pytest.mark.parametrize(
    ("activation", "threshold"), [("jumprelu", 0.8), ("topk", 0.8), ("topk", 0)]
)
def test_llama_scope(tmp_path, activation, threshold, by_norm):
    torch.manual_seed(0)
    shapes = {"encoder.weight": (N, D), "encoder.bias": N, "decoder.weight": (D, N)}
    tensors = {
        name: torch.randn(s).bfloat16() for name, s in (shapes | {"decoder.bias": D}).items()
    }
    (tmp_path / "checkpoints").mkdir()
    save_file(tensors, tmp_path / "checkpoints" / "final.safetensors")
    config = dict.fromkeys(["hook_point_in", "hook_point_out"], "blocks.15.hook_resid_post")
    config |= {"d_model": D, "d_sae": N, "act_fn": activation, "top_k": 6}
    config |= {"jump_relu_threshold": threshold, "sparsity_include_decoder_norm": by_norm}
    config |= {"norm_activation": "dataset-wise"}
    config |= {"dataset_average_activation_norm": {"in": 11.0, "out": 13.0}}
    (tmp_path / "hyperparams.json").write_text(json.dumps(config))

    # As it was trained: on inputs scaled to length √d_model, with the code in those units.
    encoder, b_enc, decoder, b_dec = (tensor.double() for tensor in tensors.values())
    into, out, norms = D**0.5 / 11, D**0.5 / 13, decoder.norm(dim=0) if by_norm else 1
    values = (X.double() * into @ encoder.T + b_enc) * norms
    bar = threshold * into if threshold else values.topk(7).values[:, -1:].relu()
    code = values * (values > bar)
    sae = load_sae(tmp_path / "checkpoints" / "final.safetensors")
    assert (sae.layer, sae.W_enc.dtype) == (16, torch.bfloat16)
    assert_same(sae, code / into, (code / norms @ decoder.T + b_dec) / out)


def test_another_layer_or_width_is_refused(tmp_path):
    saelens(tmp_path)
    sae = load_sae(tmp_path)
    for source in (tmp_path, sae):
        with pytest.raises(InputError, match="reads layer 3, not layer 2"):
            open_saes({2: source})
    with pytest.raises(InputError, match=r"reads \[rows, 24\]"):
        sae.encode(torch.ones(2, D + 1))
    with pytest.raises(InputError, match="NaN"):
        sae.encode(X / 0)
    with pytest.raises(InputError, match="width 24"):
        open_saes(tmp_path).check(d_model=25)
    with pytest.raises(InputError, match="layers 0 to 2"):
        open_saes(tmp_path).check(d_model=D, depth=2)


def test_a_checkpoint_that_names_no_layer_needs_one(tmp_path):
    sparsify(tmp_path / "mine")
    assert load_sae(tmp_path).layer is None
    with pytest.raises(InputError, match="does not say which layer"):
        open_saes(tmp_path)
    assert open_saes(tmp_path, layer=2)[2].layer == 2


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda at: (at / "cfg.json").write_text("{"), "cannot load"),
        (lambda at: (at / "cfg.json").write_text("[]"), "cannot load"),
        (lambda at: (at / "cfg.json").unlink(), "holds no SAELens"),
        (lambda at: os.truncate(at / "sae_weights.safetensors", 500), "cannot load"),
        (lambda at: (at / "sae_weights.safetensors").unlink(), "cannot load"),
        (lambda at: edit(at / "cfg.json", architecture="standard"), "cannot apply: threshold"),
        (lambda at: edit(at / "cfg.json", architecture="gated"), "lacks 'b_mag'"),
        (lambda at: edit(at / "cfg.json", architecture="abstopk"), "abstopk"),
        (lambda at: edit(at / "cfg.json", normalize_activations="covariance_whitening"), "whiten"),
        (lambda at: edit(at / "cfg.json", d_in=D + 1), "config says"),
    ],
)
def test_a_damaged_or_unknown_checkpoint_gets_one_line(tmp_path, damage, message):
    saelens(tmp_path, "jumprelu")
    damage(tmp_path)
    with pytest.raises(InputError, match=message) as error:
        load_sae(tmp_path)
    assert "\n" not in str(error.value)


def test_nothing_is_unpickled(tmp_path):
    np.savez(tmp_path / "params.npz", b_dec=np.array([{}], dtype=object))
    torch.save({}, tmp_path / "sae.pt")
    for name in ("params.npz", "sae.pt"):
        with pytest.raises(InputError, match="pickle"):
            load_sae(tmp_path / name)


def test_a_folder_loads_on_demand_within_its_budget(tmp_path):
    for name in ("layers.0", "layers.0.mlp", "layers.1", "layers.10"):
        sparsify(tmp_path / name)
    saes = open_saes(tmp_path)
    assert list(saes) == [1, 2, 11, "layers.0.mlp"] and 2 in saes
    saes = saes.of_layers()
    saes.cache_bytes = saes.nbytes // 3
    first = [saes[layer] for layer in saes]
    assert 1 <= saes.nbytes / (3 * first[0].nbytes) < 1.1
    assert saes[11] is first[2] and saes[1] is first[0] and saes[2] is not first[1]
    assert len(pickle.dumps(saes)) < saes[1].nbytes / 4
    assert load_sae(tmp_path, layer=11).fingerprint == saes[11].fingerprint
    assert load_sae(tmp_path, layer=11, dtype="bfloat16").fingerprint != saes[11].fingerprint
    with pytest.raises(InputError, match=r"one of the sites \[1, 2, 11, "):
        load_sae(tmp_path)


def test_only_the_weights_that_are_used_come_from_the_hub(tmp_path, monkeypatch):
    from huggingface_hub.utils import filter_repo_objects

    remote, cache = tmp_path / "remote", tmp_path / "commit"
    for block in range(3):
        sparsify(remote / f"layers.{block}")

    def snapshot_download(repo, *, revision, allow_patterns):
        assert repo == "lab/saes" and revision in (None, "commit")
        names = [str(file.relative_to(remote)) for file in remote.glob("*/*")]
        for name in filter_repo_objects(names, allow_patterns=allow_patterns):
            (cache / name).parent.mkdir(parents=True, exist_ok=True)
            (cache / name).write_bytes((remote / name).read_bytes())
        return cache

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    assert load_sae("lab/saes/layers.1").layer == 2
    assert open_saes("lab/saes")[3].layer == 3
    fetched = sorted(file.parent.name for file in cache.glob("*/*.safetensors"))
    assert fetched == ["layers.1", "layers.2"]


@pytest.mark.parametrize("kind", ["standard", "gated", "jumprelu"])
def test_an_input_scale_is_applied_whatever_the_config_says(tmp_path, kind):
    saelens(tmp_path, kind)
    plain, scaled = load_sae(tmp_path), load_sae(tmp_path, input_scale=0.25)
    torch.testing.assert_close(scaled.reconstruct(4 * X), 4 * plain.reconstruct(X))


def test_an_option_that_would_be_ignored_is_refused(tmp_path):
    saelens(tmp_path)
    with pytest.raises(InputError, match="only a hub name has a revision"):
        load_sae(tmp_path, revision="main")
    for opened in (load_sae(tmp_path), open_saes(tmp_path)):
        with pytest.raises(InputError, match="Give center with their path"):
            open_saes(opened, center=True)
        assert open_saes(opened, dtype="bfloat16")[3].W_dec.dtype == torch.bfloat16
    edit(tmp_path / "cfg.json", normalize_activations="layer_norm")
    with pytest.raises(InputError, match="leave out input_scale"):
        load_sae(tmp_path, input_scale=2)


def test_files_that_change_once_opened_are_not_mixed_in(tmp_path):
    saelens(tmp_path)
    saes = open_saes(tmp_path)
    saelens(tmp_path)
    with pytest.raises(InputError, match="changed since they were opened"):
        saes[3]
