"""Finding a block's sites in the trace of a dry run, by values and gradients and not by name."""

from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from typing import Literal, NamedTuple, Self

import torch
from torch import Tensor, nn

from tailrace.engine.anatomy.dry_run import BATCH, TOKENS, Call, Trace, Value, is_linear
from tailrace.engine.anatomy.evidence import (
    FoundSite,
    gradients_of,
    is_close,
    is_inside,
    is_same,
    reached_by,
)
from tailrace.engine.anatomy.heads import HeadFinder
from tailrace.engine.anatomy.places import NormForm, Place
from tailrace.engine.sites import HOOKS, Hook, Site, hook_of


@dataclass(frozen=True, kw_only=True)
class BlockSites:
    """The sites inside one block: its hooks, and its modules by path."""

    path: str
    places: dict[Site, Place]
    attention: str | None = None  # the path of the module that has its heads
    mlp: str | None = None  # and of the one that has its neurons or experts
    additive: bool = False  # whether its output is its input, hook_attn_out and hook_mlp_out
    # Whether hook_z is the attention pattern times hook_v, or that with gains on its channels.
    mixing: Literal["plain", "gated"] | None = None

    def moved(self, path: str, number: int) -> Self:
        """The same sites in another block of this kind."""

        def there(old: str) -> str:
            return path + old.removeprefix(self.path)

        places: dict[Site, Place] = {}
        for site, place in self.places.items():
            hook = hook_of(site)
            name = str(Hook(number, hook.name)) if hook else there(str(site))
            places[name] = replace(place, path=there(place.path), layer=number + 1)
        attention, mlp = (old and there(old) for old in (self.attention, self.mlp))
        return replace(self, path=path, places=places, attention=attention, mlp=mlp)


class _Part(NamedTuple):
    """A module's output that the block adds to the residual."""

    call: Call
    factor: float
    stream: Value  # the residual that it is added to
    mixes_tokens: bool


def block_kind(trace: Trace) -> Hashable:
    """What is equal for blocks whose sites lie alike."""
    own = trace.calls[-1]
    calls = [
        (
            call.path.removeprefix(own.path),
            type(call.module),
            call.output and call.output.data.shape,
        )
        for call in trace.calls
    ]
    return *calls, *_floats(own.module), len(trace.sums), len(trace.patterns)


def module_places(trace: Trace, layer: int) -> dict[Site, Place]:
    """The outputs that have a row for each token, of the modules that are called once."""
    places: dict[Site, Place] = {}
    for call in _called_once(trace):
        shape = () if call.output is None else tuple(call.output.data.shape)
        if shape[:1] == (BATCH * TOKENS,):
            axis, row = 1, shape[1:]
        elif shape[:1] == (BATCH,) and shape.count(TOKENS) == 1:
            axis = shape.index(TOKENS)
            row = shape[1:axis] + shape[axis + 1 :]
        else:
            continue
        if row:
            places[call.path] = Place(
                path=call.path, shape=row, layer=layer, axes=(0, axis), order=call.end
            )
    return places


def examine_block(number: int, trace: Trace) -> BlockSites:
    """The sites of the block with this number, from 0."""
    own, finder = trace.calls[-1], _PartFinder(trace)
    heads = HeadFinder(trace, finder.inner, finder.linears)
    hooks = finder.hooks | heads.hooks
    places = module_places(trace, number + 1)
    found = {call.path: FoundSite(call, {}) for call in finder.calls if call.path in places}
    for name in filter(hooks.__contains__, HOOKS):
        site = str(Hook(number, name))
        found[site] = one = hooks[name]
        fields = {"shape": tuple(one.value.data.shape[-1:]), **one.fields}
        order = one.call.start if one.is_input else one.call.end
        places[site] = Place(path=one.call.path, layer=number + 1, order=order, **fields)
    if own.output is not None and own.output.data.shape[:2] == (BATCH, TOKENS):
        mixed = (places.get(str(Hook(number, name))) for name in ("attn.hook_z", "hook_attn_out"))
        mixed_at = next((place.order for place in mixed if place), own.end)
        gradients = gradients_of(own.output, [one.value for one in found.values()])
        for site, gradient in zip(found, gradients, strict=True):
            place = places[site]
            by_token = reached_by(place.rows(gradient)).any(-1)
            places[site] = replace(
                place,
                # An input is written back as the module's own, so it is always used.
                editable=bool(by_token.any()) or found[site].is_input,
                # What comes before the mixer is taken to, whatever these few tokens showed.
                reaches_later_tokens=place.order < mixed_at or bool(by_token[:-1].any()),
            )
    return BlockSites(
        path=own.path,
        places=places,
        attention=heads.attention.path if heads.attention else None,
        mlp=finder.mlp.path if finder.mlp else None,
        additive=finder.additive,
        mixing=heads.mixing,
    )


