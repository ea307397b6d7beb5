"""`evaluate`: every elicitation method on the same test items, from one capture."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from tailrace.engine.model import Model
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.models import resolve_model
from tailrace.jobs.core.option_types import listed
from tailrace.jobs.core.settings import public
from tailrace.jobs.data.settings import DataSettings
from tailrace.jobs.methods.registry import choose_methods
from tailrace.jobs.methods.task import Method
from tailrace.jobs.papers.mechelk.evaluate.model_under_test import ModelUnderTest
from tailrace.jobs.papers.mechelk.evaluate.questions import Questions, several
from tailrace.jobs.papers.mechelk.evaluate.report import Evaluation, check_folder, write_report
from tailrace.jobs.papers.mechelk.evaluate.run import EvaluationRun
from tailrace.jobs.papers.mechelk.evaluate.settings import EvaluateSettings, SplitSettings
from tailrace.jobs.papers.mechelk.evaluate.trials import all_methods
from tailrace.jobs.papers.mechelk.settings import MechELKSettings
from tailrace.jobs.sae.load import open_saes


@public(EvaluateSettings)
def evaluate(settings: EvaluateSettings) -> Evaluation:
    """Score each method on each model and data set, and write one report. A rerun resumes."""
    always = ["own", "text"] if settings.chosen_controls else ["own"]
    has_saes = settings.saes is not None
    methods = choose_methods(settings.methods, all_methods(), has_saes=has_saes, always=always)
    _refuse_unused_options(settings, methods)
    tested = _models_under_test(settings, _question_sets(settings))
    methods = _applicable(methods, tested, named=settings.methods is not None)
    record = _record(tested, methods, settings)
    check_folder(settings.out, record, settings.overwrite)
    runs: list[EvaluationRun] = []
    while tested:  # each lets go of its autoencoders when it is done
        runs.append(_run(tested.pop(0), methods, settings))
    return write_report(runs, settings.out, record)


def _refuse_unused_options(settings: EvaluateSettings, methods: Sequence[Method]) -> None:
    asked, usual = vars(replace(settings.mechelk, layers=None)), vars(MechELKSettings())
    given = ["preset"] if settings.preset else [n for n in asked if asked[n] != usual[n]]
    if given and "mechelk" not in (method.name for method in methods):
        raise InputError(
            f"{given[0]} is an option of the method mechelk, which would not run. "
            "Give --saes and leave it among the methods, or leave the option out."
        )


def _applicable(
    methods: Sequence[Method], tested: Sequence[ModelUnderTest], *, named: bool
) -> list[Method]:
    """Leave out the methods that suit none of the data sets, or refuse one that was `named`."""
    kept = [x for x in methods if any(x.applies(each.questions.items) for each in tested)]
    if named and (unfit := [method for method in methods if method not in kept]):
        raise InputError(f"the method {unfit[0].name} needs {unfit[0].needs}. Leave it out.")
    return kept


def _question_sets(settings: EvaluateSettings) -> list[Questions]:
    reading = settings.part(DataSettings)
    sets = [
        Questions.read(each, reading, settings.group, difficulty=settings.difficulty)
        for each in several(settings.data)
    ]
    for questions in sets:
        questions.splits(settings)  # refuses too few items before anything is run
    names = _told_apart(questions.name for questions in sets)
    return [replace(questions, name=name) for questions, name in zip(sets, names, strict=True)]


def _models_under_test(
    settings: EvaluateSettings, sets: Sequence[Questions]
) -> list[ModelUnderTest]:
    """Pair each model with each data set."""
    given = listed(settings.model)
    sources = [None] * len(given) if settings.saes is None else listed(settings.saes)
    if not given or len(sources) != len(given):
        raise InputError(f"there are {len(given)} models and {len(sources)} sets of autoencoders.")
    models = [resolve_model(each, settings) for each in given]
    tested = []
    for index, name in enumerate(_told_apart(map(_name, models))):
        saes = None if (source := sources[index]) is None else open_saes(source)
        borrowed = models[index] is given[index]
        tested += [
            ModelUnderTest(name, models[index], borrowed, saes, questions, settings).checked()
            for questions in sets
        ]
    return tested


def _name(model: Model) -> str:
    checkpoint = model.checkpoint
    return checkpoint.name + (f" + {checkpoint.adapter.name}" if checkpoint.adapter else "")


def _told_apart(names: Iterable[str]) -> list[str]:
    """Add to equal names their places in the list."""
    names = list(names)
    return [f"{name} ({i})" if names.count(name) > 1 else name for i, name in enumerate(names, 1)]


def _run(
    tested: ModelUnderTest, methods: Sequence[Method], settings: EvaluateSettings
) -> EvaluationRun:
    """Run the methods, and then their controls."""
    methods, controls = [x for x in methods if x.applies(tested.questions.items)], {}
    with tested.captured() as task:
        run = EvaluationRun.of(tested, task, methods)
        if settings.controls is None:  # the others take several times as long as the capture
            leader = run.metrics.leader
            methods = [x for x in methods if x.name == leader or not (x.needs_saes or x.runs_model)]
        if "shuffled" in settings.chosen_controls:
            shuffled = replace(tested, questions=tested.questions.shuffled(settings.seed))
            controls["shuffled"] = EvaluationRun.of(shuffled, task, methods, "shuffled")
    if "random" in settings.chosen_controls:
        methods = [method for method in methods if method.name != "text"]  # it reads no weights
        with tested.captured_with_random_weights() as task:
            controls["random"] = EvaluationRun.of(tested, task, methods, "random")
    return replace(run, controls=controls)


def _record(
    tested: Sequence[ModelUnderTest], methods: Sequence[Method], settings: EvaluateSettings
) -> dict[str, Any]:
    """Describe the report: its `settings` decide the metrics, and `contents` which there are."""
    deciding = vars(settings.part(SplitSettings)) | vars(settings.mechelk)
    del deciding["layers"], deciding["preset"]  # what they stand for is recorded
    extras = [*(settings.controls or ()), *(["analyses"] if settings.analyses else ())]
    contents = {
        "models, data or layers": [each.identity for each in tested],
        "methods": [method.name for method in methods],
        "analyses or controls": extras,
    }
    return {"settings": deciding, "contents": contents}
