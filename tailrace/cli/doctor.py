"""`doctor`."""

from tailrace.cli.command import Command, Flag, Report, Typed
from tailrace.jobs.doctor.settings import DoctorSettings


def doctor(typed: Typed) -> Report:
    from tailrace.jobs.doctor import job

    return job.doctor(**typed)


COMMANDS = [
    Command(
        name="doctor",
        summary="check each kernel on this machine's devices, and time them",
        run=doctor,
        settings=[DoctorSettings],
        flags={"folder": Flag(metavar="DIR")},
    )
]
