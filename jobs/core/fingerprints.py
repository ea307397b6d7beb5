"""Whether stores, checkpoints and saved readouts name the same model."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeAlias, Union

from tailrace.store.errors import StoreError
from tailrace.store.identity import Fingerprints
from tailrace.store.segment import Segment

if TYPE_CHECKING:
    from tailrace.engine.models.checkpoint import Checkpoint

# A mapping is anything that holds recorded fingerprints, such as a saved probe's origin.
NamesModel: TypeAlias = Union[Segment, "Checkpoint", Mapping[str, Any]]


def fingerprints_of(source: NamesModel) -> Fingerprints:
    """The three fingerprints alone, to record in something that is saved."""
    if isinstance(source, Segment):
        source = source.identity
    elif not isinstance(source, Mapping):
        source = source.fingerprints
    return {part: source.get(part) for part in Fingerprints.__annotations__}  # type: ignore[return-value]


def model_differences(one: NamesModel, other: NamesModel) -> list[str]:
    """The parts in which two models differ, of weights, config and adapter."""
    ours: Mapping[str, Any] = fingerprints_of(one)
    theirs: Mapping[str, Any] = fingerprints_of(other)
    return [part for part in ours if ours[part] != theirs[part]]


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
    ours: Mapping[str, Any] = fingerprints_of(current)
    differ = {part: ours[part] for part in model_differences(current, recorded)}
    return fingerprints_of({**fingerprints_of(recorded), **differ})
