"""Where training rows come from: a store, or a model that reads a corpus.

Either is a list of blocks of rows, and some held-out documents. No first token is in a block.
"""

import hashlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
from torch import Tensor

from tailrace.engine.model import Model
from tailrace.engine.prompts import PromptEncoder
from tailrace.engine.request import Ints
from tailrace.jobs.capture.rows import Sequences
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.fingerprints import NamesModel
from tailrace.jobs.core.store import Store
from tailrace.jobs.data.items import read_texts
from tailrace.jobs.sae.quality import later_tokens
from tailrace.jobs.sae.settings import CorpusSettings, TrainingSettings
from tailrace.kernels.hashing import sha256
from tailrace.store.schema import dtype_name

HELD_OUT_SHARE = 0.1  # at most
USUAL_CONTEXT = 1024
STORE_BLOCK_ROWS, MODEL_BLOCK_ROWS = 256, 4096
_TABLE_ROWS = 1 << 20


class RowSource(Protocol):
    d_model: int
    sizes: list[int]  # each block's rows
    held_out: list[Ints]  # the token ids of documents, or pieces of them, that no block has
    origin: NamesModel  # the store or the checkpoint
    identity: dict[str, Any]  # all else that decides the rows
    notes: list[str]

    def read(self, blocks: Sequence[int], layers: Sequence[int]) -> Iterator[dict[int, Tensor]]:
        """The rows of `blocks` in that order, in parts of any size."""

    def read_held_out(self, layers: Sequence[int]) -> dict[int, Tensor]: ...


class StoredRows:
    """The rows of a store. Items with the same prompt are held out together."""

    def __init__(self, store: Store, settings: TrainingSettings) -> None:
        tokens, held_out, seed = settings.tokens, settings.held_out, settings.seed
        self.store, self.d_model = store, store.d_model
        self.origin: NamesModel = store
        self.identity = {**store.identity, "store": store.fingerprint}
        self.notes = []
        if store.identity["tokens"] != "all" or store.identity["pool"]:
            self.notes += [
                "The store lacks most tokens, and the loss is measured with all of them replaced. "
                "For an autoencoder of any token, capture with --tokens all."
            ]
        counts = np.zeros(store.n_items, np.int64)
        for _, item, usable in self._scan():
            counts += np.bincount(item[usable], minlength=store.n_items)
        prompts = Sequences(store.tokens).prompts
        order, new = _shuffled(lambda item: prompts[item].tobytes(), store.n_items, seed)
        cut = _held_out_count(counts[order], new, held_out)
        if not 0 < counts[order[:cut]].sum() < counts.sum():
            raise InputError(
                f"{store.path} is too small: training needs two different prompts of more than one "
                "token, since some are held out."
            )
        self.held_out = [prompts[item] for item in order[:cut] if len(prompts[item]) > 1]
        self._trains, aside = np.zeros(store.n_rows, bool), []
        is_held = np.isin(np.arange(store.n_items), order[:cut])
        for rows, item, usable in self._scan():
            held = is_held[item]
            self._trains[rows] = usable & ~held
            aside.append(rows[usable & held])
        self._aside = np.concatenate(aside)
        starts = np.arange(0, store.n_rows, STORE_BLOCK_ROWS)
        sizes = np.add.reduceat(self._trains, starts, dtype=np.int64)
        chosen = np.random.default_rng(seed).permutation(np.flatnonzero(sizes))
        chosen = np.sort(chosen[: _enough(sizes[chosen], tokens)])
        self._starts, self.sizes = starts[chosen], sizes[chosen].tolist()

    def read(self, blocks: Sequence[int], layers: Sequence[int]) -> Iterator[dict[int, Tensor]]:
        for first in range(0, len(blocks), 64):
            starts = self._starts[list(blocks[first : first + 64])]
            rows = [s + np.flatnonzero(self._trains[s : s + STORE_BLOCK_ROWS]) for s in starts]
            yield {layer: self.store.read(layer, np.concatenate(rows)) for layer in layers}

    def read_held_out(self, layers: Sequence[int]) -> dict[int, Tensor]:
        return {layer: self.store.read(layer, self._aside) for layer in layers}

    def _scan(self) -> Iterator[tuple[Ints, Ints, Any]]:
        """For each part of the store: its row numbers, their items, and which rows may be used."""
        for start in range(0, self.store.n_rows, _TABLE_ROWS):
            table = self.store.read_rows(slice(start, start + _TABLE_ROWS), ["item", "position"])
            later = table["position"].fill_null(1).to_numpy() > 0
            yield start + np.arange(len(table)), table["item"].to_numpy(), later


