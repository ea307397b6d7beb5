"""A fingerprint of what a user's function computes, equal from one process to the next.

A pickle cannot serve: it holds line numbers, addresses and the order of sets, and names an
imported function without saying what it does.
"""

import copyreg
import dis
import functools
import importlib
import importlib.util
import io
import sys
import sysconfig
import threading
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from tailrace.jobs.core.errors import InputError
from tailrace.kernels.hashing import sha256
from tailrace.store.results import Results
from tailrace.store.row_results import RowResults
from tailrace.store.segment_list import SegmentList

_STATELESS = (type(threading.Lock()), type(threading.RLock()))


class FunctionReach(NamedTuple):
    """What a function can get at."""

    digest: str
    stores: list[SegmentList]  # a store is in the digest by its first segment alone, as it can grow
    names: set[str]  # of the attributes and globals that its code uses
    texts: set[str]  # among its constants and values


def reach(function: object) -> FunctionReach:
    """Follow its code, defaults, closure and the globals it names, and the same of what it calls.

    Installed libraries are followed no further than the function or class that is named.
    """
    walk = _Walk()
    hashed = walk.digest(function).hex()[:32]
    values = [value for value, _ in walk.known.values()]
    stores = [value for value in values if isinstance(value, SegmentList)]
    codes = [value for value in values if isinstance(value, types.CodeType)]
    return FunctionReach(
        hashed, stores, {name for code in codes for name in code.co_names}, walk.texts
    )


def digest(function: object) -> str:
    """A fingerprint of everything that `reach` follows."""
    return reach(function).digest


class _Walk:
    def __init__(self) -> None:
        # Each value is kept, so that its id is not given to another.
        self.known: dict[int, tuple[object, bytes]] = {}
        self.texts: set[str] = set()
        self.depth = 0

    def digest(self, value: Any) -> bytes:
        if type(value) is str:
            self.texts.add(value)
        if type(value) in (type(None), type(...), bool, int, float, complex, str):
            return bytes.fromhex(sha256(ascii(value).encode()))
        if id(value) not in self.known:
            self.known[id(value)] = value, b"cycle %d" % self.depth
            self.depth += 1
            hashed = sha256(type(value).__name__.encode(), *self.parts(value))
            self.depth -= 1
            self.known[id(value)] = value, bytes.fromhex(hashed)
        _, hashed_bytes = self.known[id(value)]
        return hashed_bytes

    def parts(self, value: Any) -> list[Any]:
        if type(value) in (bytes, bytearray):
            return [value]
        if type(value) in (set, frozenset):
            return sorted(map(self.digest, value))
        if isinstance(value, torch.Tensor):
            data = value.detach().to_dense().cpu().contiguous().view(-1).view(torch.uint8)
            return [self.digest((str(value.dtype), tuple(value.shape))), data.numpy()]
        return [self.digest(part) for part in _contents(value)]


def _contents(value: Any) -> list[Any]:
    """The values that together say what `value` is."""
    match value:
        case list() | tuple() if type(value) in (list, tuple):
            return list(value)
        case dict() | types.MappingProxyType() if type(value) in (dict, types.MappingProxyType):
            return list(value.items())
        case SegmentList():
            return [value.fingerprint if len(value.roots) > 1 else value.layout.fingerprint]
        case Results() | RowResults():  # it pickles as a path, where others may be saved later
            return [value.settings, value.store]
        case _ if _is_model(value):  # its pickle changes with what it has loaded and run
            return [value.checkpoint.fingerprints, str(value.dtype), value.backend]
        case types.FunctionType():
            return _function_contents(value)
        case types.CodeType():
            shape = value.co_argcount, value.co_kwonlyargcount, value.co_varnames
            return [value.co_code, value.co_consts, value.co_names, value.co_exceptiontable, shape]
        case types.MethodType():
            return [value.__func__, value.__self__]
        case types.ModuleType():
            return [value.__name__]
        case type():
            return _class_contents(value)
        case property():
            return [value.fget]
        case functools.cached_property():
            return [value.func]
        case staticmethod() | classmethod() | functools._lru_cache_wrapper():
            return [value.__wrapped__]
        case io.IOBase() if not isinstance(value, io.BytesIO | io.StringIO):
            return [getattr(value, "name", None)]
        case _ if isinstance(value, _STATELESS):
            return []
    return _state(value)


