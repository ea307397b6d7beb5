"""Trials on a model's twin. Each is judged against its own eager pass, one prompt at a time."""

import math
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tailrace.engine.decode.generation import Decoding
from tailrace.engine.decode.on_tree import TreeDecoder
from tailrace.engine.decode.rows import Decoder, Row
from tailrace.engine.edits import Edit
from tailrace.engine.errors import ModelError
from tailrace.engine.models.build import whole_model
from tailrace.engine.models.checkpoint import Checkpoint
from tailrace.engine.models.in_memory import InMemory
from tailrace.engine.models.twin import twin_config, twin_model
from tailrace.engine.plain.decoder import Caching, PlainDecoder
from tailrace.engine.plain.executor import PlainExecutor
from tailrace.engine.plain.forward import Habits, OwnForward
from tailrace.engine.quiet import quiet
from tailrace.engine.request import Output, Request
from tailrace.engine.tree.plan import Planner
from tailrace.engine.tree.stage import Stage
from tailrace.kernels.checks import describe, out_of_memory

LONGEST = 24  # tokens: four of a twin's windows, and past the context that its angles were made for
_TRUNK, _BATCH_ROWS = 15, 19
# The relative error of a vector, for up to that many blocks: random ones magnify their rounding.
_TOLERANCE, _TOLERANCE_DEPTH = 1e-4, 8
_CPU = torch.device("cpu")


class Mismatch(Exception):
    """A trial's values are not the reference's. The message says which."""


class _Room(NamedTuple):
    """A budget in which a twin's prompts are cut across batches, and all else fits."""

    batch_rows: int = _BATCH_ROWS
    cache_rows: int = 4 * LONGEST
    output_bytes: int = 1 << 24
    backward_bytes: int = 1 << 24


class Twin:
    """A model's twin, opened as the model itself is: from files, or from memory."""

    def __init__(self, checkpoint: Checkpoint, stock: InMemory) -> None:
        self.checkpoint, self._stock = checkpoint, stock
        self._most = _TOLERANCE * max(1, checkpoint.depth / _TOLERANCE_DEPTH)
        # Low ids are special to some models, and a twin's highest stand for images.
        tokens = np.random.default_rng(0).permutation(np.arange(8, checkpoint.vocab_size - 32))
        self._one, self._other, self._third = tokens[: 3 * LONGEST].reshape(3, LONGEST)

    def try_causality(self) -> None:
        try_causality(self._reference)

    def try_tree(self) -> None:
        """A branching tree that is cut across batches and has a fork; then its prefix cache,
        gradients, and a few steps of generation."""
        checkpoint, one, other = self.checkpoint, self._one, self._other
        stage = Stage(checkpoint, range(checkpoint.depth + 1), _CPU, torch.float32)
        planner = Planner(checkpoint, torch.float32, **_Room()._asdict())
        vector = torch.linspace(-1, 1, checkpoint.d_model, device=_CPU, dtype=torch.float32)
        fork = Edit(layer=1, positions=_TRUNK + 2, add=vector)
        branches = [one, np.append(one[:_TRUNK], other[:7]), np.append(one[:3], other[7:15]), one]
        tree = replace(
            self._reading([*branches, other[-3:]]),
            edits={3: [fork]},
            scored=[(1, _TRUNK), (3, _TRUNK)],
            keep=[_TRUNK + 4, 0, 0, 0, 0],
        )
        later = np.append(one[: _TRUNK + 4], self._third[:3])
        cached = Request(sequences=[later], taps=[(0, -1)], logits=True)
        gradients = Request(
            sequences=[later], sites=[1], taps=[(0, _TRUNK)], scored=[(0, -2)], gradients=True
        )
        for request in (tree, cached, gradients):
            state = stage.run(planner.plan(request))
            if request.gradients:
                stage.backward(state)
            self._compare_output(state.output, request)
        no_link: Any = None  # one stage sends nothing
        self.try_decoder(lambda decoding: TreeDecoder(stage, _Room(), decoding, None, no_link))

    def try_habits(self, habits: Habits) -> None:
        """Prompts of one length in a batch, of several lengths, and one within the window."""
        self.checkpoint.empty_model(habits.attention)  # refuses one that the model does not have
        one, other, executor = self._one, self._other, self._executor(habits)
        # Where attention takes its best few keys, padding can change which of equal ones it takes.
        repeating = [self._third[ids % 3] for ids in (one[:-5], other[:-9])]
        for sequences in ([one, other, *repeating], [one[:4], other[:3]]):
            request = self._reading(sequences)
            self._compare_output(executor.run(executor.plan(request)), request)

    def try_caching(self, habits: Habits, caching: Caching) -> None:
        executor = self._executor(habits)
        self.try_decoder(lambda decoding: PlainDecoder(executor, decoding, caching, 1 << 20))

    def try_decoder(self, make: Callable[[Decoding], Decoder]) -> None:
        """Prompts of several lengths, which pass the window as they grow. One finishes early."""
        depth, steps = self.checkpoint.depth, 4
        wholes = [self._other[:9], self._one[:13], self._third[:13], self._one[::-1][:7]]
        rows = [
            Row(index=index, prompt=ids[:-steps].copy(), edits=(), seed=0, limit=steps)
            for index, ids in enumerate(wholes)
        ]
        decoder = make(Decoding(max_new_tokens=steps, sites=[depth]))
        expected = [self._expected(self._reading([ids])) for ids in wholes]
        decoder.start(rows[: decoder.admits(rows)])
        for step in range(steps):
            if step == 2:
                decoder.release([rows.pop(1)])
            for row in rows:
                row.ids.append(int(wholes[row.index][row.position + 1]))
            wanted = [expected[row.index].activations[depth][row.position] for row in rows]
            found = decoder.step(rows).activations[depth]
            _compare("a new token's last layer", found, torch.stack(wanted), self._most)

    def _compare_output(self, found: Output, request: Request) -> None:
        expected, most = self._expected(request), self._most
        for layer, values in expected.activations.items():
            _compare(f"layer {layer}", found.activations.get(layer), values, most)
        if expected.logits is not None:
            _compare("the logits", found.logits, expected.logits, most)
        if expected.scores is not None:
            _compare("the scores", found.scores, expected.scores, most)
        for layer, values in expected.gradients.items():
            _compare("a gradient", found.gradients.get(layer), values, 10 * most)

    def _reading(self, sequences: list[np.ndarray]) -> Request:
        taps = [(index, at) for index, ids in enumerate(sequences) for at in range(len(ids))]
        layers = range(self.checkpoint.depth + 1)
        return Request(sequences=sequences, sites=layers, taps=taps, logits=True)

    def _expected(self, request: Request) -> Output:
        return self._reference.run(self._reference.plan(request))

    @cached_property
    def _reference(self) -> PlainExecutor:
        return self._executor(Habits(), self._stock)

    def _executor(self, habits: Habits, source: Checkpoint | None = None) -> PlainExecutor:
        model = whole_model(source or self.checkpoint, _CPU, torch.float32, habits.attention)
        forward = OwnForward(self.checkpoint, model, torch.float32)
        return PlainExecutor(forward, habits, batch_tokens=1 << 10, output_bytes=math.inf)


