"""`study`: capture a base and a tuned model on the same items, then compare them."""

from itertools import cycle

from tailrace.engine.model import Model
from tailrace.engine.settings import Device, ModelSettings
from tailrace.jobs.capture.job import Prepared, prepare
from tailrace.jobs.capture.settings import CaptureSettings
from tailrace.jobs.core.common_settings import ModelOrName
from tailrace.jobs.core.items import answers
from tailrace.jobs.core.layers import parse_layers
from tailrace.jobs.core.models import closing_own, resolve_model
from tailrace.jobs.core.progress import waiting
from tailrace.jobs.core.settings import options_of, public
from tailrace.jobs.core.splits import assign_folds, related_groups, related_to
from tailrace.jobs.core.store import Store
from tailrace.jobs.data.sheet import notices_once
from tailrace.jobs.lens.tuned_lens import train_lens
from tailrace.jobs.papers.unlocked.checks import (
    check_inner_layer,
    check_study,
    check_unseen,
    interleave,
)
from tailrace.jobs.papers.unlocked.compare import compare_stores
from tailrace.jobs.papers.unlocked.predictions import ROLES
from tailrace.jobs.papers.unlocked.report import StudyResult, check_folder
from tailrace.jobs.papers.unlocked.settings import CompareSettings, StudySettings
from tailrace.jobs.probe.settings import ProbeFitSettings
from tailrace.store.io.files import open_files


@public(StudySettings)
def study(settings: StudySettings) -> StudyResult:
    """Capture a base and a tuned model, run the readouts and write the report. A rerun resumes."""
    given = interleave(settings.base, settings.tuned)
    paths = _store_paths(settings, len(given))
    with waiting("finding the models"):
        models = [_find(settings, *each) for each in zip(given, cycle(ROLES), paths)]
    names = [model.checkpoint.name for model in models]
    check_folder(settings.out, settings.overwrite, "name", names)
    with notices_once():  # every mistake is found before the first model runs
        captures = [_prepare(settings, *each) for each in zip(models, paths, strict=True)]
    for model, theirs in zip(models, given, strict=True):
        with closing_own(model, theirs):
            for prepared in captures.pop(0):
                prepared.run(f"capturing {str(prepared.path).rpartition('/')[2]}")

    device, lenses = _readout_device(settings, models), None
    if settings.tuned_lens is not None:
        workers, address = settings.workers, settings.address
        lenses = [
            train_lens(
                f"{path}-text",
                model=model.checkpoint,
                device=device,
                workers=workers,
                address=address,
            )
            for model, path in zip(models, paths, strict=True)
        ]
    stores = {"base": paths[::2], "tuned": paths[1::2], "layers": None}
    return compare_stores(settings.part(CompareSettings, **stores, lenses=lenses, device=device))


def _store_paths(settings: StudySettings, n_models: int) -> list[str]:
    """base and tuned in the study's folder, then base-2 and tuned-2 and so on."""
    folder = open_files(settings.out).path
    suffixes = ["", *(f"-{pair}" for pair in range(2, n_models // 2 + 1))]
    return [f"{folder}/{role}{suffix}" for suffix in suffixes for role in ROLES]


def _find(settings: StudySettings, model: ModelOrName, role: str, path: str) -> Model:
    """Its config is read, so a wrong name is refused now. Its weights wait until it runs."""
    if role == "base":
        loading = settings.part(ModelSettings, revision=settings.base_revision, adapter=None)
    else:
        loading = settings.part(ModelSettings, revision=settings.tuned_revision)
    return resolve_model(model, loading, Store(path) if Store.exists(path) else None)


def _prepare(settings: StudySettings, model: Model, path: str) -> list[Prepared]:
    """One model's capture of the questions, and of the text for its tuned lens."""
    depth = model.checkpoint.depth
    layers = sorted({*parse_layers(settings.layers, depth), depth})
    check_inner_layer(layers, depth)
    already_applied = {option.name: option.default for option in options_of(ModelSettings)}
    questions = prepare(
        settings.part(CaptureSettings, model=model, path=path, layers=layers, **already_applied)
    )
    items = questions.items
    check_study(questions.format, items, settings.tokens, settings.pool)
    groups = related_groups(items, settings.group)[answers(items) >= 0]
    assign_folds(
        groups, None, ProbeFitSettings.folds, ProbeFitSettings.seed
    )  # which refuses too few
    if settings.tuned_lens is None:
        return [questions]
    text = prepare(
        CaptureSettings(
            model,
            settings.tuned_lens,
            f"{path}-text",
            layers=layers,
            tokens="all",
            format="text",
            sample=settings.lens_sample,
        )
    )
    check_unseen(related_to(items, text.items))
    return [questions, text]


def _readout_device(settings: StudySettings, models: list[Model]) -> Device | None:
    """The device that the models were put on, also if they came loaded."""
    if settings.address is not None:  # a cluster's tasks may land on nodes that have no GPU
        return None
    return settings.device or models[0].placement.device
