"""Tunes three ops, and reports what each rank saw. The argument `raise` or `cut` makes rank 1 fail in the last race."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import torch

import disttune
from disttune import DistributedTuningStrategy
from tests.ranks.scripted import Op, favouring, scripted_timer

comm = disttune.init(grace_s=10)


def strike(tactic, x):
    if comm.rank == 1 and ops["last"].launches.total() == 9:
        if "raise" in sys.argv:
            raise SystemExit("on purpose")
        if "cut" in sys.argv:
            subprocess.run(["ip", "link", "set", "link0", "down"], check=True)


ops = {
    "shared": Op(favouring(1), "shared", distributed_tuning_strategy=DistributedTuningStrategy.PARALLEL),
    "own": Op(favouring(comm.rank), "own", distributed_tuning_strategy=DistributedTuningStrategy.INDEPENDENT),
    "last": Op(favouring(2), "last", hook=strike, distributed_tuning_strategy=DistributedTuningStrategy.MERGE),
}
with scripted_timer():
    picks = {name: op.pick() for name, op in ops.items()}

total = torch.ones(1)
if comm.world_size > 1:  # as a program that was written for torchrun would
    torch.distributed.init_process_group("gloo")
    torch.distributed.all_reduce(total)
    torch.distributed.destroy_process_group()

report = {
    "hosts": comm.allgather(socket.gethostname()),
    "total": total.item(),
    "picks": picks,
    "tuned": [name for name in ops if disttune.AutoTuner.get().stats[name].tuned],
    "arguments": sys.argv[1:],
    "cores": os.environ.get("SLURM_CPUS_ON_NODE"),
}
Path(f"rank{comm.rank}.json").write_text(json.dumps(report))
