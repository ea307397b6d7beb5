"""The options of `doctor`."""

import os
from dataclasses import dataclass
from pathlib import Path

from tailrace.engine.settings import Device
from tailrace.jobs.core.errors import InputError
from tailrace.jobs.core.option_types import Count
from tailrace.jobs.core.settings import Settings


@dataclass(frozen=True, kw_only=True)
class DoctorSettings(Settings):
    """What to check and time."""

    device: Device | None = None
    """cpu, cuda or cuda:N. By default every visible GPU, or else the CPU."""
    folder: str | os.PathLike[str] | None = None
    """A local folder on the disk to time, which is left as it was. By default the temporary one."""
    d_model: Count | None = None
    """The width of the random model and of every input. By default 4096, or 1024 on a CPU."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.d_model is not None and self.d_model % 64:
            raise InputError(f"d_model is {self.d_model}; use a multiple of 64.")
        if self.folder is not None and not Path(self.folder).is_dir():
            raise InputError(f"there is no folder {os.fspath(self.folder)} on this machine.")
