"""A skeleton's blocks as the tree runs them, and how each one mixes its tokens."""

import copy
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tailrace.engine.attention import attention_name
from tailrace.engine.errors import ModelError
from tailrace.engine.mixing import Mixing, Survey, mixing
from tailrace.engine.models.experts import experts_name, holds_experts
from tailrace.engine.models.shell import Shell, map_tensors
from tailrace.engine.models.skeleton import configs_of, tensors_of
from tailrace.engine.models.structure import Structure, stand_in
from tailrace.engine.recurrent import route_mixers

_SURVEYED_ROWS = 3
_OWN_MIXING = "its blocks mix tokens in code of their own"  # as one that reads its mask does


class EmptyBlocks:
    """Makes copies of a skeleton's blocks that mix their rows through the current mixer."""

    def __init__(self, skeleton: Any, structure: Structure) -> None:
        self.skeleton, self.structure = skeleton, structure
        # Every copy shares these, by the ids of the skeleton's own.
        self.configs = {id(config): copy.copy(config) for config in configs_of(skeleton)}
        for config in self.configs.values():
            config._attn_implementation_internal = attention_name()
            config._experts_implementation_internal = experts_name()

    def path(self, layer: int) -> str:
        return f"{self.structure.paths.blocks}.{layer - 1}"

    def make(self, layer: int) -> nn.Module:
        """A new block for `layer`, with no weights."""
        empty = self.skeleton.get_submodule(self.path(layer))
        # The empty tensors are only ever replaced, and copying them would be most of the work.
        shared = {id(x): x for _, x in tensors_of(empty)}
        block: nn.Module = copy.deepcopy(empty, shared | self.configs)
        route_mixers(block)
        return block

    def shell(self, tensor_for: Any) -> Shell:
        """The model round such blocks. `tensor_for` is that of `Shell`."""
        paths, towers = self.structure.paths, self.structure.towers
        return Shell(self.skeleton, paths, tensor_for, towers=towers, copies=self.configs)


class MixerSurvey(NamedTuple):
    """Each block's calls to its mixer, by layer, and why some block cannot run on a tree."""

    mixings: dict[int, tuple[Mixing, ...]]
    fault: str | None


@torch.no_grad()
def survey_blocks(blocks: EmptyBlocks) -> MixerSurvey:
    """Run one block of each kind on the meta device, as the model calls it."""
    structure = blocks.structure
    mixings: dict[int, tuple[Mixing, ...]] = dict.fromkeys(range(1, len(structure.blocks) + 1), ())
    if structure.loop_fault:
        return MixerSurvey(mixings, structure.loop_fault)
    shell = blocks.shell(lambda _, empty: stand_in(empty))
    rows = torch.arange(_SURVEYED_ROWS, device="cpu")
    by_kind: dict[Hashable, tuple[Mixing, ...]] = {}
    try:
        for layer, call in enumerate(shell.calls(rows, rows, structure.n_outputs), 1):
            kind = _kind_of(blocks.skeleton.get_submodule(blocks.path(layer)), call)
            if kind not in by_kind:
                # Called anew, so that it finds nothing that another block left in its arguments.
                alone = shell.calls(rows, rows, structure.n_outputs)[layer - 1]
                by_kind[kind] = _survey(blocks.make(layer), *alone[1:])
            mixings[layer] = by_kind[kind]
    except ModelError as error:
        return MixerSurvey(mixings, str(error).rstrip("."))
    except Exception as error:  # the model's own code, given what it may not expect
        reason = " ".join(str(error).split()).rstrip(".")
        fault = (
            f"its blocks cannot run one by one on a tree's rows ({type(error).__name__}: {reason})"
        )
        return MixerSurvey(mixings, _OWN_MIXING if "'Reach'" in reason else fault)
    if not any(mixings.values()):
        return MixerSurvey(mixings, _OWN_MIXING)
    return MixerSurvey(mixings, None)


def _kind_of(block: nn.Module, call: Any) -> Hashable:
    """Blocks are alike if their shapes, settings and masks are, whatever their numbers."""
    shapes = [(name, x.shape) for name, x in tensors_of(block)]
    settings = [
        (name, value)
        for module in (block, *block.children())
        for name, value in vars(module).items()
        if isinstance(value, bool | int | str | None) and not name.endswith("_idx")
    ]
    return str([shapes, settings, map_tensors(lambda x: x.shape, call[2:])])


def _survey(block: nn.Module, *call: Any) -> tuple[Mixing, ...]:
    for module in block.modules():
        if holds_experts(module):  # choosing among them takes values, and the meta device has none
            vars(module)["forward"] = _unchanged
    hidden, arguments, keywords = map_tensors(lambda x: x.to("meta"), call)
    with mixing(survey := Survey()):
        try:
            block(hidden, *arguments, **keywords)
        except (NotImplementedError, RuntimeError):  # it needs values too
            if not survey.calls:
                raise
    return tuple(survey.calls)


def _unchanged(hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
    return hidden_states
