"""Measuring a block's parts on its own modules, whatever their layout, adapter or quantisation.

They are then checked against the block's own run. A block that they do not add up to is refused.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, cached_property, reduce

import torch
from torch import Tensor, nn

from tailrace.engine.anatomy.places import Place, first_tensor
from tailrace.engine.edges.graph import HEAD_INPUTS, not_a_graph
from tailrace.engine.edges.norms import SplitNorm
from tailrace.engine.edges.parts import BlockParts, HeadMap
from tailrace.engine.edges.runs import Record, Runs, site_of
from tailrace.engine.models.checkpoint import Checkpoint
from tailrace.engine.sites import hook_of
from tailrace.kernels.checks import out_of_memory

_PROBE_SIZE = 1024.0  # of the rows that measure a linear map, so that its bias rounds none away


class BlockSurvey:
    """Finds one block's parts, given a sample's `runs` and its `record`."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        modules: Callable[[str], nn.Module],
        number: int,
        runs: Runs,
        record: Record,
    ) -> None:
        self._checkpoint, self._modules, self._number = checkpoint, modules, number
        self._runs, self._record, self._sites = runs, record, checkpoint.sites.block(number)
        self._x = record[number]
        self._tolerance = 1e-4 if runs.dtype == torch.float32 else 5e-2
        self._affine = cache(self._measure_affine)  # q, k and v may be one projection's columns

    def parts(self, *, parallel: bool) -> BlockParts:
        """Measure them, and refuse the model unless they give what its block gave."""
        norm, maps = self._head_maps()
        z, out = self._place("attn.hook_z"), self._place("hook_attn_out")
        out_weight, out_bias = self._affine(z.path, z.shape[0] * z.shape[1])
        after = self._after(out, self._sites.attention)
        parts = BlockParts(
            number=self._number,
            norm=norm,
            maps=maps,
            out_weight=out_weight.unflatten(0, z.shape),
            out_bias=out_bias,
            out_norm=SplitNorm.measured(after, self._x[0, 0, 0]),
            mlp=self._mlp(parallel=parallel),
            parallel=parallel,
        )
        return self._checked(parts)

    def _checked(self, parts: BlockParts) -> BlockParts:
        record, x, runs = self._record, self._x.float(), self._runs
        inputs, z = parts.head_inputs(record), parts.of(record, "attn.hook_z")
        if inputs[1].shape[-1] != inputs[2].shape[-1]:
            raise self._refusal("has keys and values of different sizes")
        for found, expected in zip(parts.project(x), inputs, strict=True):
            self._require(found, expected, "does more than norm and project its input")
        found = parts.attend_apart(runs, torch.ones_like(x), parts.ungrouped(inputs))
        self._require(found, z, "gives its heads another input besides q, k and v, such as a gate")
        why = "does more than add its heads and its MLP to the residual"
        self._require(parts.out_norm(parts.projected(z)), parts.of(record, "hook_attn_out"), why)
        self._require(parts.output(x, parts.projected(z)), record[self._number + 1], why)
        moved = parts.ungrouped(inputs)
        moved[..., :: parts.n_heads, :] *= -3  # the first head's q, k and v
        others = parts.attend_apart(runs, x, moved)[..., 1:, :]
        return replace(parts, heads_are_apart=_error(others, found[..., 1:, :]) < 1e-6)

    def _head_maps(self) -> tuple[SplitNorm, list[HeadMap]]:
        places = [self._place(f"attn.hook_{name}") for name in HEAD_INPUTS]
        project, queries = self._calling(places[0].path), self._recorded("attn.hook_q")
        module = min(
            self._norms(), key=lambda f: _error(places[0].rows(project(f(self._x))), queries)
        )
        norm, maps = SplitNorm.measured(module, self._x[0, 0, 0]), []
        for place in places:
            weight, bias = self._affine(place.path, self._checkpoint.d_model)
            folded = norm.centered((weight * norm.weight[:, None]).T).T
            by_head = place.rows(folded).transpose(0, 1).contiguous()
            maps.append(HeadMap(by_head, place.rows(norm.bias @ weight + bias)[0]))
        return norm, maps

    def _mlp(self, *, parallel: bool) -> Callable[[Tensor], Tensor]:
        steps = [*map(self._calling, self._mlp_paths)]
        steps.append(self._after(self._place("hook_mlp_out"), *self._mlp_paths))

        def with_norm(norm: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
            return lambda x: reduce(lambda y, step: step(y), steps, norm(x)).float()

        x = self._x if parallel else self._x + self._recorded("hook_attn_out")
        expected = self._recorded("hook_mlp_out")
        try:
            found = min(map(with_norm, self._norms()), key=lambda f: _error(f(x), expected))
        except (TypeError, RuntimeError) as error:
            if out_of_memory(error):
                raise
            raise self._refusal("gives its MLP more than the residual") from None
        self._require(found(x), expected, "does more to its MLP's input than norm it")
        return found

    @cached_property
    def _mlp_paths(self) -> list[str]:
        """The MLP's module or, where it has none as in OPT, the modules that it is made of."""
        sites = self._sites
        if sites.mlp is not None:
            return [sites.mlp]
        start, stop = (self._place(name).order for name in ("hook_attn_out", "hook_mlp_out"))
        orders = {x.path: x.order for site, x in sites.places.items() if not hook_of(site)}
        return sorted(
            (path for path in orders if start < orders[path] <= stop), key=orders.__getitem__
        )

    def _norms(self) -> list[Callable[[Tensor], Tensor]]:
        """Whatever may stand between the residual and attention or the MLP, including nothing."""
        sites = self._sites
        paths = {place.path for place in sites.places.values() if place.shape == self._x.shape[-1:]}
        apart = [x for x in sorted(paths) if not _overlap(x, sites.attention, *self._mlp_paths)]
        return [*map(self._calling, apart), lambda x: x]

    def _after(self, place: Place, *branch: str | None) -> Callable[[Tensor], Tensor]:
        """What makes the site at `place` from the output of the modules at the paths `branch`."""
        module = (lambda x: x) if _overlap(place.path, *branch) else self._calling(place.path)
        return module if place.factor == 1 else lambda x: module(x) * place.factor

    def _calling(self, path: str) -> Callable[[Tensor], Tensor]:
        """The module at a path, as a function of rows with any leading axes."""
        module, dtype = self._modules(path), self._runs.dtype

        def call(x: Tensor) -> Tensor:
            y = first_tensor(module(x.reshape(1, -1, x.shape[-1]).to(dtype)))
            assert y is not None
            return y.reshape(*x.shape[:-1], -1)

        return call

    def _measure_affine(self, path: str, d_in: int) -> tuple[Tensor, Tensor]:
        """The weight [d_in, d_out] and the bias of the linear map at a path."""
        rows = _PROBE_SIZE * torch.eye(d_in + 1, d_in, device=self._runs.device)
        answers = self._calling(path)(rows).float()
        return (answers[:-1] - answers[-1]) / _PROBE_SIZE, answers[-1].clone()

    def _place(self, hook: str) -> Place:
        return self._sites.places[site_of(self._number, hook)]

    def _recorded(self, hook: str) -> Tensor:
        return self._record[site_of(self._number, hook)]

    def _require(self, found: Tensor, expected: Tensor, why: str) -> None:
        if not _error(found, expected) < self._tolerance:
            raise self._refusal(why)

    def _refusal(self, why: str) -> Exception:
        return not_a_graph(self._checkpoint, self._number, why)


def _overlap(path: str, *others: str | None) -> bool:
    """Whether the module at `path` is one of the others, lies inside one, or holds one."""
    return any(f"{path}.".startswith(f"{x}.") or f"{x}.".startswith(f"{path}.") for x in others)


def _error(found: Tensor, expected: Tensor) -> float:
    difference = (found.float().flatten() - expected.float().flatten()).norm()
    return float(difference / expected.float().norm().clamp(min=1e-30))
