"""A model's files run no code, and a downloaded model needs no network."""

import json
import pickle
import shutil
import socket
import time

import pytest
from huggingface_hub import close_session

import tailrace
from tailrace import InputError, ModelError
from tailrace.cli.main import main
from tests.engine.test_checkpoints import assert_same_model, edited_copy
from tests.models import load_eager, save_adapter

ITEMS = [{"question": "What is", "choices": ["a", "b"], "answer": "A"}]


class Payload:
    def __init__(self, marker):
        self.marker = str(marker)

    def __reduce__(self):
        return open, (self.marker, "w")


@pytest.fixture
def marker(tmp_path):
    """The file that each test's code would write if it ran."""
    yield tmp_path / "ran"
    assert not (tmp_path / "ran").exists()


def test_nothing_is_unpickled(checkpoint, tmp_path, marker):
    pickle.loads(pickle.dumps(Payload(tmp_path / "control"))).close()
    assert (tmp_path / "control").exists()
    payload = pickle.dumps(Payload(marker))
    model, adapter, path = edited_copy(checkpoint(), tmp_path / "m"), tmp_path / "a", tmp_path / "s"
    save_adapter(model, adapter)
    for name in ("pytorch_model.bin", "adapter_model.bin", "training_args.bin", "tokenizer.pkl"):
        (model / name).write_bytes(payload)
        (adapter / name).write_bytes(payload)
    tailrace.capture(model, ITEMS, path, adapter=adapter)

    for file in (adapter / "adapter_model.safetensors", model / "model.safetensors"):
        file.write_bytes(payload)
        with pytest.raises(ModelError, match="damaged"):
            tailrace.load(model, adapter=adapter if file.parent == adapter else None)
        file.unlink()
        with pytest.raises(ModelError, match="safetensors files only"):
            tailrace.load(model, adapter=adapter if file.parent == adapter else None)

    root = path / "activations.zarr" / "zarr.json"
    files = [file for file in path.rglob("*") if file.is_file() and file != root]
    for file in files:
        file.write_bytes(payload)
    store = tailrace.open(path)
    for read in (lambda: store.items, lambda: store.head, lambda: store.read(1), store.scores):
        with pytest.raises(tailrace.StoreError):
            read()
    assert len(store.verify()) >= len(files) - 1  # a result's parts are unknown without its record


def test_a_models_own_code_never_runs(checkpoint, tmp_path, marker, monkeypatch):
    monkeypatch.setattr("builtins.input", lambda *_: "y")  # transformers would ask
    classes = dict.fromkeys(("AutoConfig", "AutoModel", "AutoModelForCausalLM"), "own.Own")
    for name, settings in {"known": {}, "unknown": {"model_type": "own"}}.items():
        folder = edited_copy(checkpoint(), tmp_path / name, auto_map=classes, **settings)
        (folder / "own.py").write_text(f"open({str(marker)!r}, 'w')\nclass Own: ...")
        own = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", "own.Own"]}}
        file = folder / "tokenizer_config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | own))
    assert_same_model(tailrace.load(tmp_path / "known"), load_eager(checkpoint()))
    with pytest.raises(ModelError, match="own code is never run"):
        tailrace.capture(tmp_path / "known", ITEMS, tmp_path / "store")
    with pytest.raises(ModelError, match="not supported"):
        tailrace.load(tmp_path / "unknown")


def test_a_chat_template_is_sandboxed(checkpoint, tmp_path, marker):
    folder = edited_copy(checkpoint(), tmp_path / "model")
    escape = f"cycler.__init__.__globals__['__builtins__']['open']({str(marker)!r}, 'w')"
    (folder / "chat_template.jinja").write_text("{{ " + escape + " }}")
    with pytest.raises(InputError, match="unsafe"):
        tailrace.capture(folder, ITEMS, tmp_path / "store", chat=True)


def test_a_downloaded_model_does_not_wait_for_the_network(
    checkpoint, tmp_path, monkeypatch, capsys
):
    repository = tmp_path / "models--lab--model"
    shutil.copytree(checkpoint(), repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("a" * 40)
    addresses = []

    def refuse(host, *_, **__):
        addresses.append(host)
        raise socket.gaierror(socket.EAI_AGAIN, "no network")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(time, "sleep", lambda _: pytest.fail("the hub's client is retrying"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    close_session()  # or a connection from an earlier test would be used
    model = tailrace.load("lab/model")
    assert model.generate("What is") == tailrace.load(checkpoint()).generate("What is")
    store = tailrace.capture(model, ITEMS, tmp_path / "store")
    assert store.provenance["revision"] == "a" * 40
    assert 0 < len(addresses) <= 2  # our one question, and one that the client may ask itself
    assert main(["capture", "lab/other", "facts", str(tmp_path / "other")]) == 1
    assert "network" in capsys.readouterr().err
