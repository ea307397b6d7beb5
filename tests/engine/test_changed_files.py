"""Files that change after `load` are never mixed with those that were loaded."""

import os
import pickle
import shutil

import pytest
import torch
from safetensors.torch import load, save

import tailrace
from tailrace import ModelError
from tailrace.engine.models.checkpoint import Checkpoint
from tests.models import D_MODEL, save_adapter

IDS = [[5, 6, 7]]
CHANGED = "has changed since the model was loaded"


@pytest.fixture
def folder(checkpoint, tmp_path):
    return shutil.copytree(checkpoint(), tmp_path / "model")


def negated(file):
    return save({name: -x for name, x in load(file.read_bytes()).items()}, {"format": "pt"})


def replace(file):
    file.with_name("next").write_bytes(negated(file))
    file.with_name("next").replace(file)


def overwrite_keeping_the_time(file):
    before = file.stat()
    file.write_bytes(negated(file))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("change", [replace, overwrite_keeping_the_time, os.remove])
def test_the_head_and_the_fingerprint_are_of_the_loaded_weights(folder, tmp_path, change):
    model = tailrace.load(folder)
    change(folder / "model.safetensors")
    with pytest.raises(ModelError, match=CHANGED):
        tailrace.capture(model, ["What is"], tmp_path / "store")
    assert not (tmp_path / "store").exists()
    for read in (model.checkpoint.head, model.checkpoint.download):
        with pytest.raises(ModelError, match=CHANGED):
            read()


def test_a_streamed_model_stops_at_the_change(folder):
    model = tailrace.load(folder, memory="200KiB")
    model.residuals(IDS)
    replace(folder / "model.safetensors")
    with pytest.raises(ModelError, match=CHANGED):
        model.residuals([[8, 9]])


def test_an_adapter_that_changes(folder, tmp_path):
    save_adapter(folder, tmp_path / "adapter")
    model = tailrace.load(folder, adapter=tmp_path / "adapter")
    before = model.residuals(IDS)
    overwrite_keeping_the_time(tmp_path / "adapter" / "adapter_model.safetensors")
    assert torch.equal(model.residuals(IDS), before)
    model.close()
    with pytest.raises(ModelError, match=CHANGED):
        model.residuals(IDS)


def test_a_worker_accepts_a_copy_of_the_same_files_and_no_other(folder, checkpoint):
    original = Checkpoint(folder)
    sent, like = pickle.dumps(original), torch.empty(0)
    expected = original.tensor("model.norm.weight", [D_MODEL], like)
    shutil.rmtree(folder)
    shutil.copytree(checkpoint(), folder, copy_function=shutil.copyfile)
    assert torch.equal(pickle.loads(sent).tensor("model.norm.weight", [D_MODEL], like), expected)
    assert pickle.loads(sent).download() == folder
    replace(folder / "model.safetensors")
    with pytest.raises(ModelError, match=CHANGED):
        pickle.loads(sent).tensor("model.norm.weight", [D_MODEL], like)


def test_the_fingerprint_is_of_the_config_that_was_read(folder, checkpoint):
    model = tailrace.load(folder)
    shutil.copy(checkpoint(rms_norm_eps=0.1) / "config.json", folder)
    assert model.checkpoint.fingerprints == Checkpoint(checkpoint()).fingerprints
    with pytest.raises(ModelError, match=CHANGED):
        model.checkpoint.download()
