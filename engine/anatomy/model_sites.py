"""The sites of one model: their names, shapes and places. It is a checkpoint's `sites`."""

import re
import threading
from collections import defaultdict
from collections.abc import Hashable, Iterable
from contextlib import AbstractContextManager
from numbers import Integral
from typing import Any, NamedTuple, Protocol

from torch import nn

from tailrace.engine.anatomy.blocks import BlockSites, block_kind, examine_block, module_places
from tailrace.engine.anatomy.dry_run import Trace, dry_run
from tailrace.engine.anatomy.places import Place, Visit, hooked
from tailrace.engine.changes import Shape
from tailrace.engine.edits import Edit, SiteEdit
from tailrace.engine.errors import ModelError
from tailrace.engine.sites import HOOKS, Hook, Site, canonical, expand, hook_of, spellings

_measuring = threading.Lock()


class HasSites(Protocol):
    """What is needed of a checkpoint."""

    @property
    def name(self) -> str: ...
    @property
    def paths(self) -> Any: ...
    @property
    def structure(self) -> Any: ...
    @property
    def depth(self) -> int: ...
    @property
    def d_model(self) -> int: ...
    def empty_model(self) -> Any: ...


class _Anatomy(NamedTuple):
    blocks: list[BlockSites]
    before: dict[Site, Place]  # the modules that make layer 0
    after: dict[Site, Place]  # and those between the last layer and the logits
    places: dict[Site, Place]  # all of them, and the blocks' too


