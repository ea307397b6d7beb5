"""A text file's lines, in any encoding and compression, from its top or from a mark."""

import codecs
import io
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import pyarrow as pa

from tailrace.jobs.core.errors import InputError
from tailrace.jobs.data.marks import ChangedError, Portion
from tailrace.jobs.data.sheet import Mark

COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".bz2": "bz2"}
MAX_LINE_CHARACTERS = 64_000_000  # in a file that is read in batches, which has no other limit
_BLOCK_BYTES = 1 << 20
_AS_NUL = "tailrace.nul"

# Text has no NUL. With one in place of each bad byte, the line that holds it can be named.
codecs.register_error(_AS_NUL, lambda error: ("\0", error.end))


class LongLineError(InputError):
    """A line is too long to be a row. It may be a whole JSON document."""


def compression_of(path: Path) -> str | None:
    return COMPRESSIONS.get(path.suffix.lower())


def inflated_size(path: Path, limit: int) -> int:
    """Count a file's bytes without holding them, and stop once they pass `limit`."""
    if not compression_of(path):
        return path.stat().st_size
    with pa.input_stream(path, compression=compression_of(path)) as stream:
        size, block = 0, bytearray(_BLOCK_BYTES)
        while size <= limit and (n_bytes := stream.readinto(block)):
            size += n_bytes
    return size


class TextFile:
    """A file of text. `limited` refuses a line that is too long before it is held."""

    def __init__(self, path: Path, encoding: str, *, limited: bool) -> None:
        self.path, self.encoding, self.limited = path, encoding, limited
        self.is_utf8 = codecs.lookup(encoding).name == "utf-8"

    def top(self, newline: str) -> Iterator[str]:
        """The lines from the first on, with their ends. `newline` means what it means to `open`."""
        return iter(Lines(self, newline, Portion()))

    def decoded(self, raw: pa.NativeFile) -> Any:
        """The text as a stream of UTF-8, in whose bytes a mark is counted."""
        compression = compression_of(self.path)
        stream = pa.CompressedInputStream(raw, compression) if compression else raw
        if self.is_utf8:
            return stream
        decoder = codecs.getincrementaldecoder(self.encoding)(_AS_NUL)

        def transcode(block: pa.Buffer) -> bytes:
            return decoder.decode(block.to_pybytes(), not len(block)).encode("utf-8", _AS_NUL)

        return pa.TransformInputStream(stream, transcode)

    @cached_property
    def is_converted(self) -> bool:
        """Whether it was converted to CRLF, even inside its cells. In others, CR is content."""
        with pa.OSFile(str(self.path)) as raw, self.decoded(raw) as stream:
            before = b""
            while block := stream.read(_BLOCK_BYTES):
                if block.count(b"\n") > (before + block).count(b"\r\n"):
                    return False
                before = block[-1:]
        return True


class Lines:
    """A file's lines from the start of a portion. It knows how far it has got."""

    def __init__(self, file: TextFile, newline: str, portion: Portion) -> None:
        self.file, self.newline, self.portion = file, newline, portion
        self._rows, self._n_bytes, self._crc = portion.start
        self._raw: pa.NativeFile | None = None

    @property
    def mark(self) -> Mark:
        """The end of the last line that was given."""
        return Mark(self._rows, self._n_bytes, self._crc)

    @property
    def share(self) -> float:
        """About how much of the file has been read."""
        if self._raw is None or self._raw.closed:
            return 1.0
        return float(self._raw.tell() / max(1, self._raw.size()))

    def __iter__(self) -> Iterator[str]:
        file, converted = self.file, self.file.is_converted
        limit = MAX_LINE_CHARACTERS if file.limited else -1
        with ExitStack() as stack:
            self._raw = stack.enter_context(pa.OSFile(str(file.path)))
            stream = file.decoded(self._raw)
            ends_line = self._skip(stream)
            buffered = io.BufferedReader(stream, _BLOCK_BYTES // 16)
            newline = "" if converted else self.newline
            text = stack.enter_context(io.TextIOWrapper(buffered, "utf-8", _AS_NUL, newline))
            for line in iter(partial(text.readline, limit), ""):
                encoded, is_first = line.encode(), not self._n_bytes
                self._n_bytes += len(encoded)
                self._crc = zlib.crc32(encoded, self._crc)
                if not ends_line:  # the mark was at the end of a file that has grown since
                    if line.strip("\r\n"):
                        raise self._changed()
                    ends_line = True
                    continue
                self._rows += 1
                if "\0" in line or len(line) == limit:
                    raise self._refusal(line)
                if converted and "\r" in line:
                    line = line.rstrip("\r\n") + "\n"
                yield line.removeprefix("\ufeff") if is_first else line

    def _skip(self, stream: Any) -> bool:
        """Go to the start, checking what is before it. Say whether a line ends there."""
        start = self.portion.start
        if self.portion.unchanged and isinstance(stream, pa.OSFile):
            stream.seek(start.n_bytes)
            return True
        left, crc, block = start.n_bytes, 0, b"\n"
        while left and (block := stream.read(min(left, _BLOCK_BYTES))):
            left, crc = left - len(block), zlib.crc32(block, crc)
        if left or crc != start.crc:
            raise self._changed()
        return block[-1:] in b"\r\n"

    def _changed(self) -> ChangedError:
        return ChangedError.of(str(self.file.path), "line", self.portion.start)

    def _refusal(self, line: str) -> InputError:
        place = f"{self.file.path}, line {self._rows}"
        if "\0" not in line:
            return LongLineError(
                f"{place}: it has over {MAX_LINE_CHARACTERS:,} characters. Split it up."
            )
        return InputError(
            f"{place}: this is not {self.file.encoding.upper()} text, or has a NUL. Name its "
            "encoding with --encoding, such as cp1252 or utf-16, or correct the file's suffix."
        )
