"""Tuning time and regret on a mixture-of-experts GEMM: 1,920 configurations, six token counts. Needs a GPU.

    python benchmarks/moe_tuning.py [--runs N] [--max-trials N] [--budget SECONDS] [--timings FILE.npz]

Each run is a new process with an empty Triton cache. Its time is that of the `autotune` block.

Regret is how much slower a pick is than the best configuration, timed with a cold L2 and without disttune's timer. An
exhaustive search samples every configuration that fits, and those near the best again. Each size's leaders and the
picks then get 40 shuffled samples each, whose medians are compared.

`--timings` names a file for the exhaustive search's results. If it exists it is used in place of that search, and only
the leaders and the picks are timed again. It should come from the same kind of GPU and the same Triton.
"""

import argparse
import contextlib
import functools
import json
import logging
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import triton
from moe_space import CONFIGS, MIXTRAL, PARAMETERS, TOKENS, launch, layout, operands

import disttune
from disttune.timing.compiling import Launches, most_threads

NEAR, NEAR_SAMPLES = 1.15, 3
LEADERS, LEADER_SAMPLES = 12, 40
ROUND = 64  # launches that are queued at a time
HEAD_START_CYCLES = 10_000_000  # about 5 ms, in which the host queues a round

Config = dict[str, int]


@functools.cache
def layouts_for(tokens: int) -> dict[int, Any]:
    """An engine routes its tokens before the kernel, so that isn't timed. Picks are also checked at other counts."""
    if tokens in TOKENS:
        return operands(tokens, **MIXTRAL)[3]
    scores = torch.rand(tokens, MIXTRAL["experts"], generator=torch.Generator().manual_seed(0))
    routes = scores.topk(MIXTRAL["top"]).indices.cuda()
    return {height: layout(routes, MIXTRAL["experts"], height) for height in PARAMETERS["BM"]}


def round_up(tokens: int) -> int:
    return next((size for size in TOKENS if size >= tokens), TOKENS[-1])


@disttune.tunable(
    tactics=disttune.Space(PARAMETERS),
    dynamic_tensor_specs=[("x", 0, TOKENS, round_up)],
    use_cold_l2_cache=True,
    name="moe",
)
def moe(x: torch.Tensor, w: torch.Tensor, *, tactic: Config) -> torch.Tensor:
    return launch(tactic, x, w, x.new_empty(len(x) * MIXTRAL["top"], w.shape[1]), layouts_for(len(x)))


def make_inputs() -> tuple[torch.Tensor, torch.Tensor]:
    for tokens in TOKENS:
        layouts_for(tokens)
    return operands(TOKENS[-1], **MIXTRAL)[:2]


def tune(max_trials: int | None, budget_s: float | None) -> dict[str, Any]:
    x, w = make_inputs()
    torch.cuda.synchronize()
    started = time.perf_counter()
    with disttune.autotune(max_trials=max_trials, budget_s=budget_s):
        moe(x, w)
    torch.cuda.synchronize()
    seconds = time.perf_counter() - started
    entries = {
        e.key.shapes[0][0]: e for e in disttune.AutoTuner.get().profiling_cache.get_specific_custom_op("moe").values()
    }
    picks = [entries[tokens].tactic for tokens in TOKENS]
    return {
        "seconds": seconds,
        "picks": [0 if pick == -1 else CONFIGS.index(pick["dict"]) for pick in picks],
        "trials": max(entry.evidence.trials.total for entry in entries.values()),
        "verified": sum(bool(entry.evidence.verified) for entry in entries.values()),
    }


def compile_those_that_fit(
    first: Iterable[int], x: torch.Tensor, w: torch.Tensor, successors: Callable[[int], list[int]] = lambda index: []
) -> list[int]:
    """Each configuration that fits brings in its `successors`."""

    def fits(index: int) -> bool:
        with contextlib.suppress(triton.OutOfResources):
            moe(x[:1], w, tactic=CONFIGS[index])
            return True
        return False

    left, fitting = deque(first), []
    with contextlib.closing(Launches[int](most_threads(), lambda index: "moe", ["moe"], forks=True)) as launches:
        while left:
            launches.wait()
            for index in [left.popleft() for _ in range(len(left))]:
                if launches.is_compiling(index) or not (outcome := launches.attempt(index, fits)):
                    left.append(index)
                elif outcome[0]:
                    fitting.append(index)
                    left.extend(successors(index))
    return fitting


def with_no_less_memory(index: int) -> list[int]:
    """Most compiling would go to those that don't fit. `GROUP` takes no shared memory, and a stage takes more."""
    config = CONFIGS[index]
    if config["GROUP"] != PARAMETERS["GROUP"][0]:
        return []
    changes = [{"num_stages": config["num_stages"] + 1}, *({"GROUP": group} for group in PARAMETERS["GROUP"][1:])]
    return [CONFIGS.index(config | change) for change in changes if config | change in CONFIGS]


