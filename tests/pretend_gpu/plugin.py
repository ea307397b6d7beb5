"""The plugin: `python -m pytest -p tests.pretend_gpu.plugin -m gpu` runs the GPU tests."""

from tests.pretend_gpu import device

# isort: split
from collections.abc import Generator

import pytest

from tailrace.kernels import checks
from tests.gpus import gpus_needed
from tests.pretend_gpu.streams import CAPACITY, machine, synchronize

device.install()


def pytest_report_header() -> str:
    return "CUDA is pretended: this is not a run on a GPU"


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    machine.visible, machine.capacity = gpus_needed(item), CAPACITY
    machine.faults.clear()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call() -> Generator[None, None, None]:
    """A test also fails for the faults that could not be raised where they happened."""
    known = len(checks.verdicts())
    yield
    # A kernel that fails its first-use check would otherwise pass, through its reference.
    failed = [verdict for verdict in checks.verdicts()[known:] if verdict.fault]
    assert not failed
    for index in range(machine.visible):
        synchronize(index)
    assert not machine.faults, "\n".join(sorted(set(machine.faults)))
