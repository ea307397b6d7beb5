import json
import os
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import tailrace
from tailrace import InputError, StoreError, load_sae, train_sae
from tailrace.cli.main import main
from tailrace.jobs.sae import run, sources
from tailrace.jobs.sae.schedule import TrainingSchedule
from tailrace.jobs.sae.settings import CorpusSettings, TrainingSettings
from tailrace.jobs.sae.trainer import SAETrainer, TrainerConfig
from tests import models
from tests.models import relative_error

SMALL = {"latents": 96, "epochs": 2, "batch": 128}
CONFIG = TrainerConfig(n_latents=64, k=3, l1=None, lr=0.02, steps=400, dead_after=2000, seed=0)
CPU = torch.device("cpu")


def planted(rows, seed=0):
    """Sums of three of 40 directions in 32 dimensions, far from the origin."""
    directions = F.normalize(torch.randn(40, 32, generator=torch.Generator().manual_seed(7)))
    generator = torch.Generator().manual_seed(seed)
    chosen = torch.rand(rows, 40, generator=generator).topk(3).indices
    code = torch.zeros(rows, 40).scatter(1, chosen, 1 + torch.rand(rows, 3, generator=generator))
    return 50 * code @ directions + 20, directions


def unexplained(sae, x):
    return float((sae.reconstruct(x) - x).square().sum() / (x - x.mean(0)).square().sum())


def trained(config, x, prepare=lambda trainer: None):
    trainer = SAETrainer.begin(config, x, CPU)
    prepare(trainer)
    for rows in torch.randint(len(x), (config.steps, 128), generator=torch.manual_seed(0)):
        trainer.learn(x[rows])
    return trainer.finished(1)


def pieces_of(model, texts, context=64, **split):
    corpus = sources.read_corpus(CorpusSettings(corpus=texts))
    return sources.ModelRows(model, corpus, TrainingSettings(context=context, **split))


@pytest.mark.parametrize("kind", [{"k": 5}, {"k": 60}, {"k": None, "l1": 0.03}])
def test_gradients_equal_autograd_in_float64(kind):
    x = torch.randn(33, 32, generator=torch.manual_seed(0))
    trainer = SAETrainer.begin(replace(CONFIG, **kind), planted(200)[0], CPU)
    trainer.state["b_dec"].normal_()
    weights = [trainer.state[name] for name in ("W_enc", "b_enc", "W_dec", "b_dec")]
    W_enc, b_enc, W_dec, b_dec = weights = [w.double().requires_grad_() for w in weights]
    code = (x.double() @ W_enc.T + b_enc).relu()
    if kind["k"]:
        code = code * (code >= code.topk(kind["k"]).values[:, -1:])
    loss = F.mse_loss(code @ W_dec + b_dec, x.double()) + kind.get("l1", 0) * code.sum(1).mean()
    gradients, _, fired = trainer.gradients(x)
    expected = torch.autograd.grad(loss * x.numel() / 2, weights)
    for ours, theirs in zip(gradients, expected, strict=True):
        assert relative_error(ours.flatten(), theirs.flatten()) < 1e-5
    assert torch.equal(fired, code.sum(0) > 0)


@pytest.mark.parametrize("kind", [{"k": 4}, {"k": None, "l1": 0.02}])
def test_planted_directions_are_recovered_despite_outsized_rows(kind):
    x, directions = planted(8000)
    x[::50] = 20_000 * torch.eye(32)[0]
    sae, fresh = trained(replace(CONFIG, steps=600, **kind), x), planted(1000, seed=1)[0]
    assert ((directions @ sae.W_dec.T).amax(1) > 0.95).float().mean() >= 0.9
    assert unexplained(sae, fresh) < 0.1
    assert len(sae.encode(fresh).values()) < 12 * len(fresh)
    assert torch.allclose(sae.W_dec.norm(dim=1), torch.ones(64))


