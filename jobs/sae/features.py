"""The sparse codes that `encode_sae` stored: as a matrix, and as a latent's top examples.

A folder of results holds one layer and one autoencoder. Its parts have one row for each of the
store's rows: `latents`, ascending, and their `values`.
"""

import json
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.progress import progress_bar, waiting
from tailrace.jobs.core.settings import public, public_method
from tailrace.jobs.core.store import Store, open_store
from tailrace.jobs.sae.autoencoder import SAE
from tailrace.jobs.sae.load import open_saes
from tailrace.jobs.sae.settings import ExamplesSettings, FeaturesSettings
from tailrace.kernels.hashing import digest
from tailrace.store.errors import StoreError
from tailrace.store.io.files import open_files
from tailrace.store.io.location import Location
from tailrace.store.results import RECORD, Results
from tailrace.store.rows import Rows, as_array, select

ALGORITHM = 1  # raise it with any change to the codes, so that earlier ones are not used
_ELEMENTS_PER_UNIT = 1 << 25
MOST_ROWS_PER_UNIT = 1 << 16
_SUMS = b"tailrace.sums"


class EncodedUnit(NamedTuple):
    """What encoding gives for one unit of rows."""

    code: Any  # a SciPy CSR array [rows, n_latents]
    sums: dict[str, Any]  # for the FVU, as JSON


