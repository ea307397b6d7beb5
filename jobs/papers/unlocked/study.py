"""`study`: capture a base and a tuned model on the same items, then compare them."""

from collections.abc import Iterator, Sequence
from typing import Any

from tailrace.engine.model import Model
from tailrace.engine.settings import ModelSettings
from tailrace.jobs.capture.job import Prepared, prepare
from tailrace.jobs.capture.settings import CaptureSettings, KeepSettings
from tailrace.jobs.core.common_settings import ModelOrName
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.items import answers
from tailrace.jobs.core.keywords import check_keywords, field_names
from tailrace.jobs.core.layers import Workers, parse_layers
from tailrace.jobs.core.models import closing_own, resolve_model
from tailrace.jobs.core.option_types import Layers
from tailrace.jobs.core.progress import waiting
from tailrace.jobs.core.splits import assign_folds, group_columns, group_items
from tailrace.jobs.core.store import Store
from tailrace.jobs.data.settings import Data, DataSettings
from tailrace.jobs.data.sheet import notices_once
from tailrace.jobs.lens.tuned_lens import train_lens
from tailrace.jobs.papers.unlocked.compare import (
    check_inner_layer,
    check_study,
    compare,
    interleave,
)
from tailrace.jobs.papers.unlocked.predictions import ROLES
from tailrace.jobs.papers.unlocked.report import StudyResult, check_folder
from tailrace.jobs.probe.job import ProbeSettings
from tailrace.store.io.files import open_files
from tailrace.store.io.location import Location


def study(
    base: ModelOrName | Sequence[ModelOrName],
    tuned: ModelOrName | Sequence[ModelOrName],
    data: Data,
    out: Location,
    *,
    layers: Layers = "even:10",
    group: str | None = None,
    tuned_lens: Data | None = None,
    lens_sample: int | None = None,
    base_revision: str | None = None,
    tuned_revision: str | None = None,
    adapter: str | None = None,
    overwrite: bool = False,
    workers: int | None = None,
    **options: Any,
) -> StudyResult:
    """Capture both models into `out`, run the readouts and write the report. A rerun resumes.

    With lists of models, each base and tuned model at the same place make a pair.
    layers: the last is always added, since it gives the model's own answers.
    tuned_lens: plain text, or `lens_sample` items of it, to train each model's tuned lens on.
    adapter: a LoRA adapter for the tuned model.
    base_revision, tuned_revision: a branch, tag or commit on the hub.
    group: a column whose equal values stay in one fold of the probes.
    The other keywords are those of `capture`, such as sample, format, answer_column and dtype.
    """
    where = Workers(workers=workers, address=options.get("address"))
    if "revision" in options:
        raise InputError("say whose revision it is: --base-revision or --tuned-revision.")
    if lens_sample is not None and tuned_lens is None:
        raise InputError("--lens-sample needs --tuned-lens, the text to draw it from.")
    data, corpus = _kept(data), _kept(tuned_lens)
    options = {name: _kept(value) for name, value in options.items()}
    check_keywords("study", options, field_names(KeepSettings, DataSettings, ModelSettings))
    placement = {name: options[name] for name in field_names(ModelSettings) if name in options}
    shaping = {name: value for name, value in options.items() if name not in placement}
    asked = interleave(base, tuned)
    paths = [
        f"{open_files(out).path}/{ROLES[i % 2]}{f'-{i // 2 + 1}' * (i > 1)}"
        for i in range(len(asked))
    ]
    roles = [{"revision": base_revision}, {"revision": tuned_revision, "adapter": adapter}]
    with waiting("finding the models"):
        models = [_find(m, paths[i], placement | roles[i % 2]) for i, m in enumerate(asked)]
    chosen = [_layers(model, layers) for model in models]
    check_folder(out, overwrite, "name", [model.checkpoint.name for model in models])

    text: dict[str, Any] = {"tokens": "all", "format": "text", "sample": lens_sample}
    captures: list[list[Prepared]] = []
    with notices_once():  # every mistake is found before the first model runs
        for model, path, each in zip(models, paths, chosen, strict=True):
            captures.append([prepare(CaptureSettings(model, data, path, layers=each, **shaping))])
            _check_items(captures[-1][0], group)
            if corpus is not None:
                captures[-1].append(
                    prepare(CaptureSettings(model, corpus, f"{path}-text", layers=each, **text))
                )
    for model, given in zip(models, asked, strict=True):
        with closing_own(model, given):
            for prepared in captures.pop(0):
                prepared.run(f"capturing {str(prepared.path).rpartition('/')[2]}")
    lenses = None if corpus is None else [train_lens(f"{p}-text", **vars(where)) for p in paths]
    common = {"group": group, "lenses": lenses, "overwrite": overwrite, **vars(where)}
    return compare(paths[::2], paths[1::2], out, **common)


def _kept(value: Any) -> Any:
    """What an iterator gives is needed again for each model."""
    return list(value) if isinstance(value, Iterator) else value


def _layers(model: Model, layers: Layers) -> list[int]:
    depth = model.checkpoint.depth
    chosen = sorted({*parse_layers(layers, depth), depth})
    check_inner_layer(chosen, depth)
    return chosen


def _find(model: ModelOrName, path: str, options: dict[str, Any]) -> Model:
    """Its config is read, so a wrong name is refused now. Its weights wait until it runs."""
    given = {name: value for name, value in options.items() if value is not None}
    return resolve_model(model, ModelSettings(**given), Store(path) if Store.exists(path) else None)


def _check_items(prepared: Prepared, group: str | None) -> None:
    items = prepared.items
    check_study(prepared.format, items, prepared.settings.tokens, prepared.settings.pool)
    answered, settings = answers(items) >= 0, ProbeSettings()
    groups = group_items(items, group_columns(items, group))[answered]
    assign_folds(groups, None, settings.folds, settings.seed)
