"""What half precision cannot hold: the effect of a small edit, and values past its range."""

import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch

from tailrace.engine.edits import Edit
from tailrace.engine.errors import ModelError
from tailrace.engine.request import Ints, Output, Request

# Half precision adds an error of 1 to 2% of a residual's norm on the way through a model. An edit
# under this share of that norm would have its effect blurred by a tenth or more.
SMALL_EDIT = 0.25
_PROMPTS_MEASURED = 8


def smallest_edit(
    run: Callable[[Iterable[Request]], Iterable[Output]],
    edits: Sequence[Edit],
    prompts: Sequence[Ints],
) -> float:
    """The least norm of any edit's change, as a share of the residual's, on a few of the prompts.

    An edit that changes nothing has no effect to blur, and does not count.
    """
    spread = np.linspace(0, len(prompts) - 1, _PROMPTS_MEASURED).round().astype(int)
    measured = [prompts[index] for index in np.unique(spread).tolist()]
    layers = sorted({edit.layer for edit in edits})
    requests = (
        Request(sequences=[ids], sites=layers, taps=[(0, place) for place in range(len(ids))])
        for ids in measured
    )
    sizes = [math.inf]
    for ids, output in zip(measured, run(requests), strict=True):
        for edit in edits:
            residuals = output.activations[edit.layer].float()
            here = residuals[list(edit.resolve(len(ids)))]
            vector = residuals[edit.donor] if edit.vector is None else edit.vector
            change = vector - here if edit.add is None else vector
            shares = change.norm(dim=-1) / here.norm(dim=-1)
            # The median, since the first token's norm is often a hundred times the others'.
            if len(shares := shares[shares > 0]):
                sizes.append(float(shares.median()))
    return min(sizes)


def require_finite(output: Output, dtype: torch.dtype) -> None:
    """Refuse an output with an infinity or a NaN. Gradients are NaN by design below an edit."""
    # A finite sum from the device vouches for every residual.
    vouched = output.residual_sum is not None and math.isfinite(output.residual_sum)
    unchecked = {} if vouched else output.activations
    named = {f"residuals at layer {layer}": x for layer, x in unchecked.items()}
    for name, values in (named | {"scores": output.scores, "logits": output.logits}).items():
        # The least and the greatest take one pass, and no mask.
        if values is not None and values.numel() and not all(map(math.isfinite, values.aminmax())):
            advice = "Check the model's weights and any edits."
            if dtype == torch.float16:
                advice = "float16 ends at 65,504: use --dtype bfloat16 or float32."
            raise ModelError(f"The model's {name} are not finite. {advice}")
