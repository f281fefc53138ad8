"""`linear` and `bmm_fp8`, tuned, against plain torch, on a Llama's layers split 1 and 8 ways.

On a GPU the layers are an 8B model's, in bfloat16, under CUDA graphs. On the CPU they are a quarter as wide, in
float32. Calls go through copies of the weight that together exceed the cache, as a model's layers do.
"""

import argparse
import itertools
import time
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from against_torch import (
    LLAMA_1B,
    LLAMA_8B,
    LLAMA_70B,
    QUARTER_WIDTH,
    QWEN_7B,
    Model,
    Result,
    Sampler,
    compare,
    median_of,
    print_again,
    print_results,
    suspects,
)
from torch import Tensor

import disttune
from disttune.ops import bmm_fp8, linear

FP8 = torch.float8_e4m3fn
ON_GPU = torch.cuda.is_available()
DEVICE, DTYPE = ("cuda", torch.bfloat16) if ON_GPU else ("cpu", torch.float32)
MODEL, TOKENS = (LLAMA_8B, [2**power for power in range(13)]) if ON_GPU else (QUARTER_WIDTH, [1, 4, 16, 64, 256, 1024])
SPLITS = [(MODEL, 1), (MODEL, 8)]
HELD_OUT = [(QWEN_7B, 1), (QWEN_7B, 4), (LLAMA_70B, 8), (LLAMA_1B, 1)]  # the ops' margin wasn't set on these
WEIGHT_BYTES, ROUNDS = 160e6, 15 if ON_GPU else 31
REPEATS = 3  # two graphs of the same calls can differ by a few percent, and so can two stretches of a shared CPU
# Where the pick is torch's call, the worst of a hundred shapes often reads under the noise by chance. A loss persists.
SUSPECT_REPEATS = 21
TURNS = itertools.count()  # shared, or a call would find in cache the weight that its rival has just read

Product = Callable[[Tensor, Tensor], Tensor]
Form = Callable[[Product, Tensor, Sequence[Tensor]], Sampler]


def operands(op: str, tokens: int, n: int, k: int) -> tuple[Tensor, list[Tensor]]:
    x, weight = torch.randn(tokens, k, device=DEVICE), torch.randn(n, k, device=DEVICE)
    x, weight = (x.to(DTYPE), weight.to(DTYPE)) if op == "linear" else (x.to(FP8)[None], weight.to(FP8)[None].mT)
    return x, [weight.clone() for _ in range(max(4, int(WEIGHT_BYTES // weight.nbytes)))]


def plain_and_tuned(op: str) -> tuple[Product, Product]:
    if op == "linear":
        return F.linear, linear
    scale = torch.tensor(0.1, device=DEVICE)

    def plain(a: Tensor, b: Tensor) -> Tensor:
        if ON_GPU:
            return torch._scaled_mm(a[0], b[0], scale, scale, out_dtype=DTYPE)
        return torch.bmm(a.float(), b.float()).mul_(scale * scale)

    return plain, lambda a, b: bmm_fp8(a, b, scale, scale, DTYPE)


def on_host(product: Product, x: Tensor, weights: Sequence[Tensor]) -> Sampler:
    calls = max(1, 32 // x.shape[-2])

    def sample() -> float:
        start = time.perf_counter()
        for _ in range(calls):
            product(x, weights[next(TURNS) % len(weights)])
        return (time.perf_counter() - start) * 1e6 / calls

    return sample


def in_graph(product: Product, x: Tensor, weights: Sequence[Tensor], between: Callable[[], object]) -> Sampler:
    graph = torch.cuda.CUDAGraph()
    product(x, weights[0])
    graph.capture_begin()
    for weight in weights:
        between()
        product(x, weight)
    graph.capture_end()
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)

    def sample() -> float:
        graph.replay()  # keeps the GPU busy while the host queues the timed one
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) * 1e3 / len(weights)

    return sample


def forms() -> dict[str, Form]:
    if not ON_GPU:
        return {"on the CPU": on_host}
    small = torch.ones(4096, device=DEVICE)
    return {
        "back to back": lambda *call: in_graph(*call, lambda: None),
        "each after a small torch kernel, which is timed too": lambda *call: in_graph(*call, lambda: small.mul_(1)),
    }


def make_trio(form: Form, calls: Sequence[Product], x: Tensor, weights: Sequence[Tensor], first: int) -> list[Sampler]:
    """The calls take turns at being made first, since a graph's place in memory bears on its time."""
    made = {index % 3: form(calls[index % 3], x, weights) for index in range(first, first + 3)}
    return [made[index] for index in range(3)]


def measure(op: str, form: Form, layer: str, x: Tensor, weights: Sequence[Tensor], repeats: int) -> Result:
    plain, tuned = plain_and_tuned(op)
    trios = (make_trio(form, (plain, tuned, plain), x, weights, turn) for turn in range(repeats))
    with disttune.autotune(False, strict=True):
        return median_of([compare(layer, x.shape[-2], trio, ROUNDS) for trio in trios])


def run(op: str, splits: Sequence[tuple[Model, int]], counts: Sequence[int], cache: str | None) -> None:
    layers = {f"{name}/{ways} {n}x{k}": (n, k) for model, ways in splits for name, (n, k) in model.layers(ways).items()}
    _, tuned = plain_and_tuned(op)
    all_forms = forms()
    results: dict[str, list[Result]] = {title: [] for title in all_forms}
    streamed = []
    for layer, (n, k) in layers.items():
        rows, weights = operands(op, counts[-1], n, k)
        with disttune.autotune(cache_path=cache):
            tuned(rows, weights[0])
        for tokens, (title, form) in itertools.product(counts, all_forms.items()):
            results[title].append(measure(op, form, layer, rows[..., :tokens, :], weights, REPEATS))
        first = next(iter(results.values()))[-len(counts)]
        streamed.append(weights[0].nbytes * first.gain / first.plain_us / 1e3)
        if ON_GPU:
            torch.cuda.empty_cache()
    for title, found in results.items():
        print_results(f"{op}, {title}", found)
        for suspect in suspects(found):
            inputs = operands(op, suspect.tokens, *layers[suspect.layer])
            again = measure(op, all_forms[title], suspect.layer, *inputs, SUSPECT_REPEATS)
            print_again(suspect, again, SUSPECT_REPEATS)
    print(f"at {counts[0]} token(s) the weights are read at {', '.join(f'{rate:.0f}' for rate in streamed)} GB/s")
    stats = disttune.AutoTuner.get().stats[f"disttune::{op}"]
    print(f"{stats.tuned} buckets tuned in {stats.tuning_s:.1f} s", end=", ")
    print(f"{stats.unverified} unverified, {stats.failures} failures")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--op", choices=["linear", "bmm_fp8"], action="append", help="default: both")
    parser.add_argument("--cache", help="a file in which to keep the picks")
    parser.add_argument("--held-out", action="store_true", help="the full-size layers of three other models instead")
    parser.add_argument("--tokens", type=int, nargs="+", default=TOKENS, help="default: powers of two")
    options = parser.parse_args()
    if not 1 <= min(options.tokens) <= 16:
        parser.error("the smallest of --tokens must be a decode size: 1 to 16")
    if ON_GPU:
        torch.cuda.set_stream(torch.cuda.Stream())  # the default stream can't be captured
    for op in options.op or ["linear", "bmm_fp8"]:
        run(op, HELD_OUT if options.held_out else SPLITS, sorted(set(options.tokens)), options.cache)
    print(f"{torch.cuda.get_device_name() if ON_GPU else 'CPU'}, torch {torch.__version__}")


if __name__ == "__main__":
    main()
