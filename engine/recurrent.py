"""How transformers' convolutions and recurrences reach the mixer.

Its layers call functions of their own file for these, which take the rows for one sequence. Such a
function is swapped for ours only if the two agree on random input. The layer's own code still runs,
so its projections, gates and norms are transformers', and every module keeps its path.
"""

import inspect
from collections.abc import Callable, Mapping
from functools import cache
from types import FunctionType
from typing import Any, NamedTuple, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tailrace.engine.attention import attend_over
from tailrace.engine.mixing import current_mixer, mixing, refuse_dropped
from tailrace.kernels import checks
from tailrace.kernels.recurrence import RecurrenceRule, Update

_TRIAL_ROWS = 9


def route_mixers(model: nn.Module) -> None:
    """Make a model, or a block, mix its tokens only through the current mixer, as far as we can.

    It must have been built with `attention_name()`, and is changed in place.
    """
    for module in model.modules():
        module.__class__ = _routed(cast(Any, module.__class__))
        attention: Any = getattr(module, "self_attn", None)
        if getattr(attention, "attn_temperature_tuning", False) and not attention.use_rope:
            attention.attn_temperature_tuning = False
            module.register_forward_pre_hook(_temperature_by_position, with_kwargs=True)


def with_globals(cls: Any, names: Mapping[str, Any]) -> Any:
    """A subclass whose `forward` is the same code, but finds `names` among its globals.

    Patching transformers' module instead would also change the user's own models.
    """
    return type(cls.__name__, (cls,), {"forward": _rebound(cls.forward, names)})


def _rebound(function: Callable[..., Any], names: Mapping[str, Any]) -> FunctionType:
    theirs = _as_written(function)
    found = theirs.__globals__ | dict(names)
    ours = FunctionType(theirs.__code__, found, None, theirs.__defaults__, theirs.__closure__)
    ours.__kwdefaults__ = theirs.__kwdefaults__
    return ours


def _temperature_by_position(block: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Llama 4 scales a query by its row's number, which in a packed batch is not its position."""
    attention, positions = block.self_attn, kwargs["position_ids"][0]
    steps = torch.floor((positions.float() + 1) / attention.floor_scale)
    return args, kwargs | {"query_scales": torch.log1p(steps) * attention.attn_scale + 1}


def _convolution(
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    **others: Any,
) -> Tensor:
    """For `hidden_states` [1, channels, rows]."""
    from transformers.activations import ACT2FN

    refuse_dropped("A convolution", others)
    y = current_mixer().convolve(hidden_states.squeeze(0).T, weight, bias)
    return (y if activation is None else ACT2FN[activation](y)).T[None]


def _gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **others: Any,
) -> tuple[Tensor, None]:
    """For inputs that are [1, rows, heads, ...]."""
    refuse_dropped("A gated delta net", others | {"its state": output_final_state or None})
    (_, _, key_heads, d_key), (_, _, heads, d_value) = key.shape, value.shape
    rule = RecurrenceRule(
        heads, key_heads, d_key, d_value, True, use_qk_l2norm_in_kernel, d_key**-0.5
    )
    update = Update(*(x.squeeze(0) for x in (key, value, beta, g.float())))
    return current_mixer().recur(query.squeeze(0), update, rule)[None], None


def _state_space_scan(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,  # it changes only the order of the sums
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, torch.inf),
    return_final_states: bool = False,
    **others: Any,
) -> Tensor:
    """Mamba-2's scan. B is the key, C the query, and dt both the rate and the time step."""
    refuse_dropped("A state-space scan", others | {"its state": return_final_states or None})
    x, dt = hidden_states.squeeze(0), dt.squeeze(0)
    if dt_bias is not None:
        dt = dt + dt_bias.to(dt.dtype)
    dt = (F.softplus(dt) if dt_softplus else dt).clamp(*dt_limit)
    (_, heads, d_value), (_, _, key_heads, d_key) = x.shape, B.shape
    rule = RecurrenceRule(
        heads, key_heads, d_key, d_value, delta=False, normalises=False, scale=1.0
    )
    update = Update(B.squeeze(0), x, dt, A.float() * dt.float())
    y = current_mixer().recur(C.squeeze(0), update, rule).float()
    return (y if D is None else y + D[:, None] * x.float())[None]


