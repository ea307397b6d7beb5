"""The sparse codes that `encode_sae` stored: as a matrix, and as a latent's top examples.

A folder of results holds one site and one autoencoder. Its parts have one row for each of the
store's rows: `latents`, ascending, and their `values`.
"""

import json
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from tailrace.engine.sites import Site, canonical, in_order
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.progress import progress_bar, waiting
from tailrace.jobs.core.settings import public, public_method
from tailrace.jobs.core.stats import Array
from tailrace.jobs.core.store import Store, open_store
from tailrace.jobs.core.token_texts import Speller
from tailrace.jobs.sae.autoencoder import SAE
from tailrace.jobs.sae.find import list_sites
from tailrace.jobs.sae.load import open_saes
from tailrace.jobs.sae.settings import ExamplesSettings, FeaturesSettings
from tailrace.kernels.hashing import digest
from tailrace.store.errors import StoreError
from tailrace.store.io.location import Location
from tailrace.store.row_results import RowResults
from tailrace.store.rows import Rows, as_array, select
from tailrace.store.segment import site_words
from tailrace.store.threads import ahead

ALGORITHM = 1  # raise it with any change to the codes, so that earlier ones are not used
_ELEMENTS_PER_UNIT = 1 << 25
MOST_ROWS_PER_UNIT = 1 << 16
READ_THREADS = 2  # each holds a unit's codes
_SUMS = b"tailrace.sums"


class EncodedUnit(NamedTuple):
    """What encoding gives for one unit of rows."""

    code: Any  # a SciPy CSR array [rows, n_latents]
    sums: dict[str, Any]  # for the FVU, as JSON

    def table(self) -> pa.Table:
        """Its code and its sums go in one file, so the two cannot disagree."""
        code = self.code
        offsets = code.indptr.astype(np.int64)
        columns = {"latents": code.indices.astype(np.int32, copy=False), "values": code.data}
        lists = {name: pa.LargeListArray.from_arrays(offsets, a) for name, a in columns.items()}
        return pa.table(lists).replace_schema_metadata({_SUMS: json.dumps(self.sums)})


def folder_name(site: Site, sae: SAE) -> str:
    """Where among a store's results the codes of one autoencoder are."""
    return f"sae-{site}-{sae.fingerprint[:12]}"


def folder_settings(site: Site, sae: SAE) -> dict[str, Any]:
    """All that decides those codes, besides the store."""
    settings = {"layer" if isinstance(site, int) else "site": site, "sae": sae.fingerprint}
    return settings | {"n_latents": sae.n_latents, "algorithm": ALGORITHM}


