"""Noticing Ctrl-C and SIGTERM, whatever the main thread is doing."""

import contextlib
import ctypes
import faulthandler
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NoReturn

_DEFAULTS: dict[int, Any] = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}
_LAST_WORDS_S = 10.0


class Interrupted(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        super().__init__(signal.Signals(number).name)
        self.number = number


class SignalWatch:
    """Calls `on_signal` from a thread of its own, for the first signal, even if the script has its own handlers."""

    def __init__(self, on_signal: Callable[[int], None]) -> None:
        self._on_signal = on_signal
        self._raises = False
        self._received: int | None = None
        self._before_fork = threading.local()

    def start(self) -> None:
        # Python runs handlers only between bytecodes of the main thread. The pipe is written at once.
        reader, self._writer = os.pipe()
        os.set_blocking(self._writer, False)
        self._install()
        # A child that is terminated straight after the fork would write to the pipe, and so end the whole job.
        os.register_at_fork(before=self._hold, after_in_parent=self._let_through, after_in_child=self._release)
        threading.Thread(target=self._watch, args=(reader,), name="disttune-signals", daemon=True).start()

    def _install(self) -> None:
        signal.set_wakeup_fd(self._writer, warn_on_full_buffer=False)
        for number in _DEFAULTS:
            signal.signal(number, self._handle)

    @contextlib.contextmanager
    def raising(self) -> Iterator[None]:
        """A signal raises `Interrupted` in the block, and again at its end if the script caught it."""
        self._raises = True
        try:
            self._raise_if_received()
            yield
            self._raise_if_received()
        finally:
            self._raises = False

    def _raise_if_received(self) -> None:
        if self._received is not None:
            raise Interrupted(self._received)

    def _handle(self, number: int, _: FrameType | None) -> None:
        self._received = self._received or number
        if self._raises:
            self._raises = False  # Ctrl-C comes twice, from the terminal and from the launcher
            raise Interrupted(number)

    def _watch(self, reader: int) -> None:
        while (number := os.read(reader, 1)[0]) not in _DEFAULTS:
            pass
        self._received = self._received or number
        self._on_signal(number)

    def _hold(self) -> None:
        self._before_fork.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _DEFAULTS)

    def _let_through(self) -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, self._before_fork.mask)

    def _release(self) -> None:
        signal.set_wakeup_fd(-1)
        for number, default in _DEFAULTS.items():
            if signal.getsignal(number) == self._handle:
                signal.signal(number, default)
        self._let_through()


class TerminationWatch(SignalWatch):
    """Calls `on_signal` just before SIGTERM ends the process. A script that has its own handler is left to that."""

    def _install(self) -> None:
        signal.signal(signal.SIGTERM, self._handle)
        # Unlike a wakeup pipe, this stops being written once the script has set a handler.
        faulthandler.register(signal.SIGTERM, self._writer, all_threads=False, chain=True)

    def _handle(self, number: int, _: FrameType | None) -> None:
        if signal.getsignal(number) == self._handle:  # the script's handler may call the one that it replaced
            os.write(self._writer, b"\n")
            time.sleep(_LAST_WORDS_S)  # the script must not go on, but it may hold a lock that the thread needs
            _terminate()

    def _watch(self, reader: int) -> None:
        os.read(reader, 1)
        try:
            self._on_signal(signal.SIGTERM)
        finally:
            _terminate()


def _terminate() -> NoReturn:
    ctypes.CDLL(None).signal(signal.SIGTERM, None)  # SIG_DFL, which Python lets only the main thread set
    signal.raise_signal(signal.SIGTERM)
    os._exit(128 + signal.SIGTERM)  # a container's first process survives that
