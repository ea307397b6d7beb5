"""What runs in vLLM's workers: hooks that keep the wanted rows, and the sinks that take them."""

import pickle
import traceback
from collections import defaultdict
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from tailrace.engine.errors import ModelError
from tailrace.engine.request import Ints, Output
from tailrace.engine.tree.plan import Plan
from tailrace.engine.vllm.plan import Branches, Chunk

_LOGIT_ROWS = 256  # at a time: vLLM leaves room for about that many
_SINK_NOTE = "In the sink of a vLLM worker:"


class PromptPlace(NamedTuple):
    """Which plan one of vLLM's prompts belongs to, and which of its leaves it is."""

    key: int
    leaf: int


class Extension:
    """vLLM's `worker_extension_cls`. It is mixed into the worker, so it adds few names."""

    model_runner: Any

    def tailrace_attach(self, depth: int) -> None:
        self._tailrace = RowRecorder(self.model_runner, depth)

    def tailrace_call(self, method: str, *arguments: Any) -> Any:
        return getattr(self._tailrace, method)(*arguments)


class RowRecorder:
    """Follows the plans that are open through whatever batches vLLM's scheduler makes."""

    def __init__(self, runner: Any, depth: int) -> None:
        from vllm.distributed import get_pp_group, get_tp_group
        from vllm.model_executor.models.utils import PPMissingLayer

        self.model, self.device = runner.get_model(), runner.device
        self.open_plans: dict[int, PlanRecording] = {}
        self.in_batch: list[PlanRecording] = []
        self.writer = ThreadPoolExecutor(1)
        self.writing: dict[int, Future[Output]] = {}

        self._sums_terms = True
        blocks = _find_blocks(self.model, depth)
        held = [i + 1 for i, block in enumerate(blocks) if not isinstance(block, PPMissingLayer)]
        if held[0] == 1:
            held.append(0)
        # Tensor-parallel ranks all hold every residual, so they share the layers out. The last
        # layer goes to the first rank, which is the one that gets the logits.
        ranks = get_tp_group()
        self.layers = [i for i in held if (depth - i) % ranks.world_size == ranks.rank_in_group]
        self.keeps_logits = depth in self.layers
        for layer in self.layers:
            if layer:
                blocks[layer - 1].register_forward_hook(partial(self._after_block, layer))
            else:
                blocks[0].register_forward_pre_hook(self._before_blocks, with_kwargs=True)
        if get_pp_group().is_last_rank:
            self.model.register_forward_hook(self._after_model)
        runner.prepare_inputs = partial(self._prepare_inputs, runner.prepare_inputs)

    def sum_terms(self, summed: bool) -> None:
        """Say whether a block that returns several tensors means their sum, or only the first."""
        self._sums_terms = summed

    def open(self, key: int, packed: bytes) -> None:
        self.open_plans[key] = PlanRecording(pickle.loads(packed), self.device)

    def close(self, key: int) -> None:
        """vLLM has run all of the plan's prompts: start handing the rows to its sink."""
        if self.device.type == "cuda":  # the writer's thread has a stream of its own
            torch.cuda.current_stream().synchronize()
        self.writing[key] = self.writer.submit(self.open_plans.pop(key).deliver)
        self.in_batch = []

    def is_written(self, key: int) -> bool:
        return self.writing[key].done()

    def collect(self, key: int) -> bytes:
        """What the sink left, or what it raised, which vLLM would reduce to a string."""
        writing = self.writing.pop(key)
        if error := writing.exception():
            error.add_note(f"{_SINK_NOTE}\n{''.join(traceback.format_exception(error))}")
        return pickle.dumps(error or writing.result())

    def _prepare_inputs(self, prepare: Any, *arguments: Any, **keywords: Any) -> Any:
        """The runner has just ordered its batch: note which token of which prompt each row is."""
        batch = prepare(*arguments, **keywords)
        chunks = defaultdict(list)
        for name, position, row, length in zip(
            batch.req_ids,
            batch.num_computed_tokens_np.tolist(),
            batch.query_start_loc_np.tolist(),
            batch.num_scheduled_tokens.tolist(),
            strict=False,
        ):
            if place := parse_name(name):
                chunks[place.key].append(Chunk(place.leaf, position, row, length))
        self.in_batch = [self.open_plans[key] for key in chunks]
        for key, own in chunks.items():
            self.open_plans[key].locate(own)
        return batch

    def _before_blocks(self, _: nn.Module, arguments: Any, keywords: Any) -> None:
        inputs = (x for x in (*arguments, *keywords.values()) if isinstance(x, Tensor))
        self._after_block(0, None, None, next(x for x in inputs if x.is_floating_point()))

    def _after_block(self, layer: int, _: Any, __: Any, output: Any) -> None:
        # Most of vLLM's blocks leave the last addition to the next norm, and return both terms.
        first, *others = output if isinstance(output, tuple) else (output,)
        added = [x for x in others if self._sums_terms and getattr(x, "shape", 0) == first.shape]
        for recording in self.in_batch:
            recording.keep(layer, (first, *added))

    def _after_model(self, _: nn.Module, __: Any, normed: Tensor) -> None:
        for recording in self.in_batch:
            rows = recording.predicting_rows
            for start in range(0, len(rows), _LOGIT_ROWS):
                part = rows[start : start + _LOGIT_ROWS]
                # Every rank takes part, since each holds a share of the vocabulary.
                logits = self.model.compute_logits(normed[recording.tensor(part)])
                if self.keeps_logits:
                    recording.predict(part, logits.float())


