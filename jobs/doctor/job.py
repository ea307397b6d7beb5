"""`doctor`: check every kernel on this machine's devices, and time them."""

import platform
import tempfile
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

import tailrace
from tailrace.engine.parallel.devices import count_gpus, cpu_threads, pick_device
from tailrace.jobs.core.progress import waiting
from tailrace.jobs.core.settings import public
from tailrace.jobs.doctor.examination import Examination, Reading
from tailrace.jobs.doctor.settings import DoctorSettings
from tailrace.kernels import allowance, checks
from tailrace.kernels.precision import full_float32

_PACKAGES = ("torch", "transformers", "triton", "liger-kernel", "cupy-cuda13x", "cupy-cuda12x")
_D_MODEL = {"cuda": 4096, "cpu": 1024}


@public(DoctorSettings)
def doctor(settings: DoctorSettings) -> dict[str, Any]:
    """Compare each kernel with its reference on this machine, and time it. It needs no network.

    `results` has a row for each kernel and limit of each device, `notes` explains each check that
    did not pass, and `ok` is false if one failed. No row names a user, a host or a path.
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
        "versions": _versions(),
        "devices": descriptions,
        "results": rows,
        "notes": [f"{row['what']} on {row['device']}: {fault}." for row, fault in faults],
    }


@torch.no_grad()
@full_float32()
def _examine(examination: Examination) -> list[dict[str, Any]]:
    """A row for each reading, and for each check that has no reading of its own."""
    readings: dict[str, Reading] = {}
    missing = set()
    for name, step in examination.steps().items():
        try:
            with waiting(f"{examination.device}: {name}"):
                for reading in step():
                    readings[reading.name] = reading
        except Exception as error:  # the report is most wanted on a machine where things break
            fault = checks.describe(error).replace(str(examination.folder), "the folder")
            readings[name] = Reading(name, fault=fault)
            if isinstance(error, ModuleNotFoundError):
                missing.add(name)
    for verdict in checks.verdicts():
        if verdict.device == examination.device:
            reading = readings.get(verdict.name, Reading(verdict.name))
            errors = [error for error in (reading.error, verdict.error) if error is not None]
            readings[verdict.name] = reading._replace(
                error=max(errors, default=None), fault=reading.fault or verdict.fault
            )
            if verdict.missing:
                missing.add(verdict.name)
    return [
        {
            "what": name,
            "device": str(examination.device),
            "check": "skipped" if name in missing else _outcome(reading),
            "error": reading.error,
            "rate": reading.rate,
            "unit": reading.unit,
            "times_pytorch": reading.times_pytorch,
            "fault": reading.fault,
        }
        for name, reading in readings.items()
    ]


def _outcome(reading: Reading) -> str | None:
    if reading.fault:
        return "failed"
    return None if reading.error is None else "passed"


def _describe(device: torch.device) -> str:
    if device.type == "cpu":
        return f"{torch.backends.cpu.get_cpu_capability()} instructions"
    gpu = torch.cuda.get_device_properties(device)
    return f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB"


def _versions() -> dict[str, str]:
    versions = {"tailrace": tailrace.__version__}
    for package in _PACKAGES:
        if found := next(iter(metadata.distributions(name=package)), None):
            versions[package] = found.version
    return versions | ({"CUDA": torch.version.cuda} if torch.version.cuda else {})
