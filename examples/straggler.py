"""A staged job, to show what `disttune report` finds.

disttune tune -n 4 --cache straggler.json examples/straggler.py
disttune report straggler.json -o report.html

The tuning is real, but the kernels are not: each tactic sleeps for a made-up time, so that four ranks need no GPU
and few cores. Rank 2 sleeps longer than the others, one tactic raises, and one returns a wrong result.
"""

import time

import torch

import disttune

SLOW_RANK, SLOWDOWN = 2, 1.6

comm = disttune.init()


def pretend_to_work(milliseconds: float) -> None:
    time.sleep(milliseconds * (SLOWDOWN if comm.rank == SLOW_RANK else 1) / 1000)


# The fixed cost, and the cost of a row, in ms. So each tactic has its own range of sizes.
GEMM_COSTS = {"library": (2.4, 0.15), "gemv": (0.7, 0.4), "split_k": (1.4, 0.13), "persistent": (3.0, 0.04)}


@disttune.tunable(name="gemm", tactics=[*GEMM_COSTS, "tile_256"], dynamic={"x": 0})
def gemm(x: torch.Tensor, w: torch.Tensor, *, tactic: str) -> torch.Tensor:
    if tactic == "tile_256":
        raise RuntimeError("out of shared memory: needs 262144 bytes, and the limit is 232448")
    fixed, per_row = GEMM_COSTS[tactic]
    pretend_to_work(fixed + per_row * len(x))
    return x @ w.T


@disttune.tunable(name="rms_norm", tactics=["two_pass", "fused", "approximate"], dynamic={"x": 0})
def rms_norm(x: torch.Tensor, *, tactic: str) -> torch.Tensor:
    pretend_to_work({"two_pass": 2.0, "fused": 1.4, "approximate": 0.8}[tactic] + 0.05 * len(x))
    scale = x.abs().mean(-1, keepdim=True) if tactic == "approximate" else x.square().mean(-1, keepdim=True).sqrt()
    return x / scale


@disttune.tunable(name="sample", tactics=["sort", "radix", "heap"])
def sample(logits: torch.Tensor, *, tactic: str) -> torch.Tensor:
    pretend_to_work({"sort": 3.0, "radix": 1.9, "heap": 2.3}[tactic])
    return logits.topk(8).values


if __name__ == "__main__":
    torch.manual_seed(0)
    comm.barrier()  # a rank that came after a race would only check its pick, and have no times in the report
    hidden = gemm(torch.randn(64, 64), torch.randn(128, 64))
    sample(rms_norm(hidden[:16])[-1])
