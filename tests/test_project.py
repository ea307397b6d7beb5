"""The project's own rules: the direction of imports, the wheel's contents, a light start."""

import ast
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import tailrace

ROOT = Path(__file__).parents[1]
MAY_IMPORT = {
    "kernels": {"kernels"},
    "store": {"store", "kernels"},
    "engine": {"engine", "kernels"},
    "jobs": {"jobs", "engine", "store", "kernels"},
}


def tracked(*folders):
    command = ["git", "ls-files", *folders]
    names = subprocess.run(command, cwd=ROOT, check=True, capture_output=True, text=True).stdout
    return [name for name in names.splitlines() if not (ROOT / name).is_symlink()]


def imported(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_go_one_way():
    wrong = [
        (path.name, name)
        for folder, allowed in MAY_IMPORT.items()
        for path in (ROOT / folder).rglob("*.py")
        for name in imported(path)
        if name.split(".")[0] == "tailrace" and f"{name}.".split(".")[1] not in allowed
    ]
    assert not wrong


def test_the_wheel_built_from_the_sdist_has_every_source(tmp_path):
    source = tmp_path / "source"
    for name in tracked():
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, source / name)
    for folder in MAY_IMPORT:
        (source / "tailrace" / folder).symlink_to(f"../{folder}")
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, source]
    subprocess.run(build, check=True, capture_output=True)
    (wheel,) = tmp_path.glob("*.whl")
    packaged = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info" not in name}
    assert packaged == {*tracked("tailrace"), *(f"tailrace/{n}" for n in tracked(*MAY_IMPORT))}


def test_every_public_name_is_there():
    assert all(callable(getattr(tailrace, name)) for name in tailrace.__all__)


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "tailrace", "--help"]
    log = subprocess.run(command, check=True, capture_output=True, text=True).stderr
    modules = {line.split("|")[-1].strip() for line in log.splitlines()}
    assert "tailrace.cli.main" in modules
    assert not modules & {"torch", "transformers", "pyarrow", "ray", "sklearn", "matplotlib"}
