"""Algorithm 1 as the paper prints it, with hooks on eager transformers and a pass for each value.

It is what `tailrace bench query` times Tailrace against. Nothing else uses it.
"""

import copy
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModelForCausalLM

from tailrace.engine.models.checkpoint import Checkpoint
from tailrace.engine.models.families import FAMILIES
from tailrace.jobs.papers.mechelk.settings import PRESETS
from tailrace.jobs.patching.queries import Query
from tailrace.jobs.sae.autoencoder import SAE


class Outcome(NamedTuple):
    effects: Tensor
    layer: int
    features: Tensor
    cks: Tensor
    scores: Tensor


class Printed:
    def __init__(self, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype) -> None:
        like = torch.empty(0, device=device, dtype=dtype)
        with torch.device("meta"):
            config = copy.deepcopy(checkpoint.config)
            model = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
        base, head = model.base_model, model.get_output_embeddings()
        weights = {n: checkpoint.tensor(n, p.shape, like) for n, p in base.named_parameters()}
        base.load_state_dict(weights, assign=True)
        unembedding = checkpoint.tensor(checkpoint.unembedding_name, head.weight.shape, like)
        head.load_state_dict({"weight": unembedding}, assign=True)
        # What is left on the meta device is computed, not stored.
        if hasattr(base, "rotary_emb"):
            base.rotary_emb = type(base.rotary_emb)(config).to(device)
        if hasattr(embedding := base.get_input_embeddings(), "embed_scale"):
            embedding.embed_scale = torch.tensor(checkpoint.d_model**0.5, device=device)
        self.model, self.device = model.eval().requires_grad_(False), device
        self.blocks = getattr(base, FAMILIES[config.model_type].blocks)

    def score(
        self, query: Query, choice: int, hooks: Mapping[int, Callable[[Tensor], object]]
    ) -> Tensor:
        """One full pass. Each hook gets its layer's residuals [tokens, d_model] to read or edit."""

        def attach(layer: int, hook: Callable[[Tensor], object]) -> Any:
            def call(_: object, __: object, output: Tensor) -> None:
                hook(output[0])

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
        """Eq. 5 at every layer."""

        def patched(layer: int) -> Tensor:
            return self.score(
                query, answer, {layer: lambda x: x[query.last].copy_(donors[layer - 1])}
            )

        return torch.stack([patched(layer) for layer in range(1, len(donors) + 1)]) - plain

    @torch.no_grad()
    def run(
        self, query: Query, answer: int, saes: Mapping[int, SAE], k: int, held: int | None = None
    ) -> Outcome:
        """With the paper's constants but a threshold of 0, so that every stage runs."""
        paper = PRESETS["paper"]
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
        steps = paper["epsilon"] * torch.cat([vectors, -vectors])
        ahead, behind = torch.stack([shifted(answer, s) for s in steps]).double().exp().view(2, -1)
        cks = (ahead - behind) / (2 * paper["epsilon"])
        direction = paper["strength"] * cks.relu() @ vectors.double()
        steered = torch.stack([shifted(choice, direction) for choice in query.choices])
        return Outcome(effects.cpu(), best, candidates[best].cpu(), cks.cpu(), steered.cpu())
