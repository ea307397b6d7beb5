"""A stage: consecutive layers of a model on one device, and its part of a pass."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from tailrace.engine.errors import ModelError
from tailrace.engine.models.checkpoint import Checkpoint
from tailrace.engine.models.weights import Weights
from tailrace.engine.request import Output
from tailrace.engine.tree.batch import Batch
from tailrace.engine.tree.graphs import Graphs, cuda_recorder
from tailrace.engine.tree.kv_cache import Tables
from tailrace.engine.tree.plan import Plan, split
from tailrace.kernels.log_probs import log_probs, vocabulary_logits

Emit = Callable[[Tensor], object]


@dataclass
class Trace:
    """What the backward pass needs of one batch. It holds no weights."""

    nodes: range
    inputs: dict[int, Tensor] = field(default_factory=dict)  # each block's, for the forks' rows
    tables: dict[int, Tensor] = field(default_factory=dict)  # each block's keys and values
    seed: Tensor | None = None  # the scores' gradient at the last layer


@dataclass
class Pass:
    """One stage's state while it runs one plan, and then its result."""

    plan: Plan
    output: Output = field(default_factory=Output)  # still on the device
    tape: list[Trace] = field(default_factory=list)
    ancestors: dict[int, Tensor] = field(default_factory=dict)  # the next batch's keys and values
    sources: dict[int, Tensor] = field(default_factory=dict)  # what forks will be born from
    log_probs: Tensor | None = None


