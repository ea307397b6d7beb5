"""A store for zarr-python and xarray."""

from functools import partial
from typing import Any

import numpy as np
import zarr
from numpy.typing import NDArray

from tailrace.store.schema import SiteKey
from tailrace.store.segment_list import SegmentList
from tailrace.store.zarr.view import LazyArray, lazy_group

COORDINATES = ("item", "position", "token")  # columns of the rows' table


def as_zarr(store: SegmentList) -> zarr.Group:
    """An array for each site, by its name as text, and one for each of `COORDINATES`."""
    store.require_ended()
    columns = store.segments[0].table("rows").column_names()
    arrays = {
        name: LazyArray(
            shape=(store.n_rows,),
            dimensions=("row",),
            dtype="int64",
            read=partial(_read_column, store, name),
            attributes={},
        )
        for name in COORDINATES
        if name in columns
    }
    coordinates = {"coordinates": " ".join(arrays)}  # by which xarray tells them from variables
    dtype = "float32" if store.dtype == "bfloat16" else store.dtype  # NumPy has no bfloat16
    for site in store.sites:
        arrays[str(site)] = LazyArray(
            shape=store.array(site).shape,
            dimensions=store.array(site).first.dimensions,
            dtype=dtype,
            read=partial(_read_site, store, site, dtype),
            attributes=coordinates,
        )
    facts = {"model": store.provenance.get("model"), "fingerprint": store.fingerprint}
    return lazy_group(arrays, facts | coordinates)


def _read_site(store: SegmentList, site: SiteKey, dtype: str, rows: range) -> NDArray[Any]:
    import torch

    return store.read(site, rows).to(getattr(torch, dtype)).numpy()


def _read_column(store: SegmentList, name: str, rows: range) -> NDArray[Any]:
    """A mean over tokens has no position and no token, and gets -1."""
    return np.asarray(store.read_rows(rows, [name])[name].cast("int64").fill_null(-1))
