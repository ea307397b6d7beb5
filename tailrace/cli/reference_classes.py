"""The reference's sections on classes, from their docstrings and those of their members."""

import dataclasses
import inspect
import re
from collections.abc import Iterable, Iterator
from typing import Any

import tailrace
from tailrace.jobs.core.loaded_model import LoadedModel
from tailrace.jobs.core.mapping import Mapped
from tailrace.jobs.sae.features import Features
from tailrace.jobs.sae.load import SAEs

# These classes also have members that only jobs call, so the ones for users are named.
_FOR_USERS = {
    tailrace.Store: (
        "layers sites shape read batches items rows tokens columns read_items read_rows "
        "read_tokens add_labels scores score_kind map mapped parts finish to_xarray to_zarr "
        "fingerprint info verify"
    ),
    tailrace.Edit: "",
    tailrace.SAE: "encode encode_dense decode clamp to fingerprint",
    SAEs: "",
    Features: "read top_examples",
}
_HIDDEN = re.compile(r"_.*|check_.*|report|scorers?")  # of other classes, for the same reason
_FIELD = re.compile(r"(?m)^    ([a-zA-Z]\w*): [^#\n]*(?:# (.*))?$")
_ARGUMENT = re.compile(r"(?m)^    (\w+): (.*(?:\n {8}.*)*)")


def public_classes() -> list[type]:
    """Those that have a public name, and those that a public function returns."""
    named = [getattr(tailrace, name) for name in tailrace.__all__]  # type: ignore[attr-defined]
    returned = [inspect.signature(x).return_annotation for x in named if inspect.isfunction(x)]
    first = [tailrace.Model, tailrace.Store, tailrace.Edit, tailrace.Result]
    ours = [
        kind
        for kind in dict.fromkeys([*first, *returned, Mapped, *named])
        if inspect.isclass(kind) and kind.__module__.startswith("tailrace.")
    ]
    return [kind for kind in ours if kind is not LoadedModel]


def members(kind: type) -> dict[str, Any]:
    """The methods and properties that users call, by name."""
    if kind in _FOR_USERS:
        names = _FOR_USERS[kind].split()
    elif kind is tailrace.Model:  # what `load` returns has more than the engine's class
        kind, names = LoadedModel, [*vars(kind), *vars(LoadedModel), "executor", "executor_reason"]
    else:
        names = list(vars(kind))
    found = {n: inspect.getattr_static(kind, n) for n in names if not _HIDDEN.fullmatch(n)}
    # A default of a dataclass's field is no member, though its type has a docstring.
    return {name: x for name, x in found.items() if hasattr(x, "__get__") and x.__doc__}


def introduction(kind: type) -> Iterator[str]:
    """A class's docstring, and the fields that it does not explain as arguments."""
    yield from _paragraphs(text := inspect.getdoc(kind) or "")
    if kind is not tailrace.Result and issubclass(kind, tailrace.Result):
        yield "It has all that a [Result](#class-result) has."
    if dataclasses.is_dataclass(kind) and "Args:" not in text:
        names = {field.name for field in dataclasses.fields(kind)}
        fields = [each for each in _FIELD.findall(inspect.getsource(kind)) if each[0] in names]
        if fields:
            yield f"Its fields: {', '.join(f'`{name}`' for name, _ in fields)}."
        if explained := [(name, comment) for name, comment in fields if comment]:
            yield _bullets(explained)


def usage(name: str, member: Any) -> Iterator[str]:
    """How a function or a method is called and what it does, or what a property holds."""
    if inspect.isfunction(member):
        parameters = inspect.signature(member).parameters.values()
        untyped = [x.replace(annotation=x.empty) for x in parameters if x.name != "self"]
        yield f"`{name}{inspect.Signature(untyped)}`"
    yield from _paragraphs(inspect.getdoc(member) or "")


def _paragraphs(docstring: str) -> Iterator[str]:
    docstring = docstring.replace(", *shape]", r", \*shape]")  # two would set italics
    prose, _, arguments = docstring.partition("\n\nArgs:\n")
    yield prose
    if arguments:
        yield _bullets(_ARGUMENT.findall(arguments))


def _bullets(named: Iterable[tuple[str, str]]) -> str:
    return "\n".join(f"- `{name}`: {' '.join(text.split())}" for name, text in named)
