"""A stage: consecutive layers of a model on one device, and its part of a pass."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor

from tailrace.engine.computing import computing_on, no_room
from tailrace.engine.models.checkpoint import Checkpoint
from tailrace.engine.models.weights import Weights
from tailrace.engine.tree.backward import Tape
from tailrace.engine.tree.batch import Batch
from tailrace.engine.tree.blocks import blocks_for
from tailrace.engine.tree.graphs import CudaRecorder, Graphs
from tailrace.engine.tree.hooks import Hooks
from tailrace.engine.tree.kv_cache import KVCache, PrefixPool
from tailrace.engine.tree.plan import Plan, split
from tailrace.engine.tree.predict import predict
from tailrace.engine.tree.state import Empty, OutputBuffers, PassState
from tailrace.kernels.checks import out_of_memory
from tailrace.kernels.tree_attention import to_device

_MORE_ROOM = "Set --memory below what is free, or use more --stages."


class Stage:
    """Makes `layers`: `range(0, depth + 1)` is the whole model, with its embedding and head.

    A schedule that streams weights gives its own as `streamed`, and sets `layers` for each turn.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        layers: range,
        device: torch.device,
        dtype: torch.dtype,
        *,
        streamed: Weights | None = None,
    ) -> None:
        self.checkpoint, self.layers, self.device, self.dtype = checkpoint, layers, device, dtype
        self.weights = streamed or Weights(checkpoint, layers, device, dtype)
        self.weights_stay = streamed is None
        self.pool = PrefixPool(checkpoint.mixings, torch.empty(0, device=device, dtype=dtype))
        self.graphs: Graphs | None = None
        if device.type == "cuda" and self.weights_stay and self.weights.suits_graphs:
            buffers = OutputBuffers(checkpoint, layers, device)
            self.graphs = Graphs(buffers, partial(CudaRecorder, device))
        # For each (precision, with gradients) that has run out of memory, the rows that fit.
        self.max_rows: dict[tuple[torch.dtype, bool], int] = {}

    def run(
        self,
        plan: Plan,
        inputs: Iterator[Tensor] | None = None,
        emit: Callable[[Tensor], object] | None = None,
        progress: Callable[[float], object] | None = None,
        empty: Empty | None = None,
    ) -> PassState:
        """Run a plan that reaches this stage. The work is queued, and the device is not waited for.

        `inputs` gives each batch [rows, d_model] from the stage before. `emit` takes each for the
        stage after, if the plan reaches that one. `empty` makes the residuals' buffers.
        """
        state = PassState(plan)
        buffers = OutputBuffers(self.checkpoint, self.layers, self.device, empty)
        with self.computing():
            for start, stop in pairwise(plan.cuts):
                hidden = None if inputs is None else next(inputs).to(self.device, non_blocking=True)
                hidden = self._run_within_memory(state, buffers, range(start, stop), hidden)
                if emit is not None and plan.depth >= self.layers.stop:
                    emit(hidden)
                if progress is not None:
                    progress(stop / plan.cuts[-1])
            buffers.give(state)  # a plan with no rows has had none
            state.sum_up()
        return state

    def backward(self, state: PassState, gradient: Tensor | None = None) -> Tensor:
        """Fill `state.output.gradients`, and return the gradient for the stage before.

        `gradient` [the plan's rows, d_model] is what the stage after returned; the last has none.
        A stage that is the whole model has done all this in `run`.
        """
        if not state.tapes:
            return torch.empty(0)
        tapes, state.tapes = state.tapes, []
        with self.computing():
            if gradient is None:
                gradient = torch.cat([self._seed(tape) for tape in tapes])
            else:
                gradient = gradient.to(self.device, copy=True)
            parts = gradient.split([tape.batch.n_rows for tape in tapes])
            for tape, part in zip(tapes, parts, strict=True):
                tape.backward(part, state.output.gradients)
        return gradient

    def _run_batch(self, state: PassState, batch: Batch, hidden: Tensor | None) -> Tensor:
        """The batch's rows at this stage's last layer. If it fails, it can be run again."""
        hooks, kv_cache = Hooks(state, self.weights), KVCache(self.pool, state.ancestors)
        tape = Tape(batch, keeps_activations=self._keeps_activations(batch))
        hidden = torch.empty(0) if hidden is None else hidden.clone()  # it is changed in place

        for block in blocks_for(self.weights, batch, hooks.inputs(batch), tape):
            with hooks.at(block, batch):
                hidden = block(hidden, attend=kv_cache.attend(block, batch))

        tape.seed = predict(hooks, batch, hidden)
        if batch.plan.gradients:
            self._differentiate(state, tape)
        state.ancestors = kv_cache.carried
        state.output.activations |= hooks.pooled
        return hidden

    def _differentiate(self, state: PassState, tape: Tape) -> None:
        """Run the tape backward at once if this is the whole model, and otherwise keep it."""
        if len(self.layers) > self.checkpoint.depth:
            tape.backward(self._seed(tape), state.output.gradients)
            return
        if sum(each.nbytes for each in (*state.tapes, tape)) > state.plan.limits.backward_bytes:
            tape.offload()
        state.tapes.append(tape)

    def _seed(self, tape: Tape) -> Tensor:
        """The scores' gradient at the last layer, which is zero in a batch that scores nothing."""
        if tape.seed is not None:
            return tape.seed
        shape = tape.batch.n_rows, self.checkpoint.d_model
        return torch.zeros(shape, device=self.device, dtype=tape.batch.plan.dtype)

    def _keeps_activations(self, batch: Batch) -> bool:
        """Whether all its blocks' activations together are no more than a full batch's in one.

        Activations refer to their weights, so streamed or upcast ones could never be freed.
        """
        plan = batch.plan
        if not (plan.gradients and self.weights_stay and plan.dtype == self.dtype):
            return False
        alone = len(batch.nodes) == len(plan.ends)
        return alone and batch.taped_rows <= plan.limits.batch_rows

    def _run_within_memory(
        self, state: PassState, buffers: OutputBuffers, nodes: range, hidden: Tensor | None
    ) -> Tensor:
        """Run a batch, in smaller pieces if it does not fit."""
        plan = state.plan
        most_rows = self.max_rows.get((plan.dtype, plan.gradients), len(nodes))
        cuts = split(plan.computed, plan.may_cut, nodes, most_rows)
        if len(cuts) == 2:
            try:
                return self._run_nodes(state, buffers, nodes, hidden)
            except (RuntimeError, MemoryError) as error:
                if not out_of_memory(error):
                    raise
            # Only now, since the error held the failed tensors.
            cuts = self._make_room(state, nodes)
        pieces, done = [], 0
        for start, stop in pairwise(cuts):
            count = plan.count_rows(range(start, stop))
            piece = None if hidden is None else hidden[done : done + count]
            pieces.append(self._run_within_memory(state, buffers, range(start, stop), piece))
            done += count
        return torch.cat(pieces) if plan.depth >= self.layers.stop else pieces[-1]

    def _make_room(self, state: PassState, nodes: range) -> list[int]:
        """Drop the graphs, or else halve the batch, or else move the output to the host.

        Returns the cuts at which to try `nodes` again.
        """
        plan, uncut = state.plan, [nodes.start, nodes.stop]
        if self.graphs is not None and self.graphs.clear():
            return uncut
        half = -(-plan.count_rows(nodes) // 2)
        if (cuts := split(plan.computed, plan.may_cut, nodes, half)) != uncut:
            self.max_rows[plan.dtype, plan.gradients] = half
            return cuts
        self.max_rows.pop((plan.dtype, plan.gradients), None)  # the batches were not at fault
        before, state.output = state.output, state.output.cpu()
        if state.output is before:
            raise no_room(self.device, _MORE_ROOM)
        return uncut

    def _run_nodes(
        self, state: PassState, buffers: OutputBuffers, nodes: range, hidden: Tensor | None
    ) -> Tensor:
        """Run one batch: by a graph if it is a small plan that has one, and otherwise plainly."""
        plan, graphs = state.plan, self.graphs
        if self.pool.reserve(plan, self.layers) and graphs is not None:
            graphs.clear()
        if graphs is not None and len(nodes) == len(plan.ends) and plan.dtype == self.dtype:
            replayed = graphs.run(state, hidden, self._run_batch)
            if replayed is not None:
                return replayed
        buffers.give(state)
        batch = Batch(plan, nodes, self.layers, self.checkpoint.depth)
        batch.indices.tensor = to_device(batch.indices.joined(), self.device)
        return self._run_batch(state, batch, hidden)

    def computing(self) -> AbstractContextManager[None]:
        """The modes in which this stage's tensor work is done."""
        return computing_on(self.device, _MORE_ROOM)
