"""The example engine's warm-up time, cold and warm, and its decoding speed, tuned and untuned.

The first start has empty disttune and Triton caches. The second has the first's, and then lets a tuned and an untuned
engine take turns. Other options go to examples/tp_engine.py: --device, --dtype, --model, and --random llama-8b.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

JOB = Path(__file__).resolve().parent / "jobs" / "engine_job.py"
EXAMPLES = JOB.parents[2] / "examples"


def start_engine(folder: Path, ranks: int, rounds: int, arguments: list[str]) -> dict:
    meeting = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    torchrun = ["-m", "torch.distributed.run", *meeting, "--nproc-per-node", str(ranks)] if ranks > 1 else []
    report = folder / "report.json"
    variables = {name: value for name, value in os.environ.items() if name != "DISTTUNE_CACHE"} | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(EXAMPLES), os.environ.get("PYTHONPATH")])),
        "TRITON_CACHE_DIR": str(folder / "triton"),
    }
    variables.setdefault("OMP_NUM_THREADS", str(max(len(os.sched_getaffinity(0)) // ranks, 1)))
    command = [sys.executable, *torchrun, JOB, report, str(rounds), *arguments, "--cache", folder / "cache.json"]
    if status := subprocess.run(command, env=variables, timeout=1800).returncode:
        sys.exit(f"the engine failed with status {status}")
    return json.loads(report.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--new-tokens", type=int, default=64, help="in each round")
    options, arguments = parser.parse_known_args()
    if options.ranks < 1 or options.rounds < 1 or options.new_tokens < 2:
        parser.error("it takes at least 1 rank, 1 round and 2 new tokens")
    arguments += ["--new-tokens", str(options.new_tokens)]

    with tempfile.TemporaryDirectory() as folder:
        for name, rounds in (("cold", 0), ("warm", options.rounds)):
            result = start_engine(Path(folder), options.ranks, rounds, arguments)
            print(f"warm-up, {name}: {result['warm_up_s']:.2f} s, {result['buckets']} buckets tuned", flush=True)
    medians = {name: statistics.median(rates) for name, rates in result["rates"].items()}
    for name, rates in result["rates"].items():
        print(f"{name}: {medians[name]:.1f} tokens/s ({min(rates):.1f} to {max(rates):.1f} in {len(rates)} rounds)")
    print(f"tuned over untuned: {medians['tuned'] / medians['untuned']:.3f}")
    print(f"{result['setup']}, {os.cpu_count()} cores, torch {version('torch')}")


if __name__ == "__main__":
    main()
