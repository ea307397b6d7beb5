"""`logit-lens` and `view`: commands that show what a model's layers hold."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

from tailrace.cli.causal import PLOT_FLAG, SavedPlot, report_with_plot
from tailrace.cli.command import Command, Flag, Report, Shortened, Typed, take
from tailrace.cli.sae import open_typed_saes
from tailrace.engine.settings import ModelSettings
from tailrace.jobs.sae.settings import InputSettings
from tailrace.jobs.view.settings import ViewSettings


@dataclass(frozen=True)
class LensPrompt:
    """What the lens reads."""

    model: str
    """A hub name or a folder."""
    prompt: str
    """The text, in quotes."""
    _: KW_ONLY
    top: int = 5
    """How many of the likeliest tokens to list."""
    layers: str | None = None
    """The layers to read: even:10, 3,7,11 or 4-8. By default all."""
    tuned: str | None = None
    """A tuned lens: the path that train-lens printed, or the store that it was given."""
    chat: bool = False
    """Send the text as a user's message, and open the assistant's turn."""
    chat_template_kwargs: Mapping[str, Any] | None = None
    """Keywords for the chat template, such as `enable_thinking`."""


@dataclass(frozen=True, kw_only=True)
class PageFile:
    """Where the page goes."""

    out: str
    """The .html file to write. Only an earlier page of `view` is replaced."""


def logit_lens(typed: Typed) -> Report:
    from tailrace.jobs.core.layers import parse_layers
    from tailrace.jobs.core.loaded_model import LoadedModel

    loading, plot = ModelSettings(**take(typed, ModelSettings)), typed.pop("plot", None)
    with LoadedModel.named(typed.pop("model"), loading) as model:
        if "layers" in typed:
            typed["layers"] = parse_layers(typed["layers"], model.checkpoint.depth)
        result = model.logit_lens(**typed)
    grid, saved = result.grid, {"plot": report_with_plot(result, plot)["plot"]}
    for_people = {
        "by_position": grid.by_position(),
        "by_rank": grid.by_rank(),
        "notes": [
            "Each token has its probability. The first table has each layer's likeliest token at "
            f"the last positions, and the second its likeliest tokens after {grid.after[-1]}."
        ],
    }
    tables = {"summary": result.summary.to_pylist(), "details": result.details.to_pylist()}
    return Shortened(tables | saved, for_people | saved)


def view(typed: Typed) -> Report:
    from tailrace.jobs.view import job

    open_typed_saes(typed)
    return job.view(**typed).report()


COMMANDS = (
    Command(
        name="logit-lens",
        summary="each layer's likeliest tokens at each position of one prompt",
        run=logit_lens,
        settings=(LensPrompt, ModelSettings, SavedPlot),
        omit=("backend", "tensor_parallel", "vllm_options"),
        flags={"tuned": Flag(metavar="PATH"), **PLOT_FLAG},
    ),
    Command(
        name="view",
        summary="write one offline page of a store's items, tokens and latents",
        run=view,
        settings=(ViewSettings, PageFile, InputSettings),
        flags={
            "out": Flag(metavar="FILE"),
            "probe": Flag(metavar="FILE", repeat=True),
            "saes": Flag(metavar="DIR"),
            "results": Flag(metavar="DIR"),
            "tuned": Flag(metavar="PATH"),
        },
    ),
)
