"""`tune`: one rank's run of the command."""

import logging
import os
from pathlib import Path

from disttune.cache import CacheError, check_writable, launch_notes, save_entries
from disttune.cache.miss_file import LoggedMiss
from disttune.cache.text import counted
from disttune.cli.job.findings import report_findings
from disttune.cli.job.held_output import HeldOutput
from disttune.cli.job.lifecycle import cause_of, covering, has_tuner, join_job, open_now, refuse_together, remove_folder
from disttune.cli.job.logged_misses import gather_outcomes, hand_over, list_outcomes, read_logs
from disttune.cli.job.relay import WarningRelay
from disttune.cli.job.reports import read_summaries
from disttune.cli.job.script import await_workers, run_script
from disttune.cli.job.shutdown import Cause, Shutdown
from disttune.cli.job.signals import SignalWatch
from disttune.cli.job.summary import print_summary
from disttune.cli.job.worker import Worker
from disttune.cli.options import TuneOptions
from disttune.cli.terminal import did_you_mean, refuse, say
from disttune.comm import Communicator, DistributedError
from disttune.kernels import KernelFolder, recorder_of
from disttune.log import logger
from disttune.session.shipping import stored_picks
from disttune.session.summary import RunSummary

_FOR_WORKERS = ("strategy", "budget", "max_trials", "skip", "retune", "isolate", "quiet", "timeout", "check_all")
_SAVED = "the finished entries are saved in {}"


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
    if options.kernels and any(obstacles := comm.allgather(KernelFolder(options.kernels).obstacle(writes=True))):
        rank = next(rank for rank, obstacle in enumerate(obstacles) if obstacle)
        return refuse_together(comm, f"{obstacles[rank]}{f' (on rank {rank})' if rank else ''}")
    if isinstance(misses := read_logs(options.misses, comm), str):
        return refuse_together(comm, misses)
    _share_cores(comm)
    if not options.quiet:
        logger.setLevel(logging.INFO)
    # The groups are those of the command's ranks, if it has several.
    names = (*_FOR_WORKERS, "tp", "pp") if comm.world_size == 1 else _FOR_WORKERS
    with covering(options, comm, tunes=True, **{name: getattr(options, name) for name in names}) as worker:
        hand_over(misses, worker.job.folder)
        return _tune(options, comm, worker, misses)


def _tune(options: TuneOptions, comm: Communicator, worker: Worker, misses: list[LoggedMiss]) -> int:
    output = HeldOutput(comm.rank)
    shutdown = Shutdown(comm.mailbox, lambda: _finalize(worker, output, options.cache))
    signals = SignalWatch(shutdown.interrupt)
    signals.start()
    with WarningRelay(comm.mailbox):
        try:
            try:
                if has_tuner():
                    open_now(worker)
                else:
                    check_writable(worker.job.cache)
            except CacheError as error:  # on every rank, so they can end in the ordinary way
                if comm.rank == 0:
                    say(str(error))
                comm.barrier()
                return 1
            if comm.rank and not options.all_output:
                output.start()
            with signals.raising():
                cause = _run_script(options, comm)
                open_now(worker)  # to save what the workers have tuned
                assert worker.scope is not None
                deferred = worker.scope.state.deferred
                deferred.run_all() if cause is None else deferred.drop_all()
                if comm.world_size == 1:
                    await_workers()
            summary, theirs = worker.scope.session.summary, read_summaries(worker.job.folder)
            processes = sum(bool(each.tuned) for each in (summary, *theirs))
            summary.unshown |= {comm.rank} if output.has_any else set()
            worker.close(theirs)
            outcomes = gather_outcomes(worker.job.folder, comm) if misses else {}
            launch_notes.left_behind(Path(worker.job.cache).resolve())  # removes the empty ones of killed workers
            output.end(shows=False)
        except BaseException as error:
            output.has_failed = not isinstance(error, KeyboardInterrupt)
            shutdown.fail(cause_of(error, comm, options.script))
    if cause is not None:
        if summary.tuned:
            say(_SAVED.format(options.cache))
        return cause.status
    if comm.rank == 0:
        _conclude(summary, options, max(comm.world_size, processes))
        if options.misses:
            list_outcomes(misses, outcomes, worker.scope.state.table, options)
    has_failed = options.check_all and comm.rank == 0 and report_findings(summary.findings, quiet=options.quiet)
    return max(int(has_failed), 0 if options.kernels is None else _finish_kernels(options.kernels, worker, comm))


def _finish_kernels(folder: str, worker: Worker, comm: Communicator) -> int:
    """A build that goes on to ship an incomplete folder should fail."""
    recorder = recorder_of(folder, worker.job.cache)
    if os.environ.get("LOCAL_RANK", "0") == "0":
        recorder.finish(stored_picks)
    if comm.rank == 0 and not (worker.job.quiet or recorder.has_failed):
        say(f"{folder} has {counted(recorder.folder.count_kernels(), 'compiled kernel')}")
    return int(recorder.has_failed)


def _run_script(options: TuneOptions, comm: Communicator) -> Cause | None:
    """A lone process that fails has no peer to unblock, so it goes on to end in the ordinary way."""
    try:
        run_script(options)
    except (Exception, SystemExit) as error:
        if comm.world_size > 1:
            raise
        say((cause := cause_of(error, comm, options.script)).text)
        return cause
    return None


def _share_cores(comm: Communicator) -> None:
    """As torchrun does: otherwise each rank's thread pool takes every core, and times the others' spinning."""
    if comm.world_size > 1 and "OMP_NUM_THREADS" not in os.environ:
        import torch

        from disttune.timing.cores import cores_of_rank

        torch.set_num_threads(min(torch.get_num_threads(), cores_of_rank()))


def _finalize(worker: Worker, output: HeldOutput, cache: str) -> str:
    worker.progress.close()
    output.end(shows=True)
    scopes = list(worker.tuner.scopes.entered) if worker.tuner else []
    summaries = read_summaries(worker.job.folder)
    remove_folder(worker.job)
    try:
        for scope in reversed(scopes):
            scope.session.stop_saving()
        if summaries and not scopes:
            save_entries(worker.job.cache, ())
    except CacheError as error:
        return f"{error}; the finished entries stay in the journal beside it"
    summaries += [scope.session.summary for scope in scopes[:1]]
    return _SAVED.format(cache) if any(summary.tuned for summary in summaries) else ""


def _conclude(summary: RunSummary, options: TuneOptions, processes: int) -> None:
    if not summary.entries and not summary.untuned and not summary.pinned:
        but = " other than those skipped" if summary.skipped else ""
        say(f"nothing to tune: {options.script} called no tunable op{but}")
    elif not options.quiet:
        from disttune.timing.cores import cores_on_this_host

        print_summary(summary, options.cache, processes)
        ranks, cores = int(os.environ.get("LOCAL_WORLD_SIZE", 1)), cores_on_this_host()
        if ranks > cores and any(
            summary.entries[storage_key].environment.device.startswith("cpu") for storage_key in summary.tuned
        ):
            say(f"{ranks} ranks shared {cores} cores, so the CPU times include waits for a core, which hide gains")
    called = {key.op for key, *_ in (*summary.entries, *summary.pinned)} | summary.untuned.keys()
    for op in dict.fromkeys(options.skip):
        if op not in summary.skipped:
            say(f"--skip {op} matched no op that {options.script} called{did_you_mean(op, called)}")
