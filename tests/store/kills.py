"""Killing a writer between any two changes that it makes to the disk."""

import contextlib
import itertools
import os
from unittest import mock

CHANGES = ("writev", "fsync", "link", "unlink", "mkdir")  # how a store changes the disk


class Killed(BaseException):
    pass


@contextlib.contextmanager
def killed_after(n_calls):
    """The disk sees `n_calls` changes, half of one more, and then nothing: not even cleaning up."""
    calls = itertools.count()

    def wrap(name, real):
        def call(*args, **keywords):
            number = next(calls)
            if number < n_calls:
                return real(*args, **keywords)
            if number == n_calls and name == "writev":
                data = b"".join(args[1])
                os.write(args[0], data[: len(data) // 2])
            raise Killed

        return call

    patches = {name: wrap(name, getattr(os, name)) for name in CHANGES}
    with mock.patch.multiple(os, **patches), contextlib.suppress(Killed):
        yield