class Features:
    """One autoencoder's codes for every row of a store."""

    def __init__(self, store: Store, results: Results) -> None:
        self.store, self.results = store, results
        settings = results.settings
        self.layer: int = settings["layer"]
        self.sae: str = settings["sae"]  # its fingerprint
        self.n_latents: int = settings["n_latents"]
        self.unit_rows: int = settings["unit_rows"]
        self.n_units: int = -(-store.n_rows // self.unit_rows)
        self.fingerprint = digest([settings, results.store])
        self._last_read: dict[int, Any] = {}  # callers read in blocks, many to a unit

    @classmethod
    def begin(cls, store: Store, sae: SAE, out: Location | None) -> "Features":
        """Open the codes of `sae`, or start them. Each autoencoder has a folder of its own."""
        if begun := _of_autoencoder(store, sae, out):
            return begun
        settings = {
            "layer": sae.layer,
            "sae": sae.fingerprint,
            "n_latents": sae.n_latents,
            "unit_rows": min(_ELEMENTS_PER_UNIT // store.d_model, MOST_ROWS_PER_UNIT),
            "algorithm": ALGORITHM,
        }
        name = f"sae-{sae.layer}-{sae.fingerprint[:12]}"
        return cls(store, store.results(name, settings, out=out and f"{out}/{name}"))

    @property
    def complete(self) -> bool:
        return len(self.results.parts()) == self.n_units

    def unit(self, index: int) -> range:
        return range(self.store.n_rows)[index * self.unit_rows : (index + 1) * self.unit_rows]

    def commit(self, index: int, encoded: EncodedUnit) -> None:
        """Save a unit. Its code and its sums go in one file, so the two cannot disagree."""
        code, sums = encoded
        offsets = code.indptr.astype(np.int64)
        columns = {"latents": code.indices.astype(np.int32, copy=False), "values": code.data}
        lists = {name: pa.LargeListArray.from_arrays(offsets, a) for name, a in columns.items()}
        table = pa.table({"row": np.arange(len(offsets) - 1) + self.unit(index).start, **lists})
        self.results.commit(index, table.replace_schema_metadata({_SUMS: json.dumps(sums)}))

    def part(self, index: int) -> EncodedUnit:
        """Read what `commit` saved."""
        table = self.results.part(index).read()
        offsets = np.append(0, np.cumsum(pc.list_value_length(table["latents"])))
        values, latents = (pc.list_flatten(table[n]).to_numpy() for n in ("values", "latents"))
        code = sparse.csr_array((values, latents, offsets), (len(table), self.n_latents))
        return EncodedUnit(code, json.loads(table.schema.metadata[_SUMS]))

    def read(self, rows: Rows = None) -> Any:
        """A SciPy CSR array, float32 [rows, n_latents]. `rows` are as in `store.read`."""
        numbers = as_array(select(rows, self.store.n_rows))
        order = np.argsort(numbers, kind="stable")
        units, places = np.divmod(numbers[order], self.unit_rows)
        units, starts = np.unique(units, return_index=True)
        parts = [sparse.csr_array((0, self.n_latents), dtype=np.float32)]
        for unit, chosen in zip(units.tolist(), np.split(places, starts)[1:], strict=True):
            if (code := self._last_read.get(unit)) is None:
                code = self.part(unit).code
                self._last_read = {unit: code}
            parts.append(code[chosen])
        return sparse.vstack(parts, format="csr")[np.argsort(order)]

    @public_method(ExamplesSettings)
    def top_examples(self, settings: ExamplesSettings) -> pa.Table:
        """The `n` rows where `latent` is largest: value, row, item, position, and the text.

        `before`, `token` and `after` spell out that token and `context` more on either side.
        """
        if (latent := settings.latent) >= self.n_latents:
            raise InputError(f"there is no latent {latent}: they are 0 to {self.n_latents - 1}.")
        rows, values = self._largest(latent, settings.n)
        places = self.store.read_rows(rows, ["item", "candidate", "position"])
        with waiting("loading the tokenizer"):
            texts = _texts(self.store, places, settings)
        columns = {name: places[name] for name in ("item", "position")}
        return pa.table({"value": values, "row": rows, **columns, **texts})

    def _largest(self, latent: int, n: int) -> tuple[Any, Any]:
        rows, values = np.empty(0, np.int64), np.empty(0, np.float32)
        with progress_bar("searching", self.store.n_rows, unit="rows") as bar:
            for index in range(self.n_units):
                code, first = self.part(index).code, self.unit(index).start
                found = np.flatnonzero(code.indices == latent)
                owners = np.searchsorted(code.indptr, found, side="right") - 1 + first
                rows, values = np.append(rows, owners), np.append(values, code.data[found])
                best = np.argsort(-values, kind="stable")[:n]
                rows, values = rows[best], values[best]
                bar.update(code.shape[0])
        return rows, values

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_last_read": {}}

    def __repr__(self) -> str:
        return f"<Features of layer {self.layer}: {self.store.n_rows:,} × {self.n_latents:,}>"


@public(FeaturesSettings)
def features(settings: FeaturesSettings) -> Features:
    """Open the sparse codes that `encode_sae` stored for one layer."""
    store, layer, sae, out = open_store(settings.store), settings.layer, settings.sae, settings.out
    everything = _stored(store, out)
    found = [each for each in everything if layer in (None, each.layer)]
    if sae is not None:
        saes = open_saes(sae, layer=layer)
        found = [
            each
            for each in found
            if each.layer in saes and each.sae == saes[each.layer].fingerprint
        ]
    if not found:
        known = sorted({each.layer for each in everything})
        raise InputError(
            f"{store.path} has no such features (layers with any: {known or 'none'}). "
            "Run `tailrace sae encode` first."
        )
    if len(layers := sorted({each.layer for each in found})) > 1:
        raise InputError(f"{store.path} has features at layers {layers}. Name one with --layer.")
    if len(found) > 1:
        raise InputError(f"layer {layers[0]} has several autoencoders' features. Name one: --sae.")
    if not found[0].complete:
        raise StoreError(f"{found[0].results.path} is not complete. Run the same encode again.")
    return found[0]


def find_features(store: Store, sae: SAE, out: Location | None = None) -> Features | None:
    """The codes that `sae` gave the rows of `store`, if they are all there."""
    found = _of_autoencoder(store, sae, out)
    return found if found and found.complete else None


def _of_autoencoder(store: Store, sae: SAE, out: Location | None) -> Features | None:
    of_layer = (each for each in _stored(store, out) if each.layer == sae.layer)
    return next((each for each in of_layer if each.sae == sae.fingerprint), None)


def encoded_layers(store: Store, out: Location | None = None) -> list[int]:
    return sorted({each.layer for each in _stored(store, out)})


def _stored(store: Store, out: Location | None) -> list[Features]:
    files = open_files(out or f"{store.path}/results")
    names = [n for n in files.folders("") if n.startswith("sae-") and files.exists(f"{n}/{RECORD}")]
    results = [Results(f"{files.path}/{name}") for name in sorted(names)]
    return [
        Features(store, each)
        for each in results
        if "sae" in each.settings
        and each.settings.get("algorithm", 1) == ALGORITHM
        and each.store["fingerprint"] == store.fingerprint
    ]


def _texts(store: Store, places: pa.Table, settings: ExamplesSettings) -> dict[str, pa.Array]:
    """The columns `before`, `token` and `after`, for each of `places`."""
    from tailrace.jobs.core.models import checkpoint_of  # reading codes needs no engine

    decode = checkpoint_of(store, settings.model).tokenizer.decode
    context, texts = settings.context, []
    tokens = store.table("tokens").take(places["item"].to_numpy(), ["prompt", "answers"])
    for place, item in zip(places.to_pylist(), tokens.to_pylist(), strict=True):
        ids, at = item["prompt"], place["position"]
        ids += [] if place["candidate"] is None else item["answers"][place["candidate"]]
        if at is None:  # a mean over tokens
            texts.append((decode(ids[-2 * context - 1 :]), "", ""))
            continue
        # Decoded as growing prefixes, since some tokenizers drop the space that begins a text.
        start = max(0, at - context)
        before, upto, whole = (decode(ids[start:end]) for end in (at, at + 1, at + 1 + context))
        before, upto = before.rstrip("\ufffd"), upto.rstrip("\ufffd")  # part of a character
        texts.append((before, upto[len(before) :], whole[len(upto) :]))
    names = ("before", "token", "after")
    return {name: pa.array([t[i] for t in texts], pa.string()) for i, name in enumerate(names)}
