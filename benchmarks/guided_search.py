"""Replay recorded search spaces through the guided search, and report how soon it finds their best points.

    python benchmarks/guided_search.py [RECORDING ...] [--seeds N] [--noise SIGMA] [--overhead]

A recording is a `.npz` file with the parameters' `names`, the valid points as `configs[point, parameter]`, and
`micros[bucket, point]`, with NaN for a failure. The search gets a `Space` of those points, and no other knowledge.

With one bucket it runs through `explore`. The figure is the number of distinct points tried until one is within 1% of
the best. With several, a proposer keeps 16 candidates out, and each is timed once in every bucket. The figure is the
regret after so many candidates: how much slower the best of them is than the best of all, in the mean over buckets.
"""

import argparse
import contextlib
import time
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from disttune import Space, explore
from disttune.search import GuidedProposer

DEFAULT_RECORDING = Path(__file__).parent / "data" / "h200_moe_mixtral.npz"
CLOSE = 1.01
MOST_TRIES = 2000
IN_FLIGHT = 16
COMPILED = (96, 192, 384)

Point = dict[str, Any]


class Recording:
    def __init__(self, path: Path) -> None:
        with np.load(path) as data:
            names, configs, self.micros = data["names"].tolist(), data["configs"], data["micros"].astype(float)
        self._names, self._indexes = names, {tuple(row): index for index, row in enumerate(configs.tolist())}
        values = {name: np.unique(column) for name, column in zip(names, configs.T, strict=True)}
        self.space = Space(values, where=lambda **point: tuple(map(point.get, names)) in self._indexes)
        self.best_us = np.nanmin(self.micros, axis=1)

    def index_of(self, point: Point) -> int:
        return self._indexes[tuple(map(point.get, self._names))]

    def regret(self, indexes: Sequence[int]) -> float:
        return float(np.mean(np.nanmin(self.micros[:, indexes], axis=1) / self.best_us - 1))


class FoundError(Exception):
    """Ends a replay."""


def tries_until_close(recording: Recording, seed: int, noise: float) -> float:
    """Infinite if `MOST_TRIES` aren't enough."""
    rng, tried, tries = np.random.default_rng(seed), set(), np.inf

    def sample(batch: list[Point]) -> list[float]:
        nonlocal tries
        indexes = list(map(recording.index_of, batch))
        for index in indexes:
            tried.add(index)
            if recording.micros[0, index] <= CLOSE * recording.best_us[0]:
                tries = len(tried)
                raise FoundError
        return (recording.micros[0, indexes] * rng.lognormal(0, noise, len(batch))).tolist()

    with contextlib.suppress(FoundError):
        explore(recording.space, sample, max_trials=MOST_TRIES, seed=seed)
    return tries


def search_buckets(space: Space, times_us: Callable[[Point], Sequence[float]], trials: int, seed: int) -> list[Point]:
    """As with a pool of compilers: whenever the oldest candidate is done, one more is asked for."""
    proposer = GuidedProposer(space, max_trials=trials, seed=seed)
    out, done = deque(proposer.ask(IN_FLIGHT)), []
    while out:
        done.append(point := out.popleft())
        for bucket, time_us in enumerate(times_us(point)):
            proposer.tell(point, time_us, bucket)
        out += proposer.ask()
    return done


def regrets(recording: Recording, seed: int, noise: float) -> list[list[float]]:
    """Of the guided search and of a random one, after each number of `COMPILED`."""
    rng = np.random.default_rng(seed)

    def times_us(point: Point) -> list[float]:
        true_us = recording.micros[:, recording.index_of(point)]
        return (true_us * rng.lognormal(0, noise, len(true_us))).tolist()

    guided = list(map(recording.index_of, search_buckets(recording.space, times_us, COMPILED[-1], seed)))
    random = rng.permutation(recording.micros.shape[1]).tolist()
    return [[recording.regret(order[:count]) for count in COMPILED] for order in (guided, random)]


def report_overhead() -> None:
    """On ten parameters of eight values, with a constraint. Each bucket is fastest somewhere else."""
    started = time.perf_counter()
    space = Space({f"p{n}": 2 ** np.arange(8) for n in range(10)}, where=lambda p0, p1, p2: p0 * p1 * p2 <= 2**14)
    GuidedProposer(space).ask(IN_FLIGHT)
    print(f"{8**10:,} points: the first {IN_FLIGHT} candidates after {time.perf_counter() - started:.3f} s")
    for buckets, trials in (1, 200), (6, 200), (6, 1000):
        ideal = np.random.default_rng(0).integers(1, 4, size=10) + np.arange(buckets)[:, None] % 3

        def times_us(point: Point, ideal: np.ndarray = ideal) -> list[float]:
            return (100 * np.exp(0.02 * np.square(np.log2(list(point.values())) - ideal).sum(axis=1))).tolist()

        started = time.process_time()
        done = search_buckets(space, times_us, trials, seed=0)
        each_ms = 1000 * (time.process_time() - started) / trials
        regret = np.min(list(map(times_us, done)), axis=0).mean() / 100 - 1
        print(f"  {trials:5,} candidates, {buckets} buckets: {each_ms:.1f} ms of CPU time each, regret {regret:.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recordings", nargs="*", type=Path, default=[DEFAULT_RECORDING])
    parser.add_argument("--seeds", type=int, default=20, help="searches of each recording (default: %(default)s)")
    parser.add_argument("--noise", type=float, default=0, help="of each sample, such as 0.02 (default: none)")
    parser.add_argument("--overhead", action="store_true", help="also time the proposer, on a billion points")
    args = parser.parse_args()
    if args.seeds < 1 or not args.noise >= 0:
        parser.error("--seeds must be at least 1, and --noise at least 0")
    for path in args.recordings:
        if not path.is_file():
            parser.error(f"no such recording: {path}")
    medians = []
    for path in args.recordings:
        recording = Recording(path)
        buckets, points = recording.micros.shape
        print(f"{path.name}, {points:,} points, {args.seeds} seeds")
        if buckets == 1:
            tries = [tries_until_close(recording, seed, args.noise) for seed in range(args.seeds)]
            medians.append(np.median(tries))
            print(f"  tries until within 1%: median {medians[-1]:.0f}, least {min(tries)}, most {max(tries)}")
        else:
            means = np.mean([regrets(recording, seed, args.noise) for seed in range(args.seeds)], axis=0)
            for name, row in zip(("guided", "random"), means, strict=True):
                print(f"  mean regret, {name}:", ", ".join(map("{:.2%} after {}".format, row, COMPILED)))
    if len(medians) > 1:
        print(f"geometric mean of the median tries: {np.exp(np.mean(np.log(medians))):.1f}")
    if args.overhead:
        report_overhead()


if __name__ == "__main__":
    main()
