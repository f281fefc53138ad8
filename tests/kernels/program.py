"""A program with each kind of kernel. Scripted times decide the winners, and it reports what Triton compiled."""

import json
import os
import subprocess
from pathlib import Path

import torch
import triton
import triton.language as tl

import disttune
from tests import stand_in_gpu
from tests.tuner.scripted import Clock

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FASTEST = int(os.environ.get("FASTEST", 64))
compiled, built = [], []

if DEVICE == "cpu":
    stand_in_gpu.activate((int(os.environ.get("MAJOR", 9)), 0))


def _note_kernel(*, src, cache_hit, **_):
    if not cache_hit:
        compiled.append(src.name)


def _check_call(command, *args, original=subprocess.check_call, **kwargs):
    if "-shared" in command:
        built.append(Path(command[1]).stem)
    return original(command, *args, **kwargs)


triton.knobs.compilation.listener, subprocess.check_call = _note_kernel, _check_call


def take_time(block):
    if block != FASTEST:
        disttune.delay_kernel(300) if DEVICE == "cuda" else Clock.take(0.003)
    elif DEVICE == "cpu":
        Clock.take(0.001)


@triton.jit
def plain(X, n, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(X + offsets, 1.0, mask=offsets < n)


def _before_tuned(named):
    take_time(named["BLOCK"])
    if DEVICE == "cpu":  # where no launch writes, and the check needs to see a result
        named["X"].fill_(2.0)


CONFIGS = [triton.Config({"BLOCK": block}, pre_hook=_before_tuned) for block in (32, 64, 128)]


@triton.autotune(CONFIGS, key=[])
@triton.jit
def tuned(X, n, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(X + offsets, 2.0, mask=offsets < n)


@triton.autotune([triton.Config({"BLOCK": 16})], key=[])
@triton.jit
def single(X, BLOCK: tl.constexpr):  # with a launcher of its own
    tl.store(X + tl.arange(0, BLOCK), 3.0)


@triton.jit(do_not_specialize=["n"])
def in_tactic(X, n, BLOCK: tl.constexpr, ROWS: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(X + offsets, 4.0, mask=offsets < n)


@disttune.tunable(tactics=[32, 64], dynamic={"x": 0}, name="op")
def op(x, *, tactic):
    """Each bucket has a kernel of its own."""
    take_time(tactic)
    y = torch.zeros_like(x)
    in_tactic[(triton.cdiv(y.numel(), tactic),)](y, y.numel(), tactic, triton.next_power_of_2(len(x)))
    return y


def call_plain(n=256):
    plain[(triton.cdiv(n, 16),)](x := torch.zeros(n, device=DEVICE), n, 16)
    return x


def call_tuned(n=256):
    tuned[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](x := torch.zeros(n, device=DEVICE), n)
    return x


def call_single():
    single[(1,)](x := torch.zeros(16, device=DEVICE))
    return x


def call_op(rows=2):
    return op(torch.zeros(rows, 8, device=DEVICE))


def call_all(rows):
    """250 isn't a multiple of 16, so Triton compiles the winner for it again."""
    results = call_plain(), call_tuned(256), call_tuned(250), call_single(), call_op(rows)
    return [result.mean().item() for result in results]


def report(**facts):
    print("report:", json.dumps({"compiled": compiled, "built": built, **facts}), flush=True)