class ModelSites:
    """Layers cost nothing. The first use of any other site measures them all, in a dry run."""

    def __init__(self, checkpoint: HasSites) -> None:
        self.checkpoint = checkpoint
        self._depth, self._residual = checkpoint.depth, (checkpoint.d_model,)
        self._measured: _Anatomy | None = None

    def expand(self, names: object) -> list[Site]:
        """The sites that a name or a list of names stands for, each once and in the order given.

        `*` is each block that has the site. A name that stands for nothing is refused.
        """
        listed = list(_listed(names))
        if all(type(name) is int and 0 <= name <= self._depth for name in listed):
            return list(dict.fromkeys(listed))
        return list(dict.fromkeys(site for name in listed for site in self._sites_of(name)))

    def by_name(self, names: object) -> dict[Site, Site]:
        """As `expand`, with each site under the name that was given, and a number for any `*`."""
        sites: dict[Site, Site] = {}
        for name in _listed(names):
            self._sites_of(name)  # which refuses one that stands for nothing
            if not isinstance(name, str):
                sites[canonical(name)] = canonical(name)
                continue
            for spelling in spellings(name, self._depth):
                if (site := self._spelt(canonical(spelling))) is not None:
                    sites[spelling] = site
        return sites

    def shape(self, site: Site) -> Shape:
        """The shape of one token's row."""
        return self._residual if isinstance(site, int) else self.place(site).shape

    def layer(self, site: Site) -> int:
        """The layer that is being made when it is computed. After the last block, the depth."""
        return site if isinstance(site, int) else self.place(site).layer

    def entry_layer(self, site: Site) -> int:
        """The last layer from which the site can be computed, or 0 for a part of the embedding."""
        return site if isinstance(site, int) else self.layer(site) - self.is_in_block(site)

    def is_in_block(self, site: Site) -> bool:
        """Whether it lies inside a block, so that it is no layer, embedding or final norm."""
        if isinstance(site, int):
            return False
        return site not in self._anatomy.before and site not in self._anatomy.after

    def block(self, number: int) -> BlockSites:
        """What was found in the block with this number, from 0."""
        return self._anatomy.blocks[number]

    def place(self, site: Site) -> Place:
        """Where a site lies among the modules of the causal language model."""
        if isinstance(site, int):
            self.check_layer(site)
            return self._layer_place(site, max(site - 1, 0))
        if (place := self._anatomy.places.get(site)) is None:
            raise self._lacks(site)
        return place

    def in_order(self, sites: Iterable[Site]) -> list[Site]:
        """Each site once, as the model computes them."""

        def order(site: Site) -> tuple[int, int, int, int]:
            if isinstance(site, int):
                return site, 1, 0, 0
            place = self.place(site)
            # A norm's output is made from its hook, and any other hook from its module's output.
            hook = hook_of(site)
            at_module = -1 if place.norm else 1 + HOOKS.index(hook.name) if hook else 0
            return place.layer, 2 * (site in self._anatomy.after), place.order, at_module

        distinct: Any = dict.fromkeys(sites)
        return sorted(distinct, key=order if str in map(type, distinct) else None)

    def visiting(
        self, module: nn.Module, sites: Iterable[Site], visit: Visit, *, block: int | None = None
    ) -> AbstractContextManager[None]:
        """While inside, `visit(site, rows [batch * tokens, *shape])` is called at each site.

        It returns the rows that it was given, or new ones, with which the model goes on. It must
        change no rows in place, and must copy those that it keeps. Gradients flow through new
        rows, so return `rows.view_as(rows)` to take one there.

        Args:
            module: transformers' causal language model or, with `block`, that block of it alone.
            block: The block's number, from 0. Its input and output are layers, which may be asked.
        """
        places = {site: self.place(site) for site in self.in_order(sites)}
        root = "" if block is None else self._block_path(block)
        if block is not None and block in places:
            places[block] = self._layer_place(block, block)
        inner = defaultdict(list)
        for site in filter(self.is_in_block, places):
            inner[self._block_path(self.layer(site) - 1)].append(site)

        def module_at(path: str) -> nn.Module:
            return module.get_submodule(path.removeprefix(root).lstrip("."))

        return hooked(module_at, places, visit, inner)

    def bind(self, edits: Iterable[Edit]) -> list[SiteEdit]:
        """Each edit at each of its sites, in order. One that does not fit the model is refused."""
        return [one for edit in edits for one in self.bind_one(edit)]

    def bind_one(self, edit: Edit) -> list[SiteEdit]:
        """As `bind`, for one edit."""
        layer = edit.layer
        if type(layer) is int and 0 <= layer <= self._depth and not (edit.heads or edit.neurons):
            return [SiteEdit(layer, edit, edit.change(layer, self._residual))]
        bound = []
        for site in self.expand(edit.names):
            shape = self.shape(site)
            self._check_editable(edit, site, shape)
            bound.append(SiteEdit(site, edit, edit.change(site, shape)))
        return bound

    def check_layer(self, layer: object) -> None:
        """Refuse what is not one of the model's layers."""
        name, depth = self.checkpoint.name, self._depth
        if not (isinstance(layer, Integral) and 0 <= int(layer) <= depth):
            raise ModelError(f"There is no layer {layer!r}: {name} has 0 to {depth}.")

    def check_edit(self, edit: Edit, tokens: int) -> None:
        """Refuse an edit that does not fit this model, or a prompt of this many tokens.

        Positions that differ by item are checked as each item's are picked.
        """
        self.bind([edit])
        (edit.at(()) if edit.differs_by_item or edit.column else edit).check_length(tokens)

    def _check_editable(self, edit: Edit, site: Site, shape: Shape) -> None:
        hook, where = hook_of(site), f"layer {site}" if isinstance(site, int) else site
        if edit.heads and len(shape) != 2:
            raise ModelError(f"{where} has no heads. attn.hook_q, hook_k, hook_v and hook_z do.")
        is_residual = isinstance(site, int) or (hook and hook.name != "mlp.hook_post")
        if edit.neurons and (is_residual or len(shape) != 1):
            raise ModelError(f"{where} has no neurons. blocks.N.mlp.hook_post does.")
        if isinstance(site, str) and not self.place(site).editable:
            raise ModelError(
                f"{site} can be read and not edited: the model makes no use of this output once "
                "the module has returned it. Edit the module's input."
            )

    def _sites_of(self, name: object) -> list[Site]:
        if type(name) is int and 0 <= name <= self._depth:
            return [name]
        if self._measured and isinstance(name, str) and name in self._measured.places:
            return [name]
        named = expand(name, self._depth)
        if sites := [site for site in map(self._spelt, named) if site is not None]:
            return sites
        raise self._lacks(canonical(name))

    def _spelt(self, site: Site) -> Site | None:
        """A site's own name. A module's path may be that in the base model, or in a larger one."""
        if isinstance(site, int):
            self.check_layer(site)
            return site
        places = self._anatomy.places
        if site in places or hook_of(site):
            return site if site in places else None
        prefixes = self.checkpoint.paths.blocks.split(".")[:-1]
        longer = (".".join([*prefixes[:count], site]) for count in range(1, len(prefixes) + 1))
        return next((path for path in longer if path in places), None)

    def _lacks(self, site: Site) -> ModelError:
        """The refusal of a site, with what there is in its place."""
        anatomy, name, depth = self._anatomy, self.checkpoint.name, self._depth
        number = re.search(r"\.(\d+)(\.|$)", str(site))
        block = int(number[1]) if number else 0
        if block >= depth:
            return ModelError(f"{name} has no {site}: its blocks are 0 to {depth - 1}.")
        found = anatomy.blocks[block]
        hooks = [
            x for x in HOOKS if canonical(str(Hook(block, x))) in (block, block + 1, *found.places)
        ]
        modules = [str(x).removeprefix(f"{found.path}.") for x in found.places if not hook_of(x)]
        modules = [module for module in modules if module != found.path]
        advice = ""
        if str(site).endswith(("hook_pattern", "hook_attn_scores")):
            advice = " For attention patterns, call model.attention."
        return ModelError(
            f"{name} has no site {site}.{advice}\n"
            f"In blocks.{block} it has {', '.join(hooks)}.\n"
            f"In {found.path} it has the modules {', '.join(modules)}.\n"
            f"It also has {', '.join(map(str, anatomy.before | anatomy.after))}, "
            f"and layers 0 to {depth}."
        )

    def _block_path(self, number: int) -> str:
        return f"{self.checkpoint.paths.blocks}.{number}"

    def _layer_place(self, layer: int, block: int) -> Place:
        """A layer as the input of the block with this number, or else as its output."""
        return Place(
            path=self._block_path(block),
            shape=self.shape(layer),
            layer=layer,
            side="input" if layer == block else "output",
            axes=self.checkpoint.structure.residual.axes,
        )

    @property
    def _anatomy(self) -> _Anatomy:
        if self._measured is None:
            with _measuring:
                self._measured = self._measured or self._measure()
        return self._measured

    def _measure(self) -> _Anatomy:
        depth = self._depth
        paths = list(map(self._block_path, range(depth)))
        blocks = [BlockSites(path=path, places={}) for path in paths]  # text may skip some
        kinds: dict[Hashable, BlockSites] = {}

        def examine(number: int, trace: Trace) -> None:
            if (kind := block_kind(trace)) not in kinds:
                kinds[kind] = examine_block(number, trace)
            blocks[number] = kinds[kind].moved(paths[number], number)

        try:
            traces = dry_run(self.checkpoint.empty_model(), paths, examine)
        except Exception as error:  # the model's own code may raise anything
            raise ModelError(
                f"The sites inside {self.checkpoint.name} cannot be found, since its code does "
                f"not run without weights: {error!r}\nIts layers, 0 to {depth}, can be used."
            ) from error
        for trace in traces:  # rotary angles and their like are no activations
            trace.calls = [call for call in trace.calls if not call.gives_tuple]
        before, after = module_places(traces[0], 0), module_places(traces[1], depth)
        places = {site: place for block in blocks for site, place in block.places.items()}
        return _Anatomy(blocks, before, after, before | places | after)


def _listed(names: object) -> Iterable[Any]:
    names = names.tolist() if hasattr(names, "tolist") else names
    return names if isinstance(names, Iterable) and not isinstance(names, str) else [names]
