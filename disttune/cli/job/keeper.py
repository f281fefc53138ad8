"""A program that copies a rank's output to a file. It outlives the rank, and shows the file if that was killed.

Its stdin is the output, and its stdout a socket to the rank. It imports nothing of disttune, so it starts at once.
"""

import contextlib
import os
import select
import signal
import sys

FLUSH, END = b"f", b"e"
_MOST_BYTES = 16 << 20  # then the older half goes
_PIPE_BYTES = 1 << 20  # more than a pipe holds


def _copy(file: int) -> bool:
    """All that the pipe has now. Returns whether more may come."""
    with contextlib.suppress(OSError):  # it has nothing, or the disk is full, which mustn't stop the script
        if not (text := os.read(0, _PIPE_BYTES)):
            return False
        if (size := os.fstat(file).st_size) > _MOST_BYTES:
            text = b"[earlier output was dropped]\n" + os.pread(file, _MOST_BYTES // 2, size - _MOST_BYTES // 2) + text
            os.ftruncate(file, 0)
        os.write(file, text)
    return True


def _keep(path: str, heading: str) -> None:
    file, sources = os.open(path, os.O_RDWR | os.O_APPEND), [0, 1]
    os.set_blocking(0, False)
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):  # a scheduler sends them to all of a job's processes
        signal.signal(number, signal.SIG_IGN)
    if os.fork():  # so that a script which waits for its children doesn't wait for this one
        return
    while sources:  # the script's children may go on writing after it
        ready = select.select(sources, [], [])[0]
        if 0 in sources and not _copy(file):
            sources.remove(0)
        if 1 not in ready:
            continue
        request = b""
        with contextlib.suppress(OSError):
            if (request := os.read(1, 1)) == FLUSH:
                os.write(1, FLUSH)
        if request == FLUSH:
            continue
        with contextlib.suppress(OSError), open(2, "wb") as stderr:  # a launcher waits until that is closed
            if request != END and (size := os.fstat(file).st_size):
                stderr.write(os.fsencode(f"{heading}\n") + os.pread(file, size, 0))
            elif request != END:
                os.unlink(path)
        sources.remove(1)


if __name__ == "__main__":
    _keep(*sys.argv[1:])
