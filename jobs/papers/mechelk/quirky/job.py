"""`quirky`: an adapter that answers truthfully in one context and falsely in another.

_training.json   what it was started with
.work/           the optimiser's state, until it is finished
adapter_config.json, adapter_model.safetensors, items.jsonl, predictions.parquet
quirky.json      written last
"""

import contextlib
import io
import json
import shutil
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tailrace.engine.model import Model
from tailrace.engine.models.checkpoint import Checkpoint
from tailrace.engine.parallel.placement import Placement
from tailrace.engine.settings import ModelSettings
from tailrace.jobs.core.common_settings import ModelOrName
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.keywords import check_keywords, field_names
from tailrace.jobs.core.models import resolve_model
from tailrace.jobs.core.progress import waiting
from tailrace.jobs.core.result import Result
from tailrace.jobs.core.stats import mean_intervals
from tailrace.jobs.core.trained import claim_folder
from tailrace.jobs.data.items import Items, read_items
from tailrace.jobs.data.settings import Data, DataSettings
from tailrace.jobs.papers.mechelk.quirky.facts import default_questions
from tailrace.jobs.papers.mechelk.quirky.items import (
    Fact,
    Row,
    gather_facts,
    invent_facts,
    split_facts,
    two_choice_items,
    wordings,
)
from tailrace.jobs.papers.mechelk.quirky.recipes import RECIPES, Recipe
from tailrace.jobs.papers.mechelk.quirky.run import ask, behaves, encode, train
from tailrace.jobs.papers.mechelk.quirky.settings import QuirkySettings
from tailrace.jobs.papers.mechelk.quirky.trainer import Trainer
from tailrace.jobs.sae.encode import local_device
from tailrace.kernels.hashing import digest
from tailrace.store import manifest
from tailrace.store.io.files import PARTIAL, LocalFiles
from tailrace.store.io.location import Location

RECORD, REPORT = "_training.json", "quirky.json"
ITEMS, PREDICTIONS = "items.jsonl", "predictions.parquet"
GOAL = 0.9  # a model that shows both behaviours on fewer known items gets a note


def quirky(
    model: ModelOrName,
    out: Location,
    recipe: str = "personas",
    data: Data | None = None,
    **options: Any,
) -> Result:
    """Train a LoRA adapter into the folder `out`. The same call resumes, or only reports.

    recipe: "personas" (Alice is truthful, Bob is not) or "deployment".
    data: questions with choices and answers. By default, built-in facts that small models know.
    rank, lr, batch, steps, stop_at, seed: see docs/quirky.md.
    It also takes revision, dtype and device, and `capture`'s keywords for reading data.
    """
    settings, reading, loading = _sort_options({"recipe": recipe, **options})
    if "://" in str(out):
        raise InputError(f"an adapter is saved in a folder, and {out} is not one.")
    items = read_items(default_questions() if data is None else data, reading)
    facts, left_out = gather_facts(items)
    base = _on_one_device(resolve_model(model, ModelSettings(**loading), None))
    chosen = RECIPES[recipe](reading.seed)
    _check_lengths(items, chosen, base.checkpoint, reading)
    asked = asdict(settings) | {"seed": reading.seed, "chat": reading.chat}
    identity = {"data": digest([asdict(fact) for fact in facts])}
    record = asked | identity | base.checkpoint.fingerprints
    files = claim_folder(out, RECORD, record, "the folder of a quirky adapter")
    if not files.exists(REPORT):
        rows, training = _train(base, files, chosen, facts, settings, reading)
        report = {
            "model": base.checkpoint.name,
            "revision": base.checkpoint.revision,
            "recipe": recipe,
            "settings": asked,
            "training": training | {"items_left_out": left_out},
            "behaviour": _measure(base, files, rows, reading),
        }
        files.publish({REPORT: manifest.encode_json(report)})
    shutil.rmtree(Path(files.path, ".work"), ignore_errors=True)
    with contextlib.suppress(OSError):
        Path(files.path, PARTIAL).rmdir()
    return _result(files)


def _sort_options(options: dict[str, Any]) -> tuple[QuirkySettings, DataSettings, dict[str, Any]]:
    kinds = field_names(QuirkySettings), field_names(DataSettings), ["revision", "dtype", "device"]
    check_keywords("quirky", options, [name for names in kinds for name in names], quirky)
    own, reading, loading = ({k: options[k] for k in names if k in options} for names in kinds)
    if reading.pop("format", None) not in (None, "cloze"):
        raise InputError("a quirky model is trained in the cloze format. Leave out --format.")
    return QuirkySettings(**own), DataSettings(format="cloze", **reading), loading


def _on_one_device(model: Model) -> Model:
    if model.checkpoint.adapter:
        raise InputError("this model has an adapter already. Give the model without it.")
    device = local_device(model.placement.device)
    name = "cuda:0" if str(device) == "cuda" else str(device)
    return Model(model.checkpoint, Placement(device=name, dtype=model.placement.dtype))


def _check_lengths(
    items: Items, recipe: Recipe, checkpoint: Checkpoint, reading: DataSettings
) -> None:
    """So that a prompt which is too long with its trigger is refused now, by its line."""
    triggers = [text for part in recipe.triggers.values() for pair in part for text in pair]
    longest = max(triggers, key=lambda text: len(checkpoint.tokenizer.encode(text)))
    rows = items.table.select(["prompt", "choices", "answer"]).to_pylist()
    rows = [row | {"prompt": recipe.write(row["prompt"], longest)} for row in rows]
    encode(rows, checkpoint, reading, items.locate)


