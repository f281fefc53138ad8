"""How tuning time falls with the number of ranks, on the CPU.

    python benchmarks/rank_scaling.py [--ranks 1 2 4 8 16]

Each of 256 tactics sleeps on its first call in a process, as if it compiled, and for 2 to 6 ms after that. First calls
take 100 ms ("even"), or from 10 to 500 ms ("uneven"). Start-up isn't counted.
From 8 ranks on, a time is the median of 3 runs.
"""

import argparse
import random
import subprocess
import sys
import tempfile
import time

import numpy as np
import torch

import disttune

TACTICS = 256


class Sleeper(disttune.TunableRunner):
    def __init__(self, spread: str) -> None:
        draw = random.Random(0).uniform
        self.steady_s = [draw(0.002, 0.006) for _ in range(TACTICS)]
        self.first_s_cache = {t: 0.1 if spread == "even" else draw(0.01, 0.5) for t in range(-1, TACTICS)}

    def get_valid_tactics(self, inputs, profile):
        return list(range(TACTICS))

    def forward(self, inputs, *, tactic=-1):
        time.sleep(self.first_s_cache.pop(tactic, self.steady_s[tactic]))
        return inputs[0] + 1


def tune_on_this_rank() -> None:
    comm, tuner = disttune.init(), disttune.AutoTuner.get()
    for spread in ("even", "uneven"):
        runner = Sleeper(spread)
        comm.barrier()
        start = time.perf_counter()
        _, tactic = tuner.choose_one(spread, [runner], disttune.TuningConfig(), [torch.ones(8)])
        seconds = comm.allreduce_max(time.perf_counter() - start)
        if comm.rank == 0:
            print(seconds, runner.steady_s[tactic] / min(runner.steady_s) - 1)


def launch(ranks: int) -> list[list[float]]:
    with tempfile.TemporaryDirectory() as folder:
        tune = [sys.executable, "-m", "disttune.tune", "--quiet", "-n", str(ranks), "--cache", f"{folder}/c.json"]
        output = subprocess.check_output([*tune, __file__, "--as-rank"], text=True, timeout=600)
    return [[float(word) for word in line.split()] for line in output.splitlines()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2, 4, 8, 16])
    parser.add_argument("--as-rank", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.as_rank:
        return tune_on_this_rank()
    print("ranks       even  speed-up  regret     uneven  speed-up  regret")
    baseline_s: list[float] = []
    for ranks in options.ranks:
        rows = np.median([launch(ranks) for _ in range(3 if ranks >= 8 else 1)], axis=0)
        baseline_s = baseline_s or [seconds for seconds, _ in rows]
        cells = (f"{s:9.2f} s {one / s:8.2f}x {regret:7.1%}" for (s, regret), one in zip(rows, baseline_s, strict=True))
        print(f"{ranks:5}{''.join(cells)}", flush=True)


if __name__ == "__main__":
    main()
