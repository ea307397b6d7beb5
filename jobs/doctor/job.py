"""`doctor`: check every kernel on this machine's devices, and time them."""

import platform
import tempfile
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from tailrace.engine.parallel.devices import count_gpus, cpu_threads, pick_device
from tailrace.jobs.core.progress import waiting
from tailrace.jobs.core.settings import public
from tailrace.jobs.core.version import VERSION
from tailrace.jobs.doctor.examination import DoctorRow, Examination
from tailrace.jobs.doctor.settings import DoctorSettings
from tailrace.kernels import allowance, checks
from tailrace.kernels.precision import full_float32

_PACKAGES = ("torch", "transformers", "triton", "liger-kernel", "cupy-cuda13x", "cupy-cuda12x")
_D_MODEL = {"cuda": 4096, "cpu": 1024}


@public(DoctorSettings)
def doctor(settings: DoctorSettings) -> dict[str, Any]:
    """Compare each kernel with its reference on this machine, and time it. It needs no network.

    `results` has a row for each kernel and limit of each device, `notes` explains each check that
    did not pass, and `ok` is false if one failed.
    """
    every_gpu = [f"cuda:{index}" for index in range(count_gpus())]
    names = every_gpu if settings.device is None and every_gpu else [settings.device]
    devices = [pick_device(name) for name in names]
    checks.forget()
    rows: list[dict[str, Any]] = []
    descriptions = {}
    with tempfile.TemporaryDirectory(dir=settings.folder) as folder:
        for device in devices:
            d_model = settings.d_model or _D_MODEL[device.type]
            examination = Examination(device=device, d_model=d_model, folder=Path(folder))
            with examination.model:
                rows += _examine(examination)
            precision = str(examination.dtype).removeprefix("torch.")
            descriptions[str(device)] = f"{_describe(device)}; {precision}, d_model {d_model}"
    faults = [(row, fault) for row in rows if (fault := row.pop("fault"))]
    return {
        "ok": all(row["check"] != "failed" for row in rows),
        "system": f"{platform.system()} {platform.machine()}, Python {platform.python_version()}",
        "host": f"{cpu_threads()} threads, {allowance.total_memory() / 2**30:.0f} GiB",
        "versions": versions(),
        "devices": descriptions,
        "results": rows,
        "notes": [f"{row['what']} on {row['device']}: {fault}." for row, fault in faults],
    }


@torch.no_grad()
@full_float32()
def _examine(examination: Examination) -> list[dict[str, Any]]:
    """The rows of each step, joined with the verdicts of the checks that those steps set off."""
    rows: dict[str, DoctorRow] = {}
    missing = set()
    for name, step in examination.steps().items():
        try:
            with waiting(f"{examination.device}: {name}"):
                for row in step():
                    rows[row.name] = row
        except Exception as error:  # the report is most wanted on a machine where things break
            rows[name] = DoctorRow(name, fault=checks.describe(error))
            if isinstance(error, ModuleNotFoundError):
                missing.add(name)
    for verdict in checks.verdicts():
        if verdict.device == examination.device:
            row = rows.get(verdict.name, DoctorRow(verdict.name))
            errors = [error for error in (row.error, verdict.error) if error is not None]
            rows[verdict.name] = row._replace(
                error=max(errors, default=None), fault=row.fault or verdict.fault
            )
            if verdict.missing:
                missing.add(verdict.name)
    return [
        {
            "what": name,
            "device": str(examination.device),
            "check": "skipped" if name in missing else _outcome(row),
            "error": row.error,
            "rate": row.rate,
            "unit": row.unit,
            "times_pytorch": row.times_pytorch,
            "fault": row.fault,
        }
        for name, row in rows.items()
    ]


def _outcome(row: DoctorRow) -> str | None:
    if row.fault:
        return "failed"
    return None if row.error is None else "passed"


def _describe(device: torch.device) -> str:
    if device.type == "cpu":
        return f"{torch.backends.cpu.get_cpu_capability()} instructions"
    gpu = torch.cuda.get_device_properties(device)
    return f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB"


def versions() -> dict[str, str]:
    """The versions of Tailrace and of whichever packages for a GPU are installed."""
    known = {"tailrace": VERSION}
    for package in _PACKAGES:
        if found := next(iter(metadata.distributions(name=package)), None):
            known[package] = found.version
    return known | ({"CUDA": torch.version.cuda} if torch.version.cuda else {})
