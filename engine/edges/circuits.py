"""Running a circuit: every edge outside it carries its value from the corrupted run."""

import numpy as np
import torch
from torch import Tensor

from tailrace.engine.edges.contrast import Contrast
from tailrace.engine.request import Ints
from tailrace.kernels.tree_attention import to_device


def measure_circuit(contrast: Contrast, edges: Ints) -> Tensor:
    """The measure [lines] of the clean run, when all edges but these carry their corrupted values.

    A target reads the corrupted residual, and by each of its edges in the circuit, how far that
    source has moved from its corrupted output. A target with no such edge need not be computed.
    """
    graph, runs, corrupted = contrast.graph, contrast.runs, contrast.corrupted
    kept = np.zeros(graph.is_edge.shape, np.float32)
    kept.flat[np.flatnonzero(graph.is_edge)[edges]] = 1
    # By source, each [lines, 1, rows, d_model].
    moved = {0: runs.embed(corrupted=False).float() - corrupted[0]}

    def read(x: Tensor, targets: Ints) -> Tensor:
        """[lines, targets, rows, d_model]"""
        sources = [source for source in moved if kept[targets, source].any()]
        if not sources:
            return x.float().expand(-1, len(targets), -1, -1)
        weights = to_device(kept[targets][:, sources], runs.device)
        stacked = torch.cat([moved[source] for source in sources], 1)
        return x + torch.unflatten(weights @ stacked.flatten(2), 2, x.shape[2:])

    for block in contrast.blocks:
        number, x = block.number, corrupted[block.number]
        start, mlp = graph.first_target(number), graph.mlp_target(number)
        if len(live := np.flatnonzero(kept[start:mlp].any(1))):
            inputs = block.ungrouped(block.head_inputs(corrupted))
            inputs[..., to_device(live, runs.device), :] = block.project_apart(
                read(x, start + live), live
            )
            z = block.attend_apart(runs, x, inputs)
            heads = block.head_changes(block.of(corrupted, "attn.hook_z"), z).unbind(-2)
            moved |= enumerate(heads, graph.first_source(number))
        if kept[mlp].any():
            output = block.mlp(read(block.mlp_input(corrupted), np.array([mlp])))
            moved[graph.first_source(number + 1) - 1] = output - block.of(corrupted, "hook_mlp_out")
    last = read(corrupted[graph.depth], np.array([len(kept) - 1]))
    return contrast.measure(runs.scored(last))[:, 0]
