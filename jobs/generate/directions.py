"""What a sweep steers by, and what it scores with: a probe, an autoencoder's latent or a vector."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tailrace.engine.edits import Edit
from tailrace.engine.model import Model
from tailrace.engine.sites import Site
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.option_types import listed
from tailrace.jobs.core.stats import Array
from tailrace.jobs.core.store import Store
from tailrace.jobs.generate.settings import SweepSettings
from tailrace.jobs.probe.direction import Probe, load_probe
from tailrace.jobs.probe.token_scores import SavedScores
from tailrace.jobs.reduce.reducers import open_probes
from tailrace.jobs.sae.autoencoder import SAE
from tailrace.jobs.sae.features import features
from tailrace.jobs.sae.load import open_saes


@dataclass(frozen=True)
class Monitor:
    """A number for each token, read at one site."""

    name: str  # what the number is, with its unit
    key: Any  # what decides it
    site: Site
    of_rows: Callable[[Tensor], Tensor]  # from the site's rows
    of_store: Callable[[Store], Array]  # every row's, as it was scored when it was made


@dataclass(frozen=True)
class Direction:
    """A unit vector, and where it belongs."""

    vector: Tensor  # flat
    site: Site | None
    head: int | None = None
    probe: Probe | None = None
    sae: SAE | None = None

    def edit(self, model: Model, site: Site, vector: Tensor, positions: str) -> Edit:
        """The edit that adds a `vector` of this one's width."""
        shape, head = model.checkpoint.sites.shape(site), self.head if site == self.site else None
        shape = shape if head is None else (1, *shape[1:])
        if len(vector) != np.prod(shape):
            raise InputError(
                f"the direction has {len(vector)} numbers, and a row at {site} is {list(shape)}."
            )
        return Edit(site=site, heads=head, positions=positions, add=vector.view(shape))


def direction_of(settings: SweepSettings, model: Model) -> Direction:
    given, latent = settings.steer, settings.latent
    if latent is not None:
        return _of_latent(given, latent, model)
    if isinstance(given, SAE) or (isinstance(given, str | os.PathLike) and Path(given).is_dir()):
        raise InputError("to steer by an autoencoder, name its --latent too.")
    if isinstance(given, str | os.PathLike):
        given = load_probe(given)
    if isinstance(given, Probe):
        edit = given.steer(model, 1.0, towards=_class_of(given, settings.towards))
        assert edit.add is not None
        return Direction(edit.add.flatten(), given.site, given.head, probe=given)
    vector = Edit(layer=0, add=given).add  # which refuses what is no finite vector
    if vector is None or not vector.any() or settings.steer_layers is None:
        raise InputError("to steer by a vector, give one that is not zero, and its steer_layers.")
    return Direction(vector.flatten() / vector.norm(), None)


def monitor_of(direction: Direction, settings: SweepSettings) -> Monitor | None:
    """The first of the settings' probes, or else what is steered by, if that gives scores."""
    probes = open_probes(listed(settings.probes))
    if probe := probes[0] if probes else direction.probe:
        return _probe_monitor(probe, settings.towards if probe is direction.probe else None)
    sae, latent = direction.sae, settings.latent
    if sae is None or sae.site is None:
        return None

    def of_store(store: Store) -> Array:
        return np.asarray(features(store, sae=sae).read()[:, [latent]].toarray()[:, 0])

    def of_rows(x: Tensor) -> Tensor:
        return sae.encode(x).index_select(1, torch.tensor([latent])).to_dense()[:, 0]

    return Monitor(
        f"Latent {latent}'s activation", [sae.fingerprint, latent], sae.site, of_rows, of_store
    )


def _of_latent(source: Any, latent: int, model: Model) -> Direction:
    saes = open_saes(source)
    if len(saes) > 1:
        raise InputError(f"there are autoencoders for {list(saes)}. Name the folder of one.")
    (sae,) = saes.values()
    sae.check_latent(latent)
    vector = sae.W_dec[latent].float().cpu()
    if not vector.any():
        raise InputError(f"latent {latent} has no direction: its decoder row is zero.")
    (site,) = model.checkpoint.sites.expand(sae.output_site if sae.is_transcoder else sae.site)
    return Direction(vector / vector.norm(), site, sae.head, sae=sae.to("cpu"))


def _class_of(probe: Probe, towards: Any) -> Any:
    """A class matches as text too, since a command line has no types."""
    return next((value for value in probe.classes if str(value) == str(towards)), towards)


def _probe_monitor(probe: Probe, towards: Any) -> Monitor:
    label, scorer, name, column = probe.reading.label, probe.scorer, probe.unit, 0
    if len(probe.classes) > 2:
        if (towards := _class_of(probe, towards)) not in probe.classes:
            raise InputError("a probe of several classes scores a sweep only if it steers it too.")
        name = name.replace(f"each {label.name}", f"{label.name} = {towards}")
        column = probe.classes.index(towards)

    def of_store(store: Store) -> Array:
        saved = scorer.find(store)
        assert saved is not None
        return np.asarray(SavedScores(saved).read(np.arange(store.n_rows))[:, column])

    def of_rows(x: Tensor) -> Tensor:
        return probe(x).reshape(len(x), -1)[:, column]

    return Monitor(name, [scorer.name, column], probe.site, of_rows, of_store)
