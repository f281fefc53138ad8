"""What the commands that run a script share: joining the job, and naming why the script ended."""

import os
import signal
import traceback
from typing import Any

import torch

from disttune.cache import CacheError
from disttune.cli.job.script import script_traceback, source_of
from disttune.cli.job.shutdown import Cause, interruption
from disttune.cli.job.signals import Interrupted
from disttune.cli.job.visibility import advice_on, give_gpu
from disttune.cli.options import ScriptOptions
from disttune.comm import Communicator, DistributedError
from disttune.comm.bootstrap import torchrun_variables
from disttune.comm.launcher import detect_launch
from disttune.comm.mpi import keep_mpi_running
from disttune.integrations.triton import install, uninstall
from disttune.tuner.fronts import join_ranks


def join_job(options: ScriptOptions, **arguments: Any) -> Communicator:
    """`arguments` are those of `init`."""
    comm = join_ranks(**arguments)
    if comm.world_size > 1 or detect_launch().is_mpi:
        _export_torchrun_variables(comm)
    if comm.world_size > 1:
        give_gpu(comm, source_of(options), options.gpus)
    keep_mpi_running()
    if options.triton:
        install()
    else:
        uninstall()  # or a cache with Triton picks would turn the takeover on
    return comm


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
    return isinstance(error, RuntimeError) and files[-1].startswith(os.path.dirname(torch.distributed.__file__))


def _export_torchrun_variables(comm: Communicator) -> None:
    variables = torchrun_variables(comm)
    # Under another launcher, any that are set already describe something else, such as the job's container.
    if detect_launch().launcher == "torchrun":
        is_torchruns_store = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        variables |= {name: text for name, text in os.environ.items() if name != "MASTER_PORT" or is_torchruns_store}
    os.environ.update(variables)
