"""Ending the command on every rank when one fails: within seconds, with one cause, and the entries saved.

A rank may be blocked in the model's own collective, so threads do the work, and it finishes with `os._exit`.
"""

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple, NoReturn

from disttune.cli.terminal import say
from disttune.comm import Address, DistributedError, Post

_ADDRESS = ("command", "ending")
_FAILED, _STOP, _STOPPED, _EXIT = range(4)
_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_UNWIND_S = 1.0  # for the script's own `finally` blocks, after a signal
_ECHO_S = 0.5
_RANK_0_S = 5.0


class Cause(NamedTuple):
    text: str
    status: int = 1
    is_echo: bool = False  # another rank's failure may lie behind it


class Interrupted(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        super().__init__(signal.Signals(number).name)
        self.number = number


def interruption(rank: int, number: int) -> Cause:
    return Cause(f"rank {rank} was interrupted by {signal.Signals(number).name}", 128 + number)


class Ending:
    """`wind_up` stops this rank's output and saving. Rank 0 calls it last, and it then returns what to add."""

    def __init__(self, post: Post, wind_up: Callable[[], str]) -> None:
        self._post, self._wind_up = post, wind_up
        self._causes: list[Cause] = []
        self._stopped = {post.rank}
        self._exit_status: int | None = None
        self._told_to_stop = False
        self._once = threading.Lock()
        post.listen(_ADDRESS, self._hear)

    def catch_signals(self) -> None:
        # Python runs handlers only between bytecodes of the main thread. The wakeup pipe is written at once.
        reader, writer = os.pipe()
        os.set_blocking(writer, False)
        signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        for number in _SIGNALS:
            signal.signal(number, self._interrupt)
        os.register_at_fork(after_in_child=self._release_signals)
        threading.Thread(target=self._watch_signals, args=(reader,), name="disttune-signals", daemon=True).start()

    def fail(self, cause: Cause | None) -> NoReturn:
        if cause is not None:
            self._causes.append(cause)
        self._once.acquire()  # a second caller waits here for the exit
        try:
            if self._post.rank == 0:
                self._lead()
            else:
                self._follow()
        finally:
            self._exit()

    def _lead(self) -> None:
        self._send(_STOP)
        self._await(lambda: len(self._stopped) == self._post.size and not self._cause().is_echo, _ECHO_S)
        self._report(self._wind_up())

    def _follow(self) -> None:
        if self._causes:
            self._send(_FAILED, self._cause(), to=0)
        self._await(lambda: self._told_to_stop or self._exit_status is not None, _RANK_0_S)
        self._wind_up()
        if self._told_to_stop:
            self._send(_STOPPED, to=0)
            self._await(lambda: self._exit_status is not None, 2 * _RANK_0_S)
        if self._exit_status is None:  # rank 0 is stuck or gone
            self._report("")
        elif self._post.transport.can_abort_job:
            time.sleep(1.0)  # one abort is enough, and each prints a line

    def _report(self, addition: str) -> None:
        cause = self._cause()
        self._exit_status = cause.status
        say(cause.text)
        if addition:
            say(addition)
        self._await(self._send(_EXIT, cause.status), _ECHO_S)

    def _cause(self) -> Cause:
        return min(self._causes, key=lambda cause: cause.is_echo, default=Cause("rank 0 ended the job"))

    def _exit(self) -> NoReturn:
        status = self._exit_status or 1
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        if self._post.size > 1 and self._post.transport.can_abort_job:
            time.sleep(0.1)  # the launcher drops output that it hasn't forwarded
            with contextlib.suppress(Exception):
                self._post.transport.abort_job(status)
        os._exit(status)

    def _hear(self, _: Address, sender: int, letter: tuple[int, Any]) -> None:
        kind, content = letter
        if kind == _FAILED:
            self._causes.append(content)
        elif kind == _STOPPED:
            self._stopped.add(sender)
        elif kind == _STOP:
            self._told_to_stop = True
        else:
            self._exit_status = content
        if not self._once.locked():
            threading.Thread(target=self.fail, args=(None,), name="disttune-ending").start()

    def _send(self, kind: int, content: Any = None, to: int | None = None) -> Callable[[], bool]:
        try:
            return self._post.send(range(self._post.size) if to is None else [to], _ADDRESS, (kind, content), last=True)
        except DistributedError:
            return lambda: True

    def _await(self, condition: Callable[[], bool], limit_s: float) -> None:
        with contextlib.suppress(DistributedError):
            self._post.deliver(condition, limit_s)

    def _interrupt(self, number: int, _: FrameType | None) -> None:
        if not self._once.locked():
            raise Interrupted(number)

    def _watch_signals(self, reader: int) -> None:
        while (number := os.read(reader, 1)[0]) not in _SIGNALS:
            pass
        self._causes.append(interruption(self._post.rank, number))
        time.sleep(_UNWIND_S)
        self.fail(None)

    @staticmethod
    def _release_signals() -> None:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
