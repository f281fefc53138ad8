"""Processes that run a test's functions as the ranks of a job."""

import contextlib
import io
import os
import pickle
import sys
import time
import unittest
from collections.abc import Callable
from multiprocessing.connection import wait
from types import ModuleType
from typing import Any, TypeVar

from disttune.testing.processes import Processes
from disttune.testing.rank import Reply, Task

BACKENDS = ("mpi", "gloo")
DEFAULT_TIMEOUT_S = 120.0

_MOST_RESETS = 500  # each `init` takes a communicator for good, and MPICH has about 2,000
_GRACE_S = 0.5  # after a failure: the first to report it may only have lost a peer, which has the cause

Result = TypeVar("Result")


class RankError(AssertionError):
    """A rank raised, died or ran out of time. The message has the ranks' tracebacks and output."""


class RankPool:
    """Local processes that form a job. They start at the first `run`, and again after one that failed.

    Args:
        size: The number of ranks.
        backend: "mpi" for the workers of an `MPIPoolExecutor`, or "gloo" for processes with a default process group.
        timeout_s: The limit on one `run`, not counting the start.

    >>> with disttune.testing.RankPool(2, "gloo") as pool:
    ...     pool.run(lambda k: disttune.init().rank + k, 10)
    [10, 11]
    """

    def __init__(self, size: int, backend: str, timeout_s: float = DEFAULT_TIMEOUT_S) -> None:
        from disttune.comm.communicator import check_seconds
        from disttune.comm.mapping import check_count

        check_count(size, "size")
        if backend not in BACKENDS:
            raise ValueError(f"unknown backend {backend!r}: use one of {', '.join(BACKENDS)}")
        self.size, self.backend, self.timeout_s = size, backend, check_seconds(timeout_s, "timeout_s")
        self.test_module: ModuleType | None = None  # which pytest may have imported from outside `sys.path`
        self._processes: Processes | None = None
        self._resets, self._is_due_for_reset = 0, True

    def run(self, function: Callable[..., Result], /, *args: Any, **kwargs: Any) -> list[Result]:
        """Call `function` with `args` and `kwargs` on every rank, and return the results in the order of the ranks.

        All of these are pickled, so a rank changes only its own copies. It has the caller's working directory,
        `sys.path` and environment variables, and what it prints is printed here. A failure raises `RankError`.
        """
        __tracebackhide__ = True
        call = _pickled((function, args, kwargs))
        self._resets += self._is_due_for_reset
        if self._is_due_for_reset and (processes := self._processes):
            # An idle rank sends nothing, so there is only something to read if it has died since the last test.
            if wait(list(processes.connections.values()), 0):
                self._processes = None
                processes.kill()
            elif not self._resets % _MOST_RESETS:
                self.close()
        processes = self._processes = self._processes or Processes(self.size, self.backend)
        try:
            if not processes.connections and (failure := processes.start()):
                raise RankError(failure)
            module = (self.test_module.__name__, str(self.test_module.__file__)) if self.test_module else None
            task = Task(call, self._resets, processes.changed_variables(), module, os.getcwd(), sys.path)
            self._is_due_for_reset = False
            replies = self._replies(processes, pickle.dumps(task))
            if len(replies) < self.size or any(reply.error for reply in replies.values()):
                raise self._error(processes, replies)
        except BaseException:
            # The others may be waiting for the rank that failed, or have left messages that the next test would read.
            self._processes = None
            processes.kill()
            raise
        for rank in range(self.size):
            sys.stdout.writelines(f"[rank {rank}] {line}\n" for line in processes.new_output(rank).splitlines())
        return [pickle.loads(replies[rank].result) for rank in range(self.size)]

    def reset(self) -> None:
        """The next `run` finds a new tuner on each rank, and with gloo a new process group."""
        self._is_due_for_reset = True

    def close(self) -> None:
        """End the processes."""
        processes, self._processes = self._processes, None
        if processes is not None:
            processes.stop()

    def __enter__(self) -> "RankPool":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _replies(self, processes: Processes, task: bytes) -> dict[int, Reply]:
        """In the order of their coming. Those of ranks that are still running are missing."""
        waiting = {connection: rank for rank, connection in processes.connections.items()}
        for connection in waiting:
            with contextlib.suppress(OSError):  # reading from it will show that it has died
                connection.send_bytes(task)
        replies: dict[int, Reply] = {}
        deadline = time.monotonic() + self.timeout_s
        while waiting and (ready := wait(list(waiting), max(deadline - time.monotonic(), 0))):
            for connection in [connection for connection in waiting if connection in ready]:
                try:
                    reply = connection.recv()
                except (EOFError, OSError):
                    reply = Reply(error="died")
                replies[waiting.pop(connection)] = reply
                if reply.error:
                    deadline = min(deadline, time.monotonic() + _GRACE_S)
        return replies

    def _error(self, processes: Processes, replies: dict[int, Reply]) -> Exception:
        from disttune.comm import name_ranks

        failed = {rank: reply for rank, reply in replies.items() if reply.error}
        if failed and all(reply.skip is not None for reply in failed.values()):
            return unittest.SkipTest(str(next(iter(failed.values())).skip))  # which pytest obeys too
        running = [rank for rank in range(self.size) if rank not in replies]
        if not failed:
            processes.print_stacks(running)
        alike: dict[tuple[str, str], list[int]] = {}
        has_cause = not all(reply.is_secondary for reply in failed.values())
        for rank, reply in sorted(failed.items(), key=lambda item: item[1].is_secondary):
            alike.setdefault((reply.error, "" if has_cause and reply.is_secondary else reply.traceback), []).append(
                rank
            )
        parts = [f"{name_ranks(ranks)} {error}\n\n{traceback}" for (error, traceback), ranks in alike.items()]
        if running:
            how = "had to be stopped" if failed else f"didn't finish within timeout_s, {self.timeout_s:g} s"
            parts.append(f"{name_ranks(running)} {how}")
        outputs = {f"rank {rank}": processes.new_output(rank) for rank in range(self.size)}
        outputs["the launcher"] = processes.new_output(None)
        parts += [f"Output of {whose}:\n{output}" for whose, output in outputs.items() if output.strip()]
        return RankError("\n\n".join(part.rstrip() for part in parts))


def _pickled(value: Any) -> bytes:
    import cloudpickle
    import torch

    from disttune.isolation.reducers import reduce

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, obj: Any) -> Any:
            # Tensors are copied, and not shared as with an isolated worker.
            return (not isinstance(obj, torch.Tensor) and reduce(obj)) or super().reducer_override(obj)

    Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()
