"""What the commands that run a script share: joining the job, covering its workers, and naming why the script ended."""

import contextlib
import json
import os
import re
import shutil
import signal
import sys
import tempfile
import traceback
from collections.abc import Iterator
from typing import Any

from disttune import startup
from disttune.cache import CacheError
from disttune.cache.text import one_line
from disttune.cli.job import child_site
from disttune.cli.job.script import script_traceback, source_of
from disttune.cli.job.shutdown import Cause, interruption
from disttune.cli.job.signals import Interrupted
from disttune.cli.job.worker import Worker
from disttune.cli.options import ScriptOptions
from disttune.cli.terminal import UsageError, say
from disttune.collector import lasting_imports
from disttune.comm import Communicator, DistributedError
from disttune.comm.bootstrap import torchrun_variables
from disttune.comm.gpus import advice_on
from disttune.comm.launcher import detect_launch
from disttune.comm.mpi import keep_mpi_running


def join_job(options: ScriptOptions, **arguments: Any) -> Communicator:
    """`arguments` are those of `init`. A lone process leaves torch to the script, which may set its variables first."""
    startup.job = None  # that of a command which has started this one
    launch = detect_launch()
    if launch.world_size == 1 and not launch.is_mpi and arguments.get("backend") != "mpi":
        return Communicator()
    with lasting_imports():
        from disttune.cli.job.visibility import give_gpu
        from disttune.tuner.fronts import join_ranks

    comm = join_ranks(**arguments)
    _export_torchrun_variables(comm)
    if comm.world_size > 1:
        give_gpu(comm, source_of(options), options.gpus)
    keep_mpi_running()
    return comm


@contextlib.contextmanager
def covering(options: ScriptOptions, comm: Communicator, **settings: Any) -> Iterator[Worker]:
    """This process, and every Python process that it starts, works for the command."""
    if comm.rank == 0 and options.misplaced:
        source = source_of(options)  # a script that names one has its own option of that name
        if names := [name for name in options.misplaced if not re.search(rf"{name}['\"]", source)]:
            say(f"{options.script} gets {' and '.join(names)}, as disttune's own options must come before the script")
    try:
        folder = tempfile.mkdtemp(prefix="disttune-")
    except OSError as error:
        raise UsageError(f"the command needs a temporary folder, so set TMPDIR to one ({error})") from error
    cache = os.path.abspath(os.path.expanduser(options.cache))
    settings |= {"kernels": options.kernels, "flashinfer": options.flashinfer}
    job = startup.Job(folder, sys.prefix, cache, options.triton, **settings)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*child_site.__path__, os.environ.get("PYTHONPATH")]))
    hand_down(job)
    try:
        yield Worker(job, comm)
    finally:
        remove_folder(job)


def hand_down(job: startup.Job) -> None:
    os.environ[startup.JOB_VARIABLE] = json.dumps(job._asdict())
    startup.take_part(job)


def remove_folder(job: startup.Job) -> None:
    shutil.rmtree(job.folder, ignore_errors=True)


def refuse_together(comm: Communicator, message: str) -> int:
    if comm.rank == 0:
        say(one_line(message))
    comm.barrier()
    return 1


def has_tuner() -> bool:
    """Whether it is too late to wait for the script to ask for it."""
    return "disttune.tuner" in sys.modules


def open_now(worker: Worker) -> None:
    from disttune.tuner import AutoTuner

    worker.open(AutoTuner.get())


def cause_of(error: BaseException, comm: Communicator, script: str) -> Cause:
    where = f" on rank {comm.rank}" if comm.world_size > 1 else ""
    if isinstance(error, KeyboardInterrupt):
        return interruption(comm.rank, error.number if isinstance(error, Interrupted) else signal.SIGINT)
    if isinstance(error, SystemExit):
        if isinstance(error.code, int):
            return Cause(f"{script} exited with status {error.code}{where}", error.code % 256 or 1)
        return Cause(f"{script} exited{where}: {error.code}")
    if isinstance(error, DistributedError | CacheError):
        return Cause(str(error), is_secondary=isinstance(error, DistributedError))
    text = f"{script} failed{where}:\n{script_traceback(error)}{advice_on(error)}"
    return Cause(text, is_secondary=_broke_a_collective(error))


def _broke_a_collective(error: BaseException) -> bool:
    """As it does when another rank destroys its process group on the way out. Gloo has no error class of its own."""
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__)]
    return isinstance(error, RuntimeError) and os.path.join(os.sep, "torch", "distributed", "") in files[-1]


def _export_torchrun_variables(comm: Communicator) -> None:
    variables = torchrun_variables(comm)
    # Under another launcher, any that are set already describe something else, such as the job's container.
    if detect_launch().launcher == "torchrun":
        is_torchruns_store = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        variables |= {name: text for name, text in os.environ.items() if name != "MASTER_PORT" or is_torchruns_store}
    os.environ.update(variables)
