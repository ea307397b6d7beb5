"""Packed contexts, against a plain loop over tokens and eager transformers."""

import json
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tailrace
from tailrace import Edit, InputError, StoreError
from tailrace.cli.main import main
from tailrace.jobs.capture import shards
from tailrace.jobs.data.packing import pack
from tests.capture.corpora import Stop, assert_same, documents, stop_after, write
from tests.capture.questions import questions
from tests.engine.reference import hooked_pass
from tests.models import D_MODEL, load_eager, relative_error

START, END = 0, 1
DOCUMENTS = documents(60, longest=60)


def looped(documents, size, first=0):
    """Contexts of (document, position, token), made a token at a time."""
    contexts = [[]]
    for number, ids in enumerate(documents, first):
        for position, token in enumerate(ids):
            if len(contexts[-1]) == size:
                contexts.append([(number, 0, START)] if position and ids[0] == START else [])
            contexts[-1].append((number, position, token))
    return contexts


@torch.no_grad()
def assert_contexts(store, contexts, folder, edits=()):
    rows = store.rows.select(["item", "position", "token", "context_position"]).to_pylist()
    assert [tuple(row.values()) for row in rows] == [
        (*each, place) for context in contexts for place, each in enumerate(context)
    ]
    eager = load_eager(folder)
    passes = [hooked_pass(eager, [token for *_, token in x], edits)[0][2] for x in contexts]
    assert relative_error(store.read(2), torch.cat(passes)) < 1e-4


@given(st.lists(st.lists(st.integers(0, 2), min_size=1), min_size=1), st.integers(2, 7))
def test_contexts_are_those_of_a_plain_loop(documents, size):
    contexts = pack(list(map(np.array, documents)), size, START)
    assert [x.tolist() for x in contexts] == [[t for *_, t in x] for x in looped(documents, size)]


def test_each_context_begins_with_the_start_token(checkpoint, model, tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "MAX_SHARD_ROWS", 128)  # so that shards end inside contexts
    edits = [Edit(layer=1, positions="all", add=torch.linspace(-1, 1, D_MODEL))]
    texts = [each["text"] for each in DOCUMENTS[:10]] + ["é" * 400]  # which is past the context
    store = tailrace.capture(model, texts, tmp_path, layers=[2], pack=50, edits=edits)
    contexts = looped([model.tokenizer(text).input_ids for text in texts], 50)
    assert {context[0][2] for context in contexts} == {START}
    assert_contexts(store, contexts, checkpoint(), edits)


def test_without_a_start_token_each_document_gets_the_end_token(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint(), tmp_path / "model")
    saved = json.loads((folder / "tokenizer.json").read_text())
    (folder / "tokenizer.json").write_text(json.dumps(saved | {"post_processor": None}))
    texts = [each["text"] for each in DOCUMENTS[:9]]
    store = tailrace.capture(folder, texts, tmp_path / "s", layers=[2], pack=32)
    ids = [[*each.tolist(), END] for each in tailrace.load(folder).encode(texts)]
    assert START not in ids[0]
    assert_contexts(store, looped(ids, 32), folder)


def test_contexts_go_on_over_segments_stops_and_repairs(model, tmp_path, monkeypatch, request):
    expected = tailrace.capture(model, DOCUMENTS, tmp_path / "whole", layers=[2], pack=100)
    request.getfixturevalue("everything_is_large")
    arguments = model, write(tmp_path / "a.jsonl", DOCUMENTS), tmp_path / "s"
    with monkeypatch.context() as patch, pytest.raises(Stop):
        stop_after(patch, 0)
        tailrace.capture(*arguments, layers=[2], pack=100)
    assert len(tailrace.capture(*arguments, layers=[2], pack=100).segments) > 2
    max((tmp_path / "s").glob("segments/*/activations.zarr/resid/2/c.0.0")).unlink()
    assert main(["verify", str(tmp_path / "s"), "--repair"]) == 0
    assert_same(tailrace.open(tmp_path / "s"), expected)


def test_appended_documents_start_a_new_context(checkpoint, model, tmp_path):
    first, second = [[5, 6, 7], [8, 9]], [[10, 11, 12, 13, 14]]
    for ids, options in [(first, {"layers": [2], "pack": 4}), (second, {"append": True})]:
        store = tailrace.capture(model, [{"input_ids": each} for each in ids], tmp_path, **options)
    for options in ({"pack": 5}, {"tokens": "last"}, {"pool": "mean"}):
        with pytest.raises(StoreError, match="These differ"):
            tailrace.capture(model, ["more"], tmp_path, append=True, **options)
    assert_contexts(store, looped(first, 4) + looped(second, 4, first=2), checkpoint())


@pytest.mark.parametrize(
    ("data", "options", "cause"),
    [
        (["a"], {"pack": 10**6}, "context"),
        (["a"], {"pack": 1}, "2 or more"),
        (["a"], {"pack": 8, "tokens": "last"}, "every token"),
        (["a"], {"pack": 8, "edits": [Edit(layer=1, scale=2)]}, "all"),
        (questions(2), {"pack": 8}, "choices"),
    ],
)
def test_what_cannot_be_packed_is_refused(model, tmp_path, data, options, cause):
    with pytest.raises(InputError, match=cause):
        tailrace.capture(model, data, tmp_path / "s", **options)
    assert not (tmp_path / "s").exists()
