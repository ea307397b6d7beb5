"""The attention probe on every token of the prompt, for an answer that is buried in a long one.

The prompt's tokens are the same for all of an item's choices. So the probe says which choice is
right, and every item must offer the same two.
"""

from collections.abc import Sequence
from functools import partial

import pyarrow as pa

from tailrace.jobs.capture.job import prepare
from tailrace.jobs.capture.settings import CaptureSettings
from tailrace.jobs.core.spans import Spans
from tailrace.jobs.core.stats import Array
from tailrace.jobs.methods.prompt_probe import fit_to_prompts
from tailrace.jobs.methods.task import AllowedLabels, Fitted, Method, Task, shared_choices
from tailrace.jobs.probe.attention import WINDOW
from tailrace.jobs.probe.vectors import Vectors

MOST_LAYERS = 3  # since every token is stored, and a fit makes many passes over them


def fit(task: Task, labels: AllowedLabels) -> Fitted:
    first = max(0, len(task.layers) - MOST_LAYERS + 1) // 2
    layers = task.layers[first : first + MOST_LAYERS]
    prompts = task.once("attention", partial(_every_token, task, layers))

    def tokens(items: Array) -> Vectors:
        return Vectors(prompts.store, prompts.spans[items], "none").without_first_tokens()

    return fit_to_prompts(task, labels.training, tokens, layers, "attention", WINDOW)


def _every_token(task: Task, layers: Sequence[int]) -> Vectors:
    """Capture the prompts' own token ids again, into a store beside the task's."""
    data, path = pa.table({"input_ids": task.store.tokens["prompt"]}), f"{task.store.path}-tokens"
    settings = CaptureSettings(task.model, data, path, layers=layers, tokens="all", format="text")
    store = prepare(settings).run()
    return Vectors(store, Spans.of(store), "none")


METHOD = Method(
    name="attention",
    title="Attention probe",
    fit=fit,
    runs_model=True,
    order=24,
    by_default=False,
    applies=lambda items: shared_choices(items) and len(items["choices"][0]) == 2,
    needs="items that all offer the same two choices",
)
