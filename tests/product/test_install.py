"""Tailrace as users get it: built, installed outside the checkout, and run from there."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import matplotlib.font_manager  # noqa: F401  # builds its cache, or a first run would say so
import pytest

import tailrace
from tests.test_project import LINKED, ROOT, tracked

# Writes down where each of Tailrace's modules came from, as the process ends.
WITNESS = """
import atexit, json, sys

@atexit.register
def testify():
    modules = [module for name, module in sys.modules.items() if name.split(".")[0] == "tailrace"]
    with open("modules.json", "w") as file:
        json.dump([module.__file__ or module.__path__[0] for module in modules], file)
"""


def run(*command, **options):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, capture_output=True, text=True, env=env, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The tracked files as they are now, committed or not."""
    folder = tmp_path_factory.mktemp("repository")
    for name in tracked():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    for name in LINKED:
        (folder / "tailrace" / name).symlink_to(f"../{name}")
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@localhost", "-C", folder)
    run(*git, "init")
    run(*git, "add", "--all")
    run(*git, "commit", "--no-gpg-sign", "--message", "Test")
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    """`build` makes the sdist, and then the wheel from that."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, repository)
    return next(folder.glob("*.whl"))


def install(source, folder):
    """A new environment that borrows the dependencies of this one, but not its Tailrace.

    An editable install is a .pth file, and those in a borrowed folder are not read.
    """
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    offline = ("--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check")
    pip = (folder / "bin/python", "-m", "pip")
    run(*pip, "install", "--ignore-installed", "--no-compile", *offline, source, cwd=folder)
    (packages / "sitecustomize.py").write_text(WITNESS)
    return packages


def test_the_wheel_built_from_the_sdist_has_every_source(wheel):
    packaged = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info" not in name}
    assert packaged == {*tracked("tailrace"), *(f"tailrace/{n}" for n in tracked(*LINKED))}
    assert wheel.name == f"tailrace-{tailrace.__version__}-py3-none-any.whl"


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_copy_runs_the_study(origin, request, repository, checkpoint, tmp_path):
    source = request.getfixturevalue("wheel") if origin == "wheel" else f"git+{repository.as_uri()}"
    packages = install(source, tmp_path / "env")
    base, tuned = checkpoint(), checkpoint(seed=1)
    study = ("study", base, tuned, "facts", "out", "--sample", "40", "--layers", "2", "--json")
    done = run(tmp_path / "env/bin/tailrace", *study, cwd=tmp_path)

    printed = json.loads(done.stdout)
    progress = r"\s*$|[\w ]+: +\d+[%:]"  # only on a slow machine
    assert [line for line in done.stderr.splitlines() if not re.match(progress, line)] == []
    assert "data:image/svg+xml" in Path(printed["report"]).read_text("utf-8")
    files = json.loads((tmp_path / "modules.json").read_text())
    assert str(packages / "tailrace/engine/tree/stage.py") in files
    assert all(Path(file).resolve().is_relative_to(packages.resolve()) for file in files)
    here = tailrace.capture(base, "facts", tmp_path / "here", sample=40, layers=2)
    assert tailrace.open(tmp_path / "out/base").read(2).allclose(here.read(2), atol=1e-4)
