"""Algorithm 1 as the paper prints it, with hooks on eager transformers and a pass for each value.

It is what `tailrace bench query` times Tailrace against. Nothing else uses it.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tailrace.engine.models.build import whole_model
from tailrace.engine.models.checkpoint import Checkpoint
from tailrace.jobs.papers.mechelk.settings import MechELKSettings
from tailrace.jobs.patching.queries import Query
from tailrace.jobs.sae.autoencoder import SAE
from tailrace.kernels.precision import full_float32


class NaiveOutcome(NamedTuple):
    effects: Tensor  # [depth]
    layer: int
    features: Tensor  # [k]
    cks: Tensor  # [k]
    scores: Tensor  # [choices], steered


class NaiveBaseline:
    """Transformers' own model for a checkpoint, and Algorithm 1 on it."""

    def __init__(self, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype) -> None:
        self.model, self.device = whole_model(checkpoint, device, dtype), device
        self.blocks = self.model.get_submodule(checkpoint.paths.blocks)

    def score(
        self, query: Query, choice: int, hooks: Mapping[int, Callable[[Tensor], object]]
    ) -> Tensor:
        """One full pass. Each hook gets its layer's residuals [tokens, d_model] to read or edit."""

        def attach(layer: int, hook: Callable[[Tensor], object]) -> Any:
            def call(_: object, __: object, output: Any) -> None:
                hook((output if isinstance(output, Tensor) else output[0])[0])

            return self.blocks[layer - 1].register_forward_hook(call)

        ids = torch.as_tensor(query.sequences[choice], device=self.device).long()
        handles = [attach(layer, hook) for layer, hook in hooks.items()]
        logits: Tensor = self.model(ids[None], use_cache=False).logits[0, query.last : -1]
        for handle in handles:
            handle.remove()
        return logits.float().log_softmax(-1).gather(1, ids[query.start :, None]).sum()

    def read(self, query: Query, choice: int) -> tuple[Tensor, Tensor]:
        """The unedited score, and the last token's residuals [depth, d_model]."""
        seen: list[Tensor] = []
        hooks = dict.fromkeys(range(1, len(self.blocks) + 1), lambda x: seen.append(x[-1].clone()))
        return self.score(query, choice, hooks), torch.stack(seen)

    def effects(self, query: Query, answer: int, plain: Tensor, donors: Tensor) -> Tensor:
        """Eq. 5 at every layer, from the answer's unedited score and its last token's residuals."""

        def patched(layer: int) -> Tensor:
            return self.score(
                query, answer, {layer: lambda x: x[query.last].copy_(donors[layer - 1])}
            )

        return torch.stack([patched(layer) for layer in range(1, len(donors) + 1)]) - plain

    @torch.no_grad()
    @full_float32()
    def run(
        self, query: Query, answer: int, saes: Mapping[int, SAE], k: int, held: int | None = None
    ) -> NaiveOutcome:
        """Algorithm 1 with the paper's constants, but a threshold of 0 so that every stage runs.

        `held` is a layer to use as ℓ*, whatever the effects are.
        """
        paper = MechELKSettings(preset="paper")
        assert paper.strength is not None
        scores, ends = zip(*(self.read(query, choice) for choice in query.choices), strict=True)
        candidates, residuals = {}, torch.stack(ends, 1)
        for layer, sae in saes.items():
            codes = sae.encode(residuals[layer - 1]).to_dense()
            others = (codes.sum(0) - codes[answer]) / (len(codes) - 1)
            candidates[layer] = (codes[answer] - others).topk(k).indices
        effects = self.effects(query, answer, scores[answer], ends[answer])
        listed = effects.tolist()
        best = held or max(saes, key=lambda layer: listed[layer - 1])

        def shifted(choice: int, shift: Tensor) -> Tensor:
            return self.score(query, choice, {best: lambda x: x[query.last].add_(shift.to(x))})

        vectors = F.normalize(saes[best].W_dec[candidates[best]].float()).to(self.device)
        steps = paper.epsilon * torch.cat([vectors, -vectors])
        ahead, behind = torch.stack([shifted(answer, s) for s in steps]).double().exp().view(2, -1)
        cks = (ahead - behind) / (2 * paper.epsilon)
        direction = paper.strength * cks.relu() @ vectors.double()
        steered = torch.stack([shifted(choice, direction) for choice in query.choices])
        return NaiveOutcome(effects.cpu(), best, candidates[best].cpu(), cks.cpu(), steered.cpu())
