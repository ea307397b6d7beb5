"""Every file in this folder that has a `METHOD` is one."""

import importlib
import pkgutil
from collections.abc import Sequence

from tailrace.jobs import methods
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.methods.task import Method
from tailrace.jobs.papers.mechelk.settings import require_one_of


def built_in() -> dict[str, Method]:
    names = (f"{methods.__name__}.{file.name}" for file in pkgutil.iter_modules(methods.__path__))
    found = [m.METHOD for m in map(importlib.import_module, names) if hasattr(m, "METHOD")]
    return {method.name: method for method in sorted(found, key=lambda method: method.order)}


def choose_methods(asked: str | Sequence[str | Method] | None, *, saes: bool) -> list[Method]:
    """Those asked for, or all that can run. The model's own answer is always among them."""
    known = built_in()
    if asked is None:
        return [method for method in known.values() if saes or not method.needs_saes]
    chosen = {"own": known["own"]}
    for each in asked.replace(" ", "").split(",") if isinstance(asked, str) else asked:
        if isinstance(each, Method) and each is not known.get(each.name, each):
            raise InputError(f"there is a method named {each.name} already. Rename yours.")
        if not isinstance(each, Method):
            require_one_of("a method", each, tuple(known))
        method = each if isinstance(each, Method) else known[each]
        if method.needs_saes and not saes:
            raise InputError(f"the method {method.name} needs autoencoders. Give --saes.")
        chosen[method.name] = method
    return sorted(chosen.values(), key=lambda method: method.order)
