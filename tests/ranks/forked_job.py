"""Jobs with no launcher to end them when a rank dies. In the nth folder given, rank n is killed and the job rerun.

The ranks are forked, so that torch is imported once. Each leaves its result in the folder.
"""

import multiprocessing
import os
import signal
import sys
from pathlib import Path

import torch.distributed as dist

import disttune
from disttune.comm.launcher import free_port
from tests.ranks.scripted import Op, error_of, favouring, scripted_timer


def killed(rank, folder, victim):
    disttune.init(timeout_s=3, grace_s=60)

    def die(tactic, x):
        if rank == victim and tactic == -1:  # a candidate would be timed in the worker next, off the scripted clock
            os.kill(os.getpid(), signal.SIGKILL)

    def tune():
        with disttune.autotune(cache_path=folder / "cache.json", strategy="parallel"):
            Op(favouring(1), "finished").pick()
            Op(favouring(1), "fatal", listed=range(-1, 4), hook=die).pick()

    return error_of(tune)


def resumed(rank, folder):
    """As under plain srun, in a program that makes its own group afterwards."""
    size, port = os.environ.pop("WORLD_SIZE"), os.environ["MASTER_PORT"]
    del os.environ["RANK"]
    os.environ.update(SLURM_PROCID=str(rank), SLURM_NTASKS=size, SLURM_LOCALID=str(rank), SLURM_STEP_ID="0")
    comm = disttune.init(timeout_s=60, grace_s=30)
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=int(size))
    ops = Op(favouring(2), "finished"), Op(favouring(2), "fatal")
    with disttune.autotune(cache_path=folder / "cache.json", strategy="parallel"):
        picks = [op.pick() for op in ops]
    dist.barrier()
    return (
        comm.allgather(rank),
        picks,
        [op.stats.tuned for op in ops],
        [op.entries()[0].evidence.ranks for op in ops],
    )


def _rank_main(scenario, rank, size, port, folder, *args):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), MASTER_PORT=str(port))
    with scripted_timer():
        (folder / f"{scenario.__name__}{rank}.out").write_text(str(scenario(rank, folder, *args)))


def _run(scenario, folder, *args, size=3):
    port, fork = free_port(), multiprocessing.get_context("fork")
    ranks = [fork.Process(target=_rank_main, args=(scenario, n, size, port, folder, *args)) for n in range(size)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()


if __name__ == "__main__":
    disttune.init()  # the ranks must inherit neither this group of one nor this process's identity
    for victim, folder in enumerate(map(Path, sys.argv[1:])):
        _run(killed, folder, victim)
        _run(resumed, folder)
