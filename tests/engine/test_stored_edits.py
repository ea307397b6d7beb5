"""Edits in a store's identity."""

import json

import pytest
import torch

import tailrace
from tailrace import Edit
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.stored_edits import describe_edits, edits_of
from tailrace.store.errors import StoreError
from tests.models import D_MODEL, relative_error

TEXTS = ["Question: What is", "A B C", "the capital of"]
Z = "blocks.1.attn.hook_z"


def capped(most):
    return [Edit(site=Z, positions="all", heads=[0, 2], fn=lambda x: x.clamp(max=most))]


def test_an_edit_of_one_layer_is_recorded_as_the_release_recorded_it():
    released = {"layer": 2, "positions": (-1,), "add": [0.5, 1.0], "replace": None, "donor": None}
    for place in ({"layer": 2}, {"site": "blocks.1.hook_resid_post"}):
        assert describe_edits([Edit(add=torch.tensor([0.5, 1]), **place)]) == [released]


def test_edits_are_built_again_from_their_store(pair, tmp_path):
    model, direction = pair()[0], torch.linspace(-1, 1, D_MODEL)
    edits = [
        Edit(layer="all", positions="all", project_out=direction),
        Edit(site=Z, positions=[[1], [], [0, -1]], heads=1, scale=-2),
        Edit(site="model.layers.*.mlp", positions=1, donor=0),
    ]
    tailrace.capture(model, TEXTS, tmp_path, layers=3, edits=edits)
    store = tailrace.open(tmp_path)
    again = model.residuals(TEXTS, 3, edits=edits_of(store))[0]
    assert relative_error(store.read(3), again) < 1e-5
    assert relative_error(model.residuals(TEXTS, 3, edits=edits)[0], again) < 1e-5


def test_a_function_is_known_by_what_it_computes_and_is_never_stored(pair, tmp_path):
    model = pair()[0]
    tailrace.capture(model, TEXTS, tmp_path, layers=2, edits=capped(0.1))
    store = tailrace.capture(model, TEXTS, tmp_path, layers=[2, 3], edits=capped(0.1))
    assert relative_error(store.read(3), model.residuals(TEXTS, 3, edits=capped(0.1))[0]) < 1e-5
    with pytest.raises(StoreError, match="edits"):
        tailrace.capture(model, TEXTS, tmp_path, layers=2, edits=capped(0.2))
    with pytest.raises(InputError, match="same edits"):
        edits_of(store)


def test_large_values_are_recorded_by_their_hash():
    one, other = torch.ones(64, 4096), torch.ones(64, 4096)
    other[9, 9] = 2
    records = [describe_edits([Edit(layer="all", project_out=x)]) for x in (one, other)]
    assert records[0] != records[1] and len(json.dumps(records[0])) < 300
