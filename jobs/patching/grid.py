"""The cells of a sweep: its sites, their heads or neurons, and whether positions are apart."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np

from tailrace.engine.errors import ModelError
from tailrace.engine.models.checkpoint import Checkpoint
from tailrace.engine.request import Ints
from tailrace.engine.sites import HEAD_HOOKS, HOOKS, Site, canonical, hook_of
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.layers import parse_layers
from tailrace.jobs.core.option_types import Layers
from tailrace.jobs.core.settings import nearest
from tailrace.jobs.patching.settings import PatchSettings
from tailrace.kernels.hashing import array_digest

_SHORT_NAMES = {hook.rpartition("hook_")[2]: hook for hook in HOOKS} | {
    "head": "attn.hook_z",
    "neuron": "mlp.hook_post",
}


@dataclass(frozen=True, kw_only=True)
class Grid:
    """A cell is one site, one of its heads or neurons if it is split, and perhaps one position."""

    key: Literal["layer", "block"]
    sites: dict[int, Site]  # by their layer or block
    part: Literal["head", "neuron"] | None = None  # what the first axis of a site's row counts
    parts: dict[Site, Ints] | None = None  # which of those are patched
    by_position: bool = True

    @classmethod
    def of_layers(cls, layers: Sequence[int]) -> Self:
        """The residual stream, at each of these layers and at each position."""
        return cls(key="layer", sites={layer: layer for layer in layers})

    @classmethod
    def of(cls, checkpoint: Checkpoint, settings: PatchSettings) -> Self:
        """The cells that the settings name. A site that the model lacks is refused."""
        if settings.site is None:
            layers = range(checkpoint.depth + 1) if settings.layers is None else settings.layers
            return cls.of_layers(parse_layers(layers, checkpoint.depth))
        sites = _by_block(checkpoint, settings.site, settings.blocks)
        positions, hook = settings.positions, hook_of(next(iter(sites.values())))
        together = positions is None or (isinstance(positions, str) and positions == "all")
        if settings.site != "neuron" and not (hook and hook.name in HEAD_HOOKS):
            return cls(key="block", sites=sites, by_position=not together)
        return cls(
            key="block",
            sites=sites,
            part="neuron" if settings.site == "neuron" else "head",
            parts={site: _parts(checkpoint, site, settings.neurons) for site in sites.values()},
            by_position=not together,
        )

    def n_parts(self, site: Site) -> int:
        return 1 if self.parts is None else len(self.parts[site])

    def columns(self, positions: Ints) -> dict[str, Ints]:
        """Return the columns that name the cells of a prompt, each of which broadcasts to them.

        The cells are [each site's parts in turn, positions], with one position if not apart.
        """
        counts = [self.n_parts(site) for site in self.sites.values()]
        columns = {str(self.key): np.repeat(list(self.sites), counts)[:, None]}
        if self.part and self.parts:
            columns[self.part] = np.concatenate(list(self.parts.values()))[:, None]
        if self.by_position:
            columns["position"] = positions
        return {name: column.astype(np.int32) for name, column in columns.items()}

    def describe(self) -> dict[str, Any]:
        """Return what decides the cells, for the key of cached results."""
        if self.key == "layer":
            return {"layers": list(self.sites)}
        facts = {"sites": list(self.sites.values()), "blocks": list(self.sites), "part": self.part}
        if self.part == "neuron" and self.parts:
            facts["neurons"] = array_digest(*self.parts.values())
        return facts | {"by_position": self.by_position}


def _by_block(checkpoint: Checkpoint, name: str, blocks: Layers | None) -> dict[int, Site]:
    """Return the site that a short name, a pattern or a site's own name has in each block."""
    if name in _SHORT_NAMES:
        name = f"blocks.*.{_SHORT_NAMES[name]}"
    elif name.isdecimal():
        raise InputError(f"site {name} is a layer of the residual stream. Give it as layers.")
    try:
        found = checkpoint.sites.expand(name)
    except ModelError:
        if "." in name or (near := nearest(name, _SHORT_NAMES)) is None:
            raise
        raise InputError(f"there is no site {name!r}. Did you mean {near!r}?") from None
    if "*" in name:
        named = {b: canonical(name.replace("*", str(b))) for b in range(checkpoint.depth)}
        sites = {block: site for block, site in named.items() if site in found}
    elif number := re.search(r"\.(\d+)(\.|$)", name):
        sites = {int(number[1]): found[0]}
    else:  # before or after all the blocks, so it goes with the nearest
        sites = {max(checkpoint.sites.layer(found[0]) - 1, 0): found[0]}
    if blocks is None or (isinstance(blocks, str) and blocks == "all"):
        return sites
    try:
        return {block: sites[block] for block in parse_layers(blocks, checkpoint.depth)}
    except (InputError, KeyError):
        raise InputError(
            f"blocks is {blocks!r}, and {name} is in blocks {', '.join(map(str, sites))}. "
            "Name some of those, as in 9, 7,9 or 7-10."
        ) from None


def _parts(checkpoint: Checkpoint, site: Site, neurons: Sequence[int] | None) -> Ints:
    count = checkpoint.sites.shape(site)[0]
    chosen = np.arange(count) if neurons is None else np.unique(np.asarray(neurons, np.int64))
    if not len(chosen) or chosen[0] < 0 or chosen[-1] >= count:
        raise InputError(f"{site} has neurons 0 to {count - 1}. Name some of those.")
    return chosen
