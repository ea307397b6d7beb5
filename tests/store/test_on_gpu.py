"""What the store does with a device's tensors equals what it does with the CPU's."""

import numpy as np
import pytest
import torch

import tailrace
from tailrace.cli.main import main
from tailrace.store.tensors import load_tensors, save_tensors
from tests.gpus import GPUS
from tests.models import relative_error, save_adapter
from tests.store.making import expected, make_store, shard

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("device", GPUS)]


def test_a_store_with_an_adapter_is_repaired_on_a_device(checkpoint, tmp_path, device):
    pytest.importorskip("peft")
    save_adapter(checkpoint(), tmp_path / "adapter")
    texts, path = ["What is", "the capital of"], tmp_path / "store"
    store = tailrace.capture(checkpoint(), texts, path, adapter=tmp_path / "adapter", device="cpu")
    on_cpu = store.read(3)
    shard(store, 3, 0).unlink()
    assert main(["verify", str(path), "--repair", "--device", device]) == 0
    assert relative_error(store.read(3), on_cpu) < 1e-4


def test_results_and_tensors_are_saved_from_a_device(tmp_path, device):
    store = make_store(tmp_path / "store")
    doubled = store.map(lambda rows, x: 2 * x.to(device), name="doubled", layers=1)
    np.testing.assert_array_equal(doubled.array(), 2 * expected(store, 1))
    save_tensors(tmp_path / "file", {"x": expected(store, 2).to(device)})
    assert torch.equal(load_tensors(tmp_path / "file").tensors["x"], expected(store, 2))
