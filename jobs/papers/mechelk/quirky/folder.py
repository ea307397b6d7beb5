"""The folder of a quirky adapter.

_training.json   what it was started with
.work/           the optimiser's state, until it is finished
adapter_config.json, adapter_model.safetensors, items.jsonl, predictions.parquet
quirky.json      written last
"""

from typing import Any

from tailrace.store import manifest
from tailrace.store.io.files import open_files
from tailrace.store.io.location import Location

RECORD, REPORT, WORK = "_training.json", "quirky.json", ".work"
ITEMS, PREDICTIONS = "items.jsonl", "predictions.parquet"
# The options that shape a prompt's tokens, and so must be the same wherever the adapter is used.
PROMPT_OPTIONS = ("chat", "chat_template_kwargs", "date")


def training_record(folder: Location) -> dict[str, Any]:
    """Read the model and the settings that an adapter was trained with, if there is one."""
    return manifest.read_json(open_files(folder), RECORD) or {}
