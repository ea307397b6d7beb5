"""An autoencoder is tried on the model's residuals, and stays loaded beside the model."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import tailrace
from tailrace import InputError
from tailrace.jobs.sae.attach import require_fit, saes_for
from tailrace.jobs.sae.formats import write_saelens
from tailrace.jobs.sae.quality import later_tokens
from tailrace.jobs.sae.trainer import SAETrainer, TrainerConfig
from tests import models

LAYER = 2


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its residuals have a mean of their own, which differs by token, as GPT-2's have."""
    folder = models.save_model(tmp_path_factory.mktemp("model"), "gpt2")
    tensors = load_file(folder / "model.safetensors")
    (name,) = (name for name in tensors if name.endswith("wte.weight"))
    embedding = tensors[name]
    embedding += 3 * torch.randn(len(embedding), 1, generator=torch.manual_seed(0))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return tailrace.load(folder, device="cpu")


@pytest.fixture(scope="module")
def rows(model, documents):
    request = later_tokens(model.encode(documents), [LAYER])
    return model.run_one(request).activations[LAYER]


def trained_on(x, folder, **kind):
    kind = {"k": None, "l1": None} | kind
    config = TrainerConfig(n_latents=96, lr=0.02, steps=150, dead_after=10**6, seed=0, **kind)
    trainer = SAETrainer.begin(config, x, torch.device("cpu"))
    for batch in torch.randint(len(x), (config.steps, 128), generator=torch.manual_seed(0)):
        trainer.learn(x[batch])
    write_saelens(trainer.finished(LAYER), folder, {})
    return folder


def try_on(model, source, prompts):
    require_fit(saes_for(model, source), model, [LAYER], model.encode(prompts))


@pytest.mark.parametrize("kind", [{"k": 8}, {"l1": 0.02}], ids=["topk", "relu"])
@pytest.mark.parametrize(
    ("change", "remedy", "said"),
    [
        (lambda x: x - x.mean(1, keepdim=True), {"center": True}, "center=True"),
        (lambda x: x * 40, {"input_scale": 40}, "input_scale"),
        (lambda x: x / 40, {"input_scale": 1 / 40}, "input_scale"),
    ],
    ids=["centred", "larger", "smaller"],
)
def test_one_trained_on_other_inputs_is_refused_with_the_cause(
    model, rows, documents, tmp_path, kind, change, remedy, said
):
    trained_on(change(rows), tmp_path, **kind)
    with pytest.raises(InputError, match=f"(?s)cannot reconstruct.*trained on.*{said}"):
        try_on(model, tmp_path, documents)
    try_on(model, tailrace.open_saes(tmp_path, **remedy), documents)
    try_on(model, tailrace.open_saes(tmp_path, check_fit=False), documents)
    try_on(model, tailrace.load_sae(tmp_path, check_fit=False), documents)


def test_one_of_another_model_is_refused(model, rows, documents, tmp_path):
    trained_on(torch.randn(rows.shape, generator=torch.manual_seed(0)) + 9, tmp_path, k=1)
    with pytest.raises(InputError, match="cannot reconstruct"):
        try_on(model, tmp_path, documents)


@pytest.mark.parametrize("share", [0, 0.1])
def test_one_that_gives_back_next_to_nothing_is_refused(checkpoint, share):
    both_signs = torch.cat([torch.eye(models.D_MODEL), -torch.eye(models.D_MODEL)])
    biases = {"b_enc": torch.zeros(len(both_signs)), "b_dec": torch.zeros(models.D_MODEL)}
    sae = tailrace.SAE(W_enc=both_signs.T, W_dec=share * both_signs, layer=LAYER, **biases)
    with pytest.raises(InputError, match="cannot reconstruct"):
        try_on(tailrace.load(checkpoint(), device="cpu"), sae, [f"tea {i}" for i in range(40)])


def test_a_path_is_loaded_once_until_its_files_change(model, rows, documents, tmp_path):
    folder = trained_on(rows, tmp_path / "one", k=8)
    try_on(model, folder, documents)
    first = saes_for(model, folder)[LAYER]
    assert saes_for(model, str(folder))[LAYER] is first
    shutil.copytree(trained_on(rows, tmp_path / "other", k=4), folder, dirs_exist_ok=True)
    assert (
        saes_for(model, folder)[LAYER].k == json.loads((folder / "cfg.json").read_text())["k"] == 4
    )