def _is_model(value: Any) -> bool:
    engine = sys.modules.get("tailrace.engine.model")  # it is slow to import, for most functions
    return engine is not None and isinstance(value, engine.Model)


def _state(value: Any) -> list[Any]:
    """What pickle would save of an object."""
    reducer: Any = copyreg.dispatch_table.get(type(value))
    try:
        reduced = reducer(value) if reducer else value.__reduce_ex__(4)
    except Exception:
        raise InputError(
            f"the function uses a {type(value).__name__}, and there is no telling whether that has "
            "changed since an earlier run. Pass version='1', and change it when the function does."
        ) from None
    if isinstance(reduced, str):
        return [getattr(value, "__module__", None), reduced]
    return [list(part) if isinstance(part, Iterator) else part for part in reduced]


def _function_contents(function: types.FunctionType) -> list[Any]:
    code = function.__code__
    installed = _is_installed(code.co_filename)
    if installed and _is_installed_module(function.__module__) and "<" not in function.__qualname__:
        return [function.__module__, function.__qualname__, code]
    # What is left of the installed ones are wrappers, whose closures hold the user's function.
    cells = [cell for cell in function.__closure__ or () if cell != types.CellType()]
    used = [function.__defaults__, function.__kwdefaults__, *(c.cell_contents for c in cells)]
    if installed:
        return [code, *used]
    steps = [step for inner in _nested(code) for step in dis.get_instructions(inner)]
    for step in steps:
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            used.append(function.__globals__.get(step.argval))
        elif step.opname == "IMPORT_NAME":
            used += _own_import(step.argval, function.__globals__.get("__package__"))
    names = sorted({name for inner in _nested(code) for name in inner.co_names})
    return [code, vars(function), *used, *_module_attributes(used, names)]


def _class_contents(cls: type) -> list[Any]:
    if _is_installed_module(cls.__module__):
        return [cls.__module__, cls.__qualname__]
    # Python's own entries hold line numbers and caches.
    members = {
        name: member
        for name, member in vars(cls).items()
        if callable(member) or not (name.startswith("__") or name == "_abc_impl")
        if not isinstance(member, types.GetSetDescriptorType)
    }
    return [cls.__name__, cls.__bases__, members]


def _module_attributes(values: list[Any], names: list[str]) -> list[Any]:
    """For `helpers.scale`: whatever the user's own modules hold under the names that are used."""
    found: list[Any] = []
    modules: list[Any] = []
    queue = list(values)
    while queue:
        value = queue.pop()
        if isinstance(value, types.ModuleType) and value not in modules:
            modules.append(value)
            if not _is_installed_module(value.__name__):
                held = [vars(value)[name] for name in names if name in vars(value)]
                found += held
                queue += held
    return found


def _own_import(name: str, package: str | None) -> list[types.ModuleType]:
    """The user's own module that an import inside the function names, absolute or relative."""
    for full in [name, f"{package}.{name}".rstrip(".")] if package else [name]:
        top = full.partition(".")[0]
        spec = importlib.util.find_spec(top) if top and top != "__main__" else None
        if spec is not None and not _is_installed(spec.origin or "."):
            try:
                return [importlib.import_module(full)]
            except ImportError:
                continue
    return []


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)


def _is_installed_module(name: str | None) -> bool:
    top = str(name).partition(".")[0]
    if top == "__main__":
        return False
    file = getattr(sys.modules.get(top), "__file__", None)
    return top in sys.builtin_module_names or (file is not None and _is_installed(file))


@functools.cache
def _is_installed(file: str) -> bool:
    if file in ("built-in", "frozen") or file.startswith("<frozen"):
        return True
    path = Path(file).absolute()
    homes = sysconfig.get_path("stdlib"), Path(__file__).parents[2]
    in_packages = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return in_packages or any(path.is_relative_to(home) for home in homes)
