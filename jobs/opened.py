"""The store as users hold it: the one on disk, and the jobs that are its methods."""

import os

from tailrace.store import store


class Store(store.Store):
    """An activation store."""


def open(path: str | os.PathLike[str] | store.Store) -> Store:
    """Open the store in a folder or at `s3://…`. Every job takes a path or a store through this."""
    if isinstance(path, Store):
        return path
    return Store(path.path if isinstance(path, store.Store) else path)
