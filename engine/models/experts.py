"""How the experts of a mixture run. transformers' own router chooses them."""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from tailrace.kernels.linear import linear


@cache
def experts_name() -> str:
    """The `experts_implementation` under which a mixture calls `run_experts`."""
    from transformers.integrations.moe import ExpertsInterface

    ExpertsInterface.register("tailrace", run_experts)
    return "tailrace"


def is_experts(module: nn.Module) -> bool:
    """Whether this module holds stacked experts, and runs them by an `experts_implementation`."""
    return hasattr(module, "_apply_gate") and hasattr(module, "is_transposed")


def holds_experts(module: nn.Module) -> bool:
    """Whether this module holds stacked experts, however it runs them."""
    is_stacked = any(weight.ndim == 3 for weight in module.parameters(recurse=False))
    return is_stacked and (is_experts(module) or "Experts" in type(module).__name__)


def waits_for_counts(module: nn.Module, like: Tensor) -> bool:
    """Whether the host must read how many rows each of this module's experts gets, on a GPU.

    torch's grouped product leaves that to the device only in bfloat16, on Hopper and Blackwell.
    """
    if not holds_experts(module):
        return False
    is_grouped = is_experts(module) and like.is_cuda and like.dtype == torch.bfloat16
    return not (is_grouped and torch.cuda.get_device_capability(like.device)[0] in (9, 10))


def run_experts(
    experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """The weighted sum [rows, d_model] of each row's chosen experts, which are [rows, k].

    On a GPU that is transformers' grouped product. Otherwise each expert takes its rows through
    both of its maps while they are in the cache, and only that expert is widened to float32.
    """
    x = hidden_states
    if x.is_cuda and x.dtype == experts.down_proj.dtype:
        from transformers.integrations.moe import grouped_mm_experts_forward

        grouped: Tensor = grouped_mm_experts_forward(experts, x, top_k_index, top_k_weights)
        return grouped
    chosen, order = top_k_index.flatten().sort(stable=True)
    used, counts = (each.tolist() for each in chosen.unique_consecutive(return_counts=True))
    rows = (order // top_k_index.shape[-1]).split(counts)
    shares = top_k_weights.flatten()[order, None].split(counts)
    total = torch.zeros_like(x, dtype=torch.promote_types(x.dtype, torch.float32))
    for expert, own_rows, share in zip(used, rows, shares, strict=True):
        y = _one_expert(experts, expert, x.index_select(0, own_rows)).to(total.dtype)
        total.index_add_(0, own_rows, y * share if torch.is_grad_enabled() else y.mul_(share))
    return total.to(x.dtype)


def _one_expert(experts: Any, expert: int, x: Tensor) -> Tensor:
    def project(name: str, x: Tensor) -> Tensor:
        weight = getattr(experts, name)[expert]
        bias = getattr(experts, f"{name}_bias")[expert] if experts.has_bias else None
        return linear(x, weight.T if experts.is_transposed else weight, bias)

    if experts.has_gate:
        neurons = experts._apply_gate(project("gate_up_proj", x))
    else:
        neurons = experts.act_fn(project("up_proj", x))
    y = project("down_proj", neurons)
    return experts.post_expert_norm(y) if getattr(experts, "has_post_expert_norm", False) else y