def medians_us(indexes: Sequence[int], samples: int, x: torch.Tensor, w: torch.Tensor) -> np.ndarray:
    y, layouts = x.new_empty(len(x) * MIXTRAL["top"], w.shape[1]), layouts_for(len(x))
    buffer = torch.zeros(torch.cuda.get_device_properties(0).L2_cache_size // 2, dtype=torch.int32, device=x.device)
    spans = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(ROUND)]
    shuffler, times_us = random.Random(0), {index: [] for index in indexes}
    order = [index for _ in range(samples) for index in shuffler.sample(list(indexes), len(indexes))]
    for first in range(0, len(order), ROUND):
        batch = list(zip(order[first : first + ROUND], spans, strict=False))
        torch.cuda._sleep(HEAD_START_CYCLES)
        for index, (start, end) in batch:
            buffer.max()  # twice the size of L2
            start.record()
            launch(CONFIGS[index], x, w, y, layouts)
            end.record()
        torch.cuda.synchronize()
        for index, (start, end) in batch:
            times_us[index].append(1000 * start.elapsed_time(end))
    return np.array([np.median(times_us[index]) for index in indexes])


def search_exhaustively(x: torch.Tensor, w: torch.Tensor) -> np.ndarray:
    """By size and configuration, with NaN where one doesn't fit."""
    least = {name: PARAMETERS[name][0] for name in ("GROUP", "num_stages")}
    first = [index for index, config in enumerate(CONFIGS) if config | least == config]
    fitting = compile_those_that_fit(first, x, w, with_no_less_memory)
    micros = np.full((len(TOKENS), len(CONFIGS)), np.nan)
    for row, tokens in zip(micros, TOKENS, strict=True):
        row[fitting] = medians_us(fitting, 1, x[:tokens], w)
        near = np.flatnonzero(row < NEAR * np.nanmin(row)).tolist()
        row[near] = medians_us(near, NEAR_SAMPLES, x[:tokens], w)
    return micros


def regrets_of(runs: list[dict[str, Any]], timings: Path | None) -> np.ndarray:
    """By run and size."""
    x, w = make_inputs()
    if timings is not None and timings.exists():
        micros = np.load(timings)["micros"]
    else:
        started, micros = time.perf_counter(), search_exhaustively(x, w)
        print(f"exhaustive search: {np.isfinite(micros[0]).sum():,} fit, {time.perf_counter() - started:.0f} s")
        if timings is not None:
            configs = [list(config.values()) for config in CONFIGS]
            np.savez_compressed(timings, names=list(PARAMETERS), configs=configs, tokens=TOKENS, micros=micros)
    picks = np.array([run["picks"] for run in runs]).T.tolist()
    rivals = [list({*np.argsort(row)[:LEADERS].tolist(), *own}) for row, own in zip(micros, picks, strict=True)]
    fitting = set(compile_those_that_fit(set().union(*rivals), x, w))
    regrets = []
    for tokens, own, indexes in zip(TOKENS, picks, rivals, strict=True):
        indexes = [index for index in indexes if index in fitting]
        times_us = dict(zip(indexes, medians_us(indexes, LEADER_SAMPLES, x[:tokens], w), strict=True))
        best = min(times_us, key=times_us.__getitem__)
        regrets.append([times_us[pick] / times_us[best] - 1 for pick in own])
        shown = ", ".join(f"{regret:.2%}" for regret in regrets[-1])
        print(f"{tokens:5} tokens: best {times_us[best]:7.1f} µs {tuple(CONFIGS[best].values())}, regret {shown}")
    return np.array(regrets).T


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--runs", type=int, default=1, help="default: 1")
    parser.add_argument("--max-trials", type=int, help="default: until progress stops")
    parser.add_argument("--budget", type=float, metavar="SECONDS", help="default: none")
    parser.add_argument("--timings", type=Path, metavar="FILE.npz", help="of the exhaustive search: read, or written")
    parser.add_argument("--one-run", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.runs < 1 or (options.timings is not None and options.timings.suffix != ".npz"):
        parser.error("--runs must be at least 1, and --timings must end in .npz")
    logging.getLogger("disttune").setLevel(logging.ERROR)  # every run would say which configurations don't fit
    if options.one_run:
        print(json.dumps(tune(options.max_trials, options.budget)))
        return
    with tempfile.TemporaryDirectory() as folder:
        runs = []
        for number in range(options.runs):
            os.environ["TRITON_CACHE_DIR"] = f"{folder}/{number}"  # the last one also serves the exhaustive search
            command = [sys.executable, __file__, *sys.argv[1:], "--one-run"]
            done = subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=900)
            runs.append(run := json.loads(done.stdout.splitlines()[-1]))
            print("tuned in {seconds:.1f} s: {trials} candidates, {verified} verified picks".format(**run), flush=True)
        regrets = regrets_of(runs, options.timings)
    seconds = np.median([run["seconds"] for run in runs])
    print(f"median {seconds:.1f} s, regret: mean {regrets.mean():.2%}, worst {regrets.max():.2%}")
    versions = f"torch {torch.__version__}, Triton {triton.__version__}"
    print(f"{torch.cuda.get_device_name()}, {os.cpu_count()} cores, {versions}")


if __name__ == "__main__":
    main()
