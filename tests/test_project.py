"""The project's own rules: its dependencies, its names, and its options."""

import ast
import importlib
import inspect
import re
import subprocess
import sys
import tomllib
from collections import Counter
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import tailrace
from tailrace.cli.parser import all_commands
from tailrace.jobs.core.settings import options_of

ROOT = Path(__file__).parents[1]
LINKED = ("jobs", "engine", "store", "kernels")  # the folders that tailrace/ links to
SOURCE = ("tailrace", *LINKED)
# What is not a dependency, and the files that may import it.
ONLY_IN = {
    "cupy": "_cuda.py",  # the gpu extra
    "liger_kernel": "kernels/",  # the gpu extra
    "hf_xet": "hub.py",  # comes with huggingface_hub, wherever the hub uses it
    "triton": "_triton.py",  # comes with torch's CUDA build
    "vllm": "engine/vllm/",  # the vllm extra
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


def requirements(*extras):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    optional = [line for extra in extras for line in project["optional-dependencies"][extra]]
    parsed = map(Requirement, project["dependencies"] + optional)
    return {canonicalize_name(requirement.name): requirement for requirement in parsed}


def test_the_source_imports_exactly_what_is_declared():
    users = {}
    for name in tracked(*SOURCE):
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
    declared = [name for name in declared if not name.endswith((".adapt", ".VERSION"))]
    seen = dict(reversed(name.rsplit(".", 1)) for name in declared)
    assert seen.keys() == set(dir(tailrace)) == set(tailrace.__all__)
    for name, module in seen.items():
        found = getattr(tailrace, name)
        assert found is getattr(importlib.import_module(module), name)
        assert callable(found) and found.__doc__, name


def test_no_two_classes_have_one_name():
    files = [ROOT / name for name in tracked(*SOURCE) if name.endswith(".py")]
    nodes = [node for file in files for node in ast.parse(file.read_bytes()).body]
    names = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert not [name for name, count in names.items() if count > 1]


def public_functions():
    for name in dir(tailrace):
        if inspect.isclass(found := getattr(tailrace, name)):
            methods = inspect.getmembers(found, inspect.isfunction)
            yield from (method for name, method in methods if not name.startswith("_"))
        else:
            yield found


def test_no_public_function_hides_its_keywords():
    def hides(function):
        parameters = inspect.signature(function).parameters.values()
        rest = [x for x in parameters if x.kind is x.VAR_KEYWORD]
        return any("Unpack[" not in str(x.annotation) for x in rest)  # which declares each one

    assert not list(filter(hides, public_functions()))


def test_every_option_is_explained_in_a_sentence():
    kinds = [function.settings for function in public_functions() if hasattr(function, "settings")]
    kinds += [kind for command in all_commands() for kind in command.settings]
    options = [option for kind in kinds for option in options_of(kind)]
    assert not {(o.group, o.name) for o in options if not re.search(r"\w.*[.…]$", o.meaning)}
