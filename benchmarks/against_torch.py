"""What the benchmarks of the ops share: the layers, and comparing a tuned call with torch's in shuffled turns."""

import random
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

Sampler = Callable[[], float]  # the microseconds of one call

SHUFFLER = random.Random(0)  # shared, since one order for all comparisons would favour the same call in each


class Model(NamedTuple):
    hidden: int
    heads_and_cache: int  # the width of the fused q, k and v
    inner: int

    def layers(self, ways: int) -> dict[str, tuple[int, int]]:
        """`(n, k)` of one rank's weights."""
        return {
            "qkv": (self.heads_and_cache // ways, self.hidden),
            "o": (self.hidden, self.hidden // ways),
            "gate_up": (2 * self.inner // ways, self.hidden),
            "down": (self.hidden, self.inner // ways),
        }


LLAMA_1B = Model(2048, 3072, 8192)
LLAMA_8B = Model(4096, 6144, 14336)
LLAMA_70B = Model(8192, 10240, 28672)
QWEN_7B = Model(3584, 4608, 18944)
QUARTER_WIDTH = Model(1024, 1536, 3584)


class Result(NamedTuple):
    layer: str
    tokens: int
    plain_us: float
    gain: float
    control: float  # the gain of torch's call over itself


def compare(layer: str, tokens: int, samplers: Sequence[Sampler], rounds: int) -> Result:
    """`samplers` are torch's call, the tuned one, and torch's again. All ranks shuffle alike."""
    times: list[list[float]] = [[], [], []]
    for _ in range(rounds):
        for index in SHUFFLER.sample(range(3), 3):
            times[index].append(samplers[index]())
    gain, control = (statistics.median(a / b for a, b in zip(times[0], other, strict=True)) for other in times[1:])
    return Result(layer, tokens, statistics.median(times[0]), gain, control)


def median_of(results: Sequence[Result]) -> Result:
    """Of several comparisons of one shape."""
    layer, tokens, *_ = results[0]
    return Result(layer, tokens, *map(statistics.median, list(zip(*results, strict=True))[2:]))


def noise_of(results: Sequence[Result]) -> float:
    """The furthest that torch's call read from itself, as a ratio under 1."""
    return min(min(result.control, 1 / result.control) for result in results)


def suspects(results: Sequence[Result]) -> list[Result]:
    """The worst shape if it reads slower than torch, and all that read under the noise."""
    noise = noise_of(results)
    worst, *others = sorted(results, key=lambda result: result.gain)
    return [worst, *(result for result in others if result.gain < noise)] if worst.gain < 1 else []


def print_results(title: str, results: Sequence[Result]) -> None:
    tokens = list(dict.fromkeys(result.tokens for result in results))
    print(f"\n{title}: torch's time over the tuned op's\n{'tokens':24}{''.join(f'{count:6}' for count in tokens)}")
    for layer in dict.fromkeys(result.layer for result in results):
        row = [result for result in results if result.layer == layer]
        gains = "".join(f"{result.gain:6.2f}" for result in row)
        print(f"{layer:24}{gains}   torch: {row[0].plain_us:.1f} to {row[-1].plain_us:.0f} us")
    decode = statistics.geometric_mean(result.gain for result in results if result.tokens <= 16)
    overall = statistics.geometric_mean(result.gain for result in results)
    worst = min(results, key=lambda result: result.gain)
    print(f"geometric mean: {decode:.3f} up to 16 tokens, {overall:.3f} over all")
    print(f"worst: {worst.gain:.3f} ({worst.layer}, {worst.tokens} tokens)", end="; ")
    print(f"torch against itself: as low as {noise_of(results):.3f}", flush=True)


def print_again(suspect: Result, again: Result, repeats: int) -> None:
    print(f"{suspect.layer}, {suspect.tokens} tokens, read {suspect.gain:.3f}; in {repeats} new comparisons", end=" ")
    print(f"{again.gain:.3f}, and torch against itself {again.control:.3f}", flush=True)
