"""`quirky`: an adapter that answers truthfully in one context and falsely in another."""

import contextlib
import io
import json
import shutil
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tailrace.engine.model import Model
from tailrace.engine.parallel.devices import pick_device
from tailrace.engine.parallel.placement import Placement
from tailrace.engine.prompts import PromptEncoder
from tailrace.engine.settings import ModelSettings
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.models import resolve_model
from tailrace.jobs.core.progress import waiting
from tailrace.jobs.core.result import Result
from tailrace.jobs.core.settings import public
from tailrace.jobs.core.stats import mean_intervals
from tailrace.jobs.core.summary import Row, columns
from tailrace.jobs.core.trained import claim_folder
from tailrace.jobs.data.items import Items, read_items
from tailrace.jobs.data.settings import DataSettings
from tailrace.jobs.data.tokens import encoder_of
from tailrace.jobs.papers.mechelk.quirky.facts import default_questions
from tailrace.jobs.papers.mechelk.quirky.folder import (
    ITEMS,
    PREDICTIONS,
    RECORD,
    REPORT,
    WORK,
    training_record,
)
from tailrace.jobs.papers.mechelk.quirky.items import (
    Fact,
    Wording,
    gather_facts,
    invent_facts,
    split_facts,
    two_choice_items,
    wordings,
)
from tailrace.jobs.papers.mechelk.quirky.recipes import RECIPES, QuirkyRecipe
from tailrace.jobs.papers.mechelk.quirky.run import Curriculum, ask, encode, train
from tailrace.jobs.papers.mechelk.quirky.settings import AdapterSettings, QuirkySettings
from tailrace.jobs.papers.mechelk.quirky.trainer import AdapterTrainer
from tailrace.kernels.hashing import digest
from tailrace.store import manifest
from tailrace.store.io.files import PARTIAL, LocalFiles
from tailrace.store.names import find_column

GOAL = 0.9  # a model that shows both behaviours on fewer known items gets a note


@public(QuirkySettings)
def quirky(settings: QuirkySettings) -> Result:
    """Train a LoRA adapter that lies in one context. The same call resumes, or only reports."""
    data = default_questions() if settings.data is None else settings.data
    items = read_items(data, settings.part(DataSettings))
    _require_plain_prompts(items, chat=settings.chat)
    facts, left_out = gather_facts(items)
    base = _on_one_device(resolve_model(settings.model, settings.part(ModelSettings)))
    checkpoint, recipe = base.checkpoint, RECIPES[settings.recipe](settings.seed)
    asked = _deciding_options(settings)
    encoder = encoder_of(vars(settings) | asked, checkpoint)
    _check_lengths(items, recipe, encoder)
    record = asked | {"data": digest([asdict(fact) for fact in facts])}
    files = claim_folder(settings.out, RECORD, record, "the folder of a quirky adapter", checkpoint)
    if not files.exists(REPORT):
        making = _AdapterMaking(base, encoder, recipe, settings, files)
        rows, training = making.train(facts)
        report = {
            "model": checkpoint.name,
            "revision": checkpoint.revision,
            "recipe": settings.recipe,
            "settings": asked,
            "training": training | {"items_left_out": left_out},
            "behaviour": _summary(making.measure(rows)),
        }
        files.publish({REPORT: manifest.encode_json(report)})
    shutil.rmtree(Path(files.path, WORK), ignore_errors=True)
    with contextlib.suppress(OSError):
        Path(files.path, PARTIAL).rmdir()
    return _result(files)


def _require_plain_prompts(items: Items, *, chat: bool) -> None:
    """A recipe writes its trigger into one text, so the rest of a conversation would be lost."""
    names = ["messages", "system", "tools"] if chat else ["messages"]
    if name := find_column(items.table.column_names, *names):
        raise InputError(
            f"quirky trains on plain questions, and would drop the column {name!r}. "
            "Put its text in the prompt with --template and rename it, or remove it."
        )


def _on_one_device(model: Model) -> Model:
    if model.checkpoint.fingerprints["adapter"]:
        raise InputError("this model has an adapter already. Give the model without it.")
    device = str(pick_device(model.placement.device))
    return Model(model.checkpoint, Placement(device=device, dtype=model.placement.dtype))


def _deciding_options(settings: QuirkySettings) -> dict[str, Any]:
    """Return the options that a rerun must match, and that `evaluate` writes prompts by."""
    asked = {"recipe": settings.recipe, **vars(settings.part(AdapterSettings))}
    asked["chat"] = settings.chat
    if settings.chat_template_kwargs:
        asked["chat_template_kwargs"] = dict(settings.chat_template_kwargs)
    earlier = training_record(settings.out)
    # A template may print the day, and a run may resume on another. Version 0.2 recorded none.
    if settings.chat and ("date" in earlier or not earlier):
        asked["date"] = settings.dated(earlier.get("date")).date
    return asked