@pytest.mark.parametrize("kind", [{}, {"k": None, "l1": 0.02}])
def test_dead_latents_are_resampled(kind):
    def kill(trainer):
        trainer.state["b_enc"][:30] = -1000

    x = planted(4000)[0]
    resampled = trained(replace(CONFIG, **kind), x, kill)
    left = trained(replace(CONFIG, dead_after=10**9, **kind), x, kill)
    assert (left.encode(x).indices()[1] >= 30).all()
    assert (resampled.encode(x).indices()[1].unique() < 30).sum() > 15
    assert unexplained(resampled, x) < unexplained(left, x)


def test_long_documents_are_cut_and_held_out_whole_with_their_copies(model, documents):
    documents = [f"{index:03}{text}" for index, text in enumerate(documents)]
    source = pieces_of(model, [*documents, *documents, ""], context=16)
    pieces = [piece for block in source._blocks for piece in block]
    assert all(piece[0] == 0 and 2 <= len(piece) <= 16 for piece in pieces + source.held_out)
    assert sum(source.sizes) == sum(len(piece) - 1 for piece in pieces)
    texts = "".join(model.tokenizer.decode(piece[1:]) for piece in source.held_out)
    held = [text for text in documents if text[:15] in texts]
    trained_on = [model.tokenizer.decode(piece[1:]) for piece in pieces]
    assert 8 <= len(held) <= 18
    assert not {text[:15] for text in held} & set(trained_on)
    assert sum(map(len, trained_on)) == 2 * sum(len(t) for t in documents if t not in held)
    assert 500 <= sum(pieces_of(model, documents, tokens=500).sizes) < 564
    assert pieces_of(model, [" ".join(documents)]).notes


def test_a_store_trains_on_no_first_token_and_no_held_out_item(every_token):
    source = sources.StoredRows(every_token, TrainingSettings(seed=0))
    item, position = (np.asarray(every_token.rows[name]) for name in ("item", "position"))
    held = np.isin(item, item[source._aside])
    x = torch.cat([part[3] for part in source.read(range(len(source.sizes)), [3])])
    assert torch.equal(x, every_token.read(3, ~held & (position > 0)))
    assert torch.equal(source.read_held_out([3])[3], every_token.read(3, held & (position > 0)))
    assert 0.08 < held.mean() < 0.13


@pytest.mark.parametrize("kind", [{"k": 8}, {"l1": 0.01}])
def test_the_figures_equal_a_hook_on_transformers_with_saelens_as_the_autoencoder(
    model, checkpoint, documents, tmp_path, kind
):
    sae_lens = pytest.importorskip("sae_lens")
    result = train_sae(model, tmp_path, corpus=documents, layers="0,2,4", **SMALL, **kind)
    held_out, eager = pieces_of(model, documents, 512).held_out, models.load_eager(checkpoint())
    clean = [models.eager_pass(eager, ids)[0] for ids in held_out]

    def loss():
        ids = [torch.tensor(piece).long() for piece in held_out]
        logits = torch.cat([eager(piece[None]).logits[0, :-1] for piece in ids])
        return float(F.cross_entropy(logits, torch.cat([piece[1:] for piece in ids])))

    for row in result.summary.to_pylist():
        layer = row["layer"]
        with pytest.warns(UserWarning, match="model_from_pretrained_kwargs"):
            theirs = sae_lens.SAE.load_from_disk(tmp_path / f"layer_{layer}").requires_grad_(False)
        x = torch.cat([residuals[layer, 1:] for residuals in clean])
        fvu = (theirs(x) - x).square().sum() / (x - x.mean(0)).square().sum()
        assert row["unexplained_variance"] == pytest.approx(float(fvu), rel=1e-3)
        assert row["unexplained_variance"] < 0.6
        assert row["active"] == pytest.approx(float((theirs.encode(x) > 0).sum() / len(x)), 1e-3)
        assert load_sae(tmp_path, layer=layer).layer == layer
        assert row["loss"] == pytest.approx(loss(), rel=1e-5)
        module = models.blocks_of(eager)[layer - 1] if layer else eager.get_input_embeddings()
        with module.register_forward_hook(
            lambda _, __, y, sae=theirs: torch.cat([y[:, :1], sae(y[:, 1:])], 1)
        ):
            assert row["spliced_loss"] == pytest.approx(loss(), rel=1e-5)
    # Or the comparisons above would pass with nothing spliced in.
    spliced, plain = (result.summary[name].to_pylist() for name in ("spliced_loss", "loss"))
    assert spliced != pytest.approx(plain, rel=1e-4)