class _PartFinder:
    """Finds the residual's parts and the MLP's hooks. What it cannot show to be so is left out."""

    def __init__(self, trace: Trace) -> None:
        self.trace, self.block = trace, trace.calls[-1]
        self.calls = _called_once(trace)
        self.inner = [call for call in self.calls if call is not self.block and call.output]
        # An adapter's wrapper is the linear map, and not the maps that it holds.
        linears = [call for call in self.inner if is_linear(call.module)]
        self.linears = [x for x in linears if sum(is_inside(x, other) for other in linears) == 1]
        self.hooks: dict[str, FoundSite] = {}
        self.mlp: Call | None = None
        self.additive = False
        if self.block.input and self.block.input.data.shape[:-1] == (BATCH, TOKENS):
            self._find_parts(self.block.input)

    def _find_parts(self, start: Value) -> None:
        """Name what is added to the residual, and find the sites that lie between those parts."""
        if self.block.output is not None and self.block.output.edge is None:
            return  # it runs with no gradients, so nothing shows which part mixes tokens
        parts = self._added_to(start)
        mixers = [part for part in parts if part.mixes_tokens]
        # What comes after the MLP, such as an input for each layer, is neither of the two.
        others = [part for part in parts if not part.mixes_tokens]
        others = [part for part in others if part.stream is others[0].stream]
        named = {"hook_attn_out": mixers, "hook_mlp_out": others}
        kept = {name: some[0] for name, some in named.items() if len(some) == 1}
        total = start.data.clone()
        for name, part in kept.items():
            self.hooks[name] = FoundSite(part.call, {"factor": part.factor})
            total += part.factor * self.hooks[name].value.data.view_as(total)
        self.additive = self.block.output is not None and is_close(total, self.block.output.data)
        if mixers and others and not is_close(others[0].stream.data, start.data):
            self._find_middle(others[0].stream)
        if others:
            self._find_mlp(others)

    def _added_to(self, start: Value) -> list[_Part]:
        """Follow the residual through the block's sums, and see what is added to it."""
        stream, is_all_known = start, True
        parts: list[_Part] = []
        for (first, second), result in self.trace.sums:
            for here, added in ((first, second), (second, first)):
                if is_same(here, start):  # any earlier sum was only a branch's input, as in Zamba
                    parts, is_all_known = [], True
                elif not (is_same(here, stream) or (parts and self._is_normed(here, stream))):
                    continue
                found = self._parts_of(added.data, here)
                # After a term that no module explains, a mixer is not the block's only one.
                parts += [part for part in found if is_all_known or not part.mixes_tokens]
                stream, is_all_known = result, is_all_known and bool(found)
                break
        return parts

    def _is_normed(self, value: Value, stream: Value) -> bool:
        """Whether it is the residual after a norm, as it goes on in a block like BERT's."""
        between = (x for x in self.inner if is_same(x.input, stream) and is_same(x.output, value))
        return any(map(_form, between))

    def _parts_of(self, added: Tensor, stream: Value) -> list[_Part]:
        factors = [1.0, *_floats(self.block.module)]
        for factor, call in product(factors, reversed(self.inner)):
            assert call.output is not None
            if is_close(factor * call.output.data, added):
                return [_Part(call, factor, stream, self._mixes_tokens(call.output, stream))]
        for factor, (terms, result) in product(factors, self.trace.sums):
            if is_close(factor * result.data, added):
                return [part for x in terms for part in self._parts_of(factor * x.data, stream)]
        return []

    def _mixes_tokens(self, output: Value, stream: Value) -> bool:
        # Attention over an earlier block's keys reads no other token of its own residual.
        since = self._made_at(stream)
        patterns = [one.result for one in self.trace.patterns if one.time >= since]
        gradient, *by_pattern = gradients_of(output, [stream, *patterns])
        return bool(reached_by(gradient)[:-1].any()) or any(x.any() for x in by_pattern)

    def _find_middle(self, middle: Value) -> None:
        """It is the input of the first module that gets it, if the block adds to that tensor."""
        takers = [
            call for call in self.inner if call.input and is_close(call.input.data, middle.data)
        ]
        first = min(takers, key=lambda call: call.start, default=None)
        if first and first.input and first.input.address == middle.address:
            self.hooks["hook_resid_mid"] = FoundSite(first, {"side": "input", "in_place": True})

    def _find_mlp(self, parts: list[_Part]) -> None:
        output, stream = parts[-1].call, parts[-1].stream
        assert output.output is not None
        gradients = gradients_of(output.output, [call.output for call in self.inner if call.output])
        # The modules between the residual and this part, in the order in which they ended.
        since = self._made_at(stream)
        branch = [
            call
            for call, gradient in zip(self.inner, gradients, strict=True)
            if gradient.any() and call.end > since
        ]
        holders = [call for call in branch if any(x.ndim > 1 for x in call.module.parameters())]
        if not holders:
            return
        around_all = (call for call in self.inner if all(is_inside(x, call) for x in holders))
        self.mlp = next(around_all, None) if len(parts) == 1 else None
        first = min(holders, key=lambda call: call.start)
        feeding = [call for call in branch if call.end < first.start]
        if feeding and not self._feeds_attention(feeding[-1]) and (form := _form(feeding[-1])):
            self.hooks["ln2.hook_normalized"] = FoundSite(feeding[-1], {"norm": form})
        if len(parts) > 1:
            return

        def is_only_way(call: Call) -> bool:
            assert output.output is not None and self.block.input is not None
            if call.input is None or call.input.data.ndim not in (2, 3):
                return False
            return not gradients_of(output.output, [self.block.input], cut=call.input)[0].any()

        if self.mlp.input if self.mlp else is_only_way(first):
            self.hooks["mlp.hook_in"] = FoundSite(self.mlp or first, {"side": "input"})
        # With experts beside it, a shared expert's neurons are not all of the MLP's.
        down = next((call for call in reversed(branch) if call in self.linears), None)
        if down and is_only_way(down):
            self.hooks["mlp.hook_post"] = FoundSite(down, {"side": "input"})

    def _made_at(self, stream: Value) -> int:
        """The time at which the last module that feeds this residual ended."""
        gradients = gradients_of(stream, [call.output for call in self.inner if call.output])
        pairs = zip(self.inner, gradients, strict=True)
        return max((call.end for call, gradient in pairs if gradient.any()), default=0)

    def _feeds_attention(self, norm: Call) -> bool:
        mixer = self.hooks.get("hook_attn_out")
        if mixer is None or norm.output is None:
            return False
        return bool(gradients_of(mixer.value, [norm.output])[0].any())


