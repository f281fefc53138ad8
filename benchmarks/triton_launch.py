"""The host's cost of one launch of a tuned Triton kernel: bare, through `triton.autotune`, and through disttune."""

import statistics
import time

import torch
import triton
import triton.language as tl

import disttune
from disttune.integrations.triton import install, uninstall

ROUNDS, LAUNCHES = 40, 500


@triton.jit
def add(X, Y, Out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(Out + at, tl.load(X + at, mask=at < n) + tl.load(Y + at, mask=at < n), mask=at < n)


def launch_us(kernel: triton.KernelInterface, tensors: list[torch.Tensor], **options: int) -> float:
    kernel[(1,)](*tensors, 64, **options)  # tunes, or looks the pick up
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(LAUNCHES):
        kernel[(1,)](*tensors, 64, **options)
    return 1e6 * (time.perf_counter() - start) / LAUNCHES


def main() -> None:
    tensors = [torch.randn(64, device="cuda") for _ in range(3)]
    configs = [triton.Config({"BLOCK": block}) for block in (64, 128)]
    theirs, ours = (triton.autotune(configs, key=["n"])(add) for _ in range(2))
    install()
    with disttune.autotune():
        launch_us(ours, tensors)
    times_us: dict[str, list[float]] = {"no tuner": [], "triton.autotune": [], "disttune": []}
    for _ in range(ROUNDS):
        uninstall()
        times_us["no tuner"].append(launch_us(add, tensors, BLOCK=64))
        times_us["triton.autotune"].append(launch_us(theirs, tensors))
        install()
        times_us["disttune"].append(launch_us(ours, tensors))
    assert not any(stats.misses for stats in disttune.AutoTuner.get().stats.values())
    for name, times in times_us.items():
        ratio = statistics.median(times) / statistics.median(times_us["triton.autotune"])
        print(f"{name:16} {statistics.median(times):5.1f} us  {ratio:.2f}x")
    print(f"{torch.cuda.get_device_name()}, Triton {triton.__version__}")


if __name__ == "__main__":
    main()