@pytest.mark.parametrize(("way", "stop"), [("store", 31), ("buffer on disk", 4), ("streamed", 30)])
def test_a_stopped_run_resumes_to_the_same_weights(
    model, documents, every_token, tmp_path, monkeypatch, way, stop
):
    monkeypatch.setattr(run, "SAVE_SECONDS", 0)
    monkeypatch.setattr(run, "_SAVING_SHARE", 1e9)
    monkeypatch.setattr(os, "fsync", lambda _: None)
    monkeypatch.setattr(sources, "MODEL_BLOCK_ROWS", 400)
    options = SMALL | {"layers": [1, 3], "batch": 300, "splice": False}
    options |= {"buffer": 1500} if way != "buffer on disk" else {}
    options |= {} if way == "store" else {"corpus": documents}
    source, learn, calls = every_token if way == "store" else model, SAETrainer.learn, []

    def counted(self, rows):
        calls.append(len(rows))
        if len(calls) == stop:
            raise KeyboardInterrupt
        learn(self, rows)

    monkeypatch.setattr(SAETrainer, "learn", counted)
    with pytest.raises(KeyboardInterrupt):
        train_sae(source, tmp_path / "stopped", **options)
    with monkeypatch.context() as patch:
        if way == "buffer on disk":
            patch.setattr(sources.ModelRows, "read", lambda *_: map(pytest.fail, ["read again"]))
        resumed = train_sae(source, tmp_path / "stopped", **options)
    assert len(calls) - 2 * resumed.settings["steps"] in (1, 2)
    monkeypatch.setattr(run, "SAVE_SECONDS", 100)
    whole = train_sae(source, tmp_path / "whole", **options)
    for layer in (1, 3):
        ours, theirs = (load_sae(tmp_path / name, layer=layer) for name in ("stopped", "whole"))
        assert ours.fingerprint == theirs.fingerprint
    assert whole.summary == resumed.summary
    names = sorted(path.name for path in (tmp_path / "stopped").iterdir())
    assert names == ["_training.json", "layer_1", "layer_3"]


def test_the_buffer_is_bounded_and_each_epoch_has_every_row_once():
    sizes = np.random.default_rng(0).integers(50, 100, 200).tolist()
    schedule = TrainingSchedule.of(TrainingSettings(buffer=1000, epochs=2), sizes, 48)
    assert schedule.buffer_rows < 1300
    blocks = [block for each in schedule.fills for block in each.blocks]
    assert sorted(blocks[:200]) == sorted(blocks[200:]) == list(range(200))
    assert blocks[:200] != blocks[200:]
    assert [s for each in schedule.fills for s in each.steps] == [*range(schedule.config.steps)]


