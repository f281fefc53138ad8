"""Kernels as users write them. A configuration's hook takes the time that decides the race."""

import os

import torch
import triton
import triton.language as tl

from disttune import delay_kernel
from tests.tuner.scripted import Clock

DEVICE = "cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda"
FAST, SLOW = 200, 2000  # µs
SIZE = 256


def config(cost_us, num_warps=4, **meta):
    spend = Clock.spend if DEVICE == "cpu" else delay_kernel
    return triton.Config(meta, num_warps=num_warps, pre_hook=lambda arguments: spend(cost_us))


def blocks(best=128, sizes=(64, 128, 256)):
    return [config(FAST if size == best else SLOW, BLOCK=size) for size in sizes]


def grid(meta):
    return (triton.cdiv(meta["n"], meta["BLOCK"]),)


def ramp(size=SIZE, dtype=torch.float32):
    return torch.arange(1, size + 1, device=DEVICE).to(dtype)


def steady_bench(call, quantiles):
    """For Triton's own tuner, whose timer needs a GPU. The first configuration wins."""
    call()
    return [1.0] * len(quantiles)


def tuned(kernel, configs=None, **options):
    return triton.autotune(configs or blocks(), key=["n"], do_bench=steady_bench, **options)(kernel)


@triton.jit
def add(X, Y, n, BLOCK: tl.constexpr):
    """Adds X to Y, in place."""
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(Y + at, tl.load(Y + at, mask=at < n) + tl.load(X + at, mask=at < n), mask=at < n)


@triton.jit
def scale(X, Y, n, BLOCK: tl.constexpr, FACTOR: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(Y + at, FACTOR * tl.load(X + at, mask=at < n), mask=at < n)


@triton.jit
def partial_sums(X, Sums, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(Sums + tl.program_id(0), tl.sum(tl.load(X + at, mask=at < n, other=0.0), 0))


@triton.jit
def take_ticket(State, Seen, n, BLOCK: tl.constexpr):
    """`State` is a lock, which ends as it began, and a counter."""
    if tl.program_id(0) == 0:
        tl.store(Seen, tl.load(State).to(tl.float32))
        tl.store(State + 1, tl.load(State + 1) + 1)


def added(kernel, size=SIZE, dtype=torch.float32, start=1):
    """Whether a launch of `kernel` adds exactly once."""
    x, y = ramp(size, dtype), torch.full((size,), start, device=DEVICE, dtype=dtype)
    kernel[grid](x, y, size)
    return torch.equal(y, x + start)
