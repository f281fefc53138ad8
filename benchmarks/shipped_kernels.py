"""A first step on a machine that has only the cache and the folder of `--kernels`. Needs a GPU and fla-core 0.6.2.

Each such run gets a moved folder, an empty Triton cache and no C compiler. It is compared with a warm Triton cache.
"""

import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

JOBS = Path(__file__).with_name("jobs")


def first_step_s(*arguments: object, **variables: object) -> float:
    command = [sys.executable, "-m", "disttune", *map(str, arguments)]
    env = os.environ | {name: str(value) for name, value in variables.items()}
    done = subprocess.run(command, env=env, stdout=subprocess.PIPE, text=True, timeout=900, check=True)
    return float(re.findall(r"step 0: .*?, ([\d.]+) s", done.stdout)[0])


def measure(job: Path, folder: Path, runs: int) -> None:
    cache, warm, empty = ("--cache", folder / "cache.json"), folder / "warm", folder / "empty"
    first_step_s("tune", "--quiet", *cache, "--kernels", folder / "kernels", job, TRITON_CACHE_DIR=warm)
    moved = (folder / "kernels").rename(folder / "moved")
    shipped_s, warm_s = [], []
    for _ in range(runs):
        shipped_s.append(first_step_s("run", *cache, "--kernels", moved, job, TRITON_CACHE_DIR=empty, CC="false"))
        warm_s.append(first_step_s("run", *cache, job, TRITON_CACHE_DIR=warm))
    shipped, tried, compiled = (len(list(place.rglob("*.cubin"))) for place in (moved, warm, empty))
    megabytes = sum(path.stat().st_size for path in moved.glob("*/*")) / 1e6
    print(
        f"{job.name}: first step {statistics.median(shipped_s):.2f} s with {compiled} compiled, against "
        f"{statistics.median(warm_s):.2f} s with a warm Triton cache. "
        f"{shipped} of {tried} kernels were shipped, in {megabytes:.1f} MB",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", type=Path, default=[JOBS / "fla_job.py", JOBS / "gdn_job.py"])
    parser.add_argument("--runs", type=int, default=3, help="of which the median is shown")
    options = parser.parse_args()
    for job in options.jobs:
        with tempfile.TemporaryDirectory() as folder:
            measure(job, Path(folder), options.runs)


if __name__ == "__main__":
    main()
