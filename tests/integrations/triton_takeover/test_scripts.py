"""Scripts that have never heard of disttune, under its commands."""

import sys

import pytest

from tests.cli.job.commands import CACHE, saved_ops, take_reports
from tests.integrations.triton_takeover.kernels import DEVICE
from tests.launch import jobs

pytestmark = [pytest.mark.gpu] if DEVICE == "cuda" else []

SCRIPT = """
import json, os, sys
assert "triton" not in sys.modules, "the script may set Triton's variables first"
import torch, triton, triton.language as tl
from tests.tuner.scripted import Clock

STEP = tl.constexpr(1)
DEVICE = "cpu" if os.environ.get("TRITON_INTERPRET") else "cuda"
launched = set()

def config(size):
    def hook(arguments):
        launched.add(size)
        # The reference, 16, is second best. Were it no finalist, one rank might come to launch all eight.
        delay = {64: 0, 16: 1}.get(size, 4)
        Clock.take(0.01 * delay) if DEVICE == "cpu" else torch.cuda._sleep(1_000_000 * delay)
    return triton.Config({"BLOCK": size}, pre_hook=hook)

def first_wins(call, quantiles):
    return [1.0, 1.0, 1.0]

tuned = triton.autotune([config(16 << n) for n in range(8)], key=["n"], do_bench=first_wins)

@triton.jit
def bump(x):
    return x + STEP

@tuned
@triton.jit
def raised(X, n, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(X + at, bump(tl.load(X + at, mask=at < n)), mask=at < n)

@tuned
@triton.jit
def doubled(X, n, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(X + at, 2 * tl.load(X + at, mask=at < n), mask=at < n)

x = torch.ones(16, device=DEVICE)
raised[(1,)](x, 16)
of_raised = len(launched)
doubled[(1,)](x, 16)
picks = [kernel.best_config.kwargs["BLOCK"] for kernel in (raised, doubled)]
with open(f"rank{os.environ.get('RANK', 0)}.report", "w") as file:
    json.dump([x[0].item(), picks, sorted(launched), of_raised], file)
"""
MAIN = "import sys; from disttune.cli import main; sys.exit(main())"


def disttune(folder, *arguments, script=SCRIPT, status=0):
    """The output, and each rank's result, picks, launched blocks, and how many the first kernel launched."""
    (folder / "job.py").write_text(script)
    devices = {"CUDA_VISIBLE_DEVICES": "0"} if DEVICE == "cuda" else {}
    output = jobs.run([sys.executable, "-c", MAIN, *arguments, "job.py"], folder, status=status, **devices)
    return output, take_reports(folder)


def test_a_script_is_tuned_by_two_ranks_and_an_edit_retunes_only_the_edited_kernel(tmp_path):
    output, (first, second) = disttune(tmp_path, "tune", "-n", "2")
    assert first[:2] == second[:2] == [4, [64, 64]] and "Tuned 2 buckets on 2 ranks" in output
    # Dealt: no rank has compiled them all.
    assert len({*first[2], *second[2]}) == 8 > max(first[3], second[3])
    assert saved_ops(tmp_path / CACHE) == ["triton::job.doubled", "triton::job.raised"]

    moved = f"# An edit above the kernels.\n{SCRIPT}"
    assert disttune(tmp_path, "run", "--strict", script=moved) == ("", [[4, [64, 64], [64], 1]])

    output, (only,) = disttune(tmp_path, "tune", script=SCRIPT.replace("constexpr(1)", "constexpr(2)"))
    assert only[:2] == [6, [64, 64]] and "Tuned 1 bucket on 1 rank" in output and "reused 1" in output


def test_a_child_that_never_imports_disttune_is_tuned_and_served(tmp_path):
    (tmp_path / "child.py").write_text(SCRIPT)
    parent = "import subprocess, sys; subprocess.run([sys.executable, 'child.py'], check=True)"
    output, (tuned,) = disttune(tmp_path, "tune", script=parent)
    assert tuned[:2] == [4, [64, 64]] and "Tuned 2 buckets" in output
    assert disttune(tmp_path, "run", "--strict", script=parent)[1] == [[4, [64, 64], [64], 1]]


def test_no_triton_leaves_the_kernels_alone(tmp_path):
    output, reports = disttune(tmp_path, "tune", "--no-triton")
    assert "nothing to tune" in output and reports == [[4, [16, 16], [16], 1]]


def test_no_triton_holds_against_a_cache_with_triton_picks(tmp_path):
    script = f"from disttune import autotune\n{SCRIPT}"
    assert disttune(tmp_path, "tune", script=script)[1][0][1] == [64, 64]
    assert disttune(tmp_path, "run", "--no-triton", script=script)[1][0][1] == [16, 16]
