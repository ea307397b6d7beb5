"""One Zarr array of rows, in shards: its metadata, and checked reads and writes."""

import contextlib
import itertools
import math
import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from tailrace.kernels.buffers import Bytes, aligned
from tailrace.kernels.hashing import digest
from tailrace.store.errors import StoreError
from tailrace.store.io.interface import Files
from tailrace.store.io.readers import Reader
from tailrace.store.rows import Selection, as_array
from tailrace.store.threads import ahead, run_all
from tailrace.store.zarr.shard import ShardCodec, ShardError

if TYPE_CHECKING:
    from torch import Tensor

GROUP = "activations.zarr"
ITEM_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4, "float64": 8, "int64": 8}
PIECE_BYTES = 4 << 20  # what one thread reads at a time: small enough to be checked in cache


@dataclass(frozen=True, kw_only=True)
class Array:
    """Rows [n_rows, ...] in shards of `shard_rows`, each a file of chunks of `chunk_rows`."""

    files: Files
    prefix: str  # of its segment's keys
    name: str  # within the group, such as resid/12
    shape: tuple[int, ...]
    dimensions: tuple[str, ...]  # the name of each axis
    dtype: str
    shard_rows: int
    chunk_rows: int
    compression: str | None
    checksum: str  # its segment's
    cache: bool = True  # whether reads go through the page cache
    # Within one pass, the shards whose index and length have been checked, which is then enough.
    checked: set[int] | None = field(default=None, compare=False)

    @cached_property
    def folder(self) -> str:
        return f"{self.prefix}{GROUP}/{self.name}"

    @property
    def n_shards(self) -> int:
        return -(-self.shape[0] // self.shard_rows)

    @cached_property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * ITEM_BYTES[self.dtype]

    @cached_property
    def codec(self) -> ShardCodec:
        return ShardCodec(
            chunk_bytes=self.chunk_rows * self.row_bytes,
            shard_chunks=self.shard_rows // self.chunk_rows,
            item_bytes=ITEM_BYTES[self.dtype],
            compression=self.compression,
            first_tag=int(digest([self.checksum, self.name])[:15], 16),
        )

    def metadata(self) -> dict[str, Any]:
        grid = {"chunk_shape": [self.shard_rows, *self.shape[1:]]}
        return {
            "zarr_format": 3,
            "node_type": "array",
            "shape": list(self.shape),
            "data_type": self.dtype,
            "chunk_grid": {"name": "regular", "configuration": grid},
            # With dots, an array's shards share a folder: one listing finds them all.
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
            "fill_value": 0 if self.dtype == "int64" else "NaN",
            "codecs": [self.codec.metadata([self.chunk_rows, *self.shape[1:]])],
            "dimension_names": list(self.dimensions),
        }

    def shard_range(self, index: int) -> range:
        return range(index * self.shard_rows, min((index + 1) * self.shard_rows, self.shape[0]))

    def shard_name(self, shard: int) -> str:
        return f"c.{shard}" + ".0" * (len(self.shape) - 1)

    def key(self, shard: int) -> str:
        return f"{self.folder}/{self.shard_name(shard)}"

    def encode(self, shard: int, values: "Tensor") -> list[bytes | memoryview]:
        """The bytes of the shard that holds `values`, which are its rows on the CPU."""
        import torch

        if short := -len(values) % self.chunk_rows:  # Zarr's chunks are all of one size
            fill = 0 if self.dtype == "int64" else math.nan
            values = torch.cat([values, values.new_full((short, *self.shape[1:]), fill)])
        data = values.contiguous().flatten().view(torch.uint8).numpy().data
        return self.codec.encode(shard * self.codec.shard_chunks, data)

    def unfinished(self) -> list[int]:
        """The shards that are absent or of the wrong length. Reads no chunk."""
        shards = range(self.n_shards)
        sizes = self.files.sizes(self.folder, map(self.shard_name, shards))
        doubtful = list(shards)
        if self.compression is None:
            full, last = (self.codec.plain_size(len(self._chunks(i))) for i in (0, shards[-1]))
            expected = [full] * (len(shards) - 1) + [last]
            doubtful = [i for i in shards if sizes.get(self.shard_name(i)) != expected[i]]

        def is_whole(shard: int) -> bool:  # only its index says how long it should be
            with contextlib.suppress(ShardError), self._open(shard) as file:
                self._read_index(file, shard)
                return True
            return False

        present = [i for i in doubtful if self.shard_name(i) in sizes]
        whole = set(itertools.compress(present, ahead(is_whole, present, self.files.threads)))
        return [i for i in doubtful if i not in whole]

    def problem(self, shard: int) -> str | None:
        """What is wrong with a shard, if anything, from reading all of it."""
        chunks, step = self._chunks(shard), self._piece_chunks
        scratch = aligned(min(step, len(chunks)) * self.codec.chunk_bytes).data
        try:
            with self._open(shard) as file:
                index = self._read_index(file, shard)
                for first in chunks[::step]:
                    n_bytes = min(step, chunks.stop - first) * self.codec.chunk_bytes
                    self.codec.read_run(file, index, first, scratch[:n_bytes], self.cache)
        except ShardError as error:
            return str(error)
        return None

    def read(self, rows: Selection) -> "Tensor":
        """The values of `rows`, [len(rows), ...], as they are stored."""
        out = aligned(len(rows), self.row_bytes)
        run_all(self.reads(rows, range(len(rows)), out), self.files.threads)
        return self.as_tensor(out)

    def as_tensor(self, data: Bytes) -> "Tensor":
        """`data` [..., bytes a row] as the values that it holds, with no copy."""
        import torch

        dtype, shape = getattr(torch, self.dtype), (*data.shape[:-1], *self.shape[1:])
        if not data.size:
            return torch.empty(shape, dtype=dtype)
        return torch.from_numpy(data).view(dtype).view(shape)

    def reads(self, rows: Selection, places: Selection, out: Bytes) -> list[Callable[[], None]]:
        """Calls, for any threads, that put `rows` at `places` in `out`. Each chunk is read once."""
        if not len(rows):
            return []
        if isinstance(rows, range):
            pieces = self._ranges(rows, out[places[0] :])
            return [partial(self._read_range, *piece) for piece in pieces]
        targets = as_array(places)
        return [partial(self._read_rows, own, targets[at], out) for own, at in self._groups(rows)]

    def read_runs(self, runs: Sequence[range], out: Bytes) -> None:
        """Fill `out` with one run of rows after another. Runs of whole chunks share open files."""
        size = self.chunk_rows
        if any(run.start % size or run.stop % size for run in runs):
            for run in runs:
                self._read_range(run, out[: len(run)])
                out = out[len(run) :]
        else:
            chunks = [n for run in runs for n in range(run.start // size, run.stop // size)]
            self._read_chunks(chunks, out)

    def _ranges(self, rows: range, out: Bytes) -> list[tuple[range, Bytes]]:
        """Pieces of `rows`, each with its part of `out`."""
        step = self._piece_chunks * self.chunk_rows
        cuts = [rows.start, *range((rows.start // step + 1) * step, rows.stop, step), rows.stop]
        return [
            (range(start, stop), out[start - rows.start : stop - rows.start])
            for start, stop in itertools.pairwise(cuts)
        ]

    def _read_range(self, rows: range, out: Bytes) -> None:
        """Whole chunks go straight to `out`; only the ragged ends are copied."""
        size = self.chunk_rows
        start = min(-(-rows.start // size) * size, rows.stop)
        stop = max(rows.stop // size * size, start)
        if start < stop:
            inner = out[start - rows.start : stop - rows.start]
            self._read_chunks(range(start // size, stop // size), inner)
        for low, high in ((rows.start, start), (stop, rows.stop)):
            if low < high:
                chunk = aligned(size, self.row_bytes)
                self._read_chunks([low // size], chunk)
                out[low - rows.start : high - rows.start] = chunk[low % size :][: high - low]

    def _groups(self, rows: NDArray[np.int64]) -> list[tuple[NDArray[np.int64], NDArray[np.int64]]]:
        """Ascending pieces of `rows` that share no chunk, each with its places in `rows`."""
        order = np.argsort(rows, kind="stable")
        rows = rows[order]
        new_chunk = np.flatnonzero(np.diff(rows // self.chunk_rows)) + 1
        cuts = new_chunk[self._piece_chunks - 1 :: self._piece_chunks]
        return list(zip(np.split(rows, cuts), np.split(order, cuts), strict=True))

    def _read_rows(self, rows: NDArray[np.int64], places: NDArray[np.int64], out: Bytes) -> None:
        chunks, slots = np.unique(rows // self.chunk_rows, return_inverse=True)
        sources = slots * self.chunk_rows + rows % self.chunk_rows
        n_read = len(chunks) * self.chunk_rows
        if len(rows) == n_read and (sources == places - places[0]).all():
            self._read_chunks(chunks.tolist(), out[places[0] :][:n_read])  # as a shuffled pass asks
        else:
            scratch = aligned(n_read, self.row_bytes)
            self._read_chunks(chunks.tolist(), scratch)
            out[places] = scratch[sources]

    def _read_chunks(self, chunks: Sequence[int], out: Bytes) -> None:
        """Fill `out` with `chunks`, with one read for each consecutive run."""
        size, rest = self.codec.shard_chunks, out.data.cast("B")
        for shard, group in itertools.groupby(chunks, lambda chunk: chunk // size):
            rest = self._read_shard(shard, _runs(list(group)), rest)

    def _read_shard(self, shard: int, runs: list[tuple[int, int]], out: memoryview) -> memoryview:
        """Read runs of one shard's chunks to the start of `out`, and return the rest of it."""
        try:
            with self._open(shard) as file:
                index = None
                if self.checked is None or self.compression or shard not in self.checked:
                    index = self._read_index(file, shard)
                for first, count in runs:
                    n_bytes = count * self.codec.chunk_bytes
                    self.codec.read_run(file, index, first, out[:n_bytes], self.cache)
                    out = out[n_bytes:]
        except ShardError as error:
            raise self._fault(shard, str(error)) from None
        return out

    def _read_index(self, file: Reader, shard: int) -> memoryview:
        index = self.codec.read_index(file, len(self._chunks(shard)))
        if self.checked is not None:
            self.checked.add(shard)
        return index

    @contextlib.contextmanager
    def _open(self, shard: int) -> Iterator[Reader]:
        try:
            with contextlib.closing(self.files.reader(self.key(shard))) as file:
                yield file
        except FileNotFoundError:
            raise ShardError("missing") from None
        except OSError as error:
            error.filename = f"{self.files.path}/{self.key(shard)}"  # a failed read names none
            raise

    def _chunks(self, shard: int) -> range:
        rows = self.shard_range(shard)
        return range(rows.start // self.chunk_rows, -(-rows.stop // self.chunk_rows))

    @property
    def _piece_chunks(self) -> int:
        return max(1, PIECE_BYTES // self.codec.chunk_bytes)

    def _fault(self, shard: int, problem: str) -> StoreError:
        rows, path = self.shard_range(shard), self.files.path
        remedy = f"`tailrace verify --repair {shlex.quote(path)}`"
        if problem == "missing":
            remedy = f"the same capture again to finish it, or {remedy}"
        return StoreError(
            f"shard {path}/{self.key(shard)} (rows {rows[0]} to {rows[-1]}) is {problem}.\n"
            f"Run {remedy}."
        )


def _runs(numbers: list[int]) -> list[tuple[int, int]]:
    """The first and the length of each run of consecutive `numbers`, which ascend."""
    cuts = [i for i in range(1, len(numbers)) if numbers[i] != numbers[i - 1] + 1]
    return [(numbers[a], b - a) for a, b in itertools.pairwise([0, *cuts, len(numbers)])]
