"""Triton kernels for the worker's GPU tests."""

import torch
import triton
import triton.language as tl

import disttune

SPIN_US = 20_000_000  # far beyond the timeout, but bounded


@triton.jit(debug=True)
def add_one(X, n, BLOCK: tl.constexpr, BAD: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(X + at, tl.load(X + at, mask=at < n) + 1, mask=at < n)
    if BAD:
        tl.device_assert(n < 0, "planted")


@triton.jit
def nothing(n, BLOCK: tl.constexpr):
    pass


def launch(how, x):
    """Adds one to `x` in place, and then perhaps goes wrong on the device."""
    add_one[(triton.cdiv(x.numel(), 256),)](x, x.numel(), BLOCK=256, BAD=how == "asserts")
    if how == "wrong":
        x += 1
    elif how != "asserts":
        disttune.delay_kernel({"spins": SPIN_US, "fast": 100}.get(how, 1000))


class AddOne(disttune.TunableRunner):
    def get_valid_tactics(self, inputs, profile):
        return ["slow", "spins", "asserts", "wrong", "fast"]

    def forward(self, inputs, *, tactic=-1):
        launch(tactic, inputs[0])


def add_all(parts, out):
    torch.sum(torch.stack(parts), 0, out=out)
