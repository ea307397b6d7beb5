"""What half precision cannot hold: the effect of a small edit, and values past its range."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from tailrace.engine.anatomy.model_sites import ModelSites
from tailrace.engine.edits import Edit, SiteEdit
from tailrace.engine.errors import ModelError
from tailrace.engine.request import Ints, Output, Request

# Half precision adds an error of 1 to 2% of a residual's norm on the way through a model. An edit
# under this share of that norm would have its effect blurred by a tenth or more.
SMALL_EDIT = 0.25
_PROMPTS_MEASURED = 8
_FLOAT32_NOISE = 1e-6  # two runs of one row may differ by this share

Run: TypeAlias = Callable[[Iterable[Request]], Iterable[Output]]


def smallest_edit(
    run: Run, model: ModelSites, edits: Sequence[Edit], prompts: Sequence[Ints]
) -> float:
    """The least norm of any edit's change, as a share of the residual's, on a few of the prompts.

    An edit that changes nothing has no effect to blur, and does not count.
    """
    spread = np.linspace(0, len(prompts) - 1, _PROMPTS_MEASURED).round().astype(int)
    sizes = [math.inf]
    for item in np.unique(spread).tolist():
        ids = prompts[item]
        placed = [_on_own_tokens(edit, len(ids), item) for edit in edits]
        bound = [one for one in model.bind(placed) if one.edit.resolve(len(ids))]
        on_host = [one for one in bound if _is_simple(one)]
        # Of the others, each edit is run once, at its first site.
        first_sites = {one.edit: one for one in bound[::-1] if not _is_simple(one)}
        shares = [*_host_shares(run, ids, on_host)]
        shares += [_measured_shares(run, model, ids, one) for one in first_sites.values()]
        # The median, since the first token's norm is often a hundred times the others'.
        sizes += [float(own.median()) for own in shares if len(own)]
    return min(sizes)


def _is_simple(one: SiteEdit) -> bool:
    """Whether the host can work out its change. A function may hold tensors of the device."""
    return isinstance(one.site, int) and one.edit.fn is None


def _on_own_tokens(edit: Edit, length: int, item: int) -> Edit:
    """An edit of tokens that are not known yet is measured on the prompt's."""
    if edit.column or edit.positions == "generated":
        return edit.at(range(length))
    return edit.on_prompt(length, item)


def _host_shares(run: Run, ids: Ints, edits: list[SiteEdit]) -> Iterator[Tensor]:
    """For edits of layers: the size of each changed token's change, from the unedited residuals."""
    if not edits:
        return
    taps = [(0, position) for position in range(len(ids))]
    [output] = run([Request(sequences=[ids], sites=[one.site for one in edits], taps=taps)])
    for one in edits:
        residuals = output.activations[one.site].double()
        entries = one.rows_by_position(len(ids))
        here, donor = residuals[list(entries)], residuals[[one.edit.donor or 0]]
        changed = one.change.apply(here, torch.tensor(list(entries.values())), donor)
        shares = (changed - here).norm(dim=-1) / here.norm(dim=-1)
        yield shares[shares > 0]


def _measured_shares(run: Run, model: ModelSites, ids: Ints, one: SiteEdit) -> Tensor:
    """For any edit: its effect on the next residual, or on the site if none follows, in float32."""
    layer = model.layer(one.site)
    site = one.site if layer and not model.is_in_block(one.site) else layer
    positions = list(one.edit.resolve(len(ids)))
    taps = [(sequence, position) for sequence in (0, 1) for position in positions]
    edits = {1: [one.edit.only_at(one.site)]}
    [output] = run(
        [Request(sequences=[ids, ids], sites=[site], taps=taps, edits=edits, float32=True)]
    )
    before, after = output.activations[site].flatten(1).chunk(2)
    shares: Tensor = (after - before).norm(dim=-1) / before.norm(dim=-1)
    return shares[shares > _FLOAT32_NOISE]


def require_finite(output: Output, dtype: torch.dtype) -> None:
    """Refuse an output with an infinity or a NaN. Gradients are NaN by design below an edit."""
    # A finite sum from the device vouches for every residual.
    vouched = output.residual_sum is not None and math.isfinite(output.residual_sum)
    unchecked = {} if vouched else output.activations
    named = {
        f"residuals at layer {site}" if isinstance(site, int) else f"values at {site}": x
        for site, x in unchecked.items()
    }
    for name, values in (named | {"scores": output.scores, "logits": output.logits}).items():
        # The least and the greatest take one pass, and no mask.
        if values is not None and values.numel() and not all(map(math.isfinite, values.aminmax())):
            advice = "Check the model's weights and any edits."
            if dtype == torch.float16:
                advice = "float16 ends at 65,504: use --dtype bfloat16 or float32."
            raise ModelError(f"The model's {name} are not finite. {advice}")