def test_the_command_trains_the_papers_preset_and_refuses_other_settings(
    checkpoint, documents, tmp_path, capsys
):
    corpus = tmp_path / "corpus.txt"
    corpus.write_text("\n".join(documents))
    command = ["sae", "train", str(checkpoint()), str(corpus), str(tmp_path / "saes"), "--json"]
    command += ["--layers", "2", "--preset", "paper", "--tokens", "100", "--held-out", "20"]
    assert main([*command, "--epochs", "1"]) == 0
    assert json.loads(capsys.readouterr().out)["summary"][0]["spliced_loss"] > 0
    sae = load_sae(tmp_path / "saes")
    assert (sae.n_latents, sae.k) == (65_536, None)
    assert json.loads((tmp_path / "saes" / "_training.json").read_text())["l1"] == 5e-4
    assert main([*command, "--epochs", "2"]) == 1
    assert "epochs (1 there, 2 now)" in capsys.readouterr().err
    assert load_sae(tmp_path / "saes").fingerprint == sae.fingerprint


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k": 0}, "k is 0"),
        ({"k": 9, "latents": 8}, "only 8 latents"),
        ({"k": 4, "l1": 0.1}, "only one"),
        ({"lr": float("nan")}, "above 0"),
        ({"context": 513}, "at most 512"),
        ({"layers": "5"}, "no layer 5"),
        ({"corpus": ["a"]}, "too small"),
        ({"corpus": [{"body": "a"}]}, "--text-column"),
        ({"corpus": None}, "give a corpus"),
        ({"epochs": "2"}, "epochs is '2'; use a whole number"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(
    model, documents, tmp_path, options, message
):
    with pytest.raises(InputError, match=message):
        train_sae(model, tmp_path / "saes", **{"corpus": documents} | options)
    assert not (tmp_path / "saes").exists()


def test_every_file_of_a_corpus_is_read_whatever_it_calls_its_text(tmp_path):
    (tmp_path / "a.txt").write_text("one\n\ntwo\n")
    (tmp_path / "b.csv").write_text("Title\nn;Content\n1;007\n2;\n")
    (tmp_path / "c.jsonl").write_text('{"prompt": "four"}')
    assert sources.read_corpus(CorpusSettings(corpus=tmp_path)).to_pylist() == [
        "one",
        "two",
        "007",
        "four",
    ]
    (tmp_path / "d.csv").write_text("body\nfive\n")
    with pytest.raises(tailrace.InputError, match=r"d.csv has no column .*--text-column"):
        sources.read_corpus(CorpusSettings(corpus=tmp_path))


def test_a_folder_with_other_things_in_it_is_left_alone(every_token, tmp_path):
    (tmp_path / "layer_1").mkdir()
    with pytest.raises(StoreError, match="not empty"):
        train_sae(every_token, tmp_path)


def test_a_last_token_store_trains_and_says_what_its_loss_means(model, documents, tmp_path):
    store = tailrace.capture(model, documents, tmp_path / "store", layers=[2])
    result = train_sae(store.path, tmp_path / "saes", **SMALL)
    assert result.summary["spliced_loss"][0].as_py() > 0
    assert "--tokens all" in result.notes[-1]


@pytest.mark.parametrize(
    "ignored",
    [
        {"text_column": "body"},
        {"encoding": "cp1252"},
        {"context": 8},
        {"splice": False, "stages": 2},
    ],
)
def test_an_option_that_a_store_would_ignore_is_refused(every_token, tmp_path, ignored):
    with pytest.raises(InputError, match=f"{list(ignored)[-1]} is for"):
        train_sae(every_token, tmp_path, **ignored)


def test_a_saved_autoencoder_notices_damage_to_its_weights_or_its_config(every_token, tmp_path):
    train_sae(every_token, tmp_path, layers=1, splice=False, k=8, **SMALL)
    config, weights = (tmp_path / "layer_1" / n for n in ("cfg.json", "sae_weights.safetensors"))
    text = config.read_text()
    config.write_text(text.replace('"k": 8', '"k": 9'))
    with pytest.raises(InputError, match="saved with k = 8"):
        load_sae(tmp_path)
    config.write_text(text.replace('"cpu"', '"cuda"'))
    assert load_sae(tmp_path).k == 8
    data = bytearray(weights.read_bytes())
    data[-100] ^= 1
    weights.write_bytes(data)
    with pytest.raises(InputError, match="checksum"):
        load_sae(tmp_path)