class PlanRecording:
    """One worker's part of one plan's output, filled in batch by batch, on the device."""

    def __init__(self, plan: Plan, device: torch.device) -> None:
        self.plan, self.device, self.branches = plan, device, Branches(plan)
        self.missing = self.branches.wanted.copy()
        self.output = Output()
        self.log_probs: Tensor | None = None

    def tensor(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(self.device, non_blocking=True)

    def locate(self, chunks: list[Chunk]) -> None:
        plan, rows = self.plan, self.branches.rows(chunks)
        rows[~self.missing] = -1  # a pre-empted prompt is computed twice, and must count once
        self.missing[rows >= 0] = False
        self.logit_rows, self.target_rows = rows[plan.logit_nodes], rows[plan.target_nodes]
        predicting = np.union1d(self.logit_rows, self.target_rows)
        self.predicting_rows = predicting[predicting >= 0]
        tap_rows = rows[self.branches.taps]
        taps = np.flatnonzero(tap_rows >= 0)
        self.sources = self.tensor(tap_rows[taps])
        self.places = self.tensor(taps if plan.pools is None else plan.pools[taps].astype(np.int64))

    def keep(self, layer: int, terms: tuple[Tensor, ...]) -> None:
        """Copy the wanted rows out now: later blocks overwrite these tensors."""
        plan, residuals = self.plan, self.output.activations
        if layer not in plan.taps or not len(self.sources):
            return
        values, *others = (x.flatten(0, -2).index_select(0, self.sources) for x in terms)
        for other in others:
            values += other
        if layer not in residuals:
            pooled = plan.pools is not None
            rows = len(plan.taps[layer]) if plan.pools is None else int(plan.pools.max()) + 1
            dtype = torch.float32 if pooled else values.dtype
            residuals[layer] = values.new_zeros(rows, values.shape[1], dtype=dtype)
        if plan.pools is None:
            residuals[layer].index_copy_(0, self.places, values)
        else:
            residuals[layer].index_add_(0, self.places, values.float())

    def predict(self, rows: Ints, logits: Tensor) -> None:
        """Take what is wanted of the `logits` of the batch's `rows`, which ascend."""

        def find(wanted: Ints) -> tuple[Tensor, Tensor]:
            places = np.flatnonzero(np.isin(wanted, rows))
            return self.tensor(places), self.tensor(np.searchsorted(rows, wanted[places]))

        if len(self.logit_rows):
            if self.output.logits is None:
                self.output.logits = logits.new_empty(len(self.logit_rows), logits.shape[1])
            places, sources = find(self.logit_rows)
            self.output.logits[places] = logits[sources]
        if len(self.target_rows):
            if self.log_probs is None:
                self.log_probs = logits.new_empty(len(self.target_rows))
            places, sources = find(self.target_rows)
            tokens = self.tensor(self.plan.target_tokens)[places]
            self.log_probs[places] = logits[sources, tokens] - logits.logsumexp(-1)[sources]

    @torch.inference_mode()
    def deliver(self) -> Output:
        plan = self.plan
        if self.missing.any():
            raise ModelError(f"vLLM never computed {self.missing.sum()} of the wanted rows.")
        output, self.output = self.output.cpu(), Output()
        if plan.pools is not None:
            counts = torch.from_numpy(np.bincount(plan.pools)).clamp(min=1)[:, None]
            output.activations = {layer: x / counts for layer, x in output.activations.items()}
        if self.log_probs is not None:
            sums = np.bincount(plan.target_scores, self.log_probs.cpu().numpy())
            output.scores = torch.from_numpy(sums).float()
        if plan.sink is None:
            return output
        plan.sink(output)
        return replace(output, activations={})


def _find_blocks(model: nn.Module, depth: int) -> nn.ModuleList:
    """Of the lists with an entry for each block, the one that holds the most weights."""
    lists = [x for x in model.modules() if isinstance(x, nn.ModuleList) and len(x) == depth]
    if not lists:
        raise ModelError(f"vLLM's model has no list of {depth} blocks. Use --backend native.")
    return max(lists, key=lambda blocks: sum(x.numel() for x in blocks.parameters()))


def is_from_sink(error: BaseException) -> bool:
    return any(note.startswith(_SINK_NOTE) for note in getattr(error, "__notes__", ()))


def prompt_name(key: int, leaf: int) -> str:
    return f"tailrace-{key}-{leaf}"


def parse_name(name: str) -> PromptPlace | None:
    """The plan and the leaf, if the prompt is one of ours. vLLM adds a random ending."""
    if not name.startswith("tailrace-"):
        return None
    _, key, leaf, *_ = name.split("-")
    return PromptPlace(int(key), int(leaf))
