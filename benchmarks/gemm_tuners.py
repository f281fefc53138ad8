"""Three tuners on the reference job: each returns its pick for every bucket, as an index into `CONFIGS`.

As a script it tunes once, for `gemm_tuning.py cold`, and writes the time and the picks to a JSON file:

    python benchmarks/gemm_tuners.py triton RESULT.json
    python -m disttune.tune -n 8 benchmarks/gemm_tuners.py disttune RESULT.json
"""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
import triton
from gemm_space import BUCKETS, CONFIGS, gemm, launch, operands

import disttune

N = K = 4096
Operands = dict[int, tuple[torch.Tensor, torch.Tensor, torch.Tensor]]
Tuner = Callable[[Operands], list[int]]


def make_operands() -> Operands:
    torch.manual_seed(0)
    return {m: operands(m, N, K) for m in BUCKETS}


def make_flush() -> Callable[[], object]:
    size = 2 * torch.cuda.get_device_properties().L2_cache_size
    return torch.ones(size // 4, device="cuda").sum


def timed(tuner: Tuner, inputs: Operands) -> tuple[float, list[int]]:
    torch.cuda.synchronize()
    start = time.perf_counter()
    picks = tuner(inputs)
    torch.cuda.synchronize()
    return time.perf_counter() - start, picks


class Gemm(disttune.TunableRunner):
    def get_valid_tactics(self, inputs, profile):
        return CONFIGS

    def forward(self, inputs, *, tactic=-1):
        x, w, y = inputs
        return torch.matmul(x, w.T, out=y) if tactic == -1 else launch(tactic, x, w, y)


def tune_with_disttune(inputs: Operands) -> list[int]:
    """With verification against cuBLAS."""
    rows = disttune.DynamicTensorSpec((0, 2), (0, 0), BUCKETS)
    config = disttune.TuningConfig(dynamic_tensor_specs=(rows,), use_cold_l2_cache=True, mutates=(2,))
    tuner, runners = disttune.AutoTuner.get(), [Gemm()]
    tuner.clear_cache()
    with disttune.autotune():
        # The first call tunes every bucket, on inputs that are cut from its own.
        picks = [CONFIGS.index(tuner.choose_one("gemm", runners, config, inputs[m])[1]) for m in reversed(BUCKETS)]
    entries = tuner.profiling_cache.get_specific_custom_op("gemm").values()
    assert len(entries) == len(BUCKETS) and all(entry.evidence.verified for entry in entries)
    return picks[::-1]


def triton_configs() -> list[triton.Config]:
    options = ("num_warps", "num_stages")
    return [
        triton.Config({k: v for k, v in config.items() if k not in options}, **{k: config[k] for k in options})
        for config in CONFIGS
    ]


def tune_with_triton(inputs: Operands) -> list[int]:
    configs = triton_configs()
    kernel, picks = triton.autotune(configs, key=["M"])(gemm), []
    for m, (x, w, y) in inputs.items():
        kernel[lambda meta, m=m: (triton.cdiv(m, meta["BM"]), N // meta["BN"])](x, w, y, m, N, K)
        picks.append(configs.index(kernel.best_config))
    return picks


def tune_with_fixed_protocol(inputs: Operands) -> list[int]:
    """FlashInfer's protocol: for each candidate 3 warm-ups, a 5 ms delay, and the mean of 10 cold samples."""
    flush = make_flush()
    spans = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(10)]

    def mean_ms(config: dict, tensors: tuple) -> float:
        try:
            for _ in range(3):
                launch(config, *tensors)
        except triton.OutOfResources:
            return float("inf")
        torch.cuda.synchronize()
        disttune.delay_kernel(5000)
        for start, end in spans:
            flush()
            start.record()
            launch(config, *tensors)
            end.record()
        torch.cuda.synchronize()
        return sum(start.elapsed_time(end) for start, end in spans) / len(spans)

    return [min(range(len(CONFIGS)), key=lambda i: mean_ms(CONFIGS[i], tensors)) for tensors in inputs.values()]


if __name__ == "__main__":
    name, result = sys.argv[1:]
    comm, inputs = disttune.init(), make_operands()
    comm.barrier()
    seconds, picks = timed({"triton": tune_with_triton, "disttune": tune_with_disttune}[name], inputs)
    everyone = comm.allgather((seconds, picks))
    assert all(theirs == picks for _, theirs in everyone)
    if comm.rank == 0:
        Path(result).write_text(json.dumps({"seconds": max(s for s, _ in everyone), "picks": picks}))
