"""Where training rows come from: a store, or a model that reads a corpus.

Either is a list of blocks of rows, and some held-out documents. No first token is in a block.
"""

import hashlib
import itertools
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
from torch import Tensor

from tailrace.engine.model import Model
from tailrace.engine.prompts import PromptEncoder
from tailrace.engine.request import Ints, Output
from tailrace.engine.sites import Site
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.fingerprints import NamesModel
from tailrace.jobs.core.spans import context_starts, row_runs
from tailrace.jobs.core.store import Store
from tailrace.jobs.data.items import read_texts
from tailrace.jobs.data.packing import pack
from tailrace.jobs.sae.quality import later_tokens
from tailrace.jobs.sae.settings import CorpusSettings, TrainingSettings
from tailrace.kernels.hashing import sha256
from tailrace.store.schema import dtype_name

HELD_OUT_SHARE = 0.1  # at most
USUAL_CONTEXT = 1024
STORE_BLOCK_ROWS, MODEL_BLOCK_ROWS = 256, 4096


class RowSource(Protocol):
    d_model: int  # the width of its sites, with any heads end to end
    sizes: list[int]  # each block's rows
    held_out: list[Ints]  # the token ids of documents, or pieces of them, that no block has
    origin: NamesModel  # the store or the checkpoint
    identity: dict[str, Any]  # all else that decides the rows
    notes: list[str]

    def read(self, blocks: Sequence[int], sites: Sequence[Site]) -> Iterator[dict[Site, Tensor]]:
        """The rows of `blocks` in that order, in parts of any size."""

    def read_held_out(self, sites: Sequence[Site]) -> dict[Site, Tensor]: ...


class StoredRows:
    """The rows of a store. Items with the same prompt are held out together."""

    def __init__(self, store: Store, settings: TrainingSettings, width: int | None = None) -> None:
        tokens, held_out, seed = settings.tokens, settings.held_out, settings.seed
        self.store, self.d_model = store, width or store.d_model
        self.origin: NamesModel = store
        self.identity = {**store.identity, "store": store.fingerprint}
        self.notes = []
        if store.identity["tokens"] != "all" or store.identity["pool"]:
            self.notes += [
                "The store lacks most tokens, and the loss is measured with all of them replaced. "
                "For an autoencoder of any token, capture with --tokens all."
            ]
        firsts, starts = context_starts(store), _item_starts(store)
        counts = np.diff(starts) - np.diff(np.searchsorted(firsts, starts))
        order, new = _shuffled(_prompt_bytes(store), seed)
        cut = _held_out_count(counts[order], new, held_out)
        if not 0 < counts[order[:cut]].sum() < counts.sum():
            raise InputError(
                f"{store.path} is too small: training needs two different prompts of more than one "
                "token, since some are held out."
            )
        prompts = store.read_tokens(order[:cut], ["prompt"])["prompt"]
        context = store.identity.get("pack") or sys.maxsize  # a packed document may be longer
        self.held_out = [np.array(ids.values)[:context] for ids in prompts if len(ids) > 1]
        items = order[:cut].tolist()
        held = np.concatenate([np.arange(starts[i], starts[i + 1]) for i in sorted(items)])
        # Few rows are left out of training, so those are listed rather than the others.
        self._aside, self._skipped = np.setdiff1d(held, firsts), np.union1d(held, firsts)
        starts = np.arange(0, store.n_rows, STORE_BLOCK_ROWS)
        edges = np.append(starts, store.n_rows)
        sizes = np.diff(edges) - np.diff(np.searchsorted(self._skipped, edges))
        chosen = np.random.default_rng(seed).permutation(np.flatnonzero(sizes))
        chosen = np.sort(chosen[: _enough(sizes[chosen], tokens)])
        self._starts, self.sizes = starts[chosen], sizes[chosen].tolist()

    def read(self, blocks: Sequence[int], sites: Sequence[Site]) -> Iterator[dict[Site, Tensor]]:
        for first in range(0, len(blocks), 64):
            starts = self._starts[list(blocks[first : first + 64])]
            rows = (starts[:, None] + np.arange(STORE_BLOCK_ROWS)).ravel()
            skipped = self._skipped.take(self._skipped.searchsorted(rows), mode="clip") == rows
            yield self._read(rows[~skipped & (rows < self.store.n_rows)], sites)

    def read_held_out(self, sites: Sequence[Site]) -> dict[Site, Tensor]:
        return self._read(self._aside, sites)

    def _read(self, rows: Ints, sites: Sequence[Site]) -> dict[Site, Tensor]:
        return {site: self.store.read(site, rows).flatten(1) for site in sites}


def _item_starts(store: Store) -> Ints:
    """Each item's first row, and then the number of rows."""
    counts = np.zeros(store.n_items, np.int64)
    for rows in row_runs(store):
        items = np.asarray(store.read_rows(rows, ["item"])["item"])
        counts[items[0] : items[-1] + 1] += np.bincount(items - items[0])
    return np.append(0, counts.cumsum())


