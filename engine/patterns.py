"""Attention patterns, on any executor and with any attention kernel.

No fast kernel holds a pattern. But a head's output is its pattern times its values, so with values
that are one-hot the output is the pattern, as the model's own masks, caps and sinks make it.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from tailrace.engine.anatomy.model_sites import ModelSites
from tailrace.engine.edits import Edit
from tailrace.engine.errors import ModelError
from tailrace.engine.request import Ints, Request
from tailrace.engine.scoring import RunsRequests
from tailrace.engine.sites import Hook


def attention_pattern(
    model: RunsRequests,
    sites: ModelSites,
    ids: Ints,
    block: int,
    edits: Sequence[Edit],
    float32: bool,
) -> Tensor:
    """A block's weights for one prompt, float32 [heads, queries, keys]."""
    z, v = sites.expand([str(Hook(block, name)) for name in ("attn.hook_z", "attn.hook_v")])
    if (mixing := sites.block(block).mixing) is None:
        raise ModelError(f"{z} is not a weighted mean of {v}, so no pattern can be read from it.")
    length, shape = len(ids), sites.shape(v)
    # Each fork shows a head's width of keys, less the last channel, which takes all the others.
    width = shape[1] - 1
    channels = [torch.arange(length) - first for first in range(0, length, width)]
    probes = [F.one_hot(x.where((x >= 0) & (x < width), width), width + 1) for x in channels]
    if mixing == "gated":  # with values that are all ones, the output is the gates
        probes.append(torch.ones_like(probes[0]))
    earlier = [
        one.edit.only_at(one.site)
        for one in sites.bind(edit.on_prompt(length, 0) for edit in edits)
        if one.site != z and sites.in_order([one.site, z])[0] != z
    ]
    forks = [
        [*earlier, Edit(site=v, positions=range(length), replace=x[:, None].expand(-1, *shape))]
        for x in probes
    ]
    request = Request(
        sequences=[ids] * len(forks),
        sites=[z],
        taps=[(fork, position) for fork in range(len(forks)) for position in range(length)],
        edits=dict(enumerate(forks)),
        float32=float32,
    )
    [output] = model.run([request])
    weights: Tensor = output.activations[z].float().unflatten(0, (len(forks), length))
    if mixing == "gated":
        weights = weights[:-1] / weights[-1]
        weights /= weights.sum(-1, keepdim=True)
    # From [forks, queries, heads, channels]
    return weights[..., :width].permute(2, 1, 0, 3).flatten(2)[..., :length].contiguous()
