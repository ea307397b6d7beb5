"""Finding a block's sites in the trace of a dry run, by values and gradients and not by name."""

import math
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, Literal, NamedTuple, Self

import torch
from torch import Tensor, nn

from tailrace.engine.anatomy.dry_run import BATCH, TOKENS, Call, Softmax, Trace, Value, is_linear
from tailrace.engine.anatomy.places import Columns, NormForm, Place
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


class _Found(NamedTuple):
    """A site's tensor in the trace, and the fields of its place that are particular to it."""

    call: Call
    fields: dict[str, Any]

    @property
    def is_input(self) -> bool:
        return self.fields.get("side") == "input"

    @property
    def value(self) -> Value:
        value = self.call.input if self.is_input else self.call.output
        assert value is not None
        return value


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
    own, finder = trace.calls[-1], _Finder(trace)
    finder.find()
    places = module_places(trace, number + 1)
    found = {call.path: _Found(call, {}) for call in finder.calls if call.path in places}
    for name in filter(finder.hooks.__contains__, HOOKS):
        site, (call, fields) = str(Hook(number, name)), finder.hooks[name]
        found[site] = finder.hooks[name]
        fields = {"shape": found[site].value.data.shape[-1:], **fields}
        fields["shape"] = tuple(fields["shape"])
        order = call.start if found[site].is_input else call.end
        places[site] = Place(path=call.path, layer=number + 1, order=order, **fields)
    if own.output is not None and own.output.data.shape[:2] == (BATCH, TOKENS):
        gradients = _gradients(own.output, [one.value for one in found.values()])
        for site, gradient in zip(found, gradients, strict=True):
            by_token = _reached(places[site].rows(gradient)).any(-1)
            # An input is written back as the module's own, so it is always used.
            editable = bool(by_token.any()) or found[site].is_input
            reaches = bool(by_token[:-1].any()) or not by_token.any()
            places[site] = replace(places[site], editable=editable, reaches_later_tokens=reaches)
    return BlockSites(
        path=own.path,
        places=places,
        attention=finder.attention and finder.attention.path,
        mlp=finder.mlp and finder.mlp.path,
        additive=finder.additive,
        mixing=finder.mixing,
    )