def _prompt_bytes(store: Store) -> Iterator[bytes]:
    for part in store.parts():
        for ids in part.read_tokens(columns=["prompt"])["prompt"]:
            yield np.asarray(ids.values).tobytes()


class ModelRows:
    """Documents are shuffled and cut into pieces. Only as many are tokenised as `tokens` needs."""

    def __init__(
        self,
        model: Model,
        texts: pa.ChunkedArray,
        settings: TrainingSettings,
        width: int | None = None,
    ) -> None:
        tokens, held_out, seed = settings.tokens, settings.held_out, settings.seed
        context = _context(settings, model)
        self.model, self.d_model, self.notes = model, width or model.checkpoint.d_model, []
        order, new = _shuffled((text.as_py().encode() for text in texts), seed)
        pieces: list[Ints] = []
        opens_document, count = [], 0
        documents = PromptEncoder(model.checkpoint).documents(texts[row].as_py() for row in order)
        for document, is_new in zip(documents, new, strict=True):
            contexts = pack([np.array(document, np.int32)], context, model.tokenizer.bos_token_id)
            cut = [piece for piece in contexts if len(piece) > 1]
            pieces += cut
            opens_document += [is_new and not index for index in range(len(cut))]
            count += sum(map(len, cut)) - len(cut)
            if tokens and count >= tokens + 10 * held_out and sum(opens_document) > 2:
                break
        if sum(opens_document) < 2:
            self.notes += ["The corpus is one document, so pieces of it are held out."]
            opens_document = [True] * len(pieces)
        sizes = np.array([len(piece) - 1 for piece in pieces], np.int64)
        if len(pieces) < 2:
            raise InputError("the corpus is too small: training needs several documents.")
        aside = _held_out_count(sizes, np.array(opens_document), held_out)
        self.held_out = pieces[: _enough(sizes[:aside], held_out)]
        rest = aside + np.random.default_rng(seed).permutation(len(pieces) - aside)
        rest = rest[: _enough(sizes[rest], tokens)]
        ends = np.flatnonzero(np.diff(np.cumsum(sizes[rest]) // MODEL_BLOCK_ROWS)) + 1
        self._blocks = [[pieces[index] for index in block] for block in np.split(rest, ends)]
        self.sizes = [int(sizes[block].sum()) for block in np.split(rest, ends)]
        used, separator = itertools.chain(self.held_out, *self._blocks), b"\xff" * 4
        self.origin: NamesModel = model.checkpoint
        self.identity: dict[str, Any] = {
            "token_ids": sha256(*(part for piece in used for part in (piece, separator)))[:16],
            "dtype": dtype_name(model.dtype),
        }

    def read(self, blocks: Sequence[int], sites: Sequence[Site]) -> Iterator[dict[Site, Tensor]]:
        requests = (later_tokens(self._blocks[block], sites) for block in blocks)
        return (_flat(output) for output in self.model.run(requests))

    def read_held_out(self, sites: Sequence[Site]) -> dict[Site, Tensor]:
        return _flat(self.model.run_one(later_tokens(self.held_out, sites)))


def _flat(output: Output) -> dict[Site, Tensor]:
    return {site: x.flatten(1) for site, x in output.activations.items()}


def read_corpus(settings: CorpusSettings) -> pa.ChunkedArray:
    """Its documents: the lines of a text file, or a column of any other kind."""
    names = [settings.text_column] if settings.text_column else ["text", "prompt", "content"]
    return read_texts(settings.corpus, names, settings)


def _context(settings: TrainingSettings, model: Model) -> int:
    limit = model.checkpoint.context
    if (settings.context or 0) > limit:
        raise InputError(f"context is {settings.context}, and the model takes at most {limit}.")
    return settings.context or min(USUAL_CONTEXT, limit)


def _shuffled(documents: Iterable[bytes], seed: int) -> tuple[Ints, Any]:
    """A random order in which copies are neighbours, and which places start a new document."""
    salt = seed.to_bytes(8, "little")
    hashes = (hashlib.blake2b(each, digest_size=8, salt=salt).digest() for each in documents)
    keys = np.frombuffer(b"".join(hashes), "<u8")
    order = keys.argsort(kind="stable")
    return order, np.append(True, np.diff(keys[order]) != 0)[: len(keys)]


def _held_out_count(sizes: Ints, opens_document: Any, most: int) -> int:
    """Count the pieces to set aside from the front: whole documents with their copies, not all."""
    wanted = _enough(sizes, max(1, min(most, int(HELD_OUT_SHARE * sizes.sum()))))
    edges = np.flatnonzero(opens_document)
    return int(edges[min(int(np.searchsorted(edges, wanted)), len(edges) - 1)])


def _enough(sizes: Ints, total: int | None) -> int:
    """Count how many of `sizes`, from the front, make up `total`."""
    return min(len(sizes), int(np.searchsorted(np.cumsum(sizes), total or np.inf)) + 1)
