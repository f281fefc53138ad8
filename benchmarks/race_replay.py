"""Replay recorded search spaces through `race`, and report its cost and regret.

    python benchmarks/race_replay.py [RECORDING ...] [--runs N] [--overhead]

A recording is a `.npy` array of µs, shaped `[bucket, configuration, sample]` with NaN for a failure, or a Kernel Tuner
cache (`.json` or `.json.gz`). Samples are drawn from it at random, and each is charged its latency plus 50 µs.
Cost is relative to one sample of each candidate. Regret is how much slower the pick is than the best, by the medians
of the whole recording.
"""

import argparse
import gzip
import json
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from disttune.search import race

Space = NDArray[np.float64]

LAUNCH_US = 50.0
DEFAULT_RECORDING = Path(__file__).parent / "data" / "h100_gemm_n4096_k4096.npy"


def load_spaces(path: Path) -> Iterator[Space]:
    """Yield a `[configuration, sample]` array of µs for each space in the file, without its failures."""
    if path.suffix == ".npy":
        recording = np.load(path).astype(np.float64)
        for space in recording.reshape(-1, *recording.shape[-2:]):
            yield space[np.isfinite(space).all(axis=1)]
        return
    with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
        entries = json.load(file)["cache"].values()
    times_ms = [entry["times"] for entry in entries if not isinstance(entry["time"], str)]
    shortest = min(map(len, times_ms))
    yield 1000 * np.array([times[:shortest] for times in times_ms])


def replay(space: Space, tripled: float, rng: np.random.Generator) -> tuple[float, float, int]:
    """Race once, and return the cost, the regret and the number of rounds."""
    charges_us: list[float] = []

    def sample(batch: list[int]) -> list[float]:
        latencies = space[batch, rng.integers(space.shape[1], size=len(batch))]
        latencies[rng.random(len(batch)) < tripled] *= 3
        charges_us.append((latencies + LAUNCH_US).sum())
        return latencies.tolist()

    pick = race(range(len(space)), sample).best.config
    medians = np.median(space, axis=1)
    return sum(charges_us) / (medians + LAUNCH_US).sum(), medians[pick] / medians.min() - 1, len(charges_us)


def report(path: Path, runs: int) -> None:
    spaces = list(load_spaces(path))
    print(f"{path.name}, {runs} runs of each space")
    print("tripled  space   cost  mean regret  worst regret  mean rounds  most rounds")
    for tripled in (0.0, 0.02):
        rng = np.random.default_rng(0)
        results = np.array([[replay(space, tripled, rng) for _ in range(runs)] for space in spaces])
        rows = {str(number): result for number, result in enumerate(results)} if len(spaces) > 1 else {}
        for name, result in (rows | {"all": results.reshape(-1, 3)}).items():
            cost, regret, rounds = result.T
            print(
                f"{tripled:7.0%} {name:>6} {cost.mean():5.2f}x {regret.mean():12.3%} {regret.max():13.1%}"
                f" {rounds.mean():12.1f} {rounds.max():12.0f}"
            )


def overhead_s(count: int) -> float:
    """Return the CPU time of a race over `count` candidates whose samples cost next to nothing."""
    rng = np.random.default_rng(0)
    true_us = rng.uniform(20, 100, count)
    started = time.process_time()
    race(range(count), lambda batch: (true_us[batch] * rng.lognormal(0, 0.02, len(batch))).tolist())
    return time.process_time() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recordings", nargs="*", type=Path, default=[DEFAULT_RECORDING])
    parser.add_argument("--runs", type=int, default=100, help="races for each space (default: %(default)s)")
    parser.add_argument("--overhead", action="store_true", help="also time the race itself, up to 100,000 candidates")
    args = parser.parse_args()
    if args.runs < 1:
        parser.error("--runs must be at least 1")
    for path in args.recordings:
        if not path.is_file():
            parser.error(f"no such recording: {path}")
        report(path, args.runs)
    if args.overhead:
        for count in (100, 1_000, 10_000, 100_000):
            seconds = overhead_s(count)
            print(f"{count:7,} candidates: {seconds:6.3f} s, {seconds / count * 1e6:5.1f} µs each")


if __name__ == "__main__":
    main()