def try_causality(executor: PlainExecutor) -> None:
    """A prompt's first tokens must not change with its last ones."""
    checkpoint = executor.checkpoint
    one, other = np.random.default_rng(0).integers(8, min(checkpoint.vocab_size, 200), (2, LONGEST))
    # It is loose, since experts round a token's values differently when other tokens go elsewhere.
    most = 0.01 if executor.forward.dtype == torch.float32 else 0.05
    for length in (4, min(LONGEST, checkpoint.context)):
        half, taps = length // 2, [(0, position) for position in range(length)]
        pair = one[:length], np.append(one[:half], other[half:length])
        plans = (executor.plan(Request(sequences=[ids], taps=taps, logits=True)) for ids in pair)
        first, second = (executor.run(plan).logits for plan in plans)
        assert first is not None and second is not None
        _compare("the logits before a changed token", first[:half], second[:half], most)


@contextmanager
def twin_of(checkpoint: Checkpoint) -> Iterator[Twin]:
    """Inside, transformers is quiet, and the caller's modes and random state are set aside."""
    with (
        quiet(),
        torch.inference_mode(False),
        torch.random.fork_rng(devices=[]),
        tempfile.TemporaryDirectory(prefix="tailrace-twin-") as folder,
    ):
        try:
            model = twin_model(twin_config(checkpoint.whole_config))
        except ModelError:  # perhaps only its image or audio tower cannot be shrunk
            model = twin_model(twin_config(checkpoint.config))
        stock = InMemory(model)
        if checkpoint.in_memory:
            yield Twin(stock, stock)
        else:  # so that the weights are found by their names, and fused, as the real ones are
            model.save_pretrained(folder)
            try:
                yield Twin(Checkpoint(folder), stock)
            except ModelError as error:  # that folder would mean nothing to a user
                message = str(error).replace(str(Path(folder).resolve()), "its twin")
                raise ModelError(message) from None


def failure_of(trial: Callable[[], object]) -> str | None:
    """Why a trial failed, in a few words, or None if it passed."""
    try:
        trial()
    except (Mismatch, ModelError) as error:
        return str(error).partition("\n")[0].rstrip(".")
    except Exception as error:  # transformers' code may raise anything on inputs that are new to it
        if out_of_memory(error) or isinstance(error, OSError):
            raise  # which says nothing of the model, and must not be remembered
        return describe(error)
    return None


def _compare(what: str, found: Tensor | None, expected: Tensor, most: float) -> None:
    if found is None or found.shape != expected.shape:
        raise Mismatch(f"{what} had another shape")
    error = float(((found - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-20)).max())
    if not error <= most:
        raise Mismatch(f"{what} had a relative error of {error:.1g}")
