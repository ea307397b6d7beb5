"""The folder of something that is trained, which only the same settings may resume."""

from typing import Any

from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.fingerprints import NamesModel, fingerprints_as_recorded
from tailrace.store import manifest
from tailrace.store.io.files import LocalFiles
from tailrace.store.io.location import Location

_FORMAT_VERSION = 1  # of the record, which does not change with a store's format


def claim_folder(
    out: Location,
    name: str,
    settings: dict[str, Any],
    what: str,
    model: NamesModel | None = None,
) -> LocalFiles:
    """Record `settings` in the file `name` of a new folder, or check them against that file.

    The fingerprints of `model`, which is a store or a checkpoint, are recorded with them.
    """
    files = LocalFiles(str(out))
    record = {"format_version": _FORMAT_VERSION, **settings}
    if model is not None:
        record |= fingerprints_as_recorded(model, manifest.read_json(files, name))
    manifest.claim(files, name, record, what)
    if differ := manifest.differences(manifest.read_json(files, name) or {}, record):
        raise InputError(
            f"{files.path} was trained differently: {'; '.join(differ)}.\n"
            "Use the settings that it was started with, or a new folder."
        )
    return files
