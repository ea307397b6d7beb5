"""Triton launchers without a GPU: compile what they launch, or run it in the interpreter.

Both take the real launcher with CPU tensors, so its own tile sizes and arguments are checked.
"""

import contextlib
import re
import subprocess
import tempfile
from types import SimpleNamespace
from unittest.mock import patch

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

# The most shared memory that one block may use on an A100 and on an H100.
SHARED_BYTES = {80: 163 * 1024, 90: 227 * 1024}
ARCHS = list(SHARED_BYTES)


def resources(cubin):
    """{"REG": registers a thread, "STACK": bytes a thread, ...} of a one-kernel cubin."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return {name: int(size) for name, size in re.findall(r"(REG|STACK|LOCAL):(\d+)", report)}


def assert_no_spills(cubin, name):
    # A spilled register, or an array indexed at run time, lives in the stack frame.
    used = resources(cubin)
    assert used["STACK"] == used["LOCAL"] == 0, f"{name} spills: {used}"


@contextlib.contextmanager
def compiling(arch):
    """Inside, a launch compiles its kernel for sm_`arch` and does not run it.

    Yields the list of compiled kernels. Fails if one spills or outgrows shared memory.
    """
    kernels, run = [], JITFunction.run
    driver = SimpleNamespace(
        get_current_device=lambda: f"sm_{arch}",
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", arch, 32),
    )

    def compile_only(self, *args, warmup, **kwargs):
        kernels.append(run(self, *args, warmup=True, **kwargs))

    with (
        patch.object(triton.runtime.driver, "_active", driver),
        patch.object(JITFunction, "run", compile_only),
    ):
        yield kernels
    assert kernels, "nothing was launched"
    for kernel in kernels:
        assert_no_spills(kernel.asm["cubin"], f"{kernel.name} for sm_{arch}")
        assert kernel.metadata.shared <= SHARED_BYTES[arch], kernel.name


@contextlib.contextmanager
def interpreting():
    """Inside, a launch runs in Triton's interpreter, as under TRITON_INTERPRET=1.

    That variable is read on import, and would keep the rest of the process from compiling.
    """
    builder, patch_lang, scopes = interpreter.interpreter_builder, interpreter._patch_lang, {}
    dot = builder.create_dot

    def launch(self, *args, **kwargs):
        interpreter.InterpretedFunction(self.fn).run(*args, **kwargs)

    def call(self, *args, **kwargs):
        return interpreter.InterpretedFunction(self.fn)(*args, **kwargs)

    def patch_once(fn):
        # The interpreter patches the language at every call, slowly, and undoes only some of it.
        if fn.__module__ not in scopes:
            scopes[fn.__module__] = patch_lang(fn)
        return SimpleNamespace(restore=lambda: None)

    def widened_dot(a, b, *rest):
        # The interpreter would multiply bfloat16's bits as integers.
        return dot(builder.cast_impl(a, tl.float32), builder.cast_impl(b, tl.float32), *rest)

    try:
        with (
            patch.object(JITFunction, "run", launch),
            patch.object(JITFunction, "__call__", call),
            patch.object(interpreter, "_patch_lang", patch_once),
            patch.object(builder, "create_dot", widened_dot),
        ):
            yield
    finally:
        for scope in reversed(scopes.values()):
            scope.restore()
