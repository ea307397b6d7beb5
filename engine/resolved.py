"""A request as a model understands it. Every executor checks a request here, and nowhere else."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tailrace.engine.anatomy.model_sites import ModelSites
from tailrace.engine.edits import Edit, SiteEdit
from tailrace.engine.errors import ModelError
from tailrace.engine.models.checkpoint import Checkpoint
from tailrace.engine.request import Ints, Request
from tailrace.engine.sites import Site


class Tokens(NamedTuple):
    """Tokens, each as the number of its sequence and its position there, from 0."""

    sequences: Ints
    positions: Ints


class Resolved(NamedTuple):
    """A request's fields, checked and in one form."""

    sequences: list[Ints]
    sizes: Ints  # the length of each
    ids: Ints  # all of them, one after another
    taps: Tokens
    scored: Tokens
    sites: list[Site]  # each once, as the model computes them
    edits: dict[int, list[SiteEdit]]  # of the sequences that have any


def resolve(request: Request, checkpoint: Checkpoint) -> Resolved:
    """Refuse a request that the model cannot answer."""
    sequences = [np.asarray(sequence, np.int64) for sequence in request.sequences]
    sizes = np.array([len(sequence) for sequence in sequences], np.int64)
    ids = np.concatenate([np.empty(0, np.int64), *sequences])
    taps, scored = _tokens(request.taps, sizes), _tokens(request.scored, sizes)
    checkpoint.check_lengths(sequences)
    if len(ids) and not 0 <= ids.min() <= ids.max() < checkpoint.vocab_size:
        last = checkpoint.vocab_size - 1
        raise ModelError(f"{checkpoint.name} has token ids from 0 to {last} only.")
    sites = checkpoint.sites.in_order(checkpoint.sites.expand(request.sites))
    edits = _bound(request.edits, sequences, checkpoint.sites)
    if not scored.positions.all():
        raise ModelError("A sequence's first token cannot be scored: nothing predicts it.")
    if request.gradients:
        if request.pools is not None or not sites or not len(scored.sequences):
            raise ModelError("Gradients need layers and scored sequences, and take no pools.")
        _check_gradients(checkpoint.sites, sites, edits)
    return Resolved(sequences, sizes, ids, taps, scored, sites, edits)


def _tokens(pairs: Ints | Sequence[tuple[int, int]], sizes: Ints) -> Tokens:
    """From (sequence, position) pairs, whose negative positions count from the end."""
    if not len(pairs):
        return Tokens(sizes[:0], sizes[:0])
    sequences, positions = np.array(pairs, np.int64).reshape(-1, 2).T
    limits = sizes[sequences]
    if ((positions < -limits) | (positions >= limits)).any():
        raise ModelError("A position lies outside its sequence. Is a prompt or an answer empty?")
    return Tokens(sequences, positions % limits)


def _bound(
    edits: Mapping[int, Sequence[Edit]], sequences: list[Ints], model: ModelSites
) -> dict[int, list[SiteEdit]]:
    bound: dict[int, list[SiteEdit]] = {}
    known: dict[Edit, list[SiteEdit]] = {}  # since many sequences may share an edit
    for index, own in edits.items():
        for edit in own:
            if (at_sites := known.get(edit)) is None:
                at_sites = known[edit] = model.bind_one(edit)
            edit.check_length(len(sequences[index]))
            bound[index] = bound[index] + at_sites if index in bound else at_sites
    return bound


def _check_gradients(
    model: ModelSites, sites: list[Site], edits: Mapping[int, list[SiteEdit]]
) -> None:
    for site in sites:
        if isinstance(site, str) and not (model.is_in_block(site) and model.place(site).editable):
            raise ModelError(
                f"{site} has no gradient. Layers do, and sites inside blocks that can be edited."
            )
    for own in edits.values():
        lowest = min(model.entry_layer(one.site) for one in own)
        for site, edit, _ in own:
            if isinstance(site, str) and model.layer(site) and not model.is_in_block(site):
                raise ModelError(f"With gradients, {site} cannot be edited. Edit the last layer.")
            # The way back passes over the edits between blocks, which is right only for a sum.
            if isinstance(site, int) and site != lowest and edit.kind != "add":
                raise ModelError(
                    "With gradients, a sequence's edits of layers must all be at one layer, "
                    "below its other edits, unless they only add."
                )