class _Finder:
    """Finds TransformerLens's hooks in a block. One that it cannot show to be right is left out."""

    def __init__(self, trace: Trace) -> None:
        self.trace, self.block = trace, trace.calls[-1]
        self.calls = _called_once(trace)
        self.inner = [call for call in self.calls if call is not self.block and call.output]
        # An adapter's wrapper is the linear map, and not the maps that it holds.
        linears = [call for call in self.inner if is_linear(call.module)]
        self.linears = [x for x in linears if sum(_within(x, other) for other in linears) == 1]
        self.hooks: dict[str, _Found] = {}
        self.attention: Call | None = None
        self.mlp: Call | None = None
        self.additive = False
        self.mixing: Literal["plain", "gated"] | None = None

    def find(self) -> None:
        if len(self.trace.patterns) == 1:
            self._find_heads(self.trace.patterns[0])
        if self.block.input and self.block.input.data.shape[:-1] == (BATCH, TOKENS):
            self._find_parts(self.block.input)

    def _find_parts(self, start: Value) -> None:
        """Follow the residual through the block's sums, and see what is added to it."""
        stream, parts = start, []
        for (first, second), result in self.trace.sums:
            for here, added in ((first, second), (second, first)):
                if _same(here, stream) or (parts and self._is_normed(here, stream)):
                    parts += self._parts_of(added.data, here)
                    stream = result
                    break
        mixers = [part for part in parts if part.mixes_tokens]
        # What comes after the MLP, such as an input for each layer, is neither of the two.
        others = [part for part in parts if not part.mixes_tokens]
        others = [part for part in others if part.stream is others[0].stream]
        named = {"hook_attn_out": mixers, "hook_mlp_out": others}
        kept = {name: some[0] for name, some in named.items() if len(some) == 1}
        total = start.data.clone()
        for name, part in kept.items():
            self.hooks[name] = _Found(part.call, {"factor": part.factor})
            total += part.factor * self.hooks[name].value.data.view_as(total)
        self.additive = self.block.output is not None and _close(total, self.block.output.data)
        if mixers and others and not _close(others[0].stream.data, start.data):
            self._find_middle(others[0].stream)
        if others:
            self._find_mlp(others)

    def _is_normed(self, value: Value, stream: Value) -> bool:
        """Whether it is the residual after a norm, as it goes on in a block like BERT's."""
        between = (x for x in self.inner if _same(x.input, stream) and _same(x.output, value))
        return any(map(_form, between))

    def _parts_of(self, added: Tensor, stream: Value) -> list[_Part]:
        factors = [1.0, *_floats(self.block.module)]
        for factor, call in product(factors, reversed(self.inner)):
            assert call.output is not None
            if _close(factor * call.output.data, added):
                [gradient] = _gradients(call.output, [stream])
                return [_Part(call, factor, stream, bool(_reached(gradient)[:-1].any()))]
        for factor, (terms, result) in product(factors, self.trace.sums):
            if _close(factor * result.data, added):
                return [part for x in terms for part in self._parts_of(factor * x.data, stream)]
        return []

    def _find_middle(self, middle: Value) -> None:
        """It is the input of the first module that gets it, if the block adds to that tensor."""
        takers = [
            call for call in self.inner if call.input and _close(call.input.data, middle.data)
        ]
        first = min(takers, key=lambda call: call.start, default=None)
        if first and first.input and first.input.address == middle.address:
            self.hooks["hook_resid_mid"] = _Found(first, {"side": "input", "in_place": True})

    def _find_mlp(self, parts: list[_Part]) -> None:
        output, stream = parts[-1].call, parts[-1].stream
        assert output.output is not None
        gradients = _gradients(output.output, [call.output for call in self.inner if call.output])
        # The modules between the residual and this part, in the order in which they ended.
        branch = [
            call
            for call, gradient in zip(self.inner, gradients, strict=True)
            if gradient.any() and call.end > self._made_at(stream)
        ]
        holders = [call for call in branch if any(x.ndim > 1 for x in call.module.parameters())]
        if not holders:
            return
        around_all = (call for call in self.inner if all(_within(x, call) for x in holders))
        self.mlp = next(around_all, None) if len(parts) == 1 else None
        first = min(holders, key=lambda call: call.start)
        feeding = [call for call in branch if call.end < first.start]
        if feeding and not self._feeds_attention(feeding[-1]) and (form := _form(feeding[-1])):
            self.hooks["ln2.hook_normalized"] = _Found(feeding[-1], {"norm": form})
        if len(parts) > 1:
            return

        def is_only_way(call: Call) -> bool:
            assert output.output is not None and self.block.input is not None
            if call.input is None or call.input.data.ndim not in (2, 3):
                return False
            return not _gradients(output.output, [self.block.input], cut=call.input)[0].any()

        if self.mlp.input if self.mlp else is_only_way(first):
            self.hooks["mlp.hook_in"] = _Found(self.mlp or first, {"side": "input"})
        # With experts beside it, a shared expert's neurons are not all of the MLP's.
        down = next((call for call in reversed(branch) if call in self.linears), None)
        if down and is_only_way(down):
            self.hooks["mlp.hook_post"] = _Found(down, {"side": "input"})

    def _made_at(self, stream: Value) -> int:
        """The time at which the last module that feeds this residual ended."""
        gradients = _gradients(stream, [call.output for call in self.inner if call.output])
        pairs = zip(self.inner, gradients, strict=True)
        return max((call.end for call, gradient in pairs if gradient.any()), default=0)

    def _feeds_attention(self, norm: Call) -> bool:
        mixer = self.hooks.get("hook_attn_out")
        if mixer is None or norm.output is None:
            return False
        return bool(_gradients(mixer.value, [norm.output])[0].any())

    def _find_heads(self, softmax: Softmax) -> None:
        """Queries and keys are the columns that the pattern depends on, and values the others."""
        for attention in self.inner:
            inside = [call for call in self.linears if _within(call, attention)]
            if (
                attention.start <= softmax.time < attention.end
                and inside
                and inside[-1].start > softmax.time
            ):
                break
        else:
            return
        pattern, out = softmax.result, inside[-1]
        heads = math.prod(pattern.data.shape[:-2]) // BATCH
        if not out.input or out.input.data.shape[-1] % heads:
            return
        self.attention, d_value = attention, out.input.data.shape[-1] // heads
        self.hooks["attn.hook_z"] = _Found(out, {"side": "input", "shape": (heads, d_value)})
        projections = [call for call in inside if call.end <= softmax.time]
        outputs = [call.output for call in projections if call.output]
        by_pattern = list(map(_reached, _gradients(pattern, outputs, token_axis=-2)))
        by_z = list(map(_reached, _gradients(out.input, outputs)))
        keys = [reached[:-1].any(0) for reached in by_pattern]
        queries = [reached[-1] & ~k for reached, k in zip(by_pattern, keys, strict=True)]
        values = [reached[:-1].any(0) & ~k for reached, k in zip(by_z, keys, strict=True)]
        d_head, uneven = divmod(sum(int(mask.sum()) for mask in queries), heads)
        if d_head and not uneven and self._add_heads("q", projections, queries, d_head, heads):
            self._add_heads("k", projections, keys, d_head, heads)
        if self._add_heads("v", projections, values, d_value, heads):
            self._find_mixing(pattern.data.view(BATCH, heads, TOKENS, -1)[..., :TOKENS])

    def _add_heads(
        self, name: str, calls: list[Call], masks: list[Tensor], d_head: int, heads: int
    ) -> bool:
        """Add the hook of q, k or v, if its columns are whole heads of one projection."""
        holders = [(call, mask) for call, mask in zip(calls, masks, strict=True) if mask.any()]
        if len(holders) != 1:
            return False
        [(call, mask)] = holders
        count, uneven = divmod(int(mask.sum()), d_head)
        columns = _as_columns(mask)
        if uneven or heads % count or columns is None:
            return False
        fields = {"shape": (count, d_head), "columns": None if mask.all() else columns}
        self.hooks[f"attn.hook_{name}"] = _Found(call, fields)
        return True

    def _find_mixing(self, pattern: Tensor) -> None:
        v, z = self.hooks["attn.hook_v"], self.hooks["attn.hook_z"]
        values = v.fields["columns"].of(v.value.data) if v.fields["columns"] else v.value.data
        values = values.reshape(BATCH, TOKENS, *v.fields["shape"])
        values = values.repeat_interleave(pattern.shape[1] // values.shape[2], 2)
        if _close(torch.einsum("bhqk,bkhd->bqhd", pattern, values), z.value.data):
            self.mixing = "plain"
        # Queries and keys are not found where tokens are mixed before attention, as values may be.
        elif "attn.hook_k" in self.hooks and _close(
            pattern.sum(-1), torch.ones(pattern.shape[:-1])
        ):
            self.mixing = "gated"


def _gradients(
    of: Value, at: Sequence[Value], *, token_axis: int = 1, cut: Value | None = None
) -> list[Tensor]:
    """The gradients of the last token's entries of `of`, along no path through `cut`."""
    results = [torch.zeros_like(value.data) for value in at]
    wanted = {index: value.edge for index, value in enumerate(at) if value.edge}
    if of.edge is None or not wanted:
        return results
    seed = torch.randn(of.data.shape, generator=torch.Generator().manual_seed(0)).to(of.data)
    by_token = seed.view(BATCH, TOKENS, -1) if token_axis == 1 else seed.movedim(token_axis, 1)
    by_token[:, :-1] = 0
    handle = None
    if cut is not None and cut.edge is not None:
        handle = cut.edge.node.register_prehook(lambda given: tuple(map(_zeroed, given)))
    edges: Any = [of.edge], list(wanted.values())
    found = torch.autograd.grad(*edges, [seed], retain_graph=True, allow_unused=True)
    if handle is not None:
        handle.remove()
    for index, gradient in zip(wanted, found, strict=True):
        if gradient is not None:
            results[index] = gradient
    return results


def _zeroed(gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None else torch.zeros_like(gradient)


def _reached(gradient: Tensor) -> Tensor:
    """Where a gradient is not zero, [TOKENS, the numbers in a row]."""
    return (gradient.reshape(BATCH, TOKENS, -1) != 0).any(0)


def _as_columns(mask: Tensor) -> Columns | None:
    """The columns where `mask` is true, if they are one run in each of some equal spans."""
    groups = int(mask[0]) + int((mask[1:] & ~mask[:-1]).sum())
    start = int(mask.nonzero()[0])
    columns = Columns(groups, start, start + int(mask.sum()) // groups)
    if len(mask) % groups or columns.of(mask).sum() != mask.sum():
        return None
    return columns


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
            if _close(form.normalize(x) * form.gain(module), expected):
                return form
    return None


def _forms(module: nn.Module) -> Iterator[NormForm]:
    for centers, eps, offset in product((False, True), (*_floats(module), 1e-5), (0.0, 1.0)):
        yield NormForm(centers, eps, offset)


def _called_once(trace: Trace) -> list[Call]:
    counts = Counter(call.path for call in trace.calls)
    return [call for call in trace.calls if counts[call.path] == 1]


def _within(call: Call, outer: Call) -> bool:
    return outer.start <= call.start and call.end <= outer.end


def _floats(module: nn.Module) -> list[float]:
    """Its constants. A factor that is learnt is none of these, so it is never taken for one."""
    return [value for value in vars(module).values() if type(value) is float]


def _same(one: Value | None, other: Value) -> bool:
    return one is not None and torch.equal(one.data.flatten(), other.data.flatten())


def _close(actual: Tensor, expected: Tensor) -> bool:
    if actual.numel() != expected.numel():
        return False
    return bool((actual.flatten() - expected.flatten()).norm() < 1e-5 * expected.norm())
