"""Whether stores, checkpoints and saved readouts name the same model.

A file's fingerprint comes from its SHA-256. Tailrace 0.2 took the Xet hash of a file that it had
downloaded from the hub, so recorded fingerprints that differ may still name one model. Only the
model's own files can tell, and they are asked only when the fingerprints are not equal.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, Union, cast

from tailrace.engine.errors import ModelError
from tailrace.engine.settings import IN_MEMORY
from tailrace.store.errors import StoreError
from tailrace.store.identity import Fingerprints
from tailrace.store.segment_list import SegmentList

if TYPE_CHECKING:
    from tailrace.engine.models.checkpoint import Checkpoint

# A mapping is anything that holds recorded fingerprints, such as a saved probe's origin.
NamesModel: TypeAlias = Union[SegmentList, "Checkpoint", Mapping[str, Any]]
_PARTS = ("weights", "config", "adapter")


class _Hashed(Protocol):
    """A model's weight files, or an adapter's."""

    @property
    def fingerprint(self) -> str: ...

    def xet_fingerprints(self) -> Iterator[str]: ...


def fingerprints_of(source: NamesModel) -> Fingerprints:
    """The three fingerprints alone, to record in something that is saved."""
    return cast(Fingerprints, {part: _recorded(source, part) for part in _PARTS})


def model_differences(one: NamesModel, other: NamesModel) -> list[str]:
    """The parts in which two models differ, of weights, config and adapter."""
    return [part for part in _PARTS if not _same_part(one, other, part)]


def require_same_model(fitted_on: NamesModel, other: NamesModel, what: str, remedy: str) -> None:
    """Refuse to use `what`, such as "the probe", with a model that it was not fitted on."""
    if differ := model_differences(fitted_on, other):
        raise StoreError(
            f"{what} was fitted on another model: the two differ in {' and '.join(differ)}.\n"
            + remedy
        )


def fingerprints_as_recorded(current: NamesModel, recorded: NamesModel | None) -> Fingerprints:
    """The fingerprints of `current`, each as `recorded` has it if it names the same files.

    Work that resumes records these, so that only a real difference refuses it.
    """
    if recorded is None:
        return fingerprints_of(current)
    differ = {part: _recorded(current, part) for part in model_differences(current, recorded)}
    return fingerprints_of({**fingerprints_of(recorded), **differ})


def _recorded(source: NamesModel, part: str) -> str | None:
    fingerprints: Mapping[str, Any]
    if isinstance(source, SegmentList):
        fingerprints = source.identity
    else:
        fingerprints = source if isinstance(source, Mapping) else source.fingerprints
    return cast(str | None, fingerprints.get(part))


def _same_part(one: NamesModel, other: NamesModel, part: str) -> bool:
    fingerprints = {_recorded(one, part), _recorded(other, part)}
    if len(fingerprints) == 1:
        return True
    if part == "config" or fingerprints & {None, "random"}:
        return False
    may_be_xet = {
        _recorded(source, part)
        for source in (one, other)
        if isinstance(source, Mapping) or _is_from_hub(source, part)
    }
    # The hub is asked first: it states both hashes of a file, while a folder's must be read.
    for source in sorted((one, other), key=lambda source: not _is_from_hub(source, part)):
        with suppress(ModelError):  # its files are gone, or out of reach
            if may_be_xet and (files := _files_of(source, part)):
                others = fingerprints - {files.fingerprint}
                if others <= may_be_xet and others <= set(files.xet_fingerprints()):
                    return True
    return False


def _is_from_hub(source: NamesModel, part: str) -> bool:
    """Whether this is a store whose weights or adapter had a hub name. A folder's is absolute."""
    name = _name_in(source, part) if isinstance(source, SegmentList) else None
    return name is not None and not Path(name).is_absolute()


def _name_in(store: SegmentList, part: str) -> str | None:
    """Where that part's files were. A model in memory had none."""
    name = store.provenance.get("model") if part == "weights" else store.provenance.get("adapter")
    return None if name and name.endswith(IN_MEMORY) else name


def _files_of(source: NamesModel, part: str) -> _Hashed | None:
    # Readouts do without these imports, unless they meet fingerprints that differ.
    from tailrace.engine.models.hub import ModelFiles
    from tailrace.engine.models.lora import Adapter
    from tailrace.engine.models.weight_files import WeightFiles

    if isinstance(source, Mapping):
        return None
    if not isinstance(source, SegmentList):
        if part == "adapter":
            return source.adapter
        return None if source.in_memory else source.weights
    if (name := _name_in(source, part)) is None:
        return None
    if part == "adapter":
        return Adapter(name)
    revision = source.provenance.get("revision") if _is_from_hub(source, part) else None
    return WeightFiles(ModelFiles(name, revision, marker="config.json"))
