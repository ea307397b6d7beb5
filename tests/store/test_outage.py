"""A real S3 server, killed in the middle of a capture."""

import os
import threading
import time

import pytest
import torch

import tailrace
from tests.seaweed import WEED, Seaweed

AWAY_S = float(os.environ.get("TAILRACE_TEST_OUTAGE_S", 1))  # 60 for the whole promise


@pytest.mark.skipif(not WEED, reason="needs SeaweedFS: see `make .venv/seaweedfs`")
@pytest.mark.timeout(120 + AWAY_S)
def test_a_capture_outlives_its_server(checkpoint, tmp_path, monkeypatch):
    model = tailrace.load(checkpoint(), device="cpu")
    texts = [f"Item {number} is the {number % 7}th." for number in range(1500)]
    local = tailrace.capture(model, texts, tmp_path / "local")
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    (tmp_path / "server").mkdir()
    with Seaweed(tmp_path / "server") as server:
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        back, unfinished = threading.Timer(AWAY_S, server.start), []

        def kill_after_a_commit():
            while not unfinished:
                time.sleep(0.005)
                if tailrace.Store.exists("s3://runs/run"):
                    store = tailrace.open("s3://runs/run")
                    if store.layers and len(pending := store.pending()) < store.n_shards:
                        server.kill()
                        unfinished.append(pending)
            back.start()

        threading.Thread(target=kill_after_a_commit, daemon=True).start()
        store = tailrace.capture(model, texts, "s3://runs/run")
        back.join()
        assert unfinished[0]
        assert store.verify() == []
        assert all(torch.equal(store.read(layer), local.read(layer)) for layer in local.layers)
