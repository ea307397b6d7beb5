"""obstore in a forked process, such as a DataLoader's worker.

obstore keeps one set of threads for the life of its library. A fork inherits their state and not
the threads, so a request there would hang, and would take the parent's replies. A second copy of
the library has a state of its own.
"""

import importlib.util
import os
import shutil
import sys
import tempfile
import threading
from typing import Any

_LIBRARY = "obstore._obstore"
_loading = threading.Lock()
_inherited = False


def fresh_obstore() -> Any:
    """The module `obstore.store`, in a state that this process can use."""
    global _inherited
    with _loading:
        if _inherited:
            _load_copy()
            _inherited = False
        import obstore.store

        return obstore.store


def _load_copy() -> None:
    original = str(sys.modules[_LIBRARY].__file__)
    for name in [name for name in sys.modules if name.partition(".")[0] == "obstore"]:
        del sys.modules[name]
    with tempfile.TemporaryDirectory() as folder:
        spec = importlib.util.spec_from_file_location(_LIBRARY, shutil.copy(original, folder))
        assert spec is not None and spec.loader is not None
        sys.modules[_LIBRARY] = library = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(library)
    library.__file__ = original  # for a fork of this fork


def _note_fork() -> None:
    global _inherited, _loading
    _inherited, _loading = _LIBRARY in sys.modules, threading.Lock()


os.register_at_fork(after_in_child=_note_fork)
