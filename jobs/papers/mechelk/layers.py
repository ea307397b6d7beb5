"""Which layers MechELK may steer. It needs no weights, so a job can ask before it loads any."""

from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.layers import parse_layers
from tailrace.jobs.papers.mechelk.settings import MechELKSettings
from tailrace.jobs.sae.load import SAEs


def steerable_layers(saes: SAEs, settings: MechELKSettings, depth: int) -> list[int]:
    """Return the layers that were asked for, or all from 1 up that have an autoencoder."""
    asked = settings.layers
    if asked is None or (isinstance(asked, str) and asked == "all"):
        layers = [layer for layer in saes if layer > 0]
    else:
        layers = parse_layers(asked, depth)
    if 0 in layers:
        raise InputError("layer 0 is the embedding, and MechELK steers layers from 1 up.")
    available = f"There are autoencoders for {list(saes)}."
    if missing := [layer for layer in layers if layer not in saes]:
        raise InputError(f"layer {missing[0]} has no autoencoder. {available}")
    if len(layers) < settings.n_layers:
        raise InputError(
            f"steering {settings.n_layers} of the layers {layers} needs as many, from 1 up, "
            f"each with an autoencoder. {available}"
        )
    return layers
