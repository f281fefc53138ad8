"""Runs of a job whose candidates can end it. Each rank is forked, so that torch is imported only once.

The argument is a folder, which gets each scenario's results as JSON.
"""

import datetime
import json
import os
import signal
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist

import disttune
from tests.ranks.scripted import Op, favouring, files_in, scripted_timer


class Fragile(disttune.TunableRunner):
    """Its `deadly` tactics kill their process."""

    def __init__(self, deadly):
        self.deadly = deadly

    def unique_id(self):
        return ()

    def get_valid_tactics(self, inputs, profile):
        return [-1, 0, 1, 2]

    def forward(self, inputs, *, tactic=-1):
        if tactic in self.deadly:
            os.kill(os.getpid(), signal.SIGKILL)
        return inputs[0] + 1


def run(folder, size, body):
    """Each rank's result, or None if the job died. As a launcher would, it kills the rest when one rank fails."""
    folder.mkdir(exist_ok=True)
    store, pids = folder.parent / f"store{time.monotonic_ns()}", []
    for rank in range(size):
        if not (pid := os.fork()):
            try:
                signal.alarm(100)
                if size > 1:
                    dist.init_process_group("gloo", f"file://{store}", datetime.timedelta(seconds=60), size, rank)
                    disttune.init()
                options = {"strategy": "merge", "retune": getattr(body, "retunes", False)}
                with scripted_timer(), disttune.autotune(cache_path=folder / "cache.json", **options):
                    result = body(rank)
                Path(f"{store}.{rank}").write_text(json.dumps(result))
                os._exit(0)
            finally:
                os._exit(1)
        pids.append(pid)
    while pids:
        pid, status = os.wait()
        pids.remove(pid)
        if status:
            for pid in pids:
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
            return None
    return [json.loads(Path(f"{store}.{rank}").read_text()) for rank in range(size)]


def isolable(*deadly, on_rank=0, columns=2):
    def body(rank):
        tuner, runner = disttune.AutoTuner.get(), Fragile(deadly if rank == on_rank else ())
        tuner.choose_one("op", [runner], disttune.TuningConfig(), [torch.ones(columns)])
        entries = tuner.profiling_cache.get_specific_custom_op("op").values()
        (entry,) = (entry for entry in entries if entry.key.shapes == ((columns,),))
        return sorted((failure.tactic, failure.kind) for failure in entry.evidence.failures)

    return body


def not_isolable(rank):
    runner = Fragile((0, 2))
    runner.lock = threading.Lock()
    return disttune.AutoTuner.get().choose_one("op", [runner], disttune.TuningConfig(), [torch.ones(2)])[1]


def collective(deadly=None, at_launch=1, retunes=False):
    def body(rank):
        def hook(tactic, x):
            if rank == 1 and tactic == deadly and op.launches[tactic] >= at_launch:
                os.kill(os.getpid(), signal.SIGKILL)
            dist.all_reduce(x.clone())

        op = Op({-1: 20, **favouring(2)}, hook=hook, collective=True)
        return op.pick()

    body.retunes = retunes
    return body


SCENARIOS = {
    "two crash": (1, [isolable(1, 2), isolable(1, 2), isolable(1, 2, columns=3)]),
    "one rank crashes": (2, [isolable(1, on_rank=1)] * 2),
    "killed": (1, [isolable(1), isolable()]),
    "the default dies": (1, [isolable(-1), isolable()]),
    "collective crashes": (2, [collective(2)] * 3),
    "two crash in this process": (1, [not_isolable] * 4),
    "collective killed in a round": (2, [collective(2, at_launch=2), collective(), collective(retunes=True)]),
}

if __name__ == "__main__":
    torch.set_num_threads(1)
    for name, (size, bodies) in SCENARIOS.items():
        folder = Path(sys.argv[1], name)
        runs = [(run(folder, size, body), any(".launch-" in file for file in files_in(folder))) for body in bodies]
        Path(sys.argv[1], f"{name}.json").write_text(json.dumps(runs))
