"""What the script prints on the ranks after the first. It waits in a file, and is shown if the job fails."""

import contextlib
import io
import os
import socket
import subprocess
import sys
import tempfile
import threading
from collections import deque

from disttune.cli import terminal
from disttune.cli.job import keeper
from disttune.cli.job.script import flush_streams

_LAST_LINES = 20  # of a rank that was only stopped, and has probably printed what rank 0 has
_FLUSH_LIMIT_S = 1.0


class HeldOutput:
    """It takes over the descriptors, so that native code and child processes are held back too.

    They become a pipe, since whoever opens `/dev/stderr`, as in `echo >/dev/stderr`, would empty a file.
    """

    def __init__(self, rank: int) -> None:
        self.has_failed = False  # this rank itself
        self._rank, self._lock = rank, threading.Lock()
        self._originals: dict[int, int] = {}

    def start(self) -> None:
        if sys.__stdout__ is None or sys.__stderr__ is None:  # it was closed, and its number may be a connection's now
            return
        flush_streams()
        self._file, self._path = tempfile.mkstemp(".log", f"disttune-rank{self._rank}-")
        (reader, writer), (self._to_keeper, to_rank) = os.pipe(), socket.socketpair()
        self._to_keeper.settimeout(_FLUSH_LIMIT_S)
        heading = f"{terminal.PREFIX}rank {self._rank} was ended. Its output, which is also in {self._path}:"
        command = [sys.executable, "-P", "-S", keeper.__file__, self._path, heading]
        with to_rank:
            subprocess.run(command, stdin=reader, stdout=to_rank.fileno(), start_new_session=True, check=True)
        os.close(reader)
        os.register_at_fork(after_in_child=self._let_go)
        self._originals = {number: os.dup(number) for number in (1, 2)}
        terminal.own_stream = open(os.dup(2), "w", errors="backslashreplace")  # noqa: SIM115, for the process's life
        for number in self._originals:
            os.dup2(writer, number)
        os.close(writer)
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(line_buffering=True)  # a crash loses the buffer

    @property
    def has_any(self) -> bool:
        with self._lock:
            if not self._originals:
                return False
            self._flush()
            return os.fstat(self._file).st_size > 0

    def end(self, *, shows: bool) -> None:
        """Later output goes where it did before. Any thread may call, also again."""
        with self._lock, contextlib.suppress(OSError):
            if not self._originals:
                return
            self._flush()
            while self._originals:
                number, original = self._originals.popitem()
                os.dup2(original, number)
            if not shows or self._show():
                os.unlink(self._path)
            self._to_keeper.send(keeper.END)

    def _flush(self) -> None:
        flush_streams()
        with contextlib.suppress(OSError):
            self._to_keeper.send(keeper.FLUSH)
            self._to_keeper.recv(1)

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
            self._to_keeper.close()
            for descriptor in self._originals.values():
                os.close(descriptor)
        self._originals, self._lock = {}, threading.Lock()
