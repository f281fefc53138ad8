"""`all_reduce` and `row_parallel_linear`, tuned, against plain torch, over gloo. Start it with torchrun.

Each rank has the layers of `products.py`, split 1 and 8 ways, however many ranks there are. A sample is the slowest
rank's wall time, without graphs, which can't hold gloo's collectives.
"""

import functools
import itertools
import time
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
import torch.nn.functional as F
from against_torch import LLAMA_8B, QUARTER_WIDTH, Result, compare, median_of, print_again, print_results, suspects
from torch import Tensor

import disttune
from disttune.ops import all_reduce, row_parallel_linear

ON_GPU = torch.cuda.is_available()
DEVICE, DTYPE = ("cuda", torch.bfloat16) if ON_GPU else ("cpu", torch.float32)
MODEL, TOKENS = (LLAMA_8B, [1, 16, 256, 4096]) if ON_GPU else (QUARTER_WIDTH, [1, 16, 256, 1024])
SUSPECT_REPEATS = 7

Op = Callable[..., Tensor]


def plain_all_reduce(x: Tensor) -> Tensor:
    dist.all_reduce(y := x.clone())
    return y


def plain_row_parallel(x: Tensor, weight: Tensor) -> Tensor:
    dist.all_reduce(y := F.linear(x, weight))
    return y


def slowest_us(op: Op, *arguments: Tensor) -> float:
    calls = (4 if len(arguments[0]) <= 16 else 1) * (1 if ON_GPU else 6)  # on few cores, ranks wait for the scheduler
    dist.barrier()
    start = time.perf_counter()
    for _ in range(calls):
        op(*arguments)
    if ON_GPU:
        torch.cuda.synchronize()
    elapsed = torch.tensor((time.perf_counter() - start) * 1e6 / calls)
    dist.all_reduce(elapsed, dist.ReduceOp.MAX)
    return elapsed.item()


def measure(name: str, tokens: int, plain: Op, tuned: Op, width: int, weights: Sequence[Tensor]) -> Result:
    x = torch.randn(tokens, width, device=DEVICE, dtype=DTYPE)
    samplers = [functools.partial(slowest_us, op, x, *weights) for op in (plain, tuned, plain)]
    with disttune.autotune(False, strict=True):
        return compare(name, tokens, samplers, rounds=21 if tokens > 256 else 61)


def main() -> None:
    dist.init_process_group("gloo")
    ranks = disttune.init().world_size
    cases = {f"all_reduce {MODEL.hidden}": (plain_all_reduce, all_reduce, MODEL.hidden, [])}
    for ways, name in itertools.product((1, 8), ("o", "down")):
        n, k = MODEL.layers(ways)[name]
        weight = torch.randn(n, k, device=DEVICE, dtype=DTYPE)
        cases[f"{name}/{ways} {n}x{k}"] = (plain_row_parallel, row_parallel_linear, k, [weight])

    results = []
    for name, (plain, tuned, width, weights) in cases.items():
        rows = torch.randn(TOKENS[-1], width, device=DEVICE, dtype=DTYPE)
        start = time.perf_counter()
        with disttune.autotune(strategy="parallel", tuning_buckets=TOKENS):
            for tokens in TOKENS:
                tuned(rows[:tokens], *weights)
        if dist.get_rank() == 0:
            print(f"{name}: tuned in {time.perf_counter() - start:.1f} s", flush=True)
        results += [measure(name, tokens, plain, tuned, width, weights) for tokens in TOKENS]
    if dist.get_rank() == 0:
        print_results(f"{ranks} ranks over gloo, on {torch.cuda.get_device_name() if ON_GPU else 'the CPU'}", results)
    for suspect in suspects(results):  # the same on all ranks, as their samples are
        again = [measure(suspect.layer, suspect.tokens, *cases[suspect.layer]) for _ in range(SUSPECT_REPEATS)]
        if dist.get_rank() == 0:
            print_again(suspect, median_of(again), SUSPECT_REPEATS)
    if dist.get_rank() == 0:
        disttune.AutoTuner.get().print_profiling_cache()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
