"""A model's own forward pass, with hooks at some sites and its head at some rows only."""

import copy
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import register_parametrization

from tailrace.engine.anatomy.places import Visit
from tailrace.engine.errors import ModelError
from tailrace.engine.models.checkpoint import Checkpoint
from tailrace.engine.sites import Site
from tailrace.kernels.linear import linear

_LOGITS_AT_ONCE = {"cpu": 1 << 26, "cuda": 1 << 28}
_LEAST_SCAN_CHUNK = 16  # Mamba's CUDA kernels take none that is shorter


@dataclass(frozen=True, kw_only=True)
class Habits:
    """What a model's own forward pass was measured to allow. The defaults assume nothing."""

    attention: str = "eager"  # the fastest `attn_implementation` that equals the eager one
    batches: bool = False  # whether prompts of one length leave each other's values alone
    pads: bool = False  # whether tokens after a prompt's end leave its values alone
    known_causal: bool = False  # without a twin, that is left to be tried on the model itself


class _AllRead(Exception):
    """Every wanted site has been visited, so the rest of the model need not run."""


class OwnForward:
    """Calls transformers' causal model. It takes over `model`, whose weights it never changes."""

    def __init__(self, checkpoint: Checkpoint, model: Any, dtype: torch.dtype) -> None:
        self.checkpoint, self.model, self.dtype = checkpoint, model, dtype
        self.device: torch.device = next(model.parameters()).device
        for module in model.modules():
            if _is_stock_linear(module):  # on some CPUs this has a route that is twice as fast
                module.forward = partial(linear, weight=module.weight, bias=module.bias)
        self.stops_early = True  # if not, a site that comes round again is seen, and refused
        self._image_blocks = getattr(checkpoint.config, "cross_attention_layers", None) or ()
        self._ready = {dtype: _Ready(model)}

    def read(self, ids: Tensor, sites: Collection[Site], visit: Visit, dtype: torch.dtype) -> None:
        """Run `ids` [batch, tokens] only until each of `sites` has been visited."""
        waiting = set(sites)

        def visit_until_last(site: Site, rows: Tensor) -> Tensor:
            rows = visit(site, rows)
            waiting.discard(site)
            if not waiting and self.stops_early:
                raise _AllRead
            return rows

        with suppress(_AllRead), self._visiting(ids, sites, visit_until_last, dtype) as run:
            run(use_cache=False)

    def logits(
        self, ids: Tensor, sites: Collection[Site], visit: Visit, dtype: torch.dtype, rows: Tensor
    ) -> Iterator[Tensor]:
        """Float32 logits [some rows, vocab_size] at `rows` of the flattened `ids`, in turn."""
        size = max(1, _LOGITS_AT_ONCE[self.device.type] // self.checkpoint.vocab_size)
        later: list[Tensor] = []

        def first_part(x: Tensor) -> Tensor:
            chosen = x.flatten(0, -2).index_select(0, rows)
            later.extend(chosen.split(size)[1:])
            return chosen[:size]

        logits, _ = self._predict(ids, sites, visit, dtype, rows, first_part, use_cache=False)
        yield logits
        for part in later:
            # Only the model knows what follows its unembedding, so one token carries these there.
            swap = partial(_instead, part)
            yield self._predict(ids[:1, :1], (), visit, dtype, rows, swap, use_cache=False)[0]

    def next_logits(
        self, ids: Tensor, sites: Collection[Site], visit: Visit, dtype: torch.dtype, **inputs: Any
    ) -> tuple[Tensor, Any]:
        """Float32 logits [batch, vocab_size] at the last of `ids`, and the model's whole output.

        `inputs` go to the model. One that `has_rotary` must be given its `position_ids`.
        """
        rows = torch.arange(1, len(ids) + 1, device=self.device) * ids.shape[1] - 1
        return self._predict(ids, sites, visit, dtype, rows, lambda x: x[:, -1], **inputs)

    def _predict(
        self,
        ids: Tensor,
        sites: Collection[Site],
        visit: Visit,
        dtype: torch.dtype,
        rows: Tensor,
        choose: Callable[[Tensor], Tensor],
        **inputs: Any,
    ) -> tuple[Tensor, Any]:
        """The unembedding is given only what `choose` takes from its input, if that can be done."""
        path, chosen = self.checkpoint.paths.unembedding, []

        def narrow(_: nn.Module, arguments: tuple[Tensor, ...]) -> tuple[Tensor] | None:
            if path in sites or arguments[0].shape[:-1] != ids.shape:
                return None
            chosen.append(True)
            return (choose(arguments[0])[None],)

        unembedding = self._in(dtype).model.get_submodule(path)
        with (
            unembedding.register_forward_pre_hook(narrow),
            self._visiting(ids, sites, visit, dtype) as run,
        ):
            output = run(**inputs)
        logits = output.logits.flatten(0, -2)
        return (logits if chosen else logits.index_select(0, rows)).float(), output

    @contextmanager
    def _visiting(
        self, ids: Tensor, sites: Collection[Site], visit: Visit, dtype: torch.dtype
    ) -> Iterator[Callable[..., Any]]:
        """A function that runs the model on `ids`, with any further inputs."""
        ready = self._in(dtype)
        ready.reset(ids.shape[1])
        unvisited: dict[Site, list[Site]] = {}  # by the site at which they are hooked
        for site in self.checkpoint.sites.in_order(sites):
            unvisited.setdefault(self._hooked_at(site), []).append(site)

        def visit_once(hooked: Site, rows: Tensor) -> Tensor:
            if len(rows) != ids.numel() or hooked not in unvisited:
                raise self._unreadable(hooked)
            for site in unvisited.pop(hooked):
                rows = visit(site, rows)
            return rows

        inputs: dict[str, Any] = {"input_ids": ids, "return_dict": True}
        if self.has_rotary and any(isinstance(site, str) for site in sites):
            # By default a whole batch has one row of angles, and they may be a site.
            inputs["position_ids"] = torch.arange(ids.shape[1], device=ids.device).expand_as(ids)
        with self.checkpoint.sites.visiting(ready.model, list(unvisited), visit_once):
            yield partial(ready.model, **inputs)
        if unvisited:
            raise self._unreadable(next(iter(unvisited)))

    def _hooked_at(self, site: Site) -> Site:
        """A block that attends to images is skipped for text, so its layer is the one before."""
        while isinstance(site, int) and site > 1 and site - 1 in self._image_blocks:
            site -= 1
        return site

    def _unreadable(self, site: Site) -> ModelError:
        return ModelError(
            f"{self.checkpoint.name} does not compute site {site} exactly once for each token, so "
            "it cannot be read or edited. Choose another site."
        )

    @cached_property
    def has_rotary(self) -> bool:
        return bool(getattr(self.checkpoint.config, "rope_parameters", None))

    def _in(self, dtype: torch.dtype) -> "_Ready":
        if dtype not in self._ready:
            self._ready[self.dtype].reset(None)
            self._ready[dtype] = _Ready(_widened(self.model))
        return self._ready[dtype]


class _Ready:
    """A model, and those of its modules that must be set before each call."""

    def __init__(self, model: Any) -> None:
        self.model, modules = model, list(model.modules())
        self._rotaries = [x for x in modules if _scales_with_length(x)]
        self._scans = {
            x: x.chunk_size for x in modules if hasattr(x, "chunk_size") and hasattr(x, "A_log")
        }

    def reset(self, n_tokens: int | None) -> None:
        for rotary in self._rotaries:
            _forget_lengths(rotary)
        # Mamba 2 pads each prompt to a whole chunk, at a cost of its square. Any size is exact.
        for scan, own in self._scans.items():
            enough = own if n_tokens is None else 1 << (n_tokens - 1).bit_length()
            scan.chunk_size = min(own, max(enough, _LEAST_SCAN_CHUNK))


def _scales_with_length(module: nn.Module) -> bool:
    kinds = str(getattr(module, "rope_type", ""))  # one, or one for each type of block
    return hasattr(module, "original_max_seq_len") and ("dynamic" in kinds or "longrope" in kinds)


def _forget_lengths(rotary: Any) -> None:
    """`dynamic` scaling keeps the frequencies of the longest prompt that it has ever seen."""
    for name in list(vars(rotary)):
        if name.endswith("max_seq_len_cached"):
            setattr(rotary, name, rotary.original_max_seq_len)
    for name, original in list(rotary.named_buffers(remove_duplicate=False)):
        if name.endswith("original_inv_freq"):
            # A copy, since `longrope` writes to it, and a user's model may share the buffer.
            setattr(rotary, name.replace("original_", ""), original.clone())


def _is_stock_linear(module: Any) -> bool:
    is_stock = type(module) is nn.Linear and "forward" not in vars(module)
    return is_stock and type(module.weight) is nn.Parameter


def _instead(given: Tensor, _: Tensor) -> Tensor:
    return given


class _Widen(nn.Module):
    """Gives a weight in float32 whenever it is read, so that no wide copy is kept."""

    def forward(self, weight: Tensor) -> Tensor:
        return weight.float()


def _widened(model: Any) -> Any:
    """A copy of the modules that shares their weights, and computes in float32."""
    wide = copy.deepcopy(model, {id(x): x for x in chain(model.parameters(), model.buffers())})
    for module in list(wide.modules()):
        own = chain(module.named_parameters(recurse=False), module.named_buffers(recurse=False))
        for name, tensor in list(own):
            if tensor.dtype not in (torch.float16, torch.bfloat16):
                continue
            if isinstance(tensor, nn.Parameter):
                register_parametrization(module, name, _Widen(), unsafe=True)
            else:
                setattr(module, name, tensor.float())
    return wide
