"""The cost of a cache hit, as a multiple of the least that any lookup must do.

    python benchmarks/lookup.py

The floor builds a tuple of three tensors' shapes, dtypes, strides and devices, and finds it in a dict.
"""

import timeit

import torch
import torch.nn.functional as F

import disttune
from disttune import DynamicTensorSpec, TuningConfig
from disttune.ops import linear

CALLS, REPEATS = 5_000, 60


class Addmm(disttune.TunableRunner):
    def __init__(self, alpha: int = 1) -> None:
        self.alpha = alpha

    def get_valid_tactics(self, inputs, profile):
        return [0]

    def forward(self, inputs, *, tactic=-1):
        x, w, bias = inputs
        return torch.addmm(bias, x, w, alpha=self.alpha)


@disttune.tunable(tactics=["only"], dynamic={"x": 0})
def nothing(x, w, bias, *, tactic):
    return x


def new_config() -> TuningConfig:
    rows = DynamicTensorSpec(0, 0, (1, 8, 64), lambda size: disttune.next_positive_power_of_2(size))
    return TuningConfig(dynamic_tensor_specs=(rows,))


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    inputs = [torch.randn(shape, device=device) for shape in ((7, 32), (32, 16), (16,))]
    x, weight = torch.randn(2, 8, 8, dtype=torch.float64)  # so small that the pick is torch's call
    tuner, runners, config = disttune.AutoTuner.get(), [Addmm()], new_config()
    with disttune.autotune():
        tuner.choose_one("addmm", runners, config, inputs)
        nothing(*inputs)
        linear(x, weight)
    table = {tuple([(t.shape, t.dtype, t.stride(), t.device) for t in inputs]): 0}

    cases = {
        "floor": lambda: table[tuple([(t.shape, t.dtype, t.stride(), t.device) for t in inputs])],
        "hit": lambda: tuner.choose_one("addmm", runners, config, inputs),
        "making a runner and a config": lambda: ([Addmm()], new_config()),
        "making them, and a hit": lambda: tuner.choose_one("addmm", [Addmm()], new_config(), inputs),
        "an empty tunable function": lambda: nothing(*inputs),
        "torch's linear": lambda: F.linear(x, weight),
        "the same through ops.linear": lambda: linear(x, weight),
    }
    # Interleaved, so that a noisy moment falls on all cases alike.
    rounds = [[timeit.timeit(case, number=CALLS) for case in cases.values()] for _ in range(REPEATS)]
    best_us = [min(times) / CALLS * 1e6 for times in zip(*rounds, strict=True)]
    assert tuner.stats["addmm"].misses == tuner.stats["disttune::linear"].misses == 0
    for name, time_us in zip(cases, best_us, strict=True):
        print(f"{name:30} {time_us:6.2f} µs {time_us / best_us[0]:6.2f}x")


if __name__ == "__main__":
    main()
