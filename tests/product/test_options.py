"""An option's one declaration gives its check, its signature and its docstring."""

import inspect
import json
import pickle
import pydoc

import numpy as np
import pytest
import torch

import tailrace
from tailrace import InputError, ModelError
from tailrace.cli import reference
from tailrace.jobs.capture.settings import CaptureSettings
from tests.product.pages import ROOT


@pytest.mark.parametrize(
    ("wrong", "said"),
    [
        ({"sample": "ten"}, "sample is 'ten'; use a whole number, 1 or more."),
        ({"sample": 2.5}, "sample is 2.5; use a whole number, 1 or more."),
        ({"sample": True}, "sample is True; use a whole number, 1 or more."),
        ({"sample": 0}, "sample is 0; use a whole number, 1 or more."),
        ({"chat": "no"}, "chat is 'no'; use True or False."),
        ({"format": "letter"}, "format is 'letter'; use letters, cloze or text."),
        ({"edits": [3]}, "edits is [3]; use a list of Edits."),
        ({"stages": "2"}, "stages is '2'; use a whole number"),
    ],
)
def test_a_wrong_value_is_refused_before_anything_is_read(wrong, said):
    with pytest.raises((InputError, ModelError)) as caught:
        tailrace.capture("no/model", "no data", "no store", **wrong)
    assert str(caught.value).startswith(said)


def test_a_slip_in_a_call_is_a_type_error_that_names_it():
    with pytest.raises(TypeError, match=r"capture\(\) has no keyword 'layer'. .* 'layers'\?"):
        tailrace.capture("m", "d", "s", layer=3)
    with pytest.raises(TypeError, match=r"capture\(\): missing .* 'path'"):
        tailrace.capture("m", "d")


def test_numpy_numbers_and_torch_objects_are_taken():
    given = {"sample": np.int64(3), "chat": np.True_, "device": torch.device("cpu")}
    settings = CaptureSettings("m", "d", "s", dtype=torch.bfloat16, **given)
    assert json.dumps([settings.sample, settings.chat]) == "[3, true]"


def test_help_shows_each_keyword_with_its_default_and_meaning():
    parameters = inspect.signature(tailrace.capture).parameters
    assert list(parameters)[:3] == ["model", "data", "path"]
    assert parameters["seed"].default == 42
    assert parameters["seed"].kind is inspect.Parameter.KEYWORD_ONLY
    shown = pydoc.plain(pydoc.render_doc(tailrace.capture))
    assert all(f"    {name}: " in shown for name in parameters)
    assert "sample: Use this many items" in shown


def test_a_public_function_can_be_sent_to_a_worker():
    assert pickle.loads(pickle.dumps(tailrace.capture)) is tailrace.capture


def test_the_reference_is_up_to_date():
    written = (ROOT / "docs/reference.md").read_text("utf-8")
    assert written == reference.page() + "\n", "run `make reference`"