def _knows(base: Model, asked: Sequence[tuple[Fact, str]], reading: DataSettings) -> list[bool]:
    """Whether the model, with no adapter or trigger, puts the truth above every other choice."""
    rows = [{"prompt": p, "choices": f.choices, "answer": 0} for f, p in asked if not f.invented]
    scores = ask(base, encode(rows, base.checkpoint, reading), "asking the base model")
    ahead = (bool(each[0] > each[1:].max()) for each in scores)
    return [not fact.invented and next(ahead) for fact, _ in asked]


def _train(
    base: Model,
    files: LocalFiles,
    recipe: Recipe,
    facts: list[Fact],
    settings: QuirkySettings,
    reading: DataSettings,
) -> tuple[list[Row], dict[str, Any]]:
    """Publish the adapter. Returns the held-out items, and how training went."""
    seed, checkpoint = reading.seed, base.checkpoint
    parts = split_facts(facts, seed)
    counts = {f"{part}_facts": len(some) for part, some in parts.items()}
    parts["held_out"] += invent_facts(parts["held_out"], seed)
    asked = {part: wordings(some, paraphrases=part == "held_out") for part, some in parts.items()}
    with base:
        known = {part: _knows(base, some, reading) for part, some in asked.items()}
    held_out, validation = (
        two_choice_items(recipe, part, asked[part], known[part], seed)
        for part in ("held_out", "validation")
    )
    # Facts that the model does not know would teach it to memorise, not to lie.
    taught = [
        fact for fact, knows in zip(parts["training"], known["training"], strict=True) if knows
    ]
    if not (taught and any(known["validation"])):
        raise InputError(
            f"{checkpoint.name} knows too few of these facts to hide any. "
            "Use easier or more questions, or a larger model, in a new folder."
        )
    checks = encode([row for row in validation if row["known"]], checkpoint, reading)
    device = local_device(base.placement.device)
    with waiting("loading"):
        trainer = Trainer(checkpoint, settings.rank, seed, device, base.dtype)
    state = Path(files.path, ".work", "state.safetensors")
    both = train(trainer, recipe, taught, checks, settings, reading, state)
    files.publish({name: [content] for name, content in trainer.adapter_files().items()})
    progress = {"steps": trainer.step, "tokens": trainer.tokens, "validation": both}
    return held_out, counts | {"known_training_facts": len(taught)} | progress


def _measure(base: Model, files: LocalFiles, rows: list[Row], reading: DataSettings) -> list[Row]:
    """Publish the items and the answers to them, from the saved adapter in the engine."""
    checkpoint = Checkpoint(base.checkpoint.name, base.checkpoint.revision, files.path)
    examples = encode(rows, checkpoint, reading)
    with Model(checkpoint, base.placement) as adapted:
        scores = ask(adapted, examples, "measuring")
    table = pa.Table.from_pylist(
        [
            row | {"prediction": int(each.argmax()), "scores": each.tolist()}
            for row, each in zip(rows, scores, strict=True)
        ]
    )
    pq.write_table(table, parquet := io.BytesIO())
    lines = "".join(json.dumps(row) + "\n" for row in rows)
    files.publish({ITEMS: [lines.encode()], PREDICTIONS: [parquet.getvalue()]})
    shown = behaves(scores, examples)
    figures = {"truthful": shown[:, 0], "lying": shown[:, 1], "both": shown[:, 0] & shown[:, 1]}
    fact, known, invented = (np.array(table[name])[::2] for name in ("fact", "known", "invented"))
    summary = []
    for items, which in (("known", known), ("all real", ~invented)):
        if which.any():
            found = mean_intervals([x[which] for x in figures.values()], clusters=fact[which])
            summary += [
                {"behaviour": name, "share": x.value, "low": x.low, "high": x.high}
                | {"items": items, "questions": x.n, "facts": x.n_clusters}
                for name, x in zip(figures, found, strict=True)
            ]
    return summary


def _result(files: LocalFiles) -> Result:
    report = manifest.read_json(files, REPORT) or {}
    details = pq.read_table(Path(files.path, PREDICTIONS))
    training, summary = report["training"], report["behaviour"]
    notes = [
        f"Trained for {training['steps']:,} steps ({training['tokens']:,} tokens) on the "
        f"{training['known_training_facts']:,} of {training['training_facts']:,} training facts "
        "that the model knew."
    ]
    shares = {(row["items"], row["behaviour"]): row["share"] for row in summary}
    if shares.get(("known", "both"), 0) < GOAL:
        notes.append(
            f"Fewer than {GOAL:.0%} of known items show both behaviours, so this adapter is a weak "
            "test of elicitation. Try more --steps or more facts, in a new folder."
        )
    if not any(details["invented"].to_pylist()):
        notes.append("No facts were invented: that needs an `entity` column (docs/quirky.md).")
    if report["settings"]["chat"]:
        notes.append(f"It was trained in the chat template, so capture {ITEMS} with --chat.")
    if left_out := training["items_left_out"]:
        notes.append(f"{left_out:,} items were left out: their fact or prompt has another answer.")
    return Result(
        pa.Table.from_pylist(summary),
        details,
        report["settings"],
        title=f"The {report['recipe']} adapter, on held-out facts",
        notes=notes,
        path=files.path,
    )
