"""What the script prints on the ranks after the first. It waits in a file, and is shown if the job fails."""

import contextlib
import io
import os
import subprocess
import sys
import tempfile
import threading
from collections import deque

from disttune.cli import terminal
from disttune.cli.job.script import flush_streams

_LAST_LINES = 20  # of a rank that was only stopped, and has probably printed what rank 0 has
# A rank that crashes or is killed can't show anything. This outlives it, and then gets no line from it.
_KEEPER = """exec 3<&0
(read -r _ <&3 || if [ -s "$1" ]; then printf '%s\\n' "$2"; cat "$1"; else rm -f "$1"; fi) >&2 &"""


class HeldOutput:
    """It takes over the descriptors, so that native code and child processes write to the file too."""

    def __init__(self, rank: int) -> None:
        self.has_failed = False  # this rank itself
        self._rank, self._lock = rank, threading.Lock()
        self._originals: dict[int, int] = {}

    def start(self) -> None:
        if sys.__stdout__ is None or sys.__stderr__ is None:  # it was closed, and its number may be a connection's now
            return
        flush_streams()
        self._file, self._path = tempfile.mkstemp(".log", f"disttune-rank{self._rank}-")
        reader, self._to_keeper = os.pipe()
        heading = f"{terminal.PREFIX}rank {self._rank} was ended. Its output, which is also in {self._path}:"
        keeper = ["/bin/sh", "-c", _KEEPER, "sh", self._path, heading]
        subprocess.run(keeper, stdin=reader, start_new_session=True, check=True)
        os.close(reader)
        os.register_at_fork(after_in_child=self._let_go)
        self._originals = {number: os.dup(number) for number in (1, 2)}
        terminal.own_stream = open(os.dup(2), "w", errors="backslashreplace")  # noqa: SIM115, for the process's life
        for number in self._originals:
            os.dup2(self._file, number)
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(line_buffering=True)  # a crash loses the buffer

    @property
    def has_any(self) -> bool:
        flush_streams()
        return bool(self._originals) and os.fstat(self._file).st_size > 0

    def end(self, *, shows: bool) -> None:
        """Later output goes where it did before. Any thread may call, also again."""
        with self._lock, contextlib.suppress(OSError):
            if not self._originals:
                return
            flush_streams()
            while self._originals:
                number, original = self._originals.popitem()
                os.dup2(original, number)
            if not shows or self._show():
                os.unlink(self._path)
            os.write(self._to_keeper, b"\n")

    def _show(self) -> bool:
        """Returns whether that was all of it."""
        with open(self._path, "rb") as file, open(2, "wb", closefd=False) as stderr:
            text = b"".join(deque(file, None if self.has_failed else _LAST_LINES))
            is_all = len(text) == file.tell()
            heading = "output" if is_all else f"last {_LAST_LINES} lines (all are in {self._path})"
            if text:
                heading = f"{terminal.PREFIX}rank {self._rank}'s {heading}:\n"
                stderr.write(os.fsencode(heading) + text.removesuffix(b"\n") + b"\n")
        return is_all

    def _let_go(self) -> None:
        """Or the keeper would wait for the forked child too."""
        if self._originals:
            for descriptor in (self._to_keeper, *self._originals.values()):
                os.close(descriptor)
        self._originals, self._lock = {}, threading.Lock()
