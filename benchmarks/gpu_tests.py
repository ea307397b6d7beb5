"""The parts of `gpu_check` that run the tests which are marked `gpu`."""

import re
from collections import Counter
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[1] / "tests"
_ABSENT_PACKAGE = re.compile(r"ModuleNotFoundError: No module named '(?!tailrace|tests)(\w+)'")


class GpuTests:
    """A pytest plugin that saves the counts after each test, since a part may run out of time.

    A file or test that imports a package which this machine lacks is skipped, and named.
    """

    def __init__(self, run, folders):
        self.run, self.folders = run, folders
        self.outcomes, self.failed, self.lacking = Counter(), [], {}

    def pytest_ignore_collect(self, collection_path):
        files = (
            collection_path.rglob("test_*.py") if collection_path.is_dir() else [collection_path]
        )
        ours = (f for f in files if f.suffix == ".py" and f.parent.name in self.folders)
        return None if any(re.search(r"mark\.gpu|GPUS", f.read_text()) for f in ours) else True

    def pytest_collection_modifyitems(self, items):
        if self.run.toy:
            items[:] = [i for i in items if "gpu" in i.keywords and "cuda]" in i.name][:1]

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self):
        return self._skip_if_lacking((yield))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self):
        return self._skip_if_lacking((yield))

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            self.outcomes[report.outcome] += 1
            self.failed += [report.nodeid] if report.failed else []
            self.run.save(tests=self.outcomes, failed=self.failed, lacking=self.lacking)

    def _skip_if_lacking(self, report):
        if report.failed and (found := _ABSENT_PACKAGE.search(str(report.longrepr))):
            self.lacking[report.nodeid] = found[1]
            report.outcome, report.longrepr = "skipped", (report.nodeid, 0, f"needs {found[1]}")
        return report


def run_tests(run, folders):
    plugin = GpuTests(run, folders)
    options = ["-q", "-m", "gpu", "--continue-on-collection-errors", "-p", "no:cacheprovider"]
    status = pytest.main([*options, f"--basetemp={run.folder / 'tests'}", str(TESTS)], [plugin])
    for package, count in Counter(plugin.lacking.values()).items():
        print(f"  {count} files or tests were skipped, since they need {package}")
    run.figure("tests passed", plugin.outcomes["passed"])
    assert status == pytest.ExitCode.OK, f"failed: {plugin.failed}"


def engine(run):
    run_tests(run, {"engine", "decode"})


def kernels(run):
    run_tests(run, {"kernels"})


def jobs(run):
    folders = {folder.name for folder in TESTS.iterdir()}
    run_tests(run, folders - {"engine", "decode", "kernels", "pretend_gpu", "vllm"})
