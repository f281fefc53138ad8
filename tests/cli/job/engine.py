"""An engine that knows nothing of the command. Its model runs in two workers, which it kills when they have answered.

Its arguments are how to start them, their device, and the number of rows.
"""

import dataclasses
import json
import multiprocessing
import os
import subprocess
import sys
import time
from pathlib import Path


@dataclasses.dataclass(frozen=True)
class Tile:
    width: int


def work(rank, port, device, rows):
    import torch
    import torch.distributed as dist

    import disttune.comm.meetings
    from tests.cli.job.ops import report
    from tests.tuner.scripted import Clock

    @disttune.tunable(tactics=[Tile(width) for width in (1, 2, 3, 16)], dynamic={"x": 0}, name="scale")
    def scale(x, *, tactic):
        ran.append(tactic.width)
        hold_up(tactic.width != 16)
        return x * 2

    @disttune.tunable(tactics=["slow", "fast"], collective=True, name="total")
    def total(x, *, tactic):
        ran.append(tactic)
        Clock.take(0.05 * (tactic == "slow"))
        dist.all_reduce(x := x.clone())
        return x

    def hold_up(is_slow):
        torch.cuda._sleep(5_000_000 * is_slow) if device == "cuda" else Clock.take(0.005 * is_slow)

    ran = []
    disttune.comm.meetings.GATHER_S = 60  # so that a loaded machine can't make a rank late for the race
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=int(rank), world_size=2)
    x, picks = torch.ones(int(rows), 8, device=device), []
    for op, value in (scale, x), (total, torch.ones(2)):
        assert op(value).eq(2).all()
        picks.append(ran[-1])
    stats = disttune.AutoTuner.get().stats.of("scale")
    os.environ["RANK"] = str(rank)
    report(picks=picks, timed=stats.samples > 0, alone=stats.tuned_alone)
    time.sleep(600)


def main(how, *arguments):
    from tests.launch.jobs import free_port

    port = str(free_port())
    if how == "python":
        command = [sys.executable, "-c", f"import sys, {__spec__.name} as engine; engine.work(*sys.argv[1:])"]
        workers = [subprocess.Popen([*command, rank, port, *arguments]) for rank in "01"]
    else:
        context = multiprocessing.get_context(how)
        workers = [context.Process(target=work, args=(rank, port, *arguments)) for rank in "01"]
        for worker in workers:
            worker.start()

    def have_answered():
        return all(Path(f"rank{rank}.report").exists() for rank in "01")

    while not have_answered() and all(w.poll() is None if how == "python" else w.is_alive() for w in workers):
        time.sleep(0.02)
    for worker in workers:
        worker.kill()
        worker.wait() if how == "python" else worker.join()
    print(json.dumps({"answered": have_answered()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
