import functools
import os
import signal
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from tests import models
from tests.gpus import gpus_needed

# The self-check's verdicts, for every test process. They are keyed by the engine's source.
os.environ.setdefault("TAILRACE_CACHE", str(Path(__file__).parents[1] / ".pytest_cache/tailrace"))
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")
# A shell starts background jobs with Ctrl-C ignored, and their children inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
torch.set_num_threads(1)  # test models are tiny, and test processes run side by side


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and torch.cuda.device_count() < gpus_needed(item):
        pytest.skip(f"needs {gpus_needed(item)} CUDA device(s)")
    pretended = item.config.pluginmanager.has_plugin("tests.pretend_gpu.plugin")
    if item.get_closest_marker("pretend") and not pretended:
        pytest.skip("needs the pretend CUDA device")
    if (real := item.get_closest_marker("real_gpu")) and pretended:
        pytest.skip(f"needs a real GPU, for {real.args[0]}")


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """`checkpoint(family, seed=…, …)` is the folder of a small random model."""

    @functools.cache
    def make(family="llama", **options):
        return models.save_model(tmp_path_factory.mktemp(family), family, **options)

    return make


@pytest.fixture(scope="session")
def shared_data():
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("needs the public data sets in ../shared/data")
    return folder


@pytest.fixture
def undrawn(monkeypatch):
    """Leave out the figures, which take most of a small evaluation's time."""
    monkeypatch.setattr("tailrace.jobs.papers.mechelk.evaluate.report.plots_of", lambda run: ())
