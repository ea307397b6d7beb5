"""A capture keeps what its reducers make of the rows, and not the rows."""

import pickle

import pytest
import torch

import tailrace
from tailrace import Edit, InputError, ModelError
from tailrace.jobs.capture.reducers import Reducers
from tests.capture.corpora import Stop, documents, stop_after, write
from tests.capture.norms import Norms, assert_norms, reduce
from tests.gpus import GPUS
from tests.models import D_MODEL

DOCUMENTS = documents(60)


def test_reductions_resume_and_append(model, everything_is_large, tmp_path, monkeypatch):
    data, reducer = write(tmp_path / "a.jsonl", DOCUMENTS), Norms()
    for each in (data, ["one more"]):
        expected = tailrace.capture(model, each, tmp_path / "rows", layers=2, pack=32, append=True)
    with monkeypatch.context() as patch, pytest.raises(Stop):
        stop_after(patch, 2)
        reduce(Norms(), model, data, tmp_path / "s", pack=32)
    reduce(reducer, model, data, tmp_path / "s", pack=32)
    assert len(reducer.devices) == 1
    with pytest.raises(InputError, match="--saes or --probes"):
        tailrace.capture(model, ["one more"], tmp_path / "s", pack=32, append=True)
    store = reduce(reducer, model, ["one more"], tmp_path / "s", pack=32, append=True)
    assert store.sites == [] and not list((tmp_path / "s").rglob("resid/*/c.*"))
    assert store.info()["complete"] and not store.verify()
    assert_norms(store, expected)


@pytest.mark.parametrize("device", ["cpu", *GPUS])
def test_the_step_runs_on_the_models_device_beside_stored_layers(checkpoint, tmp_path, device):
    arguments, reducer = (checkpoint(), DOCUMENTS[:9], tmp_path), Norms()
    store = reduce(reducer, *arguments, layers=2, pack=32, device=device, dtype="float32")
    assert [each.type for each in reducer.devices] == [torch.device(device).type]
    assert_norms(store, store)


def test_rows_that_are_not_finite_are_not_reduced(checkpoint, tmp_path):
    edits = [Edit(layer=1, add=torch.full([D_MODEL], 1e5))]
    with pytest.raises(ModelError, match="not finite"):
        reduce(Norms(), checkpoint(), ["text"], tmp_path, dtype="float16", edits=edits)


def test_a_process_unpacks_the_reducers_once():
    reducers = Reducers([Norms()])
    first, second = (pickle.loads(pickle.dumps(reducers)) for _ in range(2))
    assert first is second and first.all == reducers.all