class Stage:
    """Makes `layers`: `range(0, depth + 1)` is the whole model, with its embedding and head."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        layers: range,
        device: torch.device,
        dtype: torch.dtype,
        *,
        streamed: Weights | None = None,
    ) -> None:
        self.checkpoint, self.layers, self.device = checkpoint, layers, device
        self.weights = streamed or Weights(checkpoint, layers, device, dtype)
        self.cache: dict[int, Tensor] = {}  # layer -> [slots, 2, kv_heads, d_head]
        self.graphs: Graphs | None = None  # for a schedule whose weights stay in place
        if device.type == "cuda" and len(layers):
            self.graphs = Graphs(self.weights, cuda_recorder(device))
        self.max_rows: int | None = None  # set once a batch has run out of memory

    @torch.no_grad()
    def run(
        self,
        plan: Plan,
        inputs: Iterator[Tensor] | None = None,
        emit: Emit | None = None,
        progress: Callable[[float], object] | None = None,
    ) -> Pass:
        """Run a plan that reaches this stage.

        `inputs` gives each batch [rows, d_model] from the stage before. `emit` takes each for the
        stage after, if the plan reaches that one.
        """
        state = self._begin(plan)
        for (start, stop), rows in zip(pairwise(plan.cuts), plan.batch_rows, strict=True):
            hidden = None if inputs is None else next(inputs).to(self.device, non_blocking=True)
            hidden = self._run_within_memory(state, range(start, stop), rows, hidden)
            if emit is not None and plan.depth >= self.layers.stop:
                emit(hidden)
            if progress is not None:
                progress(stop / plan.cuts[-1])
        if state.log_probs is not None:
            # Summed along rows, not by index_add, whose order on a GPU differs from run to run.
            counts = np.bincount(plan.target_scores).tolist()
            padded = torch.nn.utils.rnn.pad_sequence(list(state.log_probs.split(counts)), True)
            state.output.scores = padded.sum(1)
        state.ancestors, state.sources = {}, {}
        return state

    def _begin(self, plan: Plan) -> Pass:
        def empty(rows: int, width: int, dtype: torch.dtype) -> Tensor:
            return torch.empty(rows, width, device=self.device, dtype=dtype)

        state, d_model = Pass(plan), self.checkpoint.d_model
        for layer in self.layers:
            if layer in plan.taps and plan.pools is not None:
                groups = int(plan.pools.max()) + 1
                state.output.residuals[layer] = empty(groups, d_model, torch.float32).zero_()
            elif layer in plan.taps:
                state.output.residuals[layer] = empty(len(plan.taps[layer]), d_model, plan.dtype)
            if layer in plan.changes:
                state.sources[layer] = empty(len(plan.changes[layer].copied), d_model, plan.dtype)
        if self.checkpoint.depth in self.layers:
            if len(plan.target_nodes):
                state.log_probs = torch.empty(len(plan.target_nodes), device=self.device)
            if rows := len(plan.logit_nodes):
                state.output.logits = empty(rows, self.checkpoint.vocab_size, torch.float32)
        return state

    def _run_within_memory(
        self, state: Pass, nodes: range, rows: int, hidden: Tensor | None
    ) -> Tensor:
        """Run a batch, in smaller pieces if it does not fit. A failed try leaves nothing behind."""
        plan = state.plan
        cuts = split(plan.computed, plan.may_cut, nodes, self.max_rows or rows)
        if len(cuts) == 2:
            try:
                return self._run_batch(state, Batch(plan, nodes, self.weights, self.device), hidden)
            except (RuntimeError, MemoryError) as error:
                if not out_of_memory(error):
                    raise
            self.max_rows = -(-rows // 2)
            cuts = split(plan.computed, plan.may_cut, nodes, self.max_rows)
            if len(cuts) == 2:
                self.max_rows = None
                raise ModelError(
                    f"{self.device} is out of memory even for the smallest batch. "
                    "Set --memory below what is free, or use more --stages."
                )
        pieces, done = [], 0
        for start, stop in pairwise(cuts):
            count = int(plan.computed[start:stop].sum())
            piece = None if hidden is None else hidden[done : done + count]
            pieces.append(self._run_within_memory(state, range(start, stop), count, piece))
            done += count
        return torch.cat(pieces)

    def _run_batch(self, state: Pass, batch: Batch, hidden: Tensor | None) -> Tensor:
        plan, rows = state.plan, batch.rows
        if hidden is None:
            tokens, positions = batch.tensor(plan.tokens[rows]), batch.tensor(plan.positions[rows])
            hidden = self.weights.embed(tokens, positions, plan.dtype)
        else:
            hidden = hidden.clone()  # it is changed in place, and may be needed for another try
        tables = Tables(self.cache, state.ancestors, batch)
        frame = self.graphs and self.graphs.frame(batch, np.ones(len(rows), bool))
        trace, pooled = Trace(batch.nodes), {}
        for layer in range(self.layers.start, min(self.layers.stop, plan.depth + 1)):
            if layer > 0 and (batch.entering(layer).any() or tables.carries):
                table = tables.open(layer)
                if plan.gradients and (batch.entering(layer) & batch.forks).any():
                    trace.inputs[layer], trace.tables[layer] = hidden[batch.fork_rows], table
                hidden = (
                    frame.run(layer, hidden, table) if frame else batch.run(layer, hidden, table)
                )
                tables.close(layer, table)
            self._edit(state, batch, layer, hidden)
            if layer in plan.taps and (found := batch.find(plan.taps[layer])):
                values, residuals = hidden.index_select(0, found[1]), state.output.residuals[layer]
                if plan.pools is None:
                    residuals.index_copy_(0, found[0], values)
                else:
                    groups, shares = (x[found[0]] for x in batch.pools)
                    pooled[layer] = residuals.index_add(0, groups, values * shares[:, None])
        if self.checkpoint.depth in self.layers:
            self._predict(state, batch, hidden, trace)
        state.ancestors = tables.carried
        state.output.residuals |= pooled
        if plan.gradients:
            state.tape.append(trace)
        return hidden

    def _edit(self, state: Pass, batch: Batch, layer: int, hidden: Tensor) -> None:
        plan = state.plan
        if changes := plan.changes.get(layer):
            sources = state.sources[layer]
            if found := batch.find(changes.sources):
                sources[found[0]] = hidden[found[1]]
            if found := batch.find(changes.copied):
                hidden[found[1]] = sources[found[0]]
            if found := batch.find(changes.replaced):
                hidden[found[1]] = batch.tensor(changes.replacements.numpy())[found[0]].to(hidden)
            if found := batch.find(changes.shifted):
                shifts = batch.tensor(changes.shifts.numpy())[found[0]]
                hidden[found[1]] = (hidden[found[1]] + shifts).to(hidden)

    def _predict(self, state: Pass, batch: Batch, hidden: Tensor, trace: Trace) -> None:
        plan = state.plan
        if state.output.logits is not None and (found := batch.find(plan.logit_nodes)):
            normed = self.weights.head.normalize(hidden[found[1]]).to(hidden)
            state.output.logits[found[0]] = vocabulary_logits(normed, self.weights.head)
        which = np.flatnonzero(np.isin(plan.target_nodes, batch.rows))
        if state.log_probs is None or not len(which):
            return
        nodes, inverse = np.unique(plan.target_nodes[which], return_inverse=True)
        rows = batch.tensor(np.searchsorted(batch.rows, nodes))
        targets = batch.tensor(inverse), batch.tensor(plan.target_tokens[which])
        with torch.set_grad_enabled(plan.gradients):
            x = hidden[rows].requires_grad_(plan.gradients)
            values = log_probs(x, self.weights.head, *targets)
            if plan.gradients:
                (gradient,) = torch.autograd.grad(values.sum(), x)
                trace.seed = torch.zeros_like(hidden).index_copy_(0, rows, gradient)
        state.log_probs[batch.tensor(which)] = values

    @torch.no_grad()
    def backward(self, state: Pass, gradient: Tensor | None = None) -> Tensor:
        """Fill `state.output.gradients`, recomputing one block at a time for the forks' rows.

        `gradient` [the plan's rows, d_model] is what the stage after returned; the last has none.
        """
        plan, d_model = state.plan, self.checkpoint.d_model
        if gradient is None:
            shape = int(plan.computed.sum()), d_model
            gradient = torch.zeros(shape, device=self.device, dtype=plan.dtype)
        gradient = gradient.to(self.device, copy=True)
        for layer, residuals in state.output.residuals.items():
            state.output.gradients[layer] = torch.full_like(
                residuals, torch.nan, dtype=torch.float32
            )
        done = 0
        for trace in state.tape:
            batch = Batch(plan, trace.nodes, self.weights, self.device)
            self._backward_batch(state, batch, trace, gradient[done : done + len(batch.rows)])
            done += len(batch.rows)
        return gradient

    def _backward_batch(self, state: Pass, batch: Batch, trace: Trace, gradient: Tensor) -> None:
        plan = state.plan
        if trace.seed is not None:
            gradient.copy_(trace.seed)
        forks = batch.fork_rows
        frame = self.graphs and self.graphs.frame(batch, batch.forks, backward=True)
        for layer in reversed(self.layers):
            if layer in plan.taps:
                nodes = plan.taps[layer]
                if found := batch.find(np.where(plan.born[nodes] >= 0, nodes, -1)):
                    state.output.gradients[layer][found[0]] = gradient[found[1]].float()
            if layer not in trace.inputs:
                continue
            x, table = trace.inputs.pop(layer), trace.tables.pop(layer)
            if frame:
                gradient[forks] = frame.run(layer, x, table, gradient[forks])
            elif step := batch.step(layer, chosen := batch.entering(layer) & batch.forks):
                x = x[batch.tensor(np.flatnonzero(chosen[batch.forks]))]
                gradient[step.rows] = step.backward(layer, x, table, gradient[step.rows])


def out_of_memory(error: BaseException) -> bool:
    on_a_cpu = "allocate memory" in str(error)  # torch raises a plain RuntimeError there
    return on_a_cpu or isinstance(error, torch.OutOfMemoryError | MemoryError)
