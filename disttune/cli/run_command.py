"""`run`: a script with a cache's picks, and no tuning."""

import os

from disttune.cache import CacheError
from disttune.cli.job import cause_of, join_job
from disttune.cli.options import RunOptions
from disttune.cli.script import flush_streams, run_script
from disttune.cli.terminal import refuse, say
from disttune.comm import DistributedError
from disttune.tuner import AutoTuner, autotune


def run(options: RunOptions) -> int:
    try:
        comm = join_job(triton=options.triton)
    except (DistributedError, CacheError, ValueError) as error:
        return refuse(str(error))
    if not comm.broadcast(os.path.exists(options.cache)):  # only rank 0's host needs it
        status = refuse(f"{options.cache}: no such cache file. Make one with disttune tune")
        comm.barrier()
        return status
    try:
        with autotune(False, options.cache, strict=options.strict):
            run_script(options.script, options.script_arguments)
    except BaseException as error:
        cause = cause_of(error, comm, options.script)
        say(cause.text)
        if comm.world_size > 1 and comm._post.transport.can_abort_job:  # MPI would leave the others waiting
            flush_streams()
            comm._post.transport.abort_job(cause.status)
        return cause.status
    missed = sorted(op for op, stats in AutoTuner.get().stats.items() if stats.misses)
    if options.strict and missed:  # the script has caught the error
        say(f"{options.script} had misses in {', '.join(missed)}")
        return 1
    return 0
