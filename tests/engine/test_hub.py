"""Models from the hub, against a stand-in on loopback."""

import shutil
import time
from collections import Counter

import hf_xet
import pytest
import torch

import tailrace
from tailrace import InputError, ModelError, StoreError
from tailrace.engine.models.checkpoint import Checkpoint
from tailrace.engine.models.hub import ModelFiles, snapshot
from tailrace.jobs.core.fingerprints import fingerprints_of, model_differences
from tailrace.jobs.core.models import model_of
from tailrace.kernels.hashing import file_sha256, short_digest
from tests.engine.stand_in_hub import closed_port, hub, point_client, xet_hash  # noqa: F401
from tests.models import load_eager, make_tokenizer, save_adapter

TEXTS = ["What is", "the capital"]


@pytest.fixture(scope="module")
def sharded(checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    load_eager(checkpoint()).save_pretrained(folder, max_shard_size="100kB")
    make_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture
def served(hub, sharded):  # noqa: F811
    hub.repositories["lab/tiny"] = sharded
    return hub


@pytest.fixture
def waits(monkeypatch):
    """The seconds for which the hub's client would have slept."""
    asked = []
    monkeypatch.setattr(time, "sleep", asked.append)
    return asked


def released_fingerprint(folder, downloaded):
    """Tailrace 0.2 took the Xet hash of each file that it had downloaded."""
    files = sorted(folder.glob("model*.safetensors"))
    hashes = [
        xet_hash(file.read_bytes()) if number in downloaded else file_sha256(file)
        for number, file in enumerate(files)
    ]
    return short_digest(hashes)


def capture_as_released(path, adapter=None, **fingerprints):
    checkpoint = Checkpoint("lab/tiny", adapter=adapter)
    checkpoint.fingerprints = checkpoint.fingerprints | fingerprints
    return tailrace.capture(checkpoint, TEXTS, path, layers=1)


def test_a_fingerprint_is_the_same_before_and_after_downloading(served, sharded, tmp_path):
    before = Checkpoint("lab/tiny").fingerprints
    assert not list((tmp_path / "cache").rglob("model-*.safetensors"))
    cached = Checkpoint("lab/tiny").download()
    weights = next(cached.glob("*.safetensors"))
    assert weights.resolve().name == xet_hash(weights.read_bytes())
    for name in ("lab/tiny", cached, sharded):
        assert Checkpoint(name).fingerprints == before


@pytest.mark.parametrize("downloaded", [range(99), [0, 2]], ids=["all", "some"])
def test_a_store_that_recorded_xet_hashes_still_names_its_model(
    served, sharded, checkpoint, tmp_path, monkeypatch, downloaded
):
    weights = released_fingerprint(sharded, downloaded)
    old = capture_as_released(tmp_path / "old", weights=weights)
    new = tailrace.capture(sharded, TEXTS, tmp_path / "new", layers="1-3")
    assert old.identity["weights"] == weights != new.identity["weights"]
    assert model_differences(old, new) == []
    assert model_differences(fingerprints_of(old), Checkpoint("lab/tiny")) == []

    assert tailrace.capture("lab/tiny", TEXTS, old.path, layers=2).layers == [1, 2]
    point_client(monkeypatch, closed_port())
    assert torch.equal(tailrace.capture(sharded, TEXTS, old.path, layers=3).read(3), new.read(3))
    assert model_of(old).checkpoint.name == "lab/tiny"

    with pytest.raises(InputError, match="differs from that in its weights"):
        model_of(old, checkpoint(seed=1))
    with pytest.raises(StoreError, match="weights"):
        tailrace.capture(checkpoint(seed=1), TEXTS, old.path)


def test_a_folder_is_recognised_by_the_real_xet_hashes_of_its_files(sharded, checkpoint):
    files = sorted(map(str, sharded.glob("*.safetensors")))
    weights = short_digest([file.hash for file in hf_xet.hash_files(files)])
    recorded = Checkpoint(sharded).fingerprints | {"weights": weights}
    assert model_differences(recorded, Checkpoint(sharded)) == []
    assert model_differences(recorded, Checkpoint(checkpoint(seed=1))) == ["weights"]


def test_an_adapter_from_the_hub_is_known_by_either_hash(served, sharded, tmp_path):
    folder = served.repositories["lab/adapter"] = tmp_path / "adapter"
    save_adapter(sharded, folder)
    hashed = xet_hash((folder / "adapter_model.safetensors").read_bytes())
    checkpoint = Checkpoint("lab/tiny", adapter="lab/adapter")
    assert checkpoint.fingerprints == Checkpoint(sharded, adapter=folder).fingerprints
    checkpoint.fingerprints |= {"adapter": short_digest([hashed, [8, {}, False]])}
    old = tailrace.capture(checkpoint, TEXTS, tmp_path / "old", layers=1)
    assert model_of(old).checkpoint.adapter.name == "lab/adapter"
    assert model_differences(old, Checkpoint(sharded)) == ["adapter"]


def test_a_hub_model_with_an_adapter_beside_it_is_refused(served, sharded, tmp_path):
    both = served.repositories["lab/both"] = shutil.copytree(sharded, tmp_path / "both")
    save_adapter(sharded, both)
    with pytest.raises(ModelError, match=r"both weights and an adapter.*adapter='lab/both'"):
        tailrace.load("lab/both")


def every_first_time():
    seen = Counter()

    def busy(method, path):
        seen[method, path] += 1
        return seen[method, path] == 1

    return busy


def test_a_429_is_retried_whichever_request_gets_it(served, sharded, tmp_path, waits):
    served.busy = every_first_time()
    store = tailrace.capture("lab/tiny", TEXTS, tmp_path / "store")
    assert waits and not model_differences(store, Checkpoint(sharded))


def test_snapshots_and_data_sets_follow_the_same_rules(served, sharded, monkeypatch, waits):
    served.repositories["datasets/lab/set"], served.busy = sharded, every_first_time()

    def fetch(model, data):
        folder = snapshot(model, ["config.*"])
        files = ModelFiles(data, None, marker="config.json", repo_type="dataset")
        return [path.read_text() for path in (*folder.iterdir(), files.path("config.json"))]

    assert fetch("lab/tiny", "lab/set") == [(sharded / "config.json").read_text()] * 2
    waits.clear()
    point_client(monkeypatch, closed_port())
    assert len(fetch("lab/tiny", "lab/set")) == 2
    for names in ("lab/other", "lab/set"), ("lab/tiny", "lab/other"):
        with pytest.raises(ModelError, match="network"):
            fetch(*names)
    assert not waits


def test_a_file_in_the_cache_that_is_written_over_is_refused(served):
    model = tailrace.load("lab/tiny")
    for file in model.checkpoint.download().glob("*.safetensors"):
        file.resolve().chmod(0o600)
        file.write_bytes(file.read_bytes()[:-4] + bytes(4))
    with pytest.raises(ModelError, match="has changed since"):
        model.checkpoint.head()


def test_a_hub_that_stays_busy_is_named_and_a_downloaded_model_loads(served, waits):
    Checkpoint("lab/tiny").download()
    served.busy = lambda *_: True
    with pytest.raises(ModelError, match=r"busy \(HTTP 429\)"):
        tailrace.load("lab/other")
    assert tailrace.load("lab/tiny").residuals([[5, 6]]).isfinite().all()


def test_no_network_is_reported_with_no_retry(served, monkeypatch, waits):
    Checkpoint("lab/tiny")  # only its config is downloaded
    point_client(monkeypatch, closed_port())
    for name in ("lab/tiny", "lab/other"):
        with pytest.raises(ModelError, match="network"):
            tailrace.load(name)
    assert not waits


def test_a_mirror_that_gives_a_bare_404_for_an_absent_file(served, sharded):
    served.is_mirror = True
    assert Checkpoint("lab/tiny").fingerprints == Checkpoint(sharded).fingerprints


def test_a_name_that_the_hub_lacks(served):
    with pytest.raises(ModelError, match=r"not a folder(.|\n)*hf auth login"):
        tailrace.load("lab/absent")
