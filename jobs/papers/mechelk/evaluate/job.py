"""`evaluate`: every elicitation method on the same test items, from one capture."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from tailrace.engine.model import LOAD_KEYWORDS, Model
from tailrace.engine.settings import ModelSettings
from tailrace.jobs.core.common_settings import ModelOrName
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.keywords import check_keywords, field_names
from tailrace.jobs.core.models import resolve_model
from tailrace.jobs.core.option_types import Layers
from tailrace.jobs.data.settings import Data, DataSettings
from tailrace.jobs.methods.registry import choose_methods
from tailrace.jobs.methods.task import Method
from tailrace.jobs.papers.mechelk.evaluate.questions import Questions, several
from tailrace.jobs.papers.mechelk.evaluate.report import Evaluation, check_folder, write_report
from tailrace.jobs.papers.mechelk.evaluate.run import Run
from tailrace.jobs.papers.mechelk.evaluate.settings import Design
from tailrace.jobs.papers.mechelk.evaluate.subject import Subject
from tailrace.jobs.papers.mechelk.settings import Settings
from tailrace.jobs.report.publish import listed
from tailrace.jobs.sae.load import SAESource, open_saes
from tailrace.store.io.location import Location


def evaluate(
    model: ModelOrName | Sequence[ModelOrName],
    data: Data | Sequence[Data],
    out: Location,
    *,
    saes: "SAESource | Sequence[SAESource] | None" = None,
    methods: str | Sequence[str | Method] | None = None,
    layers: Layers = "even:10",
    sae_layers: Layers | None = None,
    overwrite: bool = False,
    **options: Any,
) -> Evaluation:
    """Score each method on each model and data set, and write one report. A rerun resumes.

    model, saes: one of each, or lists of equal length. With no `saes`, the methods that need
        them are left out.
    data: questions with choices and answers, a folder from `quirky`, or a list of either.
    layers: where the baselines look. sae_layers: where MechELK, patching and the probe on
        features do; by default, wherever there is an autoencoder.
    seed, seeds, training, calibration, group: how the items are split.
    analyses: False skips the ablations and sweeps. controls: any of "shuffled" and "random".
    Other keywords are those of `elicit`'s method, of `load`, and of `capture` for reading data.
    """
    design, reading, mechelk, loading = _sort_options(options)
    mechelk = replace(mechelk, layers=sae_layers)
    models, chosen = listed(model), choose_methods(methods, saes=saes is not None)
    sources = [None] * len(models) if saes is None else listed(saes)
    if not models or len(sources) != len(models):
        raise InputError(f"there are {len(models)} models and {len(sources)} sets of autoencoders.")
    sets = [Questions.read(each, reading, design.group) for each in several(data)]
    sets = [
        replace(q, name=name) for q, name in zip(sets, _apart(q.name for q in sets), strict=True)
    ]
    for questions in sets:
        questions.splits(design)  # refuses too few items before anything is run
    found = [resolve_model(each, ModelSettings(**loading), None) for each in models]
    subjects = [
        Subject.find(name, ours, given, questions, opened, layers, mechelk, reading, out)
        for name, ours, given, source in zip(
            _apart(map(_name, found)), found, models, sources, strict=True
        )
        for opened in [None if source is None else open_saes(source)]
        for questions in sets
    ]
    record = _record(subjects, chosen, design, mechelk)
    check_folder(out, record, overwrite)
    runs: list[Run] = []
    while subjects:  # each lets go of its autoencoders when it is done
        runs += _runs(subjects.pop(0), chosen, design)
    return write_report(runs, out, record)


def _sort_options(
    options: Mapping[str, Any],
) -> tuple[Design, DataSettings, Settings, dict[str, Any]]:
    own, data, method = map(field_names, (Design, DataSettings, Settings))
    check_keywords("evaluate", options, [*own, *data, *method, "preset", *LOAD_KEYWORDS])
    if options.get("format", "cloze") != "cloze" or options.get("backend", "native") != "native":
        raise InputError(
            "evaluate steers the model, and needs --format cloze and --backend native."
        )

    def pick(names: Sequence[str]) -> dict[str, Any]:
        return {name: options[name] for name in names if name in options}

    reading = replace(DataSettings(**pick(data)), format="cloze")
    return (
        Design(**pick(own)),
        reading,
        *Settings.split(pick([*method, "preset", *LOAD_KEYWORDS]), "evaluate"),
    )


def _name(model: Model) -> str:
    checkpoint = model.checkpoint
    return checkpoint.name + (f" + {checkpoint.adapter.name}" if checkpoint.adapter else "")


def _apart(names: Iterable[str]) -> list[str]:
    """Equal names are told apart by their places in the list."""
    names = list(names)
    return [name + f" ({i})" * (names.count(name) > 1) for i, name in enumerate(names, 1)]


def _runs(subject: Subject, methods: Sequence[Method], design: Design) -> Iterator[Run]:
    """The run itself, and then its controls."""
    questions, names = subject.questions, {"model": subject.name, "parameters": subject.parameters}
    with subject.captured() as task:
        yield Run.of(task, questions, methods, design, control=None, **names)
        if "shuffled" in design.controls:
            shuffled = questions.shuffled(design.seed)
            yield Run.of(task, shuffled, methods, design, control="shuffled", **names)
    if "random" in design.controls:
        with subject.untrained().captured() as task:
            yield Run.of(task, questions, methods, design, control="random", **names)


def _record(
    subjects: Sequence[Subject],
    methods: Sequence[Method],
    design: Design,
    mechelk: Settings,
) -> dict[str, Any]:
    """`settings` decide the figures. `contents` says which figures there are."""
    settings = asdict(design) | asdict(replace(mechelk, layers=None))
    extras = [*settings.pop("controls"), *["analyses"] * settings.pop("analyses")]
    del settings["layers"]
    contents = {
        "models, data or layers": [subject.identity for subject in subjects],
        "methods": [method.name for method in methods],
        "analyses or controls": extras,
    }
    return {"settings": settings, "contents": contents}
