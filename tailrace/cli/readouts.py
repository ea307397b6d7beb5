"""`lens`, `probe`, `pca` and their like: commands that read a store and load no model."""

from dataclasses import dataclass

from tailrace.cli.causal import PLOT_FLAG, SavedPlot, report_with_plot
from tailrace.cli.command import Command, Flag, Report, Typed
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.lens.settings import LensSettings, TrainLensSettings
from tailrace.jobs.probe.settings import ApplySettings, PCASettings, ProbeSettings


@dataclass(frozen=True, kw_only=True)
class TokenIds:
    """Tokens by number."""

    token_ids: list[int] | None = None
    """Compare the tokens with these ids."""


@dataclass(frozen=True, kw_only=True)
class FeatureFlags:
    """An autoencoder's features."""

    features: bool = False
    """Read the features that `sae encode` stored, in place of residuals."""
    saes: str | None = None
    """The same, naming the autoencoders if a layer has several ones' features."""


@dataclass(frozen=True, kw_only=True)
class SaveProbe:
    """Keeping the probe."""

    save: str | None = None
    """Save the probe, fitted on all of STORE at the layer that does best in cross-validation."""


@dataclass(frozen=True, kw_only=True)
class ShowTransfer:
    """Each training store alone."""

    transfer: bool = False
    """Also print the transfer matrix: each training store's own probe on each test store."""


@dataclass(frozen=True)
class SavedProbe:
    probe: str
    """A file from probe --save."""


def lens(typed: Typed) -> Report:
    from tailrace.jobs.lens import logit_lens

    if "token_ids" in typed:
        if "tokens" in typed:
            raise InputError("give --tokens or --token-ids, not both.")
        typed["tokens"] = typed.pop("token_ids")
    plot = typed.pop("plot", None)
    return report_with_plot(logit_lens.lens(**typed), plot)


def probe(typed: Typed) -> Report:
    from tailrace.jobs.probe import job

    path, plot = typed.pop("save", None), typed.pop("plot", None)
    transfer = typed.pop("transfer", False)
    if "test" in typed:  # each --test takes one store or more
        tests = [store for stores in typed["test"] for store in stores]
        typed["test"] = tests if len(tests) > 1 else tests[0]
    elif transfer or ("control" in typed and path is None):
        unused = "--transfer needs --test" if transfer else "--control needs --test or --save"
        raise InputError(f"{unused}.")
    result = job.probe(**_with_features(typed))
    report = dict(report_with_plot(result, plot))
    if transfer:
        matrix = result.transfer()
        notes = [*report.pop("notes"), *matrix.notes]
        report |= {"transfer": matrix.summary.to_pylist(), "notes": notes}
    if path is None:
        return report
    fitted = result.probe()
    fitted.save(path)
    place = (
        {"saved_layer": fitted.layer} if fitted.layer is not None else {"saved_site": fitted.site}
    )
    head = {} if fitted.head is None else {"saved_head": fitted.head}
    threshold = {"saved_threshold": fitted.threshold} if fitted.control else {}
    return report | {"saved": path, **place, **head, **threshold}


def pca(typed: Typed) -> Report:
    from tailrace.jobs.probe import components

    plot = typed.pop("plot", None)
    return report_with_plot(components.pca(**typed), plot)


def apply_probe(typed: Typed) -> Report:
    from tailrace.jobs.probe.direction import load_probe

    fitted = load_probe(typed.pop("probe"))
    return fitted.apply(**_with_features(typed)).report()


def train_lens(typed: Typed) -> Report:
    from tailrace.jobs.lens import tuned_lens

    return tuned_lens.train_lens(**typed).report()


def _with_features(typed: Typed) -> Typed:
    """In Python, `features` is either the switch or the autoencoders."""
    if "saes" in typed:
        typed["features"] = typed.pop("saes")
    return typed


_CONDITION = Flag(metavar="CONDITION", repeat=True)

COMMANDS = (
    Command(
        name="lens",
        summary="the logit lens: which answer each layer favours",
        run=lens,
        settings=(LensSettings, TokenIds, SavedPlot),
        flags={
            "tokens": Flag(metavar="TEXT"),
            "token_ids": Flag(metavar="ID"),
            "label_values": Flag(metavar="VALUE", type=list[str]),
            "tuned": Flag(metavar="PATH"),
            **PLOT_FLAG,
        },
    ),
    Command(
        name="probe",
        summary="how well a linear probe reads a label at each layer",
        run=probe,
        settings=(ProbeSettings, FeatureFlags, ShowTransfer, SaveProbe, SavedPlot),
        flags={
            "positive": Flag(metavar="CLASS", type=str),
            "polarity": Flag(metavar="COLUMN"),
            "where": _CONDITION,
            "test": Flag(metavar="STORE", type=list[str], repeat=True),
            "test_where": _CONDITION,
            "control": Flag(metavar="STORE"),
            **PLOT_FLAG,
            "saes": Flag(metavar="DIR"),
            "save": Flag(metavar="FILE"),
        },
    ),
    Command(
        name="apply-probe",
        summary="score a store with a saved probe",
        run=apply_probe,
        settings=(SavedProbe, ApplySettings, FeatureFlags),
        flags={"saes": Flag(metavar="DIR"), "where": _CONDITION},
    ),
    Command(
        name="pca",
        summary="draw a layer's items along its first two principal components",
        run=pca,
        settings=(PCASettings, SavedPlot),
        flags={"color": Flag(metavar="COLUMN"), "where": _CONDITION, **PLOT_FLAG},
    ),
    Command(
        name="train-lens",
        summary="train a tuned lens on an all-token store of plain text",
        run=train_lens,
        settings=(TrainLensSettings,),
    ),
)
