"""`logit_attribution`: the logit difference, split among all that wrote to the last residual.

The final norm is held at the scale that it has in the run, which makes the logits a sum.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from tailrace.engine.edges.norms import SplitNorm
from tailrace.engine.edges.runs import site_of
from tailrace.engine.edits import Edit
from tailrace.engine.errors import ModelError
from tailrace.engine.model import Model
from tailrace.engine.scoring import GroupOutput, SequenceRequest, run_groups
from tailrace.engine.settings import ModelSettings
from tailrace.engine.sites import Site
from tailrace.jobs.circuit.nodes import node_result
from tailrace.jobs.circuit.settings import LogitAttributionSettings
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.models import closing_own, resolve_model
from tailrace.jobs.core.result import Result
from tailrace.jobs.core.result_cache import ResultCache, model_results, stack_columns
from tailrace.jobs.core.settings import public
from tailrace.jobs.patching.pair_inputs import listed_pairs
from tailrace.jobs.patching.pairs import PairSet, PromptPair
from tailrace.store.schema import dtype_name

VERSION = 1  # of the cached contributions
_TOLERANCE = 1e-3


@public(LogitAttributionSettings)
def logit_attribution(settings: LogitAttributionSettings) -> Result:
    """Split the logit difference among the input, the heads and MLPs (direct logit attribution).

    With no wrong answer, it is the answer's own logit that is split. The node `bias` has what the
    model's biases add, so that each prompt's contributions sum to the whole.
    """
    model = resolve_model(settings.model, settings.part(ModelSettings))
    with closing_own(model, settings.model):
        patched, metric = listed_pairs(
            model, settings.pairs, settings, None, donor="zero", patched=settings.run
        )
        split = _LogitSplit(model, patched)

        def compute(some: list[int]) -> pa.Table:
            found = zip(some, split.contributions(patched.of_items(some)), strict=True)
            return stack_columns([{"item": item, "effect": own.float()} for item, own in found])

        inputs = {"pairs": patched.digest(), "dtype": dtype_name(model.dtype)}
        results = model_results(model, settings.out, "logits", inputs, version=VERSION)
        cache = ResultCache(results, patched.items, item_bytes=split.item_bytes)
        effects = cache.fill(compute, model, "attributing")["effect"].to_numpy()
    effects = effects.reshape(len(patched.pairs), -1)
    unit = metric.unit if metric.n_answers == 2 else "answer's logit"
    capped = ", before the model's soft cap" if split.head.softcap else ""
    notes = [
        f"The contributions sum to the {unit}{capped}: {effects.sum(1).mean():.4g} on average."
    ]
    if any(len(answer) > 1 for pair in patched.pairs for answer in pair.answers):
        notes.append("Of an answer with several tokens, the first is used.")
    return node_result(
        split.names,
        effects,
        patched,
        inputs,
        title="Direct logit attribution",
        unit=f"Contribution to the {unit}",
        notes=notes,
        path=cache.path,
        whole=f"With the input and the biases, they sum to {effects.sum(1).mean():.3g}",
    )


class _Writer(NamedTuple):
    """A part of a block that adds to the residual stream."""

    names: list[str]  # its own, or those of its heads
    site: Site  # of what it adds
    z: Site | None = None
    projected: Site | None = None  # the output projection's, which a post-norm may follow


class _LogitSplit:
    """Splits the logits of some prompts, by requests that any schedule can run."""

    def __init__(self, model: Model, patched: PairSet) -> None:
        self.model, checkpoint = model, model.checkpoint
        firsts = [[int(answer[0]) for answer in pair.answers] for pair in patched.pairs]
        for item, tokens in zip(patched.items.tolist(), firsts, strict=True):
            if len(set(tokens)) < len(tokens):
                raise InputError(
                    f"the two answers of item {item} begin with one token, so its logits cannot "
                    "tell them apart. End the prompt where they first differ."
                )
        self._tokens = np.unique(firsts)
        self.head = head = checkpoint.head(self._tokens.tolist())
        if head.own is not None:
            raise self._refusal("its head is more than a norm and an unembedding")
        eps, zeros = None if head.norm == "none" else head.eps, torch.zeros(checkpoint.d_model)
        bias = zeros if head.norm_bias is None else head.norm_bias
        self._norm = SplitNorm(head.norm_weight.double(), bias.double(), head.norm == "layer", eps)
        self._writers = [each for block in range(checkpoint.depth) for each in self._of(block)]
        self._split = [writer for writer in self._writers if writer.z is not None]
        self._most_heads = max((len(writer.names) for writer in self._split), default=0)
        self.names = ["input", *(name for each in self._writers for name in each.names), "bias"]
        self.item_bytes = 3 * len(self.names) * checkpoint.d_model * 4

    def contributions(self, pairs: Sequence[PromptPair]) -> Iterator[Tensor]:
        """Yield each prompt's, [nodes], from one pass of the prompts and one of their forks."""
        sites: list[Site] = [0, self.model.checkpoint.depth]
        sites += [site for writer in self._writers for site in writer[1:] if site is not None]
        groups = ([SequenceRequest(p.prompt, taps=[-1], keep=len(p.prompt) - 1)] for p in pairs)
        runs = list(self._run(groups, sites))
        forks = iter(runs)
        if self._split:
            sites = [site for each in self._split for site in (each.site, each.projected) if site]
            forks = self._run(map(self._single_heads, pairs, runs), sites)
        for pair, run, fork in zip(pairs, runs, forks, strict=True):
            yield self._unembed(pair, run, self._outputs(run, fork))

    def _run(
        self, groups: Iterator[list[SequenceRequest]], sites: list[Site]
    ) -> Iterator[GroupOutput]:
        return run_groups(self.model, groups, layers=sites, float32=self.model.needs_float32())

    def _single_heads(self, pair: PromptPair, run: GroupOutput) -> list[SequenceRequest]:
        """Return a fork for each head's number, in which all blocks keep only that head's own z.

        One more keeps none, and so shows the output projections' biases.
        """

        def only(head: int, site: Site) -> Edit:
            z = run.activations[site][0]
            return Edit(site=site, replace=z * (torch.arange(len(z)) == head)[:, None])

        sites = [writer.z for writer in self._split if writer.z is not None]
        return [
            SequenceRequest(pair.prompt, None, [only(head, site) for site in sites], [-1])
            for head in range(self._most_heads + 1)
        ]

    def _outputs(self, run: GroupOutput, forks: GroupOutput) -> Tensor:
        """Return what each node adds to the residual, [nodes, d_model]."""
        found, biases = [run.activations[0].double()], []
        for writer in self._writers:
            added = run.activations[writer.site].double()
            if writer.projected is None:
                found.append(added)
                continue
            # A post-norm multiplies each channel by some gain, which is the same for every head.
            gain = (added / run.activations[writer.projected]).nan_to_num()
            alone = forks.activations[writer.projected].double() * gain
            self._check_gain(writer, alone[0], forks.activations[writer.site][0].double())
            found.append(alone[: len(writer.names)] - alone[-1])
            biases.append(alone[-1])
        outputs = torch.cat([*found, sum(biases, torch.zeros_like(found[0]))])
        last = run.activations[self.model.checkpoint.depth][0]
        if (outputs.sum(0) - last).norm() > _TOLERANCE * outputs.norm(dim=1).max():
            raise self._refusal("its last residual is not the sum of what its parts add")
        return outputs

    def _check_gain(self, writer: _Writer, scaled: Tensor, added: Tensor) -> None:
        """Refuse a block that, given one head alone, adds no multiple of its `scaled` output."""
        if (scaled * added.norm() - added * scaled.norm()).norm() > (
            _TOLERANCE * scaled.norm() * added.norm()
        ):
            raise self._refusal(f"{writer.site} is not a scaled sum of its heads")

    def _unembed(self, pair: PromptPair, run: GroupOutput, outputs: Tensor) -> Tensor:
        head, norm = self.head, self._norm
        rows = self._tokens.searchsorted([answer[0] for answer in pair.answers]).tolist()
        signs = torch.tensor([1.0, -1.0][: len(rows)], dtype=torch.float64)
        direction = signs @ head.unembed[rows].double()
        scale = norm.scale(norm.centered(run.activations[self.model.checkpoint.depth].double()))
        contributions = (norm.centered(outputs) * scale * norm.weight) @ direction
        contributions[-1] += norm.bias @ direction
        if head.bias is not None:
            contributions[-1] += signs @ head.bias[rows].double()
        return contributions

    def _of(self, block: int) -> Iterator[_Writer]:
        """A mixer with no heads, such as a recurrence, is one node."""
        sites = self.model.checkpoint.sites
        places = sites.block(block).places
        if not sites.block(block).additive:
            raise self._refusal(f"block {block} does more than add its parts to the residual")
        z, mixer, mlp = (
            site_of(block, x) for x in ("attn.hook_z", "hook_attn_out", "hook_mlp_out")
        )
        if z in places and mixer in places:
            names = [f"a{block}.h{head}" for head in range(places[z].shape[0])]
            yield _Writer(names, mixer, z, places[z].path)
        elif mixer in places:
            yield _Writer([f"a{block}"], mixer)
        if mlp in places:
            yield _Writer([f"m{block}"], mlp)

    def _refusal(self, why: str) -> ModelError:
        return ModelError(
            f"The logits of {self.model.checkpoint.name} cannot be split among its parts: {why}.\n"
            "Use `patch` to measure their effects."
        )
