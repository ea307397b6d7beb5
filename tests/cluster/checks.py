"""What every schedule must do: give the outputs and the store that one device gives."""

import contextlib
import hashlib
import time

import numpy as np
import psutil
import torch

import tailrace
from tailrace.engine.decode.generation import Continuation, Decoding
from tailrace.engine.edits import Edit
from tailrace.engine.request import Request
from tests.capture.questions import questions
from tests.models import D_MODEL, DEPTH, relative_error

TOLERANCE = 1e-5
DATA = questions(60)
CAPTURE = {"tokens": "all", "format": "cloze"}


def every_kind_of_request():
    rng = np.random.default_rng(0)
    stem, *tails = (rng.integers(4, 300, n).tolist() for n in (14, 3, 21, 1))
    sequences = [stem + tail for tail in tails]
    layers = range(DEPTH + 1)
    every = [(i, position) for i, ids in enumerate(sequences) for position in range(len(ids))]
    last = [(i, -1) for i in range(3)]
    scored = [(i, len(stem)) for i in range(3)]
    vector = torch.randn(D_MODEL, generator=torch.Generator().manual_seed(0))
    sweep = {layer: [Edit(layer=layer, positions=5, donor=15)] for layer in layers}
    steered = {0: [Edit(layer=1, positions="all", add=vector)], 2: [Edit(layer=3, replace=vector)]}
    inside = [(i, 12) for i in range(3)]
    return [
        Request(sequences=sequences, sites=layers, taps=every),
        Request(sequences=sequences, sites=[1], taps=last, keep=[14] * 3),  # stops early
        Request(sequences=sequences, sites=[2, DEPTH], taps=last, keep=[14] * 3),
        Request(sequences=sequences[1:], sites=[DEPTH], taps=last[:2], logits=True),  # cached
        Request(sequences=sequences, sites=[0], taps=last),
        Request(sequences=sequences, scored=scored),
        Request(sequences=[sequences[0]] * 5, edits=sweep, scored=[(i, 14) for i in layers]),
        Request(sequences=sequences, sites=layers, taps=last, edits=steered, float32=True),
        Request(sequences=sequences, sites=[0, 3], taps=inside, scored=scored, gradients=True),
        Request(sequences=sequences, sites=[1], taps=last),
        Request(
            sequences=sequences, sites=[DEPTH], taps=every[13:16], scored=scored, gradients=True
        ),
        Request(sequences=sequences, sites=layers, taps=every, pools=np.array(every)[:, 0]),
        Request(sequences=sequences, sites=[2]),  # nothing to compute
    ]


def assert_same_outputs(model, reference, tolerance=TOLERANCE):
    requests = every_kind_of_request()
    for actual, expected in zip(model.run(requests), list(reference.run(requests)), strict=True):
        for field in ("activations", "gradients"):
            ours, theirs = getattr(actual, field), getattr(expected, field)
            assert ours.keys() == theirs.keys()
            for layer in theirs:
                assert_close(ours[layer], theirs[layer], tolerance)
        assert_close(actual.logits, expected.logits, tolerance)
        assert_close(actual.scores, expected.scores, tolerance)


def assert_same_completions(model, reference):
    """Samples under two conditions, which end at different steps, with layers of every stage."""
    rng, steer = np.random.default_rng(0), Edit(layer=2, positions="generated", scale=1.5)
    continuations = [
        Continuation(prompt=prompt, edits=edits, seed=seed)
        for seed, prompt in enumerate(rng.integers(4, 250, n) for n in (3, 12, 7))
        for edits in ([], [steer])
    ]
    decoding = Decoding(max_new_tokens=6, temperature=1, sites=[1, DEPTH], end_tokens=range(40))
    found, wanted = (list(x.complete(continuations, decoding)) for x in (model, reference))
    for actual, expected in zip(found, wanted, strict=True):
        assert (actual.index, actual.text) == (expected.index, expected.text)
        assert actual.ids.tolist() == expected.ids.tolist()
        assert_close(actual.log_probs, expected.log_probs)
        for layer in decoding.sites:
            assert_close(actual.activations[layer], expected.activations[layer])


def assert_close(actual, expected, tolerance=TOLERANCE):
    if expected is None:
        assert actual is None
        return
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert ((actual - expected).norm(dim=-1) <= tolerance * expected.norm(dim=-1)).all()


def assert_same_store(actual, expected):
    assert actual.layers == expected.layers
    assert actual.rows.equals(expected.rows)
    assert not actual.verify()
    for layer in expected.layers:
        assert relative_error(actual.read(layer), expected.read(layer)) < TOLERANCE
    ours, theirs = (store.scores() for store in (actual, expected))
    assert ours["item"].equals(theirs["item"])
    ours, theirs = (np.concatenate(table["scores"].to_pylist()) for table in (ours, theirs))
    are_logits = theirs.max() > 0  # which are about 1 in size, but may fall close to 0
    np.testing.assert_allclose(ours, theirs, rtol=TOLERANCE, atol=TOLERANCE if are_logits else 0)


def capture_with_mishap(model, path, mishap, after=3):
    """Capture, and call `mishap` once that many shards are committed and more are under way."""
    run = model.run

    def interrupted(requests):
        for count, output in enumerate(run(requests), 1):
            if count == after:
                mishap()
            yield output

    model.run = interrupted
    try:
        return tailrace.capture(model, DATA, path, **CAPTURE)
    finally:
        del model.run


def committed(path):
    """Each committed file's identity and contents: one that was written again has another inode."""
    files = (file for file in path.rglob("*") if file.is_file() and ".partial" not in file.parts)
    return {
        file: (file.stat().st_ino, hashlib.sha256(file.read_bytes()).digest()) for file in files
    }


def assert_gone(processes):
    def running():
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                if psutil.Process(process).status() != psutil.STATUS_ZOMBIE:
                    yield process

    deadline = time.monotonic() + 10
    while list(running()) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not list(running())
