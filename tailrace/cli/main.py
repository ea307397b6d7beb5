"""The `tailrace` command."""

import atexit
import contextlib
import gc
import io
import os
import sys
import warnings
from collections.abc import Iterator, Sequence

from tailrace.cli.output import printable, show
from tailrace.cli.parser import parse
from tailrace.engine.errors import ModelError
from tailrace.jobs.core.errors import InputError
from tailrace.store.errors import StoreError

_STOPPED = 130


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. Without `argv` it is the whole process."""
    if argv is not None:
        return _run(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    warnings.showwarning = lambda message, *_, **__: _say(str(message))
    # Importing torch and transformers makes millions of objects that stay: search those seldom.
    gc.set_threshold(5_000, 10, 1_000)
    try:
        try:
            status = _run(sys.argv[1:])
        finally:
            gc.freeze()  # or the exit would search them all
            sys.stdout.flush()
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # the exit flushes again
        return 141
    if status == _STOPPED:  # Python would wait for every thread that is still at work
        atexit._run_exitfuncs()
        os._exit(status)
    return status


def _run(argv: Sequence[str]) -> int:
    run, typed, as_json = parse(argv)
    try:
        # Standard output is for the report alone, whatever a library prints.
        with _starting(), contextlib.redirect_stdout(sys.stderr):
            report = run(typed)
    except (InputError, ModelError, StoreError) as error:
        _say(str(error))
        return 1
    except OSError as error:
        _say(f"{error.filename}: {error.strerror}." if error.filename else str(error))
        return 1
    except KeyboardInterrupt:
        print(file=sys.stderr)
        _say("stopped. Run the same command again to resume.")
        return _STOPPED
    show(report if as_json else getattr(report, "for_people", report), as_json=as_json)
    return 1 if report.get("ok") is False else 0


@contextlib.contextmanager
def _starting() -> Iterator[None]:
    """A sign of life while torch is imported. The next line is written over it."""
    terminal = sys.stderr.isatty()
    print("starting…\r" * terminal, end="", file=sys.stderr, flush=True)
    try:
        yield
    finally:
        print("\x1b[K" * terminal, end="", file=sys.stderr, flush=True)


def _say(message: str) -> None:
    print("tailrace:", "\n".join(map(printable, message.split("\n"))), file=sys.stderr)
