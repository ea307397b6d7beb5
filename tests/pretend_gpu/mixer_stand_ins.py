"""Host versions of the kernels for a tree's convolution and recurrence."""

from typing import Any

import torch

from tailrace.kernels.recurrence import RecurrenceRule, step


def convolve_rows(*arguments: Any, HAS_BIAS: bool, **constants: Any) -> None:
    table, ancestors, weight, bias, out = arguments[:5]
    windows = table[ancestors].float().masked_fill((ancestors < 0)[..., None], 0)
    out[:] = (windows * weight.flip(1).T).sum(1) + (bias if HAS_BIAS else 0)


def walk_chain(*arguments: Any, **constants: Any) -> None:
    """It is not told its grid, so the launch of the first depth walks every chain, in order."""
    query, table, states, out, offsets, befores, rows, queries, afters, first, scale = arguments
    names = "HEADS", "KEY_HEADS", "D_KEY", "D_VALUE", "DELTA", "NORMALISES"
    rule = RecurrenceRule._make([*(constants[name] for name in names), scale])
    for chain, before in enumerate(() if first else befores.tolist()):
        state = states[before][None].clone() if before >= 0 else torch.zeros(1, *rule.state_shape)
        for entry in range(offsets[chain], offsets[chain + 1]):
            number, update = queries[entry], rule.unpack(table[rows[entry]][None])
            output = step(state, query[number][None] if number >= 0 else update.key, update, rule)
            if number >= 0:
                out[number] = output[0]
            if afters[entry] >= 0:
                states[afters[entry]] = state[0]
