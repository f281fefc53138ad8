"""The size of a report, and the time to write it: `python benchmarks/report_size.py [--keep FOLDER]`.

The entries are made up: 8 ranks of which one is slow, 4 finalists a bucket, and a failure in every fourth.
"""

import argparse
import random
import tempfile
import time
from pathlib import Path
from typing import Any

from disttune.cache import Entry, Environment, Evidence, Key, encode_tactic, save_entries
from disttune.cli import main as disttune

RUNNER = "GemmRunner()"
RANKS, SLOW_RANK = 8, 5
TILES = [{"BLOCK_M": m, "BLOCK_N": n, "num_warps": 4} for m in (16, 32, 64, 128) for n in (64, 128, 256)]


def finalist(rng: random.Random, tactic: Any, time_us: float) -> dict[str, Any]:
    rank_us = {
        str(rank): round(time_us * rng.gauss(1.2 if rank == SLOW_RANK else 1, 0.015), 3) for rank in range(RANKS)
    }
    slowest_us = max(rank_us.values())
    figures = {"time_us": slowest_us, "margin_us": round(slowest_us * rng.uniform(0.005, 0.04), 3), "samples": 12}
    return {"runner": RUNNER, "tactic": encode_tactic(tactic), **figures, "rank_us": rank_us}


def entry(index: int, per_op: int) -> Entry:
    rng = random.Random(index)
    op, place = divmod(index, per_op)
    rows, width = 1 << place % 10, 1024 + 64 * (place // 10)
    best_us = 6 + rows * width / 4000
    tiles = rng.sample(TILES[place % 10 :][:4], 3)
    finalists = [finalist(rng, tile, best_us * (1 + 0.08 * n)) for n, tile in enumerate(tiles)]
    finalists.append(finalist(rng, -1, best_us * rng.uniform(1.2, 1.8)))
    message = f"out of resource: shared memory, Required: {240_000 + 1024 * rng.randrange(50)}, Hardware limit: 232448"
    failure = {"runner": RUNNER, "tactic": encode_tactic(TILES[-1]), "rank": 3, "kind": "OutOfResources"}
    evidence = {
        **{name: finalists[0][name] for name in ("time_us", "margin_us", "samples")},
        **{"default_us": finalists[-1]["time_us"], "verified": True, "finalists": finalists},
        **{"failures": [] if index % 4 else [failure | {"message": message}], "ranks": list(range(RANKS))},
        **{"timer": {"name": "cuda_graph", "cold_l2": True}, "listed": 13, "tried": 13, "tuning_s": rng.random()},
    }
    return Entry(
        Key(f"layer{op}::linear", (RUNNER,), ((rows, 4096), (width, 4096)), "bfloat16, bfloat16", ""),
        Environment("cuda: NVIDIA H100 80GB HBM3", "torch 2.11.0, cuda 13.0, triton 3.6.0"),
        None, None, RUNNER, finalists[0]["tactic"], ("",), {}, "parallel", True, (),
        1_790_000_000_000_000 + index, f"{index:016x}", 1, Evidence(evidence),
    )  # fmt: skip


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--entries", type=int, default=10_000)
    parser.add_argument("--keep", metavar="FOLDER", help="leave the caches and their pages here")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for ops in (4, options.entries // 10, options.entries):
            cache = Path(options.keep or scratch, f"{options.entries}-entries-{ops}-ops.json")
            page = cache.with_suffix(".html")
            save_entries(cache, (entry(index, options.entries // ops) for index in range(options.entries)))
            started = time.process_time()
            if disttune(["report", str(cache), "-o", str(page)]):
                raise SystemExit(1)
            spent_s = time.process_time() - started
            megabytes = [path.stat().st_size / 1e6 for path in (cache, page)]
            print(f"{ops:>6} ops: cache {megabytes[0]:.1f} MB, page {megabytes[1]:.1f} MB, {spent_s:.1f} s of CPU")


if __name__ == "__main__":
    main()
