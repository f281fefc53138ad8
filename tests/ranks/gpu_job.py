"""One rank of a GPU test: `gpu_job SCENARIO FOLDER DEVICE`. Leaves its result in `FOLDER/RANK.json`."""

import datetime
import json
import os
import sys
from collections import Counter
from pathlib import Path

import torch
import torch.distributed as dist

import disttune

TIMEOUT_S = 120


class Delayed(disttune.TunableRunner):
    """Tactic 5 is the fastest by far."""

    def __init__(self, reduces=False):
        self.reduces = reduces
        self.launches_cache = Counter()

    def get_valid_tactics(self, inputs, profile):
        return list(range(8))

    def forward(self, inputs, *, tactic=-1):
        self.launches_cache[tactic] += 1
        # An all-reduce makes the ranks take turns on the GPU, which costs some ms of noise.
        slow_us = 40_000 if self.reduces else 10_000
        disttune.delay_kernel(200 if tactic == 5 else slow_us * (1 + tactic / 8))
        result = inputs[0] + 1
        if self.reduces:
            dist.all_reduce(result)
        return result


def tune(name, folder, device, *, collective=False):
    tuner, runner = disttune.AutoTuner.get(), Delayed(collective)
    config, x = disttune.TuningConfig(collective=collective), torch.ones(64, 64, device=device)
    with disttune.autotune(cache_path=folder / "cache.json", strategy="parallel"):
        _, tactic = tuner.choose_one(name, [runner], config, [x])
    (entry,) = tuner.profiling_cache.get_specific_custom_op(name).values()
    return {
        "tactic": tactic,
        "ranks": entry.evidence.ranks,
        "verified": entry.evidence.verified,
        "device": entry.environment.device,
        "launches": {str(tactic): count for tactic, count in runner.launches_cache.items()},
    }


def join(backend, folder):
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    timeout = datetime.timedelta(seconds=TIMEOUT_S)
    dist.init_process_group(backend, f"file://{folder}/store", timeout, size, rank)


def on_nccl_group(folder, device):
    torch.cuda.set_device(0)
    join("nccl", folder)
    comm = disttune.TorchDist(disttune.Mapping(), timeout_s=TIMEOUT_S)
    disttune.AutoTuner.get().setup_distributed_state(disttune.Mapping(), comm)
    result = tune("reduce", folder, device, collective=True)
    return result | {"maximum": comm.allreduce_max(torch.tensor([3.0], device=device)).tolist()}


def through_init(folder, device):
    comm = disttune.init("nccl" if device == "cuda" else "gloo", timeout_s=TIMEOUT_S, grace_s=30)
    result = tune("local", folder, device)
    return result | {"gathered": comm.allgather(comm.rank)}


def over_gloo(folder, device):
    join("gloo", folder)
    disttune.init(timeout_s=TIMEOUT_S, grace_s=30)
    return {"local": tune("local", folder, device), "reduce": tune("reduce", folder, device, collective=True)}


if __name__ == "__main__":
    scenario, folder, device = sys.argv[1], Path(sys.argv[2]), sys.argv[3]
    (folder / f"{os.environ['RANK']}.json").write_text(json.dumps(globals()[scenario](folder, device)))
    if dist.is_initialized():
        dist.destroy_process_group()
