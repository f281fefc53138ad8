"""A third party's Triton kernels, unchanged, from empty caches. Needs a GPU and fla-core 0.6.2.

First `disttune tune`. Then `disttune run --kernels` as on another machine: with a moved folder, an empty Triton cache
and no C compiler. A job's second step launches every kernel again, so after it all are tuned.
"""

import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import triton

from disttune.cache import read_cache

JOBS = Path(__file__).with_name("jobs")


def run(*arguments: object, **variables: object) -> tuple[float, float, set[str]]:
    """The first step and the first two, each on the slowest rank, and the first step's results."""
    env = os.environ | {name: str(value) for name, value in variables.items()}
    done = subprocess.run([sys.executable, *map(str, arguments)], env=env, capture_output=True, text=True, timeout=900)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    steps = re.findall(r"step (\d): ([^,]*), ([\d.]+) s", done.stdout)
    first, second = (sorted(float(seconds) for step, _, seconds in steps if step == number) for number in "01")
    # The rank that ends its first step last has the least left of the second.
    both = max(map(sum, zip(first, reversed(second), strict=True)))
    return first[-1], both, {results for step, results, _ in steps if step == "0"}


def compiled_in(folder: Path) -> int:
    return len(list(folder.rglob("*.cubin")))


def tune(job: Path, folder: Path, ranks: int, runs: int) -> Path:
    """Returns the last run's folder."""
    timings = []
    for number in range(runs):
        place = folder / f"{ranks}-{number}"
        place.mkdir()
        files = "--cache", place / "cache.json", "--kernels", place / "kernels"
        options = "--quiet", "--all-output", "-n", ranks, *files
        timings.append(run("-m", "disttune", "tune", *options, job, TRITON_CACHE_DIR=place / "triton"))
    first, both, results = zip(*timings, strict=True)
    evidence = [entry.evidence for entry in read_cache(place / "cache.json")]
    print(
        f"{job.stem}, {ranks} rank(s): first step {statistics.median(first):.1f} s, all tuned after "
        f"{statistics.median(both):.1f} s ({min(both):.1f} to {max(both):.1f}); {compiled_in(place / 'triton')} "
        f"compiled, {sum(each.verified for each in evidence)} of {len(evidence)} picks verified, "
        f"{sum(failure.is_rejection for each in evidence for failure in each.failures)} rejected; "
        f"results {' or '.join(set().union(*results))}"
    )
    return place


def serve(job: Path, place: Path, runs: int) -> None:
    moved, empty = (place / "kernels").rename(place / "moved"), place / "empty"
    command = "-m", "disttune", "run", "--strict", "--cache", place / "cache.json", "--kernels", moved, job
    first, _, results = zip(*(run(*command, TRITON_CACHE_DIR=empty, CC="false") for _ in range(runs)), strict=True)
    megabytes = sum(path.stat().st_size for path in moved.glob("*/*")) / 1e6
    print(
        f"{job.stem}, shipped: first step {statistics.median(first):.2f} s; {compiled_in(empty)} compiled, "
        f"{compiled_in(moved)} shipped in {megabytes:.1f} MB; results {' or '.join(set().union(*results))}"
    )


def measure(job: Path, folder: Path, options: argparse.Namespace) -> None:
    place, *_ = [tune(job, folder, ranks, options.runs) for ranks in options.ranks]
    serve(job, place, options.runs)
    if options.steady is not None:
        baseline = [cache for cache in options.steady if job.stem in cache.name]
        command = [sys.executable, JOBS / "steady.py", job, place / "cache.json", *baseline]
        subprocess.run(command, env=os.environ | {"TRITON_CACHE_DIR": str(place / "triton")}, check=True, timeout=900)
    if options.plain:
        first, _, (results,) = run(job, TRITON_CACHE_DIR=folder / "plain")
        print(f"{job.stem}, plain python: first step {first:.1f} s; results {results}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("jobs", nargs="*", type=Path, default=[JOBS / "fla_job.py", JOBS / "gdn_job.py"])
    add("--ranks", type=int, nargs="+", default=[1, 8])
    add("--runs", type=int, default=3, help="of which the median is shown")
    add("--steady", type=Path, nargs="*", help="compare a steady step with Triton's tuner, or with these jobs' caches")
    add("--plain", action="store_true", help="add plain python's cold start, which takes minutes")
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    for job in options.jobs:
        with tempfile.TemporaryDirectory() as folder:
            measure(job, Path(folder), options)
    versions = f"torch {torch.__version__}, Triton {triton.__version__}"
    print(f"{torch.cuda.get_device_name()}, {os.cpu_count()} cores, {versions}")


if __name__ == "__main__":
    main()
