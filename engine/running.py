"""A checkpoint, and the schedule that runs requests and generations through it."""

import os
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import fields
from functools import cached_property
from typing import Literal, Self

import torch

from tailrace.engine.decode.generation import Completion, Continuation, Decoding
from tailrace.engine.edits import Edit
from tailrace.engine.models.checkpoint import Checkpoint
from tailrace.engine.parallel.placement import Placement
from tailrace.engine.parallel.schedule import Schedule
from tailrace.engine.precision import SMALL_EDIT, require_finite, smallest_edit
from tailrace.engine.request import Ints, Output, Request
from tailrace.engine.selfcheck.verdict import ExecutorVerdict
from tailrace.engine.settings import ModelSettings
from tailrace.engine.vllm.settings import VllmSettings


class RunningModel:
    """The part of a `Model` that jobs build on. It knows token ids, and no text."""

    def __init__(
        self, checkpoint: Checkpoint, placement: Placement, vllm: VllmSettings | None = None
    ) -> None:
        self.checkpoint, self.placement, self.vllm = checkpoint, placement, vllm
        self.backend: Literal["native", "vllm"] = "vllm" if vllm else "native"
        self.dtype = placement.precision(checkpoint)

    @classmethod
    def named(cls, name: str | os.PathLike[str] | Checkpoint, settings: ModelSettings) -> Self:
        """The model of a hub name or a folder. Its weights are read when it is first run."""
        backend = settings.backend or "native"
        vllm = VllmSettings.of(backend, settings.tensor_parallel, settings.vllm_options)
        placement = Placement(**{f.name: getattr(settings, f.name) for f in fields(Placement)})
        if not isinstance(name, Checkpoint):
            adapter = os.fspath(settings.adapter) if settings.adapter else None
            name = Checkpoint(os.fspath(name), settings.revision, adapter)
        return cls(name, placement, vllm)

    def __repr__(self) -> str:
        shape = f"{self.checkpoint.depth} blocks of {self.checkpoint.d_model}"
        return f"<tailrace model {self.checkpoint.name}: {shape}, {self.dtype}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @cached_property
    def schedule(self) -> Schedule:
        """What runs requests on the devices. Asking for it loads the weights."""
        return (
            self.vllm.schedule(self.checkpoint, self.placement)
            if self.vllm
            else self.placement.schedule(self.checkpoint)
        )

    @property
    def executor(self) -> Literal["tree", "plain", "vllm"]:
        """What runs the model: the token tree, its own forward pass, or vLLM."""
        return "vllm" if self.vllm else self._verdict.executor

    @property
    def executor_reason(self) -> str:
        """Why the model has its executor, as a clause that can follow "because"."""
        return "it was asked for" if self.vllm else self._verdict.reason

    @cached_property
    def _verdict(self) -> ExecutorVerdict:
        return self.placement.verdict(self.checkpoint)

    def close(self) -> None:
        """Free the weights. They are read again if the model is run again."""
        if schedule := vars(self).pop("schedule", None):
            schedule.close()
            torch.cuda.empty_cache()  # or no other process could use the memory

    def run(self, requests: Iterable[Request]) -> Generator[Output, None, None]:
        """Each request's output, in order. A schedule may read some requests ahead."""
        if self.checkpoint.in_memory:
            self.checkpoint.require_unchanged()
        with closing(self.schedule.run(requests)) as outputs:
            for output in outputs:
                require_finite(output, self.dtype)
                yield output

    def run_one(self, request: Request) -> Output:
        """The output of one request."""
        (output,) = self.run([request])
        return output

    def complete(
        self, continuations: Iterable[Continuation], decoding: Decoding
    ) -> Generator[Completion, None, None]:
        """Each sequence's new tokens, in order. The input is read only as it is needed."""
        if self.checkpoint.in_memory:
            self.checkpoint.require_unchanged()
        yield from self.schedule.complete(continuations, decoding)

    def needs_float32(self, edit_size: float = 0.0) -> bool:
        """Whether the model's precision would blur an edit's effect. Every job asks here.

        Where it would, the edited run and its baseline must both be computed in float32.

        Args:
            edit_size: The edit's norm, as a share of the residual's. The default stands for
                anything that is too fine for half precision, such as a finite difference.
        """
        return self.dtype != torch.float32 and edit_size < SMALL_EDIT

    def blurs(self, edits: Sequence[Edit], prompts: Sequence[Ints]) -> bool:
        """Whether one of `edits` needs float32, as measured on some of these prompts' token ids."""
        if not edits or not self.needs_float32():
            return False
        sites = self.checkpoint.sites
        for edit in edits:
            sites.check_edit(edit, min(map(len, prompts)))
        return self.needs_float32(smallest_edit(self.run, sites, edits, prompts))
