"""`run`: a script with a cache's picks, and no tuning."""

import contextlib
import os
import signal
import threading
import time

from disttune.cache import CacheError, read_stored
from disttune.cache.miss_file import append_misses
from disttune.cache.text import one_line
from disttune.cli.job.lifecycle import (
    cause_of,
    covering,
    hand_down,
    has_tuner,
    join_job,
    open_now,
    refuse_together,
    remove_folder,
)
from disttune.cli.job.misses import account_of, list_misses, misses_in
from disttune.cli.job.reports import read_misses
from disttune.cli.job.script import await_threads, await_workers, flush_streams, run_script
from disttune.cli.job.signals import TerminationWatch
from disttune.cli.job.worker import Worker
from disttune.cli.options import RunOptions
from disttune.cli.terminal import refuse, say
from disttune.comm import Communicator, DistributedError
from disttune.kernels import KernelFolder
from disttune.startup import MISS_LOG_VARIABLE


def run(options: RunOptions) -> int:
    try:
        comm = join_job(options)
    except (DistributedError, CacheError, ValueError) as error:
        return refuse(str(error))
    if not comm.broadcast(_exists(options.cache)):  # only rank 0's host needs it
        return refuse_together(comm, f"{options.cache}: no such cache file. Make one with disttune tune")
    # Another host that lacks the folder only says so, and compiles.
    if options.kernels and (obstacle := comm.broadcast(KernelFolder(options.kernels).obstacle(writes=False))):
        return refuse_together(comm, f"{obstacle}. Make one with disttune tune --kernels")
    if has_tuner():
        from disttune.tuner import AutoTuner

        AutoTuner.get().clear_cache()  # what DISTTUNE_CACHE has loaded would hide this file's misses
    with covering(options, comm, tunes=False, strict=options.strict, miss_log=_miss_log(options, comm)) as worker:
        try:
            _load(worker)
        except CacheError as error:  # on every rank
            return refuse_together(comm, str(error))
        except DistributedError as error:
            return refuse(str(error))
        return _serve(options, comm, worker)


def _miss_log(options: RunOptions, comm: Communicator) -> str | None:
    """It is made at once, so that a mistake shows before the first miss, and a run without any leaves an empty log."""
    if not (path := options.miss_log or os.environ.get(MISS_LOG_VARIABLE)):
        return None
    path = os.path.abspath(os.path.expanduser(path))
    try:
        if comm.rank == 0:
            append_misses(path, ())
    except CacheError as error:
        say(one_line(f"{error}. Serving goes on"))
    return path


def _load(worker: Worker) -> None:
    if not has_tuner():
        read_stored(worker.job.cache, strict=True)
        return
    open_now(worker)
    if worker.tuner is not None and not _exists(worker.job.cache):  # this host's workers need the picks too
        worker.tuner.profiling_cache.save_cache(copy := os.path.join(worker.job.folder, "cache.json"))
        hand_down(worker.job._replace(cache=copy))


def _serve(options: RunOptions, comm: Communicator, worker: Worker) -> int:
    listing = threading.Lock()

    def on_termination(_: int) -> None:
        if listing.acquire(blocking=False):
            _list_misses(options, comm, worker, has_failed=True)
        remove_folder(worker.job)

    if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        TerminationWatch(on_termination).start()
    cause = None
    try:
        run_script(options)
        await_threads() if comm.world_size > 1 else await_workers()
    except BaseException as error:
        cause = cause_of(error, comm, options.script)
        say(cause.text)
    worker.close([])
    listing.acquire()  # if SIGTERM came first, this waits for the end
    has_missed = _list_misses(options, comm, worker, has_failed=cause is not None)
    if cause is None:
        return int(options.strict and has_missed)  # the script has caught the error
    if comm.world_size > 1 and comm.mailbox.transport.can_abort_job:  # MPI would leave the others waiting
        remove_folder(worker.job)
        flush_streams()
        time.sleep(0.1)  # the launcher drops output that it hasn't forwarded
        comm.mailbox.transport.abort_job(cause.status)
    return cause.status


def _list_misses(options: RunOptions, comm: Communicator, worker: Worker, *, has_failed: bool) -> bool:
    misses = list(read_misses(worker.job.folder))
    if worker.tuner is not None and worker.misses is not None:
        worker.tuner.state.misses = None
        if worker.misses.writer is not None:  # a signal or an abort skips its exit hook
            worker.misses.writer.flush()
        misses += misses_in(worker.misses, worker.tuner.state.explainer)
    account = account_of(misses, has_failed=has_failed)
    with contextlib.suppress(KeyboardInterrupt):  # Ctrl-C ends the wait for other ranks
        list_misses(comm.mailbox, account, options.script)
    return bool(account.misses)


def _exists(path: str) -> bool:
    try:
        os.stat(os.path.expanduser(path))
    except OSError as error:
        return not isinstance(error, FileNotFoundError)  # reading it names any other cause
    return True
