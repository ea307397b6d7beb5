"""A recurrence over a token tree, where each row goes on from its parent's state.

Every row's update comes packed in one `table` [rows, width], as keys and values do for attention.
On a GPU a kernel walks the tree's chains. On a CPU, and for gradients, PyTorch multiplies tiles.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tailrace.kernels import checks
from tailrace.kernels.recurrence import RecurrenceRule, RecurrenceTile, Update, step
from tailrace.kernels.recurrence_layout import Chains, RecurrenceLayout, TileGroup


class Recurred(NamedTuple):
    outputs: Tensor  # [queries, heads, d_value], in the table's precision
    states: Tensor  # [wanted, *rule.state_shape], in float32


def tree_recurrence(
    query: Tensor,
    table: Tensor,
    layout: RecurrenceLayout,
    rule: RecurrenceRule,
    given: Tensor | None = None,
) -> Recurred:
    """For `query` [queries, key_heads, d_key]. `given` holds the states of `layout.given`."""
    needs_gradient = query.requires_grad or table.requires_grad
    if table.is_cuda and not needs_gradient and _kernel_passes(table, rule):
        return by_triton(query, table, layout, rule, given)
    return _in_tiles(query, table, layout, rule, given)


def step_rows(
    states: Tensor, rows: slice | Tensor, query: Tensor, update: Update, rule: RecurrenceRule
) -> Tensor:
    """As `step`, for the sequences whose states are these `rows` of `states`."""
    if states.is_cuda and _kernel_passes(update.value, rule):
        return step_by_triton(states, rows, query, update, rule)
    own = states[rows]
    out = step(own, query, update, rule)
    if isinstance(rows, Tensor):  # a slice was changed in place, but a selection is a copy
        states.index_copy_(0, rows, own)
    return out


def by_triton(
    query: Tensor,
    table: Tensor,
    layout: RecurrenceLayout,
    rule: RecurrenceRule,
    given: Tensor | None,
) -> Recurred:
    from tailrace.kernels.tree_recurrence_triton import launch

    chaining = layout.chaining
    states = table.new_empty(chaining.n_states, *rule.state_shape, dtype=torch.float32)
    if given is not None:
        states[: len(given)] = given
    outputs = launch(query, table, states, chaining.chains, chaining.depths, rule)
    return Recurred(outputs, states.index_select(0, chaining.wanted))


def step_by_triton(
    states: Tensor, rows: slice | Tensor, query: Tensor, update: Update, rule: RecurrenceRule
) -> Tensor:
    """Each sequence is a chain of one row, which leaves its state where it found it."""
    from tailrace.kernels.tree_recurrence_triton import launch

    if isinstance(rows, slice):
        rows = torch.arange(*rows.indices(len(states)), device=states.device)
    numbers = torch.arange(len(rows) + 1, device=states.device)
    chains = Chains(offsets=numbers, befores=rows, rows=numbers, queries=numbers, afters=rows)
    return launch(query, rule.pack(update), states, chains, [range(len(rows))], rule)


def _kernel_passes(like: Tensor, rule: RecurrenceRule) -> bool:
    """Whether the Triton kernel for this rule and this precision equals PyTorch on the device."""

    def trial() -> checks.Comparison:
        # A stem of 5 rows, after the second of which a state is given, with branches of 7 and 3.
        rows, parents = np.arange(15), np.array([*range(-1, 11), 4, 12, 13])
        layout = RecurrenceLayout(
            ends=np.repeat([15, 12, 15], [5, 7, 3]),
            parents=parents,
            queries=rows[3:],
            wanted=rows[-1:],
            given=rows[1:2],
            device=like.device,
        )
        q, k = checks.noise(2, 15, rule.key_heads, rule.d_key, like=like)
        v = checks.noise(15, rule.heads, rule.d_value, like=like, seed=1)
        rate, decay = checks.noise(2, 15, rule.heads, like=like.new_empty(0).float(), seed=2)
        table = rule.pack(Update(k, v, rate.sigmoid(), -decay.abs()))
        given = checks.noise(1, *rule.state_shape, like=decay, seed=3)
        actual = by_triton(q[3:], table, layout, rule, given)
        expected = _in_tiles(q[3:], table.float(), layout, rule, given)
        # By token, since one head's output may be a small difference of large terms.
        found, right = ([x.flatten(1) for x in each] for each in (actual, expected))
        return checks.Comparison(found, right, checks.TOLERANCES[like.dtype])

    return checks.passes("tree recurrence", like.device, trial, variant=(like.dtype, rule))


def _in_tiles(
    query: Tensor,
    table: Tensor,
    layout: RecurrenceLayout,
    rule: RecurrenceRule,
    given: Tensor | None,
) -> Recurred:
    numbers, outputs = layout.tiling.states, []
    wanted = table.new_empty(len(numbers), *rule.state_shape, dtype=torch.float32)
    n_made = 0

    def keep(made: Tensor) -> None:
        """A long prompt makes many states on its way, so each is let go unless it is wanted."""
        nonlocal n_made
        for place in np.flatnonzero((n_made <= numbers) & (numbers < n_made + len(made))).tolist():
            wanted[place] = made[numbers.item(place) - n_made]
        n_made += len(made)

    states = [] if given is None else [given]  # those of the depth before
    if given is not None:
        keep(given)
    for groups in layout.tiling.depths:
        before, states = torch.cat(states) if len(states) > 1 else next(iter(states), None), []
        for group in groups:
            tile = _tile_of(group, table, before, rule)
            if len(group.queries):
                q = query.index_select(0, group.queries).unflatten(0, group.visible.shape[:2])
                outputs.append(tile.outputs(q).flatten(0, 2))
            if len(group.exit_rows):
                states.append(tile.states(group.exit_tiles, group.exit_rows))
                keep(states[-1])
    joined = torch.cat(outputs) if outputs else table.new_empty(0, rule.d_value)
    out = joined.index_select(0, layout.output_places(rule.heads)).to(table.dtype)
    return Recurred(out.view(-1, rule.heads, rule.d_value), wanted)


def _tile_of(
    group: TileGroup, table: Tensor, states: Tensor | None, rule: RecurrenceRule
) -> RecurrenceTile:
    rows = table.index_select(0, group.rows).unflatten(0, group.visible.shape[:2])
    if states is None or not len(group.before):
        return RecurrenceTile(rows, group.visible, None, rule)
    return RecurrenceTile(rows, group.visible, states.index_select(0, group.before), rule)


def dense_recurrence(
    query: Tensor, table: Tensor, places: Tensor, visible: Tensor, rule: RecurrenceRule
) -> Tensor:
    """As `tree_recurrence`, with a small tree as one tile. Its shapes suit a CUDA graph.

    `places` are the queries' rows, and `visible` is [rows, rows]. All of `table` must be finite.
    """
    spread = query.new_zeros(len(table), *query.shape[1:]).index_copy(0, places, query)
    out = RecurrenceTile(table[None], visible[None].float(), None, rule).outputs(spread[None])
    return out[0].transpose(0, 1).index_select(0, places).to(table.dtype)
