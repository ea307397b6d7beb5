"""`lens`, `probe`, `apply-probe` and `train-lens`: commands that read a store and load no model."""

from dataclasses import dataclass

from tailrace.cli.command import Command, Flag, Report, Typed
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.lens.settings import LensSettings, TrainLensSettings
from tailrace.jobs.probe.settings import ApplySettings, ProbeSettings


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
    return logit_lens.lens(**typed).report()


def probe(typed: Typed) -> Report:
    from tailrace.jobs.probe import job

    path = typed.pop("save", None)
    result = job.probe(**_with_features(typed))
    if path is None:
        return result.report()
    fitted = result.probe()
    fitted.save(path)
    place = (
        {"saved_layer": fitted.layer} if fitted.layer is not None else {"saved_site": fitted.site}
    )
    head = {} if fitted.head is None else {"saved_head": fitted.head}
    return result.report() | {"saved": path, **place, **head}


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


COMMANDS = (
    Command(
        name="lens",
        summary="the logit lens: which answer each layer favours",
        run=lens,
        settings=(LensSettings, TokenIds),
        flags={
            "tokens": Flag(metavar="TEXT"),
            "token_ids": Flag(metavar="ID"),
            "label_values": Flag(metavar="VALUE", type=list[str]),
            "tuned": Flag(metavar="PATH"),
        },
    ),
    Command(
        name="probe",
        summary="how well a linear probe reads a label at each layer",
        run=probe,
        settings=(ProbeSettings, FeatureFlags, SaveProbe),
        flags={
            "positive": Flag(metavar="CLASS", type=str),
            "test": Flag(metavar="STORE"),
            "saes": Flag(metavar="DIR"),
            "save": Flag(metavar="FILE"),
        },
    ),
    Command(
        name="apply-probe",
        summary="score a store with a saved probe",
        run=apply_probe,
        settings=(SavedProbe, ApplySettings, FeatureFlags),
        flags={"saes": Flag(metavar="DIR")},
    ),
    Command(
        name="train-lens",
        summary="train a tuned lens on an all-token store of plain text",
        run=train_lens,
        settings=(TrainLensSettings,),
    ),
)
