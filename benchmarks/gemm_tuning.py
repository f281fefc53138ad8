"""Tuning time and regret on the reference job, beside `triton.autotune` and FlashInfer's protocol. Needs a GPU.

    python benchmarks/gemm_tuning.py compiled    one process, with every kernel compiled and loaded
    python benchmarks/gemm_tuning.py cold        fresh processes with empty Triton caches: 1 rank, and 8 on one GPU
    python benchmarks/gemm_tuning.py first       only a process's first tuning, with every kernel compiled and loaded

Regret is how much slower a pick is than the best configuration, by the medians of 100 shuffled cold-L2 samples. Those
are taken apart from any tuner, and without disttune's timer.
"""

import argparse
import contextlib
import json
import logging
import os
import random
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
import triton
from gemm_space import CONFIGS, gemm, launch
from gemm_tuners import (
    K,
    N,
    Operands,
    make_flush,
    make_operands,
    timed,
    triton_configs,
    tune_with_disttune,
    tune_with_fixed_protocol,
    tune_with_triton,
)

FIRST_RUNS = 3
TRUTH_SAMPLES = 100
HEAD_START_CYCLES = 20_000_000  # about 10 ms, in which the host queues a whole round
JOB = Path(__file__).with_name("gemm_tuners.py")

Run = tuple[float, list[int]]


def compile_all(inputs: Operands) -> list[int]:
    """Returns the configurations that fit the device."""
    x, w, y = inputs[1]
    with ThreadPoolExecutor() as pool, triton.AsyncCompileMode(pool):
        for config in CONFIGS:
            gemm.warmup(x, w, y, 1, N, K, **config, grid=(1,))
    fitting = []
    for index, (config, theirs) in enumerate(zip(CONFIGS, triton_configs(), strict=True)):
        with contextlib.suppress(triton.OutOfResources):
            launch(config, x, w, y)
            launch(theirs.all_kwargs(), x, w, y)  # spelled as triton.autotune does, so that it has nothing to load
            fitting.append(index)
    return fitting


def true_times_us(inputs: Operands, fitting: list[int]) -> np.ndarray:
    """Indexed by bucket and configuration."""
    flush, shuffler = make_flush(), random.Random(0)
    spans = {index: [torch.cuda.Event(enable_timing=True) for _ in range(2)] for index in fitting}
    samples = np.full((len(inputs), len(CONFIGS), TRUTH_SAMPLES), np.inf)
    for bucket, tensors in enumerate(inputs.values()):
        for sample in range(TRUTH_SAMPLES):
            torch.cuda._sleep(HEAD_START_CYCLES)
            for index in shuffler.sample(fitting, len(fitting)):
                flush()
                spans[index][0].record()
                launch(CONFIGS[index], *tensors)
                spans[index][1].record()
            torch.cuda.synchronize()
            for index, (start, end) in spans.items():
                samples[bucket, index, sample] = 1000 * start.elapsed_time(end)
    return np.median(samples, axis=2)


def report(name: str, runs: list[Run], truth: np.ndarray, ours_s: float, extra: str = "") -> None:
    seconds = float(np.median([seconds for seconds, _ in runs]))
    regrets = 100 * np.array([truth[range(len(truth)), picks] / truth.min(axis=1) - 1 for _, picks in runs])
    print(
        f"{name:28} {len(runs)} run(s) {seconds:8.3f} s {seconds / ours_s:7.1f}x   regret: mean {regrets.mean():.2f}%, "
        f"p95 {np.percentile(regrets, 95):.2f}%, worst {regrets.max():.2f}%{extra}",
        flush=True,
    )


def first_in_new_process() -> Run:
    done = subprocess.run([sys.executable, __file__, "first"], stdout=subprocess.PIPE, check=True, timeout=900)
    return json.loads(done.stdout.splitlines()[-1])


def compare_compiled(runs: int, with_triton: bool) -> None:
    inputs = make_operands()
    fitting = compile_all(inputs)
    first = timed(tune_with_disttune, inputs)  # builds the timer's kernels, and loads cuBLAS and torch's own
    ours = [timed(tune_with_disttune, inputs) for _ in range(runs)]
    truth, ours_s = true_times_us(inputs, fitting), float(np.median([seconds for seconds, _ in ours]))
    report("disttune", ours, truth, ours_s)
    firsts = [first, *(first_in_new_process() for _ in range(FIRST_RUNS - 1))]
    report("disttune, first in a process", firsts, truth, ours_s)
    report("FlashInfer's protocol", [timed(tune_with_fixed_protocol, inputs)], truth, ours_s)
    if with_triton:
        report("triton.autotune", [timed(tune_with_triton, inputs)], truth, ours_s)


def run_cold(tuner: str, ranks: int) -> tuple[Run, float]:
    """Returns the run, and the whole command's time."""
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result.json")
        tune = ["-m", "disttune.tune", "--quiet", "-n", str(ranks), "--cache", f"{folder}/cache.json"]
        command = [sys.executable, *(tune if tuner == "disttune" else []), str(JOB), tuner, str(result)]
        start = time.perf_counter()
        subprocess.run(command, env=os.environ | {"TRITON_CACHE_DIR": f"{folder}/triton"}, check=True, timeout=900)
        whole_s = time.perf_counter() - start
        outcome = json.loads(result.read_text())
    return (outcome["seconds"], outcome["picks"]), whole_s


def compare_cold(runs: int, with_triton: bool) -> None:
    rows = {"disttune, 8 ranks": [run_cold("disttune", 8) for _ in range(runs)]}
    rows["disttune, 1 rank"] = [run_cold("disttune", 1)]
    if with_triton:
        rows["triton.autotune"] = [run_cold("triton", 1)]
    inputs = make_operands()
    truth = true_times_us(inputs, compile_all(inputs))
    ours_s = float(np.median([seconds for (seconds, _), _ in rows["disttune, 8 ranks"]]))
    for name, row in rows.items():
        whole = f"; whole command {np.median([whole_s for _, whole_s in row]):.1f} s"
        report(name, [run for run, _ in row], truth, ours_s, whole)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("mode", choices=("compiled", "cold", "first"))
    parser.add_argument("--runs", type=int, default=5, help="of disttune (default: 5)")
    parser.add_argument("--without-triton", action="store_true", help="leave out the slowest baseline")
    options = parser.parse_args()
    logging.getLogger("disttune").setLevel(logging.ERROR)  # every run would say which configurations don't fit
    if options.mode == "first":
        compile_all(inputs := make_operands())
        print(json.dumps(timed(tune_with_disttune, inputs)))
        return
    {"compiled": compare_compiled, "cold": compare_cold}[options.mode](options.runs, not options.without_triton)
    versions = f"torch {torch.__version__}, Triton {triton.__version__}"
    print(f"{torch.cuda.get_device_name()}, {os.cpu_count()} cores, {versions}")


if __name__ == "__main__":
    main()
