"""Compiling in other processes, while the program goes on.

They are forked, so they see a kernel, its globals and Triton's settings exactly as the program does, and import
nothing. All that they leave is in Triton's disk cache. Nothing depends on them: what they haven't compiled when a race
needs it, the race compiles.
"""

import contextlib
import functools
import os
import select
import signal
import socket
from collections.abc import Callable, Sequence
from typing import NamedTuple

from disttune.timing.claims import try_claim
from disttune.timing.cores import compile_cores
from disttune.timing.forks import LONGEST_S, NICENESS, end_manager, fork, start_manager

_POLL_MS = 30
_MOST_JOBS = 2048  # their numbers fit the smallest pipe


class Job(NamedTuple):
    claim: str  # equal for jobs that make the same thing
    run: Callable[[], object]


class CompilePool:
    """Runs the `urgent` jobs at once, and the `others` on the cores that no other pool of this host is using."""

    def __init__(self, urgent: Sequence[Job], others: Sequence[Job], set_up: Callable[[], None]) -> None:
        self._owner = os.getpid()
        self._link, theirs = socket.socketpair()  # each side sees the other's end
        # Ranks that have the same miss need only one pool.
        claim = try_claim(" ".join(["pool", *sorted(job.claim for job in others or urgent)]))
        with theirs, claim or contextlib.nullcontext(), contextlib.suppress(OSError):
            if claim is not None:
                start_manager(functools.partial(_manage, theirs, urgent, others[:_MOST_JOBS]), (theirs, claim), set_up)

    def close(self) -> None:
        """Ends what is still running."""
        end_manager(self._link, self._owner)


def _manage(link: socket.socket, urgent: Sequence[Job], others: Sequence[Job]) -> None:
    workers = {fork(functools.partial(_run, job)) for job in urgent}
    queue, end = os.pipe()
    os.write(end, b"".join(index.to_bytes(2, "little") for index in range(len(others))))
    os.set_blocking(queue, False)
    waiting, ending, cores = select.poll(), select.poll(), compile_cores()
    waiting.register(queue, select.POLLIN)
    ending.register(link, select.POLLIN)
    while workers or waiting.poll(0):
        for core in cores:
            if waiting.poll(0) and (slot := try_claim(f"core {core}")) is not None:
                with slot:
                    workers.add(fork(functools.partial(_work, queue, others)))
        if ending.poll(_POLL_MS):
            break
        workers = {pid for pid in workers if os.waitpid(pid, os.WNOHANG)[0] == 0}


def _work(queue: int, jobs: Sequence[Job]) -> None:
    os.nice(NICENESS)
    with contextlib.suppress(BlockingIOError):
        while True:
            _run(jobs[int.from_bytes(os.read(queue, 2), "little")])


def _run(job: Job) -> None:
    signal.alarm(LONGEST_S)
    if (claim := try_claim(job.claim)) is not None:
        with claim, contextlib.suppress(Exception):  # the race meets the error again, and reports it
            job.run()
