"""The project's own rules: the direction of imports, its dependencies, its public names."""

import ast
import importlib
import re
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import tailrace

ROOT = Path(__file__).parents[1]
MAY_IMPORT = {
    "kernels": {"kernels"},
    "store": {"store", "kernels"},
    "engine": {"engine", "kernels"},
    "jobs": {"jobs", "engine", "store", "kernels"},
}
# What is not a dependency, and the files that may import it.
ONLY_IN = {
    "cupy": "_cuda.py",  # the gpu extra
    "triton": "_triton.py",  # comes with torch's CUDA build
    "vllm": "engine/vllm/",  # the vllm extra
    "ml_dtypes": "zarr_bfloat16.py",  # for those who read a store with zarr-python
    "zarr": "zarr_bfloat16.py",
}


def tracked(*folders):
    """The files that a commit of everything would hold, less the links."""
    command = ["git", "ls-files", "--cached", "--others", "--exclude-standard", *folders]
    names = subprocess.run(command, cwd=ROOT, check=True, capture_output=True, text=True).stdout
    return [name for name in names.splitlines() if (ROOT / name).is_file()]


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


def requirements(*extras):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    optional = [line for extra in extras for line in project["optional-dependencies"][extra]]
    parsed = map(Requirement, project["dependencies"] + optional)
    return {canonicalize_name(requirement.name): requirement for requirement in parsed}


def test_the_source_imports_exactly_what_is_declared():
    users = {}
    for name in tracked("tailrace", *MAY_IMPORT):
        for module in imported(ROOT / name) if name.endswith(".py") else ():
            users.setdefault(module.split(".")[0], set()).add(name)
    providers = metadata.packages_distributions()
    used = set()
    for module in users.keys() - sys.stdlib_module_names - {"tailrace"}:
        if module in ONLY_IN:
            assert all(re.search(ONLY_IN[module], name) for name in users[module]), users[module]
        else:
            used.add(canonicalize_name(providers[module][0]))
    assert used == requirements().keys()


def test_the_pinned_versions_meet_the_requirements():
    lines = (ROOT / "constraints.txt").read_text("utf-8").splitlines()
    pairs = (line.split("==") for line in lines if not line.startswith("#"))
    pins = {canonicalize_name(name): version for name, version in pairs}
    assert all(pins[name] in wanted.specifier for name, wanted in requirements().items())


def test_every_public_name_is_there_and_type_checkers_see_the_same_one():
    declared = [name for name in imported(ROOT / "tailrace/__init__.py") if "tailrace." in name]
    seen = dict(reversed(name.rsplit(".", 1)) for name in declared if ".notebook." not in name)
    assert seen.keys() == set(dir(tailrace)) == set(tailrace.__all__)
    for name, module in seen.items():
        found = getattr(tailrace, name)
        assert found is getattr(importlib.import_module(module), name)
        assert callable(found) and found.__doc__, name