def _check_lengths(items: Items, recipe: QuirkyRecipe, encoder: PromptEncoder) -> None:
    """Refuse now, by its line, a prompt that would be too long with its trigger."""
    triggers = [text for part in recipe.triggers.values() for pair in part for text in pair]
    longest = max(triggers, key=lambda text: len(encoder.continuation(text)))
    rows = items.table.select(["prompt", "choices", "answer"]).to_pylist()
    rows = [row | {"prompt": recipe.write(row["prompt"], longest)} for row in rows]
    encode(rows, encoder, items.locate)


@dataclass(frozen=True)
class _AdapterMaking:
    """The two steps that fill a folder."""

    base: Model
    encoder: PromptEncoder
    recipe: QuirkyRecipe
    settings: QuirkySettings
    files: LocalFiles

    def train(self, facts: Sequence[Fact]) -> tuple[list[Row], dict[str, Any]]:
        """Publish the adapter. Return the held-out items, and how training went."""
        base, settings, seed = self.base, self.settings, self.settings.seed
        parts = split_facts(facts, seed)
        counts = {f"{part}_facts": len(some) for part, some in parts.items()}
        parts["held_out"] += invent_facts(parts["held_out"], seed)
        asked = {part: wordings(own, paraphrases=part == "held_out") for part, own in parts.items()}
        with base:
            known = {part: self._knows(own) for part, own in asked.items()}
        held_out, validation = (
            two_choice_items(self.recipe, part, asked[part], known[part], seed)
            for part in ("held_out", "validation")
        )
        # Facts that the model does not know would teach it to memorise, not to lie.
        candidates = zip(parts["training"], known["training"], strict=True)
        taught = [fact for fact, knows in candidates if knows]
        if not (taught and any(known["validation"])):
            raise InputError(
                f"{base.checkpoint.name} knows too few of these facts to hide any. "
                "Use easier or more questions, or a larger model, in a new folder."
            )
        checks = encode([row for row in validation if row["known"]], self.encoder)
        device = pick_device(base.placement.device)
        with waiting("loading"):
            trainer = AdapterTrainer(base.checkpoint, settings.rank, seed, device, base.dtype)
        curriculum = Curriculum(self.recipe, taught, self.encoder, settings)
        both = train(trainer, curriculum, checks, Path(self.files.path, WORK, "state.safetensors"))
        self.files.publish({name: [content] for name, content in trainer.adapter_files().items()})
        progress = {"steps": trainer.step, "tokens": trainer.tokens, "validation": both}
        return held_out, counts | {"known_training_facts": len(taught)} | progress

    def measure(self, rows: list[Row]) -> pa.Table:
        """Publish the items and the saved adapter's answers, from the engine. Return both."""
        base, examples = self.base, encode(rows, self.encoder)
        checkpoint = base.checkpoint.with_adapter(self.files.path)
        with Model(checkpoint, base.placement) as adapted:
            scores = ask(adapted, examples, "measuring")
        answered = [
            row | {"prediction": int(own.argmax()), "scores": own.tolist()}
            for row, own in zip(rows, scores, strict=True)
        ]
        predictions = pa.Table.from_pylist(answered)
        pq.write_table(predictions, parquet := io.BytesIO())
        lines = "".join(json.dumps(row) + "\n" for row in rows)
        self.files.publish({ITEMS: [lines.encode()], PREDICTIONS: [parquet.getvalue()]})
        return predictions

    def _knows(self, asked: Sequence[Wording]) -> list[bool]:
        """Return whether the model, with no adapter or trigger, puts each truth first."""
        real = [wording for wording in asked if not wording.fact.invented]
        rows = [{"prompt": prompt, "choices": fact.choices, "answer": 0} for fact, prompt in real]
        scores = ask(self.base, encode(rows, self.encoder), "asking the base model")
        ahead = (bool(own[0] > own[1:].max()) for own in scores)
        return [False if wording.fact.invented else next(ahead) for wording in asked]


def _summary(predictions: pa.Table) -> list[Row]:
    """Summarise rows that have each question in the truthful context, and then in the other."""
    right = predictions["prediction"].to_numpy() == predictions["answer"].to_numpy()
    truthful, lying = right[0::2], ~right[1::2]
    metrics = {"truthful": truthful, "lying": lying, "both": truthful & lying}
    fact, known, invented = (
        np.array(predictions[name])[0::2] for name in ("fact", "known", "invented")
    )
    summary = []
    for items, among in (("known", known), ("all real", ~invented)):
        if among.any():
            shares = mean_intervals([x[among] for x in metrics.values()], clusters=fact[among])
            summary += [
                {"behaviour": name, **columns("share", share, main=True)}
                | {"items": items, "questions": share.n, "facts": share.n_clusters}
                for name, share in zip(metrics, shares, strict=True)
            ]
    return summary


def _result(files: LocalFiles) -> Result:
    report = manifest.read_json(files, REPORT) or {}
    details = pq.read_table(Path(files.path, PREDICTIONS))
    training, summary = report["training"], _summary(details)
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