def _try_convolution(function: Callable[..., Any]) -> Any:
    return function(_noise(1, 6, _TRIAL_ROWS), _noise(6, 4), _noise(6), activation="silu").mT


def _try_gated_delta_rule(function: Callable[..., Any]) -> Any:
    query, key, value = (_noise(1, _TRIAL_ROWS, 2, 8, seed=seed) for seed in range(3))
    g, beta = -_noise(1, _TRIAL_ROWS, 2).abs(), _noise(1, _TRIAL_ROWS, 2, seed=1).sigmoid()
    # The first key is so short that the norm's epsilon counts.
    key[:, 0] *= 1e-3
    return function(query, key, value, g=g, beta=beta, use_qk_l2norm_in_kernel=True)[0]


def _try_state_space_scan(function: Callable[..., Any]) -> Any:
    x, dt = _noise(1, _TRIAL_ROWS, 4, 8), _noise(1, _TRIAL_ROWS, 4)
    keys, queries = (_noise(1, _TRIAL_ROWS, 2, 6, seed=seed) for seed in (1, 2))
    options = {"D": _noise(4, seed=1), "dt_bias": _noise(4, seed=2), "dt_limit": (0.2, 1.5)}
    return function(x, dt, -_noise(4).exp(), keys, queries, 4, dt_softplus=True, **options)


class _Swap(NamedTuple):
    ours: Callable[..., Any]
    trial: Callable[[Callable[..., Any]], Any]  # calls either function on the same input


# By their names among the globals of transformers' modelling files.
_SWAPS = {
    "causal_conv1d_fn": _Swap(_convolution, _try_convolution),
    "torch_chunk_gated_delta_rule": _Swap(_gated_delta_rule, _try_gated_delta_rule),
    "mamba2_chunk_scan": _Swap(_state_space_scan, _try_state_space_scan),
}


@cache
def _routed(cls: Any) -> Any:
    """The class, or a subclass that calls ours wherever they compute the same."""
    ours = _swaps_for(cls.forward)
    return with_globals(cls, ours) if ours else cls


def _swaps_for(function: Callable[..., Any], *, helpers: bool = True) -> dict[str, Any]:
    """Our stand-ins for the globals that a function calls, itself or by a helper of its file."""
    written = _as_written(function)
    if not isinstance(written, FunctionType):
        return {}
    ours = {}
    for name in written.__globals__.keys() & written.__code__.co_names:
        theirs = written.__globals__[name]
        if name in _SWAPS:
            if _agree(theirs, _SWAPS[name]):
                ours[name] = _SWAPS[name].ours
        elif helpers and isinstance(theirs, FunctionType | nn.Module):
            is_own = getattr(_as_written(theirs), "__module__", None) == written.__module__
            if is_own and (inner := _swaps_for(theirs, helpers=False)):
                ours[name] = _rebound(theirs, inner)
    return ours


def _agree(theirs: Callable[..., Any], swap: _Swap) -> bool:
    if theirs is swap.ours:  # the class is routed already
        return False
    ends, positions = np.full(_TRIAL_ROWS, _TRIAL_ROWS), np.arange(_TRIAL_ROWS)
    with mixing(attend_over(ends, positions, torch.device("cpu"))):
        expected = swap.trial(swap.ours)
    try:
        actual = swap.trial(_as_written(theirs))
    except (RuntimeError, TypeError, ValueError):  # it takes other input, so it is something else
        return False
    return isinstance(actual, Tensor) and checks.relative_error(actual, expected) < 1e-5


def _as_written(function: Callable[..., Any]) -> Any:
    """transformers' own PyTorch, whose wrappers would call a GPU library if one is installed."""
    if isinstance(function, nn.Module):  # as the `kernels` package wraps it
        function = inspect.getclosurevars(function.forward).nonlocals.get("func", function)
    return inspect.unwrap(function)


def _noise(*shape: int, seed: int = 0) -> Tensor:
    return checks.noise(*shape, like=torch.empty(0, dtype=torch.float32, device="cpu"), seed=seed)