class Features:
    """One autoencoder's codes for every row of a store."""

    def __init__(self, store: Store, results: RowResults) -> None:
        self.store, self.results = store, results
        settings = results.settings
        self.layer: int | None = settings.get("layer")
        self.site: Site = settings["site" if self.layer is None else "layer"]
        self.sae: str = settings["sae"]  # its fingerprint
        self.n_latents: int = settings["n_latents"]
        self.n_units = results.n_units
        self.fingerprint = digest([settings, results.store])
        self._last_read: dict[int, Any] = {}  # callers read in blocks, many to a unit

    @classmethod
    def begin(cls, store: Store, site: Site, sae: SAE, out: Location | None) -> "Features":
        """Open the codes of `sae`, or start them. Each autoencoder has a folder of its own."""
        name, settings = folder_name(site, sae), folder_settings(site, sae)
        if begun := begun_features(store, site, sae, out):
            if begun.complete:  # and so the store may be read-only
                return begun
            settings = {k: v for k, v in begun.results.settings.items() if k != "unit_rows"}
        rows = min(_ELEMENTS_PER_UNIT // sae.d_model, MOST_ROWS_PER_UNIT)
        folder = out and f"{out}/{name}"
        return cls(store, store.row_results(name, settings, unit_rows=rows, out=folder))

    @property
    def complete(self) -> bool:
        return self.results.complete

    def unit(self, index: int) -> range:
        return self.results.rows(index)

    def commit(self, index: int, encoded: EncodedUnit) -> None:
        rows = pa.array(np.arange(self.unit(index).start, self.unit(index).stop))
        self.results.commit(index, encoded.table().add_column(0, "row", rows))

    def part(self, index: int) -> EncodedUnit:
        """Read what `commit` saved."""
        table = self.results.read_unit(index)
        offsets = np.append(0, np.cumsum(pc.list_value_length(table["latents"])))
        values, latents = (pc.list_flatten(table[n]).to_numpy() for n in ("values", "latents"))
        code = sparse.csr_array((values, latents, offsets), (len(table), self.n_latents))
        return EncodedUnit(code, json.loads(table.schema.metadata[_SUMS]))

    def read(self, rows: Rows = None) -> Any:
        """A SciPy CSR array, float32 [rows, n_latents]. `rows` are as in `store.read`."""
        numbers = as_array(select(rows, self.store.n_rows))
        order = np.argsort(numbers, kind="stable")
        units, places = self.results.locate(numbers[order])
        units, starts = np.unique(units, return_index=True)
        last_read = self._last_read

        def chosen(pair: tuple[int, Array]) -> Any:
            unit, own = pair
            code = last_read[unit] if unit in last_read else self.part(unit).code
            if unit == units[-1]:
                self._last_read = {unit: code}
            return code[own]

        pairs = list(zip(units.tolist(), np.split(places, starts)[1:], strict=True))
        empty = sparse.csr_array((0, self.n_latents), dtype=np.float32)
        parts = [empty, *ahead(chosen, pairs, READ_THREADS)]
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
        return f"<Features of {site_words(self.site)}: {self.store.n_rows:,} × {self.n_latents:,}>"


@public(FeaturesSettings)
def features(settings: FeaturesSettings) -> Features:
    """Open the sparse codes that `encode_sae` or a capture stored for one layer or other site."""
    store, out = open_store(settings.store), settings.out
    site = None if settings.layer is None else canonical(settings.layer)
    everything = stored_features(store, out)
    found = everything
    if settings.sae is not None:
        saes = open_saes(settings.sae, layer=site if isinstance(site, int) else None)
        # A web server lists no results, but these can be asked for by name.
        found = found or [*filter(None, (find_features(store, saes[own], out) for own in saes))]
        # A store may know a module's output by another name, but a layer has only one.
        found = [
            each
            for each in found
            if any(
                (own == each.site or isinstance(own, str)) and each.sae == saes[own].fingerprint
                for own in saes
            )
        ]
    found = [each for each in found if site is None or _is_named(each.site, site)]
    if not found:
        known = f"it has them at {list_sites(each.site for each in everything)}"
        raise InputError(
            f"{store.path} has no such features ({known if everything else 'it has none'}). "
            "Run `tailrace sae encode` first."
        )
    if len(sites := {each.site for each in found}) > 1:
        raise InputError(f"{store.path} has features at {list_sites(sites)}. Name one: --layer.")
    if len(found) > 1:
        where = site_words(found[0].site)
        raise InputError(f"{where} has several autoencoders' features. Name one: --sae.")
    if not found[0].complete:
        raise StoreError(f"{found[0].results.path} is not complete. Run the same encode again.")
    return found[0]


def _is_named(stored: Site, asked: Site) -> bool:
    """A module's path may be asked for without the model's prefix."""
    return stored == asked or (isinstance(asked, str) and str(stored).endswith(f".{asked}"))


def find_features(store: Store, sae: SAE, out: Location | None = None) -> Features | None:
    """The codes that `sae` gave the rows of `store`, if they are all there."""
    found = None if sae.site is None else begun_features(store, sae.site, sae, out)
    return found if found and found.complete else None


def begun_features(store: Store, site: Site, sae: SAE, out: Location | None) -> Features | None:
    """The codes that `sae` gave a site, complete or not."""
    found = _in_folder(store, folder_name(site, sae), out)
    return found if found and found.sae == sae.fingerprint else None


def encoded_sites(store: Store, out: Location | None = None) -> list[Site]:
    return in_order(each.site for each in stored_features(store, out))


def stored_features(store: Store, out: Location | None) -> list[Features]:
    """The codes of every autoencoder that has any here, complete or not."""
    names = [name for name in store.result_names(out) if name.startswith("sae-")]
    return [found for name in names if (found := _in_folder(store, name, out))]


def _in_folder(store: Store, name: str, out: Location | None) -> Features | None:
    results = store.find_row_results(name, out=out and f"{out}/{name}")
    if results and "sae" in results.settings and results.settings.get("algorithm", 1) == ALGORITHM:
        return Features(store, results)
    return None


def _texts(store: Store, places: pa.Table, settings: ExamplesSettings) -> dict[str, pa.Array]:
    """The columns `before`, `token` and `after`, for each of `places`."""
    from tailrace.jobs.core.models import checkpoint_of  # reading codes needs no engine

    speller = Speller.of(checkpoint_of(store, settings.model).tokenizer)
    context, texts = settings.context, []
    tokens = store.read_tokens(places["item"].to_numpy())
    for place, item in zip(places.to_pylist(), tokens.to_pylist(), strict=True):
        ids, at = item["prompt"] + (item.get("completion") or []), place["position"]
        ids += [] if place["candidate"] is None else item["answers"][place["candidate"]]
        if at is None:  # a mean over tokens
            texts.append(("".join(speller.text(np.array(ids[-2 * context - 1 :]))), "", ""))
            continue
        n_before = min(at, context)
        own = speller.text(np.array(ids[at - n_before : at + 1 + context]))
        texts.append(("".join(own[:n_before]), own[n_before], "".join(own[n_before + 1 :])))
    names = ("before", "token", "after")
    return {name: pa.array([t[i] for t in texts], pa.string()) for i, name in enumerate(names)}
