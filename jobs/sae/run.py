"""A training run in its folder: the shuffle buffer, the loop, and what is saved to resume it.

_training.json       what it was started with
layer_12/            a finished autoencoder, as SAELens keeps one, and quality.json
                     (that of another site has the site's name)
.work/               optimiser states and buffered rows, until their layers are finished
"""

import contextlib
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tailrace.engine.parallel.devices import free_bytes
from tailrace.engine.sites import Site
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.progress import progress_bar
from tailrace.jobs.core.runner import run_units
from tailrace.jobs.sae.formats import write_saelens
from tailrace.jobs.sae.schedule import BufferFill, TrainingSchedule
from tailrace.jobs.sae.sources import ModelRows, RowSource
from tailrace.jobs.sae.trainer import SAETrainer
from tailrace.store.io.files import PARTIAL, human_bytes
from tailrace.store.segment import site_words
from tailrace.store.tensors import load_tensors, save_tensors

SAVE_SECONDS = 20.0
_SAVING_SHARE = 0.05  # of the time, at most


class _TrainingBatch(NamedTuple):
    step: int
    buffer: dict[Site, Tensor]  # by layer
    rows: Tensor  # this step's places in the buffer


class TrainingRun:
    def __init__(
        self,
        folder: Path,
        source: RowSource,
        schedule: TrainingSchedule,
        device: torch.device,
        metadata: dict[str, Any],
    ) -> None:
        self.folder, self.source, self.schedule = folder, source, schedule
        self.device, self.metadata = device, metadata
        self.work = folder / ".work"
        self._spilled = False

    def saved(self, layer: Site) -> Path:
        return self.folder / (layer if isinstance(layer, str) else f"layer_{layer}")

    def train(self, layers: Sequence[Site]) -> None:
        """Finish those of `layers` that are not finished."""
        todo = [layer for layer in layers if not self.saved(layer).exists()]
        size = self._prepare(todo) if todo else 1
        steps = self.schedule.config.steps
        done = (len(layers) - len(todo)) * steps
        with progress_bar("training", len(layers) * steps, unit="steps", done=done) as bar:
            for start in range(0, len(todo), size):
                self._train_together(todo[start : start + size], bar.update)
        for layer in layers:
            shutil.rmtree(self.work / str(layer), ignore_errors=True)

    def _prepare(self, layers: Sequence[Site]) -> int:
        """Get the rows ready, and return how many layers train side by side."""
        if not isinstance(self.source, ModelRows):
            return 1  # rows that are on disk are read a layer at a time
        self._spilled = self.schedule.fits_buffer and self._spill(layers)
        if not self._spilled:
            _ = self.source.model.schedule  # its weights take their memory first
        together = layers_that_fit(self.schedule, self.source.d_model, self.device)
        return 1 if self._spilled else together  # which then share each run of the model

    def tidy(self) -> None:
        shutil.rmtree(self.work / "drafts", ignore_errors=True)
        for folder in (self.work, self.folder / PARTIAL):
            with contextlib.suppress(OSError):  # it stays while any layer is unfinished
                folder.rmdir()

    def _train_together(self, layers: Sequence[Site], advance: Callable[[int], object]) -> None:
        config = self.schedule.config
        states = {layer: self.work / str(layer) / "state.safetensors" for layer in layers}
        trainers = {
            layer: SAETrainer.load(config, file, self.device)
            for layer, file in states.items()
            if file.exists()
        }
        reached = [trainers[layer].step if layer in trainers else 0 for layer in layers]
        advance(sum(reached))
        due = time.monotonic() + SAVE_SECONDS
        for step, buffer, rows in self._batches(layers, min(reached)):
            for layer in layers:
                if layer not in trainers:
                    trainers[layer] = SAETrainer.begin(config, buffer[layer], self.device)
                if trainers[layer].step == step:
                    trainers[layer].learn(buffer[layer].index_select(0, rows))
                    advance(1)
            if (now := time.monotonic()) >= due:
                for layer, trainer in trainers.items():
                    trainer.save(states[layer])
                due = now + max(SAVE_SECONDS, (time.monotonic() - now) / _SAVING_SHARE)
        for layer in layers:
            self._finish(layer, trainers.pop(layer))

    def _finish(self, layer: Site, trainer: SAETrainer) -> None:
        sae = trainer.finished(layer)
        if not (sae.W_enc.isfinite().all() and sae.W_dec.isfinite().all()):
            raise InputError(f"{site_words(layer)} diverged. Use a lower --lr, and a new folder.")
        draft = self.work / "drafts" / str(layer)
        write_saelens(sae, draft, self.metadata)
        draft.replace(self.saved(layer))  # the folder appears whole
        shutil.rmtree(self.work / str(layer), ignore_errors=True)

    def _batches(self, layers: Sequence[Site], start: int) -> Iterator[_TrainingBatch]:
        """Every batch of the buffer's fill that holds step `start`, and of the later ones."""
        buffer: dict[Site, Tensor] = {}
        held = None
        for current in self.schedule.fills:
            if current.steps.stop <= start:
                continue
            size = sum(self.source.sizes[block] for block in current.blocks)
            if current.blocks != held:
                buffer.clear()
                self._fill(buffer, current, layers, size)
                held = current.blocks
            rng = np.random.default_rng([self.schedule.config.seed, 1, current.steps.start])
            batches = np.array_split(rng.permutation(size), len(current.steps))
            for step, rows in zip(current.steps, batches, strict=True):
                yield _TrainingBatch(step, buffer, torch.from_numpy(rows))

    def _fill(
        self, buffer: dict[Site, Tensor], current: BufferFill, layers: Sequence[Site], size: int
    ) -> None:
        parts: Iterable[dict[Site, Tensor]] = self.source.read(current.blocks, layers)
        if self._spilled:
            parts = (
                {layer: load_tensors(self._block(layer, block)).tensors["x"] for layer in layers}
                for block in current.blocks
            )
        with progress_bar("filling the buffer", size, unit="tokens") as bar:
            bar.leave, start = False, 0
            for part in parts:
                for layer, x in part.items():
                    if layer not in buffer:
                        buffer[layer] = x.new_empty(size, x.shape[1])
                    buffer[layer][start : start + len(x)] = x
                start += len(x)
                bar.update(len(x))

    def _block(self, layer: Site, block: int) -> Path:
        return self.work / str(layer) / f"{block}.safetensors"

    def _spill(self, layers: Sequence[Site]) -> bool:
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
                    save_tensors(self._block(layer, block), {"x": x})
                yield block

        run_units(
            blocks, done=done, work=work, label="running the model", sizes=sizes, unit="tokens"
        )
        return True


def layers_that_fit(schedule: TrainingSchedule, d_model: int, device: torch.device) -> int:
    """How many layers can train side by side. Refuses an autoencoder that cannot train at all."""
    weights = 2 * 4 * schedule.config.n_latents * d_model  # two float32 matrices
    state, buffer = 3 * weights, 4 * schedule.buffer_rows * d_model  # with Adam's two moments
    gradients, host = 2 * weights, torch.device("cpu")
    if device.type == "cpu":
        return _how_many_fit(host, each=state + buffer, shared=gradients)
    return min(
        _how_many_fit(device, each=state, shared=gradients),
        _how_many_fit(host, each=buffer, shared=state),  # a state that is being saved
    )


def _how_many_fit(device: torch.device, *, each: int, shared: int) -> int:
    room = free_bytes(device)
    if each + shared > room:
        raise InputError(
            f"training needs {human_bytes(each + shared)} of memory, and {human_bytes(room)} "
            "is free. Use fewer --latents or a smaller --buffer."
        )
    return max(1, (room // 2 - shared) // each)  # the other half is for the model's passes
