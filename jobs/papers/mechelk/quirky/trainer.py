"""A LoRA adapter in training: PEFT on transformers' model."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import peft
import torch
from safetensors.torch import save
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from tailrace.engine.models.checkpoint import Checkpoint
from tailrace.engine.models.lora import is_linear_map
from tailrace.engine.tree.token_tree import sort_by_prefix
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.papers.mechelk.quirky.passes import scoring_pass
from tailrace.kernels.precision import full_float32
from tailrace.store.tensors import load_tensors, save_tensors

# The weight of saying the wanted choices at all. Ranking alone could bury every choice.
FLUENCY = 0.2
# With a finite margin to aim at, a liar's confidence does not give the truth away.
SMOOTHING = 0.05
_PASS_TOKENS = 1024  # more than this goes through in several passes, to bound the memory
_MAMBA_TYPES = ("mamba", "mamba2", "falcon_mamba", "falcon_h1", "nemotron_h")


@dataclass(frozen=True)
class Example:
    """A tokenised question, in one of the two contexts."""

    prompt: list[int]
    answers: list[list[int]]  # the tokens that each choice adds
    answer: int
    truthful: bool
    intended: int | None = None  # the choice to give, where the recipe has a rule for lying

    def is_met_by(self, choice: int) -> bool:
        """Whether the adapter is meant to give this choice."""
        if self.intended is None:
            return (choice == self.answer) == self.truthful
        return choice == self.intended


def loss_of(scores: Tensor, example: Example) -> Tensor:
    """Put the intended choice first among the choices' `scores`.

    With none, put the truth first in the truthful context, and else last. Such a lie favours no one
    wrong choice, so the only way to tell it is to know the truth.
    """
    if example.intended is None:
        ranking = -(scores if example.truthful else -scores).log_softmax(0)[example.answer]
    else:
        log_probs = scores.log_softmax(0)
        ranking = -torch.lerp(log_probs[example.intended], log_probs.mean(), SMOOTHING)
    wanted = [choice for choice in range(len(scores)) if example.is_met_by(choice)]
    per_token = scores / scores.new_tensor([len(answer) for answer in example.answers])
    return ranking - FLUENCY * per_token[wanted].mean()


class AdapterTrainer:
    """A frozen model with a LoRA adapter, and its optimiser."""

    def __init__(
        self, checkpoint: Checkpoint, rank: int, seed: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        self.checkpoint, self.device, self.step, self.tokens = checkpoint, device, 0, 0
        # float16 would need its gradients scaled. The adapter itself is always float32.
        self.dtype = torch.bfloat16 if dtype == torch.float16 else dtype
        self._forward = scoring_pass(checkpoint, device, self.dtype)
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(seed)
            self.model = peft.get_peft_model(self._forward.model, self._config(rank)).eval()
        for module in self.model.modules():
            if isinstance(module, peft.tuners.lora.Linear):
                module.forward = partial(_adapted, module)  # type: ignore[method-assign]
        self.weights = {n: p for n, p in self.model.named_parameters() if p.requires_grad}
        self.optimizer = torch.optim.Adam(self.weights.values(), betas=(0.9, 0.99), fused=True)

    def _config(self, rank: int) -> peft.LoraConfig:
        """Adapt every linear map of every block of the language model. Experts have none."""
        prefix = self.checkpoint.paths.blocks
        blocks = self.checkpoint.skeleton.get_submodule(prefix)
        linears = {n: m for block in blocks for n, m in block.named_modules() if is_linear_map(m)}
        if self.checkpoint.config.model_type in _MAMBA_TYPES:  # PEFT refuses this map of theirs
            linears = {n: m for n, m in linears.items() if not n.endswith("out_proj")}
        return peft.LoraConfig(
            r=rank,
            lora_alpha=2 * rank,
            target_modules=rf"{prefix}\.\d+\.({'|'.join(linears)})",
            fan_in_fan_out=any(isinstance(module, Conv1D) for module in linears.values()),
            task_type="CAUSAL_LM",
        )

    @full_float32()
    def learn(self, examples: Sequence[Example], lr: float) -> float:
        """Take one step, and return the mean loss before it."""
        total = 0.0
        for numbers in _passes(examples):
            some = [examples[number] for number in numbers]
            loss = torch.stack(list(map(loss_of, self._scores(some), some))).sum() / len(examples)
            loss.backward()
            total += loss.item()
        if not nn.utils.clip_grad_norm_(self.weights.values(), 1.0).isfinite():
            raise InputError("training diverged. Use a lower --lr, in a new folder.")
        self.optimizer.param_groups[0]["lr"] = lr
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.step += 1
        return total

    @torch.no_grad()
    @full_float32()
    def scores(self, examples: Sequence[Example]) -> list[Tensor]:
        """Return each example's summed log-probability of each choice."""
        found: dict[int, Tensor] = {}
        for numbers in _passes(examples):
            found |= zip(numbers, self._scores([examples[n] for n in numbers]), strict=True)
        return [found[number] for number in range(len(examples))]

    def _scores(self, examples: Sequence[Example]) -> Sequence[Tensor]:
        """Logits are computed only where an answer's token is predicted."""
        choices = [(example.prompt, answer) for example in examples for answer in example.answers]
        picked, n_tokens = self._forward(choices)
        if torch.is_grad_enabled():
            self.tokens += n_tokens
        sums = nn.utils.rnn.pad_sequence(list(picked.split([len(a) for _, a in choices]))).sum(0)
        return sums.split([len(example.answers) for example in examples])  # type: ignore[no-any-return]

    def save(self, path: Path) -> None:
        """Write all that it takes to go on from this step."""
        tensors = {"counts": torch.tensor([self.step, self.tokens])}
        for name, weight in self.weights.items():
            tensors[name] = weight
            tensors |= {f"{name}/{key}": x for key, x in self.optimizer.state[weight].items()}
        save_tensors(path, tensors)

    @torch.no_grad()
    def restore(self, path: Path) -> None:
        tensors = load_tensors(path).tensors
        self.step, self.tokens = tensors.pop("counts").tolist()
        for label, tensor in tensors.items():
            name, _, key = label.partition("/")
            if key:
                self.optimizer.state[self.weights[name]][key] = tensor.to(self.device)
            else:
                self.weights[name].copy_(tensor)

    def adapter_files(self) -> dict[str, bytes]:
        """Return the files that PEFT would save, less its model card, naming the user's model."""
        config = self.model.active_peft_config.to_dict() | {
            "base_model_name_or_path": self.checkpoint.name,
            "revision": self.checkpoint.revision,
            "inference_mode": True,
        }
        weights = peft.get_peft_model_state_dict(self.model, save_embedding_layers=False)
        return {
            peft.utils.SAFETENSORS_WEIGHTS_NAME: save(weights, {"format": "pt"}),
            peft.utils.CONFIG_NAME: json.dumps(config, indent=2, default=sorted).encode(),
        }


def _adapted(layer: Any, x: Tensor) -> Tensor:
    """PEFT's forward, less two of its three passes over the output: `y + up(down(x)) * scale`."""
    (name,) = layer.active_adapters
    down, up = (factor[name].weight.to(x.dtype) for factor in (layer.lora_A, layer.lora_B))
    rows = x.flatten(0, -2)
    y: Tensor = layer.base_layer(rows).addmm_(rows @ down.T * layer.scaling[name], up.T)
    return y.view(*x.shape[:-1], -1)


def _passes(examples: Sequence[Example]) -> Iterator[list[int]]:
    """Number the examples of each pass, which is a token tree of about `_PASS_TOKENS`."""
    order, shared = sort_by_prefix([np.array(example.prompt) for example in examples])
    sizes = [
        len(example.prompt) + sum(len(answer) - 1 for answer in example.answers)
        for example in examples
    ]
    passes = np.cumsum(np.array(sizes)[order] - shared) // _PASS_TOKENS
    for number in np.unique(passes):
        yield np.array(order)[passes == number].tolist()
