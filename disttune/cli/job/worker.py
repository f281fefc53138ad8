"""One process's part in `tune` or `run`: the command's own, or that of a worker which the program has started."""

import atexit
import contextlib
import functools
import logging
import os
import threading
from typing import TYPE_CHECKING

from disttune import startup
from disttune.cache import CacheError
from disttune.cli.job.logged_misses import missed_buckets
from disttune.cli.job.progress import Progress
from disttune.cli.job.relay import WarningRelay
from disttune.cli.job.reports import Report
from disttune.comm import Communicator, DistributedError, Mapping
from disttune.comm.communicator import DEFAULT_TIMEOUT_S
from disttune.comm.workers import connect_workers
from disttune.log import logger
from disttune.measure import progress
from disttune.session.findings import CheckAll
from disttune.session.summary import RunSummary

if TYPE_CHECKING:
    from disttune.serving.miss_log import MissLog
    from disttune.session.scope import Scope
    from disttune.tuner import AutoTuner

_NO_COMMAND = (
    "this process isn't covered by the disttune command that started it, which has ended or is on another host"
)
_APART = "the workers don't share their searches, because %s"

# Those of a forked child's ancestors stay here too, since collecting them would close their scopes.
_workers: dict[int, "Worker"] = {}


def this_process() -> "Worker":
    assert startup.job is not None
    return _workers.get(os.getpid()) or Worker(startup.job)


class Worker:
    """The command passes its `comm`. Nothing here imports torch before the program has asked for the tuner."""

    def __init__(self, job: startup.Job, comm: Communicator | None = None) -> None:
        self.job = job
        self.progress = Progress(comm.rank if comm else 0, may_redraw=comm is not None)
        self.tuner: AutoTuner | None = None
        self.scope: Scope | None = None
        self.misses: MissLog | None = None
        self._comm, self._process = comm, os.getpid()
        self._alone, self._in_group = contextlib.ExitStack(), contextlib.ExitStack()
        self._lock = threading.RLock()
        _workers[self._process] = self

    def open(self, tuner: "AutoTuner") -> None:
        """Enter the command's `autotune` block, once. That is collective among the command's own ranks."""
        with self._lock:
            if self.tuner is not None:
                return
            self.tuner = tuner
            try:
                if self._comm is not None or os.path.isdir(self.job.folder):
                    self._open(tuner)
                else:
                    logger.warning(_NO_COMMAND)
            except BaseException:
                self.tuner = None
                raise
            tuner.scopes.opener = None

    def share_with_group(self) -> None:
        """After `init_process_group`."""
        import torch.distributed as dist

        from disttune.tuner import AutoTuner

        self.open(tuner := AutoTuner.get())
        self.leave_group()
        state, size, job = tuner.state, dist.get_world_size(), self.job
        has_no_store = dist.get_backend() in ("fake", "mpi")
        if self.scope is None or state.comm.world_size > 1 or size == 1 or has_no_store:
            return
        try:
            mapping = Mapping(size, dist.get_rank(), job.tp or max(size // job.pp, 1), job.pp)
            if (comm := connect_workers(job.folder, mapping, job.timeout or DEFAULT_TIMEOUT_S)) is None:
                raise DistributedError("not all of their process group runs under the command")
            state.attach(mapping, comm)
            # Loading together gives each its own entries, and has them agree on those of collective ops.
            with self._block(implicit=False) as scope:
                scope.session.abandon()
        except (CacheError, DistributedError, ValueError) as error:
            state.attach(Mapping(), Communicator())
            logger.warning(_APART, error)
            return
        state.is_implicit, self.progress.rank = True, comm.rank
        if job.tunes:
            self._in_group.enter_context(self.scope.session.sharing())
        if self.misses is not None:
            self.misses.warns = comm.rank == 0

    def leave_group(self) -> None:
        """Waits for no one, since an engine stops its workers in any order."""
        self._in_group.close()
        if self.tuner is not None and self.tuner.state.is_implicit:
            self.tuner.state.attach(Mapping(), Communicator())

    def close(self, workers: list[RunSummary]) -> None:
        """For the command. Collective among its ranks."""
        self.leave_group()
        if self.scope is not None:
            self.scope.session.adopt(workers)
        self._alone.close()

    def _open(self, tuner: "AutoTuner") -> None:
        job, state, comm = self.job, tuner.state, self._comm
        is_first = comm is None or comm.rank == 0
        state.isolate_s = job.isolate
        if not job.quiet:
            progress.listener = self.progress
        state.misses, state.missed = None, missed_buckets(job.folder)
        if not job.tunes:
            # A server may never reach the list, so each op's first miss is also said at once.
            self.misses = state.log_misses(job.miss_log, warns=is_first)
        self.scope = scope = self._alone.enter_context(self._block(implicit=comm is None or comm.world_size == 1))
        state.check_all = CheckAll(scope.session.summary.findings, job.max_trials, True) if job.check_all else None
        if comm is not None:
            return
        scope.may_never_end = True
        report = Report(job.folder)
        self._alone.callback(scope.session.abandon)
        atexit.register(self._leave)
        if self.misses is not None:
            self.misses.on_count = functools.partial(report.tell_miss, reasons=state.explainer)
            return
        state.on_tuned = functools.partial(report.tell_tuning, scope.session.summary)
        if not job.quiet:
            logger.setLevel(logging.INFO)
        if not any(isinstance(handler, WarningRelay) for handler in logger.handlers):
            self._alone.enter_context(WarningRelay(Communicator().mailbox))

    def _block(self, *, implicit: bool) -> contextlib.AbstractContextManager["Scope"]:
        from disttune.session.settings import checked_settings

        assert self.tuner is not None
        job = self.job
        settings = checked_settings(
            job.tunes, job.strategy, job.budget, job.skip, job.retune, None, job.strict, job.max_trials
        )
        return self.tuner.scopes.open(settings, job.cache, must_be_sound=not job.tunes, implicit=implicit)

    def _leave(self) -> None:
        if os.getpid() == self._process:
            with self._alone, self._in_group:
                pass
