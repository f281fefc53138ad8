"""`run`: a script with a cache's picks, and no tuning."""

import contextlib
import os
import time

from disttune.cache import CacheError
from disttune.cache.text import one_line
from disttune.cli.job.lifecycle import cause_of, join_job
from disttune.cli.job.misses import account_of, list_misses
from disttune.cli.job.script import await_threads, flush_streams, run_script
from disttune.cli.options import RunOptions
from disttune.cli.terminal import refuse, say
from disttune.comm import Communicator, DistributedError
from disttune.serving.miss_log import MissLog
from disttune.session.settings import Settings
from disttune.tuner import AutoTuner


def run(options: RunOptions) -> int:
    try:
        comm = join_job(options)
    except (DistributedError, CacheError, ValueError) as error:
        return refuse(str(error))
    if not comm.broadcast(_exists(options.cache)):  # only rank 0's host needs it
        return _refuse_together(comm, f"{options.cache}: no such cache file. Make one with disttune tune")
    tuner, cause = AutoTuner.get(), None
    tuner.clear_cache()  # what DISTTUNE_CACHE has loaded would hide this file's misses
    # A server may never reach the list, so rank 0 also says each op's first miss at once.
    tuner.state.misses = log = MissLog(warns=comm.rank == 0)
    try:
        with contextlib.ExitStack() as serving:
            try:
                settings = Settings(tune=False, strict=options.strict)
                serving.enter_context(tuner.scopes.open(settings, options.cache, must_be_sound=True))
            except CacheError as error:  # on every rank
                return _refuse_together(comm, str(error))
            run_script(options)
            await_threads()
    except BaseException as error:
        cause = cause_of(error, comm, options.script)
        say(cause.text)
    tuner.state.misses = None
    account = account_of(log, tuner.state.explainer, has_failed=cause is not None)
    with contextlib.suppress(KeyboardInterrupt):  # Ctrl-C ends the wait for other ranks
        list_misses(comm.mailbox, account, options.script)
    if cause is None:
        return int(options.strict and bool(account.misses))  # the script has caught the error
    if comm.world_size > 1 and comm.mailbox.transport.can_abort_job:  # MPI would leave the others waiting
        flush_streams()
        time.sleep(0.1)  # the launcher drops output that it hasn't forwarded
        comm.mailbox.transport.abort_job(cause.status)
    return cause.status


def _exists(path: str) -> bool:
    try:
        os.stat(os.path.expanduser(path))
    except OSError as error:
        return not isinstance(error, FileNotFoundError)  # reading it names any other cause
    return True


def _refuse_together(comm: Communicator, message: str) -> int:
    if comm.rank == 0:
        say(one_line(message))
    comm.barrier()
    return 1
