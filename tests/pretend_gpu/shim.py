"""Builds and loads shim.cpp. torch looks for CUDA once, so this comes before torch is imported."""

import ctypes
import hashlib
import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path

MOST_DEVICES = 2  # as in shim.cpp
_SOURCE = Path(__file__).with_suffix(".cpp")
_BUILT = Path(__file__).parents[2] / "build" / "pretend_gpu"


def _build() -> Path:
    torch = metadata.distribution("torch")
    name = hashlib.sha256(_SOURCE.read_bytes() + torch.version.encode()).hexdigest()[:16]
    library, folder = _BUILT / f"{name}.so", Path(str(torch.locate_file("torch")))
    if not library.exists():
        _BUILT.mkdir(parents=True, exist_ok=True)
        draft = library.with_suffix(f".{os.getpid()}")  # test processes start side by side
        flags = ["-std=c++20", "-O0", "-w", "-shared", "-fPIC", f"-I{folder}/include"]
        links = [f"-L{folder}/lib", f"-Wl,-rpath,{folder}/lib", "-lc10", "-ltorch_cpu"]
        subprocess.run(["g++", *flags, _SOURCE, *links, "-o", draft], check=True)
        draft.replace(library)
    return library


if "torch" in sys.modules:
    raise RuntimeError("import the pretend device before torch")
shim = ctypes.CDLL(str(_build()), ctypes.RTLD_GLOBAL)
shim.pin.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
shim.unpin.argtypes = shim.is_pinned.argtypes = [ctypes.c_void_p]
