"""The largest eigenpairs of a symmetric matrix, exactly, and without holding the GIL.

scipy.linalg.eigh holds the GIL, so folds could not run side by side, and numpy's and torch's find
every eigenvector. These are the same LAPACK steps, reached through scipy's C interface.
"""

import ctypes
import functools
from typing import Any

import numpy as np
from scipy.linalg import cython_lapack

from tailrace.jobs.stats import Array


def top_eigenpairs(matrix: Array, count: int) -> tuple[Array, Array]:
    """Up to `count` eigenvalues [k] and vectors [n, k], less any that are only rounding error.

    `matrix` is float32 or float64, and is overwritten.
    """
    matrix = np.require(matrix, requirements="C")
    n, count = len(matrix), min(count, len(matrix))
    prefix = {"float32": "s", "float64": "d"}[matrix.dtype.name]
    values, off, tau = np.empty((3, n), matrix.dtype)
    vectors = np.empty_like(matrix)  # Fortran's columns are these rows
    work = np.empty(n * (n + 68) + 8192, matrix.dtype)
    int_work = np.empty(5 * n + 3, np.intc)
    _call(prefix + "sytrd", "L", n, matrix, n, values, off, tau, work, len(work))
    _call(prefix + "stedc", "I", n, values, off, vectors, n, work, len(work), int_work, 5 * n + 3)
    top = vectors[n - count :]
    _call(prefix + "ormtr", "L", "L", "N", n, count, matrix, n, tau, top, n, work, len(work))
    real = values[n - count :] > 8 * np.finfo(matrix.dtype).eps * max(values[-1], 0)
    return values[n - count :][real].astype(np.float64), top[real].T


def _call(name: str, *arguments: str | int | Array) -> None:
    """Fortran takes everything by reference, and reports failure in a last argument."""
    info = np.zeros(1, np.intc)
    arrays = [
        np.array(a, "S1")
        if isinstance(a, str)
        else np.array(a, np.intc)
        if isinstance(a, int)
        else a
        for a in (*arguments, info)
    ]
    _routine(name)(*(ctypes.c_void_p(array.ctypes.data) for array in arrays))
    if info[0]:
        raise np.linalg.LinAlgError(f"LAPACK's {name} failed with code {info[0]}")


@functools.cache
def _routine(name: str) -> Any:
    capsule, api = cython_lapack.__pyx_capi__[name], ctypes.pythonapi
    get_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", api))
    get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", api)
    )
    return ctypes.CFUNCTYPE(None)(get_pointer(capsule, get_name(capsule)))
