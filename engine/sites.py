"""A site is the address of an activation: a layer's number, a hook's name, or a module's path.

A number is a layer of the residual stream. A hook has TransformerLens's name, with blocks from 0.
Any other name is a module's path in transformers, and means its output. This file knows only the
names, and imports no torch: what a model has is in its `checkpoint.sites`.
"""

import operator
import re
from collections.abc import Iterable
from numbers import Integral
from typing import NamedTuple, TypeAlias

from tailrace.engine.errors import ModelError

Site: TypeAlias = int | str

# In the order in which a block computes them.
HOOKS = (
    "hook_resid_pre",
    "attn.hook_q",
    "attn.hook_k",
    "attn.hook_v",
    "attn.hook_z",
    "hook_attn_out",
    "hook_resid_mid",
    "ln2.hook_normalized",
    "mlp.hook_in",
    "mlp.hook_post",
    "hook_mlp_out",
    "hook_resid_post",
)
HEAD_HOOKS = ("attn.hook_q", "attn.hook_k", "attn.hook_v", "attn.hook_z")  # [heads, d_head]
_RESIDUAL_OFFSETS = {"hook_resid_pre": 0, "hook_resid_post": 1}
_NAME = re.compile(r"(\w+|\*)(\.(\w+|\*))*", re.ASCII)


class Hook(NamedTuple):
    """A named place in a block. As text it is its site."""

    block: int  # from 0, so it is computed while layer `block + 1` is made
    name: str

    def __str__(self) -> str:
        return f"blocks.{self.block}.{self.name}"


def hook_of(site: Site) -> Hook | None:
    """The block and the hook that a site names. None for a layer, a pattern or a module's path."""
    match = re.fullmatch(r"blocks\.(\d+)\.(.+)", site) if isinstance(site, str) else None
    return Hook(int(match[1]), match[2]) if match and match[2] in HOOKS else None


def canonical(site: object) -> Site:
    """A site's one spelling, by which it is keyed. A block's input and output are layers."""
    if isinstance(site, Integral) and not isinstance(site, bool):
        return operator.index(site)
    if not (isinstance(site, str) and _NAME.fullmatch(site)):
        raise ModelError(
            f"{site!r} is not a site. Use a layer's number, a name such as blocks.9.attn.hook_z, "
            "or a module's path."
        )
    if site.isdecimal():
        return int(site)
    if (hook := hook_of(site)) is None:
        return site
    if hook.name in _RESIDUAL_OFFSETS:
        return hook.block + _RESIDUAL_OFFSETS[hook.name]
    return str(hook)


def expand(pattern: object, depth: int) -> list[Site]:
    """The sites that one name stands for. `*` is each of `depth` blocks."""
    site = canonical(pattern)
    return list(map(canonical, spellings(site, depth))) if isinstance(site, str) else [site]


def spellings(pattern: str, depth: int) -> list[str]:
    """A name with the number of each of `depth` blocks for its `*`, if it has one."""
    return [pattern.replace("*", str(block)) for block in range(depth if "*" in pattern else 1)]


def in_order(sites: Iterable[Site]) -> list[Site]:
    """Each site once: layers and hooks as the model computes them, and then modules' paths."""
    return sorted(set(sites), key=_order)


def _order(site: Site) -> tuple[bool, int, int, str]:
    if isinstance(site, int):
        return False, site, 0, ""
    if hook := hook_of(site):
        return False, hook.block, HOOKS.index(hook.name), ""
    numbers = [int(part) for part in site.split(".") if part.isdecimal()]
    return True, numbers[0] if numbers else -1, 0, site
