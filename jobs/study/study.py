"""`study`: capture a base and a tuned model on the same items, then compare them."""

from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from tailrace.engine.model import Model
from tailrace.jobs.capture.job import capture
from tailrace.jobs.capture.origin import ModelOrName, closing_own, resolve_model
from tailrace.jobs.capture.settings import Layers, parse_layers, sort_options
from tailrace.jobs.data.items import load_items
from tailrace.jobs.data.settings import Data, DataSettings
from tailrace.jobs.data.tokens import tokenize
from tailrace.jobs.errors import InputError
from tailrace.jobs.readouts.folds import assign_folds, group_columns, group_items
from tailrace.jobs.readouts.items import answers
from tailrace.jobs.readouts.layers import Workers
from tailrace.jobs.readouts.probe import ProbeSettings
from tailrace.jobs.readouts.tuned_lens import train_lens
from tailrace.jobs.study.compare import check_inner_layer, check_study, compare, interleave
from tailrace.jobs.study.predictions import ROLES
from tailrace.jobs.study.report import StudyResult, check_folder
from tailrace.store.files import Location, open_files
from tailrace.store.store import Store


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
    The other keywords are those of `capture`.
    """
    where = Workers(workers=workers, address=options.get("address"))
    if "revision" in options:
        raise InputError("say whose revision it is: --base-revision or --tuned-revision.")
    if lens_sample is not None and tuned_lens is None:
        raise InputError("--lens-sample needs --tuned-lens, the text to draw it from.")
    data = list(data) if isinstance(data, Iterator) else data  # it is read more than once
    corpus = list(tuned_lens) if isinstance(tuned_lens, Iterator) else tuned_lens
    settings, data_settings, placement = sort_options(options)
    asked = interleave(base, tuned)
    paths = [
        f"{open_files(out).path}/{ROLES[i % 2]}{f'-{i // 2 + 1}' * (i > 1)}"
        for i in range(len(asked))
    ]
    own = [{"revision": base_revision}, {"revision": tuned_revision, "adapter": adapter}]

    items, format = load_items(data, data_settings)
    check_study(format, items, settings.tokens, settings.pool)
    _check_folds(items, group)
    models = [_find(m, paths[i], placement | own[i % 2]) for i, m in enumerate(asked)]
    depths = [model.checkpoint.depth for model in models]
    chosen = [sorted({*parse_layers(layers, depth), depth}) for depth in depths]
    for each, depth in zip(chosen, depths, strict=True):
        check_inner_layer(each, depth)
    check_folder(out, overwrite, "name", [model.checkpoint.name for model in models])
    _check_tokens(models[1:], items, format, data_settings)  # the first capture checks its own
    if corpus is not None:
        text = DataSettings(format="text", sample=lens_sample)
        _check_tokens(models, *load_items(corpus, text), text)

    shaping = {name: value for name, value in options.items() if name not in placement}
    for model, given, path, each in zip(models, asked, paths, chosen, strict=True):
        with closing_own(model, given):
            capture(model, data, path, layers=each, **shaping)
            if corpus is not None:
                kept = {"layers": each, "tokens": "all", "format": "text", "sample": lens_sample}
                capture(model, corpus, f"{path}-text", **kept)
    lenses = None if corpus is None else [train_lens(f"{p}-text", **vars(where)) for p in paths]
    common = {"group": group, "lenses": lenses, "overwrite": overwrite, **vars(where)}
    return compare(paths[::2], paths[1::2], out, **common)


def _find(model: ModelOrName, path: str, options: dict[str, Any]) -> Model:
    """Its config is read, so a wrong name is refused now. Its weights wait until it runs."""
    given = {name: value for name, value in options.items() if value is not None}
    return resolve_model(model, given, Store(path) if Store.exists(path) else None)


def _check_folds(items: pa.Table, group: str | None) -> None:
    answered, settings = answers(items) >= 0, ProbeSettings()
    groups = group_items(items, group_columns(items, group))[answered]
    assign_folds(groups, None, settings.folds, settings.seed)


def _check_tokens(
    models: Sequence[Model], items: pa.Table, format: str, settings: DataSettings
) -> None:
    for each in (model.checkpoint for model in models):
        tokenize(
            items,
            format,
            settings,
            each.tokenizer,
            context=each.context,
            vocab_size=each.vocab_size,
        )
