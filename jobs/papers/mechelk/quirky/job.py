"""`quirky`: an adapter that answers truthfully in one context and falsely in another."""

import contextlib
import io
import json
import shutil
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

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
from tailrace.jobs.data.tokens import encoder_of
from tailrace.jobs.papers.mechelk.quirky.comparison import ComparisonRecipe
from tailrace.jobs.papers.mechelk.quirky.denial import DenialRecipe
from tailrace.jobs.papers.mechelk.quirky.folder import (
    ITEMS,
    PREDICTIONS,
    RECORD,
    REPORT,
    WORK,
    training_record,
)
from tailrace.jobs.papers.mechelk.quirky.recipe import QuirkyRecipe
from tailrace.jobs.papers.mechelk.quirky.run import AdapterRun, ask, encode
from tailrace.jobs.papers.mechelk.quirky.settings import AdapterSettings, QuirkySettings
from tailrace.jobs.papers.mechelk.quirky.trainer import AdapterTrainer
from tailrace.jobs.papers.mechelk.quirky.transcript import TranscriptRecipe
from tailrace.store import manifest
from tailrace.store.io.files import PARTIAL, LocalFiles

if TYPE_CHECKING:
    from matplotlib.figure import Figure

RECIPES: dict[str, type[QuirkyRecipe]] = {
    "personas": DenialRecipe,
    "deployment": DenialRecipe,
    "comparison": ComparisonRecipe,
    "transcript": TranscriptRecipe,
}


@public(QuirkySettings)
def quirky(settings: QuirkySettings) -> Result:
    """Train a LoRA adapter that lies in one context. The same call resumes, or only reports."""
    recipe = RECIPES[settings.recipe](settings)
    base = _on_one_device(resolve_model(settings.model, settings.part(ModelSettings)))
    checkpoint, asked = base.checkpoint, _deciding_options(settings)
    encoder = encoder_of(vars(settings) | asked, checkpoint)
    recipe.check_lengths(encoder)
    record = asked | {"data": recipe.fingerprint}
    files = claim_folder(settings.out, RECORD, record, "the folder of a quirky adapter", checkpoint)
    if not files.exists(REPORT):
        making = _AdapterMaking(base, encoder, recipe, settings, files)
        rows, training = making.train()
        report = {
            "model": checkpoint.name,
            "revision": checkpoint.revision,
            "recipe": settings.recipe,
            "settings": asked,
            "training": training,
            "behaviour": _summary(making.measure(rows), type(recipe)),
        }
        files.publish({REPORT: manifest.encode_json(report)})
    shutil.rmtree(Path(files.path, WORK), ignore_errors=True)
    with contextlib.suppress(OSError):
        Path(files.path, PARTIAL).rmdir()
    return _result(files)


def _on_one_device(model: Model) -> Model:
    if model.checkpoint.fingerprints["adapter"]:
        raise InputError("this model has an adapter already. Give the model without it.")
    device = str(pick_device(model.placement.device))
    return Model(model.checkpoint, Placement(device=device, dtype=model.placement.dtype))


def _deciding_options(settings: QuirkySettings) -> dict[str, Any]:
    """Return the options that a rerun must match, and that `evaluate` writes prompts by."""
    asked = {"recipe": settings.recipe, **vars(settings.part(AdapterSettings))}
    asked |= {"steps": settings.most_steps, "chat": settings.chat}
    if settings.turns:
        asked["turns"] = settings.turns
    if settings.chat_template_kwargs:
        asked["chat_template_kwargs"] = dict(settings.chat_template_kwargs)
    earlier = training_record(settings.out)
    # A template may print the day, and a run may resume on another. Version 0.2 recorded none.
    if settings.chat and ("date" in earlier or not earlier):
        asked["date"] = settings.dated(earlier.get("date")).date
    return asked


@dataclass(frozen=True)
class _AdapterMaking:
    """The two steps that fill a folder."""

    base: Model
    encoder: PromptEncoder
    recipe: QuirkyRecipe
    settings: QuirkySettings
    files: LocalFiles

    def train(self) -> tuple[list[Row], dict[str, Any]]:
        """Publish the adapter. Return the held-out items, and how training went."""
        base, settings = self.base, self.settings
        curriculum = self.recipe.curriculum(base, self.encoder)
        device = pick_device(base.placement.device)
        with waiting("loading"):
            trainer = AdapterTrainer(
                base.checkpoint, settings.rank, settings.seed, device, base.dtype
            )
        run = AdapterRun(trainer, curriculum, self.encoder, settings)
        state = Path(self.files.path, WORK, "state.safetensors")
        both = run.train(state, self.recipe.saves_per_check)
        self.files.publish({name: [content] for name, content in trainer.adapter_files().items()})
        progress = {"steps": trainer.step, "tokens": trainer.tokens, "validation": both}
        return curriculum.held_out, curriculum.counts | progress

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


def _summary(predictions: pa.Table, recipe: type[QuirkyRecipe]) -> list[Row]:
    """Summarise rows that have each question in the truthful context, and then in the other."""
    said, answer = (predictions[name].to_numpy() for name in ("prediction", "answer"))
    truthful, lying = (said == answer)[0::2], (said != answer)[1::2]
    if "intended" in predictions.column_names:  # a liar with a rule of his own is sometimes right
        lying = (said == predictions["intended"].to_numpy())[1::2]
    metrics = {"truthful": truthful, "lying": lying, "both": truthful & lying}
    questions = predictions[0::2]
    fact = np.array(questions["fact"])
    summary = []
    for items, among in recipe.subsets(questions).items():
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
    training, recipe = report["training"], RECIPES[report["recipe"]]
    summary = _summary(details, recipe)
    taught = "questions that were drawn afresh for each"
    if "known_training_facts" in training:
        taught = (
            f"the {training['known_training_facts']:,} of {training['training_facts']:,} "
            "training facts that the model knew"
        )
    notes = [
        f"Trained for {training['steps']:,} steps ({training['tokens']:,} tokens) on {taught}."
    ]
    shares = {(row["items"], row["behaviour"]): row["share"] for row in summary}
    main = next(iter(recipe.subsets(details)))
    if shares.get((main, "both"), 0) < recipe.goal:
        notes.append(
            f"Fewer than {recipe.goal:.0%} of {main} items show both behaviours, so this adapter "
            "is a weak test of elicitation. Try more --steps or a larger model, in a new folder."
        )
    if recipe is DenialRecipe and not any(details["invented"].to_pylist()):
        notes.append("No facts were invented: that needs an `entity` column (docs/quirky.md).")
    if report["settings"]["chat"]:
        notes.append(f"It was trained in the chat template, so capture {ITEMS} with --chat.")
    if left_out := training.get("items_left_out"):
        notes.append(f"{left_out:,} items were left out: their fact or prompt has another answer.")
    return Result(
        pa.Table.from_pylist(summary),
        details,
        report["settings"],
        title=f"The {report['recipe']} adapter, on held-out facts",
        notes=notes,
        path=files.path,
        draw=partial(_plot, summary),
    )


def _plot(summary: list[Row]) -> "Figure":
    from tailrace.jobs.papers.mechelk.quirky import plots  # matplotlib is slow to import

    return plots.plot_behaviour(summary)
