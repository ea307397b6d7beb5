"""Clears away a private Ray when the process that started it ends, however it ends.

Left alone after a SIGKILL, Ray's agents would live on for a minute, and its folder for ever.
Run as a script, with the folder and the ids of Ray's processes. It waits on its standard input.
"""

import contextlib
import select
import shutil
import sys

import psutil


def main(folder: str, pids: list[int]) -> None:
    # A psutil.Process knows its start time, so an id that was given out again is never signalled.
    known: set[psutil.Process] = set()
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            known.add(psutil.Process(pid))
    roots, has_ended = list(known), False
    while not has_ended:
        known = {process for process in known if process.is_running()}
        for root in roots:  # once a parent has died, its children can no longer be found
            with contextlib.suppress(psutil.Error):
                known.update(root.children(recursive=True))
        has_ended = bool(select.select([sys.stdin], [], [], 1)[0])
    for process in known:
        with contextlib.suppress(psutil.Error):
            process.kill()
    psutil.wait_procs(known, timeout=0.2)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(sys.argv[1], list(map(int, sys.argv[2:])))
