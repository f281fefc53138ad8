"""Starting and ending the forked processes that compile."""

import contextlib
import functools
import gc
import os
import signal
import socket
import warnings
from collections.abc import Callable, Iterable

NICENESS = 10  # the program and its urgent compilations come first, but a busy host must not starve a claim's holder
LONGEST_S = 100  # a forked process waits for ever on a lock that another thread held
_ENDING_S = 5.0


def may_fork() -> bool:
    """Some network drivers forbid it, and their users have switched the background compiling off."""
    return not os.environ.get("DISTTUNE_NO_OVERLAP")


def fork(main: Callable[[], object]) -> int:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # about threads, which `LONGEST_S` allows for
        pid = os.fork()
    if pid == 0:
        try:
            main()
        finally:
            os._exit(0)
    return pid


def start_manager(manage: Callable[[], object], keep: Iterable[socket.socket], set_up: Callable[[], None]) -> None:
    """Its process group holds the workers and the ptxas and gcc that they start, and is killed when `manage` ends."""

    def main() -> None:
        os.setpgid(0, 0)
        try:
            _leave_program({each.fileno() for each in keep})
            set_up()
            manage()
        finally:
            os.killpg(0, signal.SIGKILL)

    # A grandchild, so that a program which waits for any of its children isn't given this one.
    os.waitpid(fork(functools.partial(fork, main)), 0)


def end_manager(link: socket.socket, owner: int) -> None:
    """The process at the other end of `link` ends with its workers, if this is the `owner` that started it."""
    with link, contextlib.suppress(OSError):
        if os.getpid() == owner:
            link.shutdown(socket.SHUT_WR)
            link.settimeout(_ENDING_S)
            link.recv(1)


def _leave_program(keep: set[int]) -> None:
    gc.freeze()  # collecting the program's objects could call into CUDA, or delete its files
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)) or number in (signal.SIGALRM, signal.SIGCHLD):
            signal.signal(number, signal.SIG_DFL)
    # Its locks and connections must end with it, and its buffers be written once. Their numbers stay taken.
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in set(map(int, os.listdir("/proc/self/fd"))) - keep - {nothing}:
        os.dup2(nothing, descriptor, inheritable=descriptor <= 2)
