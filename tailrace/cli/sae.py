"""`sae train`, `sae encode` and `sae top`."""

from tailrace.cli.command import Command, Flag, Report, Typed, take
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.sae.settings import (
    EncodeSettings,
    ExamplesSettings,
    FeaturesSettings,
    FitSettings,
    TrainSAESettings,
)


def train(typed: Typed) -> Report:
    from tailrace.jobs.sae.train import train_sae

    return train_sae(**typed).report()


def encode(typed: Typed) -> Report:
    from tailrace.jobs.sae.encode import encode_sae

    return encode_sae(**typed).report()


def top(typed: Typed) -> Report:
    from tailrace.jobs.sae.features import features

    stored = features(**take(typed, FeaturesSettings))
    examples = stored.top_examples(**typed).to_pylist()
    notes = [] if examples else [f"Latent {typed['latent']} is active on no row."]
    key = "site" if stored.layer is None else "layer"
    return {key: stored.site, "examples": examples, "notes": notes}


def open_typed_saes(typed: Typed) -> None:
    """For a command that also takes `FitSettings`: open its `saes` with those."""
    from tailrace.jobs.sae.load import open_saes

    options, sources = take(typed, FitSettings), typed.get("saes")
    if options and sources is None:
        raise InputError(f"{next(iter(options))} is for autoencoders. Give --saes too.")
    if options and isinstance(sources, list):
        typed["saes"] = [open_saes(source, **options) for source in sources]
    elif options:
        typed["saes"] = open_saes(typed["saes"], **options)


COMMANDS = [
    Command(
        name="sae train",
        summary="train from a store, or from a model and a corpus",
        run=train,
        settings=[TrainSAESettings],
        positional=["source", "corpus", "out"],
        flags={"source": Flag(metavar="STORE|MODEL")},
    ),
    Command(
        name="sae encode",
        summary="store the sparse code of every row",
        run=encode,
        settings=[EncodeSettings],
    ),
    Command(
        name="sae top",
        summary="the rows where a latent is largest",
        run=top,
        settings=[FeaturesSettings, ExamplesSettings],
    ),
]
