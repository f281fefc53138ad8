"""A third party's Triton kernels, unchanged, under plain `python` and under disttune. Needs a GPU and fla-core 0.6.2.

Each starts with empty caches. Then `disttune run` starts with disttune's cache, but again with nothing compiled.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import triton

from disttune.cache import read_cache

JOBS = Path(__file__).with_name("jobs")
DISTTUNE = ["-c", "import sys, disttune.cli; sys.exit(disttune.cli.main())"]


def run(arguments: list, triton_cache: Path) -> tuple[float, float]:
    """The slowest rank's first step, and the whole command, in seconds."""
    start = time.perf_counter()
    variables = os.environ | {"TRITON_CACHE_DIR": str(triton_cache)}
    done = subprocess.run([sys.executable, *arguments], env=variables, stdout=subprocess.PIPE, text=True, timeout=900)
    done.check_returncode()
    return max(map(float, re.findall(r"step 0: .*?, ([\d.]+) s", done.stdout))), time.perf_counter() - start


def compiled_in(triton_cache: Path) -> int:
    return len(list(triton_cache.rglob("*.cubin")))


def with_disttune(folder: Path, cache: Path, ranks: int) -> tuple[float, float]:
    ours = run([*DISTTUNE, "tune", "-n", str(ranks), "--cache", cache, JOBS / "fla_job.py"], folder / "tune")
    print(f"disttune, {ranks} ranks: first step {ours[0]:.1f} s, whole command {ours[1]:.1f} s")
    evidence = [entry.evidence for entry in read_cache(cache)]
    rejected = sum(failure.is_rejection for item in evidence for failure in item.failures)
    verified = sum(item.verified for item in evidence)
    print(f"  {compiled_in(folder / 'tune')} compiled, {len(evidence)} picks, {verified} verified, {rejected} rejected")
    first_s, _ = run([*DISTTUNE, "run", "--strict", "--cache", cache, JOBS / "fla_job.py"], folder / "run")
    print(f"disttune run: first step {first_s:.1f} s, {compiled_in(folder / 'run')} compiled", flush=True)
    return ours


def compare_cold_start(folder: Path, ours: tuple[float, float]) -> None:
    plain = run([JOBS / "fla_job.py"], folder / "plain")
    ratios = [theirs / own for theirs, own in zip(plain, ours, strict=True)]
    print(f"python: first step {plain[0]:.1f} s ({ratios[0]:.1f}x), whole command {plain[1]:.1f} s ({ratios[1]:.1f}x)")


def compare_steady_state(folder: Path, cache: Path) -> None:
    """Triton's tuner makes its own picks, among kernels that are compiled already."""
    command = [sys.executable, JOBS / "steady.py", JOBS / "fla_job.py", cache, "--rounds", "60"]
    subprocess.run(command, env=os.environ | {"TRITON_CACHE_DIR": str(folder / "tune")}, check=True, timeout=900)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--quick", action="store_true", help="leave out plain python's cold start, which takes minutes")
    parser.add_argument("--cache", type=Path, help="a new file, in which to keep disttune's cache")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        cache = options.cache or Path(name, "cache.json")
        ours = with_disttune(Path(name), cache, options.ranks)
        compare_steady_state(Path(name), cache)
        if not options.quick:
            compare_cold_start(Path(name), ours)
    versions = f"torch {torch.__version__}, Triton {triton.__version__}"
    print(f"{torch.cuda.get_device_name()}, {os.cpu_count()} cores, {versions}")


if __name__ == "__main__":
    main()
