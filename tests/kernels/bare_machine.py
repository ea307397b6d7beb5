"""A pretend GPU machine that has only torch, Triton, CuPy, transformers and what those need.

python -m tests.kernels.bare_machine FOLDER runs each part of `gpu_check` at its toy size. A part
gets only the packages that it and the parts before it say they need. There is no network, and
Tailrace is not installed.
"""

import sys
import types
from importlib import metadata
from importlib.machinery import PathFinder
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from benchmarks import gpu_check

BARE = ["torch", "triton", "cupy-cuda13x", "transformers"]


class Packages:
    """Hides every installed distribution that has not been allowed: its modules and metadata."""

    def __init__(self):
        self.owners, self.allowed = metadata.packages_distributions(), set()
        self.owners.pop("tailrace", None)  # it is imported from the working folder
        self.installed = {canonicalize_name(d.name): d for d in metadata.distributions()}
        sys.meta_path[sys.meta_path.index(PathFinder)] = self

    def allow(self, distributions):
        """These, and all that they require."""
        for name in set(map(canonicalize_name, distributions)) - self.allowed:
            self.allowed.add(name)
            needed = map(Requirement, self.installed[name].requires or ())
            self.allow(r.name for r in needed if not r.marker or r.marker.evaluate({"extra": ""}))

    def find_spec(self, name, path=None, target=None):
        owners = set(map(canonicalize_name, self.owners.get(name, ())))
        hidden = owners and not owners & self.allowed
        return None if hidden else PathFinder.find_spec(name, path, target)

    def find_distributions(self, context):
        names = self.allowed & {canonicalize_name(context.name)} if context.name else self.allowed
        return [self.installed[name] for name in names]

    def invalidate_caches(self):
        PathFinder.invalidate_caches()


def refuse_network(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        raise OSError("this machine has no network")


def order(named_part):
    needs = named_part[1].needs
    return "pytest" in needs, "scipy" in needs, len(needs)


def main(folder):
    sys.addaudithook(refuse_network)
    packages = Packages()
    packages.allow(BARE)
    sys.modules["peft"] = types.ModuleType("peft")  # the pretend device imports it early
    from tests.pretend_gpu import device

    device.install()
    del sys.modules["peft"]
    gpu_check.print_wheels([*gpu_check.SPEEDUPS, *gpu_check.STORE])
    # A package cannot be hidden again, so the parts that need least go first.
    for name, part in sorted(gpu_check.PARTS.items(), key=order):
        packages.allow(gpu_check.WHEELS.get(module, module) for module in part.needs)
        (scratch := folder / name).mkdir()
        gpu_check.run_here(name, folder, scratch, "cuda:0", toy=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
