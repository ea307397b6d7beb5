"""The names by which checkpoints of autoencoders call a site, and finding that site in a store."""

import re
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from tailrace.engine.errors import ModelError
from tailrace.engine.sites import Site, canonical, hook_of
from tailrace.jobs.core.errors import InputError

if TYPE_CHECKING:
    from tailrace.jobs.core.store import Store

_BLOCK = re.compile(r"(?:\w+\.)*?(?:layers|h)\.(\d+)(?:\.(.+))?")
_SAME_AS = {
    # TransformerLens's other names
    "hook_in": "hook_resid_pre",
    "hook_out": "hook_resid_post",
    "hook_mlp_in": "hook_resid_mid",
    # Gemma Scope 2's, which are sides of Gemma 3's modules
    "output": "hook_resid_post",
    "self_attn.o_proj.input": "attn.hook_z",
    "pre_feedforward_layernorm.output": "mlp.hook_in",
    "post_feedforward_layernorm.output": "hook_mlp_out",
}


def our_site(name: str | None) -> Site | None:
    """A checkpoint's name for a site, as Tailrace spells it. A block's own output is a layer."""
    if name is None:
        return None
    if found := re.fullmatch(r"blocks\.(\d+)\.(.+)", name) or _BLOCK.fullmatch(name):
        block, inside = found[1], found[2] or "output"
        if inside in _SAME_AS:
            name = f"blocks.{block}.{_SAME_AS[inside]}"
    try:
        return canonical(name)
    except ModelError:
        raise InputError(f"it reads {name!r}, which is not the name of a site") from None


def input_of(module: str) -> str:
    """The site that a block or its MLP is given."""
    found = _BLOCK.fullmatch(module)
    if not found or found[2] not in (None, "mlp"):
        raise InputError(f"it reads the input of {module}; that of a block or an MLP is a site")
    return f"blocks.{found[1]}.{'mlp.hook_in' if found[2] else 'hook_resid_pre'}"


def stored_site(store: "Store", site: Site) -> Site | None:
    """The name under which a store has `site`, if it has it.

    A module's path may lack the model's prefix. And in most models, though not in those with
    post-norms, the outputs of attention and of the MLP are `hook_attn_out` and `hook_mlp_out`.
    """
    stored = store.sites
    if site in stored or isinstance(site, int) or hook_of(site):
        return site if site in stored else None
    if longer := [name for name in stored if str(name).endswith(f".{site}")]:
        return longer[0]
    block = _BLOCK.fullmatch(site)
    hooks = [name for name in stored if block and str(name).startswith(f"blocks.{block[1]}.")]
    if not hooks:
        return None
    from tailrace.jobs.core.models import checkpoint_of  # only now is the engine needed

    sites = checkpoint_of(store, None).sites
    wanted = sites.place(*sites.expand(site))
    alike: dict[str, Any] = {
        name: getattr(wanted, name) for name in ("order", "reaches_later_tokens", "editable")
    }
    return next((name for name in hooks if replace(sites.place(name), **alike) == wanted), None)
