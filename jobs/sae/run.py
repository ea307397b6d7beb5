"""A training run in its folder: the shuffle buffer, the loop, and what is saved to resume it.

_training.json       what it was started with
layer_12/            a finished autoencoder, as SAELens keeps one, and quality.json
.work/               optimiser states and buffered rows, until their layers are finished
"""

import contextlib
import os
import shutil
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from tailrace.engine.parallel.memory import free_bytes
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.progress import progress_bar
from tailrace.jobs.core.runner import run_units
from tailrace.jobs.sae.formats import write_saelens
from tailrace.jobs.sae.settings import Pass, Schedule
from tailrace.jobs.sae.sources import ModelRows, Source
from tailrace.jobs.sae.trainer import Trainer
from tailrace.store.io.files import PARTIAL, human_bytes

SAVE_SECONDS = 20.0
_SAVING_SHARE = 0.05  # of the time, at most


class Run:
    def __init__(
        self,
        folder: Path,
        source: Source,
        schedule: Schedule,
        device: torch.device,
        metadata: dict[str, Any],
    ) -> None:
        self.folder, self.source, self.schedule = folder, source, schedule
        self.device, self.metadata = device, metadata
        self.work = folder / ".work"
        self._spilled = False

    def saved(self, layer: int) -> Path:
        return self.folder / f"layer_{layer}"

    def train(self, layers: Sequence[int]) -> None:
        """Finish those of `layers` that are not finished."""
        todo = [layer for layer in layers if not self.saved(layer).exists()]
        together = layers_that_fit(self.schedule, self.source.d_model, self.device)
        if todo and isinstance(self.source, ModelRows) and self.schedule.fits_buffer:
            self._spilled = self._spill(todo)
        # Layers share a run of the model. Rows that are on disk are read a layer at a time.
        size = together if isinstance(self.source, ModelRows) and not self._spilled else 1
        steps = self.schedule.recipe.steps
        done = (len(layers) - len(todo)) * steps
        with progress_bar("training", len(layers) * steps, unit="steps", done=done) as bar:
            for start in range(0, len(todo), size):
                self._train_together(todo[start : start + size], bar.update)
        for layer in layers:
            shutil.rmtree(self.work / str(layer), ignore_errors=True)

    def publish(self, path: Path, write: Callable[[Path], object]) -> None:
        """Have `write` make a file or a folder, which then appears at `path` whole."""
        draft = self.work / "drafts" / uuid.uuid4().hex
        for folder in (draft.parent, path.parent):
            folder.mkdir(parents=True, exist_ok=True)
        write(draft)
        for name in draft.iterdir() if draft.is_dir() else [draft]:
            with name.open("rb") as file:
                os.fsync(file.fileno())
        draft.replace(path)

    def tidy(self) -> None:
        shutil.rmtree(self.work / "drafts", ignore_errors=True)
        for folder in (self.work, self.folder / PARTIAL):
            with contextlib.suppress(OSError):  # it stays while any layer is unfinished
                folder.rmdir()

    def _train_together(self, layers: Sequence[int], advance: Callable[[int], object]) -> None:
        recipe = self.schedule.recipe
        states = {layer: self.work / str(layer) / "state.safetensors" for layer in layers}
        trainers = {
            layer: Trainer.load(recipe, file, self.device)
            for layer, file in states.items()
            if file.exists()
        }
        reached = [trainers[layer].step if layer in trainers else 0 for layer in layers]
        advance(sum(reached))
        due = time.monotonic() + SAVE_SECONDS
        for step, buffer, rows in self._batches(layers, min(reached)):
            for layer in layers:
                if layer not in trainers:
                    trainers[layer] = Trainer.begin(recipe, buffer[layer], self.device)
                if trainers[layer].step == step:
                    trainers[layer].learn(buffer[layer].index_select(0, rows))
                    advance(1)
            if (now := time.monotonic()) >= due:
                for layer, trainer in trainers.items():
                    self.publish(states[layer], trainer.save)
                due = now + max(SAVE_SECONDS, (time.monotonic() - now) / _SAVING_SHARE)
        for layer in layers:
            self._finish(layer, trainers.pop(layer))

    def _finish(self, layer: int, trainer: Trainer) -> None:
        sae = trainer.finished(layer)
        if not (sae.W_enc.isfinite().all() and sae.W_dec.isfinite().all()):
            raise InputError(f"layer {layer} diverged. Train with a lower --lr, in a new folder.")
        self.publish(self.saved(layer), lambda draft: write_saelens(sae, draft, self.metadata))
        shutil.rmtree(self.work / str(layer), ignore_errors=True)

    def _batches(
        self, layers: Sequence[int], start: int
    ) -> Iterator[tuple[int, dict[int, Tensor], Tensor]]:
        """From step `start` on: the step, the buffer, and that step's rows in it."""
        buffer: dict[int, Tensor] = {}
        held = None
        for current in self.schedule.passes:
            if current.steps.stop <= start:
                continue
            size = sum(self.source.sizes[block] for block in current.blocks)
            if current.blocks != held:
                buffer.clear()
                self._fill(buffer, current, layers, size)
                held = current.blocks
            rng = np.random.default_rng([self.schedule.recipe.seed, 1, current.steps.start])
            batches = np.array_split(rng.permutation(size), len(current.steps))
            for step, rows in zip(current.steps, batches, strict=True):
                yield step, buffer, torch.from_numpy(rows)

    def _fill(
        self, buffer: dict[int, Tensor], current: Pass, layers: Sequence[int], size: int
    ) -> None:
        parts: Iterable[dict[int, Tensor]] = self.source.read(current.blocks, layers)
        if self._spilled:
            parts = ({i: load_file(self._block(i, b))["x"] for i in layers} for b in current.blocks)
        with progress_bar("filling the buffer", size, unit="tokens") as bar:
            bar.leave, start = False, 0
            for part in parts:
                for layer, x in part.items():
                    if layer not in buffer:
                        buffer[layer] = x.new_empty(size, x.shape[1])
                    buffer[layer][start : start + len(x)] = x
                start += len(x)
                bar.update(len(x))

    def _block(self, layer: int, block: int) -> Path:
        return self.work / str(layer) / f"{block}.safetensors"

    def _spill(self, layers: Sequence[int]) -> bool:
        """Put a buffer that is filled only once on disk, if there is room, to survive a stop."""
        sizes = self.source.sizes
        blocks = range(len(sizes))
        done = {b for b in blocks if all(self._block(layer, b).exists() for layer in layers)}
        rows = sum(sizes[block] for block in blocks if block not in done)
        if 4 * rows * self.source.d_model * len(layers) > shutil.disk_usage(self.folder).free / 2:
            return False

        def work(pending: Iterator[int]) -> Iterator[int]:
            todo = list(pending)
            for block, part in zip(todo, self.source.read(todo, layers), strict=True):
                for layer, x in part.items():
                    tensors = {"x": x.contiguous()}
                    self.publish(self._block(layer, block), partial(save_file, tensors))
                yield block

        run_units(
            blocks, done=done, work=work, label="running the model", sizes=sizes, unit="tokens"
        )
        return True


def layers_that_fit(schedule: Schedule, d_model: int, device: torch.device) -> int:
    """How many layers can train side by side. Refuses an autoencoder that cannot train at all."""
    weights = 2 * 4 * schedule.recipe.n_latents * d_model
    state, buffer = 3 * weights, 4 * schedule.buffer_rows * d_model  # with Adam's two moments
    host = free_bytes(torch.device("cpu"))
    needs = [(state + buffer, 2 * weights, host)]  # each layer, gradients and the like, room
    if device.type != "cpu":
        needs = [(state, 2 * weights, free_bytes(device)), (buffer, state, host)]
    for each, shared, room in needs:
        if each + shared > room:
            raise InputError(
                f"training needs {human_bytes(each + shared)} of memory, and {human_bytes(room)} "
                "is free. Use fewer --latents or a smaller --buffer."
            )
    return max(1, min((room // 2 - shared) // each for each, shared, room in needs))
