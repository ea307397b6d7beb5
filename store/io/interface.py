"""What a store needs of the place where its bytes live."""

from collections.abc import Iterable, Mapping, Sequence
from typing import BinaryIO, NamedTuple, Protocol, TypeAlias

from tailrace.store.errors import StoreError
from tailrace.store.io.readers import Reader

Content: TypeAlias = Sequence[bytes | memoryview] | BinaryIO  # pieces to join, or a file to copy


class Numbered(NamedTuple):
    """Files whose numbers follow each other with no gap."""

    pattern: str  # such as "{:04}.parquet"
    first: int = 0


# The files that a folder could hold, by their keys inside it. A web server has no listings, so
# there these are looked for one by one. Every other place lists the folder, and ignores them.
Expected: TypeAlias = Iterable[str] | Numbered | None


class Files(Protocol):
    """Files under one root, named by keys with slashes. They appear whole and never change."""

    path: str
    threads: int  # how many reads at a time keep the medium busy

    def names(self, folder: str, expected: Expected = None) -> list[str]:
        """The files and folders directly in `folder`; none if it is absent."""

    def folders(self, folder: str, expected: Expected = None) -> list[str]:
        """The folders directly in `folder`."""

    def exists(self, key: str) -> bool: ...

    def sizes(self, folder: str, expected: Expected = None) -> dict[str, int]:
        """The bytes of each file directly in `folder`."""

    def reader(self, key: str) -> Reader: ...

    def open(self, key: str) -> BinaryIO: ...

    def publish(self, contents: Mapping[str, Content]) -> list[str]:
        """Durably create each file unless it exists. Returns the keys that did exist."""

    def remove(self, key: str) -> None: ...

    def sweep(self) -> None:
        """Delete what killed writers left of files that have been published since."""


def read_only(path: str) -> StoreError:
    return StoreError(
        f"cannot write in {path}: it is read-only.\n"
        "Choose another path; a job that reads a store saves elsewhere with out= (--out)."
    )
