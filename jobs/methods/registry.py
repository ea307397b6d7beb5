"""Finding methods: every file in a folder of methods that has a `METHOD` is one."""

import importlib
import pkgutil
from collections.abc import Mapping, Sequence

from tailrace.jobs.core.errors import InputError
from tailrace.jobs.methods.task import Method


def find_methods(*packages: str) -> dict[str, Method]:
    """Return the methods of this folder and of these `packages`, by name and in their order."""
    modules = [
        importlib.import_module(f"{package}.{file.name}")
        for package in (__package__, *packages)
        for file in pkgutil.iter_modules(importlib.import_module(package).__path__)
    ]
    found = [module.METHOD for module in modules if hasattr(module, "METHOD")]
    return {method.name: method for method in sorted(found, key=lambda method: method.order)}


def choose_methods(
    asked: str | Sequence[str | Method] | None,
    known: Mapping[str, Method],
    *,
    has_saes: bool,
    always: Sequence[str],
) -> list[Method]:
    """Return those asked for and those in `always`, or else the default ones that can run."""
    if asked is None:
        return [x for x in known.values() if x.by_default and (has_saes or not x.needs_saes)]
    chosen = {name: known[name] for name in always}
    for each in asked.replace(" ", "").split(",") if isinstance(asked, str) else asked:
        if isinstance(each, str) and each not in known:
            raise InputError(f"a method is {each!r}; use one of {', '.join(known)}.")
        method = known[each] if isinstance(each, str) else each
        if method is not {**known, **chosen}.get(method.name, method):
            raise InputError(f"there is a method named {method.name} already. Rename yours.")
        if method.needs_saes and not has_saes:
            raise InputError(f"the method {method.name} needs autoencoders. Give --saes.")
        chosen[method.name] = method
    return sorted(chosen.values(), key=lambda method: method.order)