def _form(call: Call) -> NormForm | None:
    """What a module computes, if it is a layer norm or an RMS norm with a weight of its own."""
    module, weight = call.module, getattr(call.module, "weight", None)
    if call.input is None or call.gives_tuple or not isinstance(weight, Tensor | None):
        return None
    # With a mean, which a layer norm subtracts, and with rows so small that epsilon counts.
    x = (call.input.data + 1) * torch.logspace(-5, 1, TOKENS)[:, None].repeat(BATCH, 1).view(
        *call.input.data.shape[:-1], 1
    )
    bias = getattr(module, "bias", None)
    with suppress(TypeError, RuntimeError):  # it takes other arguments or shapes, so it is no norm
        expected = module(x).detach() - (0 if bias is None else bias)
        for form in _forms(module):
            if is_close(form.normalize(x) * form.gain(module), expected):
                return form
    return None


def _forms(module: nn.Module) -> Iterator[NormForm]:
    for centers, eps, offset in product((False, True), (*_floats(module), 1e-5), (0.0, 1.0)):
        yield NormForm(centers, eps, offset)


def _called_once(trace: Trace) -> list[Call]:
    counts = Counter(call.path for call in trace.calls)
    return [call for call in trace.calls if counts[call.path] == 1]


def _floats(module: nn.Module) -> list[float]:
    """Its constants. A factor that is learnt is none of these, so it is never taken for one."""
    return [value for value in vars(module).values() if type(value) is float]
