"""`tune`: one rank's run of the command."""

import contextlib
import logging
import os

import torch

from disttune.cache import CacheError
from disttune.cli.job.lifecycle import cause_of, join_job
from disttune.cli.job.progress import ProgressBar
from disttune.cli.job.relay import WarningRelay
from disttune.cli.job.script import run_script
from disttune.cli.job.shutdown import Shutdown
from disttune.cli.job.signals import SignalWatch
from disttune.cli.job.summary import print_summary
from disttune.cli.options import TuneOptions
from disttune.cli.terminal import refuse, say
from disttune.comm import Communicator, DistributedError
from disttune.log import logger
from disttune.session.settings import checked_settings
from disttune.session.summary import RunSummary
from disttune.tuner import AutoTuner


def tune(options: TuneOptions) -> int:
    try:
        comm = join_job(
            options,
            backend=options.backend,
            tp_size=options.tp,
            pp_size=options.pp,
            timeout_s=options.timeout,
        )
    except (DistributedError, CacheError, ValueError) as error:
        return refuse(str(error))
    _share_cores()
    tuner, bar = AutoTuner.get(), ProgressBar()
    tuner.state.isolate_s = options.isolate
    if comm.rank == 0 and not options.quiet:
        tuner.state.progress = bar
    if not options.quiet:
        logger.setLevel(logging.INFO)
    shutdown = Shutdown(comm.mailbox, lambda: _finalize(tuner, bar, options.cache))
    settings = checked_settings(True, options.strategy, options.budget, options.skip, options.retune, None, False)
    signals = SignalWatch(shutdown.interrupt)
    signals.start()
    with WarningRelay(comm.mailbox), contextlib.ExitStack() as tuning:
        try:
            try:
                context = tuning.enter_context(tuner.scopes.open(settings, options.cache))
            except CacheError as error:  # on every rank, so they can end in the ordinary way
                if comm.rank == 0:
                    say(str(error))
                comm.barrier()
                return 1
            with signals.raising():
                run_script(options)
            tuning.close()
        except BaseException as error:
            shutdown.fail(cause_of(error, comm, options.script))
    if comm.rank == 0:
        _conclude(context.session.summary, options, comm)
    return 0


def _share_cores() -> None:
    """As torchrun does: otherwise each rank's thread pool takes every core, and times the others' spinning."""
    neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if neighbours > 1 and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, min(torch.get_num_threads(), (os.cpu_count() or 1) // neighbours)))


def _finalize(tuner: AutoTuner, bar: ProgressBar, cache: str) -> str:
    bar.close()
    contexts = list(tuner.scopes.entered)
    try:
        for context in reversed(contexts):
            context.session.stop_saving()
    except CacheError as error:
        return f"{error}; the finished entries stay in the journal beside it"
    return f"the finished entries are saved in {cache}" if contexts and contexts[0].session.summary.tuned else ""


def _conclude(summary: RunSummary, options: TuneOptions, comm: Communicator) -> None:
    if not summary.entries and not summary.untuned and not summary.pinned:
        but = " other than those skipped" if options.skip else ""
        say(f"nothing to tune: {options.script} called no tunable op{but}")
    elif not options.quiet:
        print_summary(summary, options.cache, comm.world_size)
        ranks, cores = int(os.environ.get("LOCAL_WORLD_SIZE", 1)), os.cpu_count() or 1
        if ranks > cores and any(
            summary.entries[storage_key].environment.device.startswith("cpu") for storage_key in summary.tuned
        ):
            say(f"{ranks} ranks shared {cores} cores, so the CPU times include waits for a core, which hide gains")