class ModelRows:
    """Documents are shuffled and cut into pieces. Only as many are tokenised as `tokens` needs."""

    def __init__(self, model: Model, texts: pa.ChunkedArray, settings: TrainingSettings) -> None:
        tokens, held_out, seed = settings.tokens, settings.held_out, settings.seed
        context = _context(settings, model)
        self.model, self.d_model, self.notes = model, model.checkpoint.d_model, []
        order, new = _shuffled(lambda row: texts[row].as_py().encode(), len(texts), seed)
        pieces: list[Ints] = []
        opens_document, count = [], 0
        documents = PromptEncoder(model.checkpoint).documents(texts[row].as_py() for row in order)
        for document, is_new in zip(documents, new, strict=True):
            cut = _pieces(np.array(document, np.int32), context, model.tokenizer.bos_token_id)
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

    def read(self, blocks: Sequence[int], layers: Sequence[int]) -> Iterator[dict[int, Tensor]]:
        requests = (later_tokens(self._blocks[block], layers) for block in blocks)
        return (output.activations for output in self.model.run(requests))

    def read_held_out(self, layers: Sequence[int]) -> dict[int, Tensor]:
        return self.model.run_one(later_tokens(self.held_out, layers)).activations


def read_corpus(settings: CorpusSettings) -> pa.ChunkedArray:
    """Its documents: the lines of a text file, or a column of any other kind."""
    names = [settings.text_column] if settings.text_column else ["text", "prompt", "content"]
    return read_texts(settings.corpus, names, settings)


def _context(settings: TrainingSettings, model: Model) -> int:
    limit = model.checkpoint.context
    if (settings.context or 0) > limit:
        raise InputError(f"context is {settings.context}, and the model takes at most {limit}.")
    return settings.context or min(USUAL_CONTEXT, limit)


def _pieces(ids: Ints, context: int, start_token: int | None) -> list[Ints]:
    """Cut a document into pieces of 2 to `context` tokens. Each repeats its start token."""
    lead = int(len(ids) > 0 and ids[0] == start_token)
    step = context - lead
    cut = [np.concatenate([ids[:lead], ids[i : i + step]]) for i in range(lead, len(ids), step)]
    return [piece for piece in cut if len(piece) > 1]


def _shuffled(content: Callable[[int], bytes], n: int, seed: int) -> tuple[Ints, Any]:
    """A random order in which copies are neighbours, and which places start a new document."""
    salt = seed.to_bytes(8, "little")
    hashes = (hashlib.blake2b(content(i), digest_size=8, salt=salt).digest() for i in range(n))
    keys = np.frombuffer(b"".join(hashes), "<u8")
    order = keys.argsort(kind="stable")
    return order, np.append(True, np.diff(keys[order]) != 0)[:n]


def _held_out_count(sizes: Ints, opens_document: Any, most: int) -> int:
    """Count the pieces to set aside from the front: whole documents with their copies, not all."""
    wanted = _enough(sizes, max(1, min(most, int(HELD_OUT_SHARE * sizes.sum()))))
    edges = np.flatnonzero(opens_document)
    return int(edges[min(int(np.searchsorted(edges, wanted)), len(edges) - 1)])


def _enough(sizes: Ints, total: int | None) -> int:
    """Count how many of `sizes`, from the front, make up `total`."""
    return min(len(sizes), int(np.searchsorted(np.cumsum(sizes), total or np.inf)) + 1)
