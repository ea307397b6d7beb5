"""The comparison of a kernel with its reference on first use, and float32's precision."""

import subprocess
import sys
import threading

import pytest
import torch

from tailrace.kernels import checks
from tailrace.kernels.checks import Comparison
from tailrace.kernels.precision import full_float32

CPU = torch.device("cpu")
RIGHT = torch.tensor([[1e-6, 2e-6, -torch.inf], [1e4, 0, 3], [0, 0, 0]])


@pytest.fixture(autouse=True)
def no_verdicts():
    checks.forget()
    yield
    checks.forget()


def changed(row, column, value):
    wrong = RIGHT.clone()
    wrong[row, column] = value
    return wrong


def test_a_kernel_is_tried_once_for_each_variant(caplog):
    trials = []

    def trial():
        trials.append(1)
        return Comparison(RIGHT * (1 + 1e-6), RIGHT.double())

    assert all(checks.passes("kernel", CPU, trial, variant=size) for size in (1, 1, 2, 1))
    assert len(trials) == 2 and not caplog.records
    assert [(v.variant, v.fault) for v in checks.verdicts()] == [(1, None), (2, None)]


@pytest.mark.parametrize(
    "wrong",
    [
        changed(0, 0, 1.01e-6),  # in a row that the others dwarf
        changed(0, 2, 0),
        changed(1, 1, torch.nan),
        changed(1, 1, torch.inf),
        changed(2, 1, 1e-9),
        RIGHT[:2],
    ],
)
def test_a_difference_is_caught_and_said_once(wrong, caplog):
    for variant in (1, 1, 2):
        trial = lambda: Comparison([RIGHT, wrong], [RIGHT, RIGHT])  # noqa: E731
        assert not checks.passes("kernel", CPU, trial, variant=variant)
    (record,) = caplog.records
    assert "kernel is not used on cpu: it differs" in record.message


def test_a_kernel_that_raises_fails_but_a_full_device_is_no_verdict(caplog):
    def raising(error):
        def trial():
            raise error

        return trial

    with pytest.raises(torch.OutOfMemoryError):
        checks.passes("kernel", CPU, raising(torch.OutOfMemoryError()))
    assert not checks.verdicts()
    assert not checks.passes("kernel", CPU, raising(OSError("no compiler\nand more")))
    assert "it raised OSError: no compiler. " in caplog.text


def test_a_trial_leaves_the_random_state_alone():
    before = torch.get_rng_state()
    assert torch.equal(checks.noise(3, 5, like=RIGHT), checks.noise(3, 5, like=RIGHT))
    assert torch.equal(before, torch.get_rng_state())


SETTINGS = """
import os, torch
from tailrace.kernels.precision import full_float32

def state():
    found = [b.matmul.fp32_precision for b in (torch.backends.cuda, torch.backends.mkldnn)]
    for read in (torch.get_float32_matmul_precision, lambda: torch.backends.cuda.matmul.allow_tf32):
        try:
            found.append(read())
        except RuntimeError:
            found.append("refused")
    return found

for setting in (
    "torch.set_float32_matmul_precision('high')",
    "torch.set_float32_matmul_precision('medium')",
    "torch.backends.cuda.matmul.allow_tf32 = True",
    "torch.backends.cuda.matmul.fp32_precision = 'tf32'",
    "torch.backends.fp32_precision = 'tf32'",
):
    if not os.fork():  # torch cannot be put back as it started
        exec(setting)
        before = state()
        with full_float32():
            inside = state()
        print(before[0], inside, state() == before, flush=True)
        os._exit(0)
    os.wait()
"""


def test_tf32_is_off_inside_and_the_users_setting_comes_back():
    run = subprocess.run([sys.executable, "-c", SETTINGS], capture_output=True, text=True)
    assert run.stdout.splitlines() == ["tf32 ['ieee', 'ieee', 'highest', False] True"] * 5


def test_the_setting_comes_back_only_when_the_last_thread_leaves():
    entered, leave = threading.Event(), threading.Event()

    @full_float32()
    def work():
        entered.set()
        leave.wait()

    torch.set_float32_matmul_precision("high")
    try:
        with full_float32():
            (thread := threading.Thread(target=work)).start()
            entered.wait()
        while_it_works = torch.get_float32_matmul_precision()
        leave.set()
        thread.join()
        assert (while_it_works, torch.get_float32_matmul_precision()) == ("highest", "high")
    finally:
        torch.set_float32_matmul_precision("highest")


def test_autocast_does_not_reach_inside():
    with torch.autocast("cpu"):
        with full_float32():
            assert (RIGHT @ RIGHT).dtype == torch.float32
        assert (RIGHT @ RIGHT).dtype == torch.bfloat16
