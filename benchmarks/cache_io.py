"""Load and save times of a cache file against its size: `python benchmarks/cache_io.py`.

Exits with 1 unless both are linear, and a load of the smallest file takes under 5 times as long as `json.load`.
"""

import argparse
import json
import random
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from disttune.cache import CacheWriter, Entry, Environment, Evidence, Key, encode_tactic, read_cache, save_entries

MAX_LOAD_RATIO = 5.0
MAX_GROWTH = 2.0  # of the time an entry; a quadratic cost would grow tenfold between the default sizes
RUNNER = "GemmRunner(block=4)"


def realistic_entry(index: int) -> Entry:
    """A GEMM tuned on 8 ranks, with three finalists and a failure."""
    rng = random.Random(index)

    def tactic() -> Any:
        return encode_tactic({"BLOCK_M": 16 << rng.randrange(4), "BLOCK_N": 32 << rng.randrange(4), "num_warps": 4})

    def micros() -> float:
        return round(rng.uniform(10, 200), 3)

    finalists = [
        {"runner": RUNNER, "tactic": tactic(), "time_us": micros(), "margin_us": 0.42, "samples": 24}
        | {"rank_us": {str(rank): micros() for rank in range(8)}}
        for _ in range(3)
    ]
    failure = {"runner": RUNNER, "tactic": tactic(), "rank": 3, "kind": "OutOfResources", "message": "shared memory"}
    evidence = {
        **{name: finalists[0][name] for name in ("time_us", "margin_us", "samples")},
        **{"default_us": micros(), "ranks": list(range(8)), "tried": 128, "listed": 128, "tuning_s": 1.25},
        **{"timer": {"name": "cuda_graph", "cold_l2": True}, "verified": True},
        **{"finalists": finalists, "failures": [failure]},
    }
    shapes = ((1 << index % 14, 4096), (1024 + index // 14, 4096))
    return Entry(
        key=Key(f"layer{index // 14 % 50}::linear", (RUNNER,), shapes, "bfloat16, bfloat16", ""),
        environment=Environment("cuda: NVIDIA H100 80GB HBM3", "torch 2.11.0, cuda 13.0, triton 3.6.0"),
        rank=None,
        group_size=None,
        runner=RUNNER,
        tactic=finalists[0]["tactic"],
        runner_versions=("1",),
        candidates={str(rank): "5f1d7c2a9b3e4d60" for rank in range(8)},
        strategy="parallel",
        complete=True,
        round_up_to=(),
        tuned_at_us=1_790_000_000_000_000 + index,
        tuning_id=f"{rng.getrandbits(64):016x}",
        parts=1,
        evidence=Evidence(evidence),
    )


def seconds(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    result = action()  # held, so that freeing it isn't timed
    elapsed = time.perf_counter() - started
    del result
    return elapsed


def measure(path: Path, count: int, repeats: int) -> dict[str, float]:
    """The best time of each operation. They take turns, so that a busy spell doesn't favour one."""

    def json_load() -> Any:
        with path.open() as file:
            return json.load(file)

    times: dict[str, list[float]] = {"save new": [], "json.load": [], "load": [], "save one more": []}
    for _ in range(repeats):
        path.unlink(missing_ok=True)
        entries = [realistic_entry(index) for index in range(count)]
        times["save new"].append(seconds(lambda: save_entries(path, entries)))  # noqa: B023
        entries.clear()
        times["json.load"].append(seconds(json_load))
        times["load"].append(seconds(lambda: read_cache(path)))
        times["save one more"].append(seconds(lambda: save_entries(path, [realistic_entry(count)])))
    return {name: min(samples) for name, samples in times.items()}


def saving_share(path: Path, duration_s: float) -> float:
    """The share of a run that goes on saving, when a bucket is tuned every 50 ms."""
    writer = CacheWriter(path, owns_file=True)
    started, spent, index = time.perf_counter(), 0.0, 0
    while time.perf_counter() - started < duration_s:
        time.sleep(0.05)
        entries = [realistic_entry(index)]
        spent += seconds(lambda: writer.add(entries))  # noqa: B023
        index += 1
    share = spent / (time.perf_counter() - started)
    writer.close()
    return share


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[10_000, 30_000, 100_000], metavar="ENTRIES")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--run-seconds", type=float, default=10, help="length of the run that saves as it goes")
    options = parser.parse_args()
    sizes = sorted(options.sizes)

    results = []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "cache.json")
        for count in sizes:
            results.append(measure(path, count, options.repeats))
            figures = "  ".join(f"{name} {value:.2f} s" for name, value in results[-1].items())
            print(f"{count:>8,} entries, {path.stat().st_size / 1e6:4.0f} MB:  {figures}", flush=True)
        share = saving_share(Path(folder, "growing.json"), options.run_seconds)

    ratio = results[0]["load"] / results[0]["json.load"]
    growth = {name: results[-1][name] / sizes[-1] / (results[0][name] / sizes[0]) for name in results[0]}
    print(f"load of {sizes[0]:,} entries: {ratio:.2f} times json.load")
    for name, factor in growth.items():
        print(f"{name}: an entry costs {factor:.2f} times as much at {sizes[-1]:,} as at {sizes[0]:,}")
    print(f"saving as it goes: {share:.1%} of the run")
    del growth["json.load"]
    return int(ratio >= MAX_LOAD_RATIO or max(growth.values()) > MAX_GROWTH)


if __name__ == "__main__":
    sys.exit(main())
