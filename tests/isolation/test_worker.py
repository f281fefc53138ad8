"""The isolated worker, on the CPU. Each new worker takes seconds to start, so tests share them where they can."""

import os
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch

import disttune
from disttune import AutoTuner, LaunchTimeoutError, TuningConfig, autotune, exhaustive_search
from disttune.isolation import stop_idle_worker, worker
from tests.isolation.kernels import Doubler, misbehave
from tests.isolation.processes import ENVIRONMENT, is_running, run, wait_until, write_script
from tests.tuner.scripted import Clock


@pytest.fixture
def tuner():
    tuner = AutoTuner.get()
    tuner.clear_cache()
    tuner.reset_statistics()
    return tuner


def isolated_search(space, kernel, args_fn, timeout_s=30):
    return exhaustive_search(space, None, None, kernel, args_fn, quiet=True, single_run_timeout_sec=timeout_s)


def failures_of(tuner, op):
    (entry,) = tuner.profiling_cache.get_specific_custom_op(op).values()
    return {failure.tactic: f"{failure.kind}: {failure.message}" for failure in entry.evidence.failures}


def test_launches_run_in_one_reused_worker_that_shares_the_tensors():
    array = np.zeros(6, dtype=np.float32)
    counts, pids = torch.from_numpy(array), torch.zeros(2, dtype=torch.int64)
    parts = [torch.full((3,), float(n), dtype=torch.bfloat16) for n in (1, 2)]
    launches = []

    def kernel(odd, whole, parts, slot):
        odd += 1
        assert whole[1] == odd[0], "views of one tensor must stay views of one"
        whole[0] = sum(parts).sum()
        pids[slot] = os.getpid()

    for slot in (0, 1):
        result = isolated_search([slot], kernel, lambda c: launches.append(c) or (counts[1::2], counts, parts, c))
        assert result.failures == ()
    assert array.tolist() == [9, len(launches), 0, len(launches), 0, len(launches)]
    assert pids[0] == pids[1] != os.getpid()


def test_a_scalar_only_kernel_and_a_local_exception_class_go_through_the_worker():
    class TileError(Exception):
        pass

    def kernel(ms):
        if ms < 0:
            raise TileError("negative")
        Clock.take(ms / 1000)

    result = isolated_search([15, -1, 1], kernel, lambda ms: (ms,))
    assert (result.best.config, result.failures) == (1, ((-1, TileError, "negative"),))


def test_what_cannot_be_sent_runs_here_with_a_warning(caplog):
    pids = torch.zeros(2, dtype=torch.int64)

    def kernel(slot, pids, anything):
        pids[slot] = os.getpid()

    isolated_search([0, 1], kernel, lambda slot: (slot, pids, threading.Lock() if slot else None))
    assert pids[0] != pids[1] == os.getpid()
    assert caplog.text.count("the timeout is off") == 1


def test_a_search_goes_on_after_a_hang_and_a_crash(monkeypatch):
    monkeypatch.setattr(worker, "FIRST_CALL_ALLOWANCE_S", 0.5)
    result = isolated_search(["fine", "hangs", "exits"], misbehave, lambda how: (how,), timeout_s=0.5)
    assert result.best.config == "fine"
    (hang, crash) = result.failures
    assert hang[:2] == ("hangs", LaunchTimeoutError) and "exceeded timeout of 0.5 s" in hang[2]
    assert crash[0] == "exits" and "status 3" in crash[2]


def test_a_tactic_that_aborts_or_never_returns_is_one_failure_and_the_search_finishes(tuner, tmp_path):
    log, x = tmp_path / "log", torch.arange(8.0)
    runner = Doubler([20, "scribbles and aborts", "hangs later", "compiles slowly"], str(log))
    with autotune():
        _, tactic = tuner.choose_one("double", [runner], TuningConfig(timeout_s=1), [x])
    assert tactic == "compiles slowly"
    assert failures_of(tuner, "double") == {
        "scribbles and aborts": "WorkerCrashError: The launch ended the worker process by SIGABRT",
        "hangs later": "LaunchTimeoutError: The launch exceeded timeout of 1 s",
    }
    assert torch.equal(x, torch.arange(8.0))
    launches = [line.split(" ", 1) for line in log.read_text().splitlines()]
    assert [name for pid, name in launches if int(pid) == os.getpid()] == ["compiles slowly"]
    assert not any(is_running(pid) for pid, _ in launches if int(pid) != os.getpid())


def test_a_fallback_that_crashes_does_not_condemn_the_candidates(tuner):
    class NoFallback(Doubler):
        def forward(self, inputs, *, tactic=-1):
            return super().forward(inputs, tactic="exits" if tactic == -1 else tactic)

    with autotune():
        _, tactic = tuner.choose_one("double", [NoFallback([1, 15])], TuningConfig(timeout_s=30), [torch.ones(2)])
    (entry,) = tuner.profiling_cache.get_specific_custom_op("double").values()
    assert tactic == 1
    assert entry.evidence.verified  # against the other candidate


@pytest.mark.parametrize("obstacle", ["lock", "collective"])
def test_an_op_that_cannot_be_isolated_is_tuned_here_and_says_so(tuner, caplog, obstacle):
    runner = Doubler([15, 1])
    runner.handle = threading.Lock() if obstacle == "lock" else None
    config = TuningConfig(timeout_s=30, collective=obstacle == "collective")
    with autotune():
        assert tuner.choose_one("double", [runner], config, [torch.ones(2)])[1] == 1
    assert caplog.text.count("timeout is off") == tuner.stats["double"].not_isolated == 1


def test_a_bad_timeout_is_refused():
    with pytest.raises(ValueError, match="timeout_s"):
        disttune.TuningConfig(timeout_s=0)


def test_a_hung_worker_dies_with_its_parent(tmp_path):
    stop_idle_worker()
    script = write_script(
        tmp_path,
        """
        import ctypes, os, pathlib, disttune

        def kernel():
            pathlib.Path("pid.new").write_text(str(os.getpid()))
            os.rename("pid.new", "pid")
            ctypes.PyDLL(None).sleep(120)  # holds the GIL, so no thread of the worker could help

        disttune.exhaustive_search([0], None, None, kernel, lambda config: (), single_run_timeout_sec=100)
        """,
    )
    parent = subprocess.Popen([sys.executable, script], cwd=tmp_path, env=ENVIRONMENT)
    try:
        wait_until((tmp_path / "pid").exists)
    finally:
        parent.send_signal(signal.SIGKILL)
        parent.wait(30)
    wait_until(lambda: not is_running((tmp_path / "pid").read_text()), 20)


def test_a_triton_kernel_that_cannot_be_imported_compiles_in_the_worker():
    triton = pytest.importorskip("triton")
    import triton.language as tl

    @triton.jit
    def fill(X, BLOCK: tl.constexpr):
        tl.store(X + tl.arange(0, BLOCK), 1.0)

    def build(kernel, pid):
        from triton.backends.compiler import GPUTarget

        source = triton.compiler.ASTSource(kernel, {"X": "*fp32", "BLOCK": "constexpr"}, {"BLOCK": 16})
        assert pid != os.getpid() and triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["cubin"]

    assert isolated_search([0], build, lambda _: (fill, os.getpid())).failures == ()


def test_a_triton_kernel_from_the_main_script_is_searched_with_and_without_the_worker(tmp_path):
    pytest.importorskip("triton")
    script = write_script(
        tmp_path,
        """
        import torch, triton, triton.language as tl, disttune

        @triton.jit
        def twice(x):
            return x * 2

        @triton.jit(do_not_specialize=["n"])
        def double(X, Y, n, BLOCK: tl.constexpr):
            at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
            tl.store(Y + at, twice(tl.load(X + at, mask=at < n)), mask=at < n)

        x = torch.arange(250.0)
        for timeout in (None, 60):
            y = torch.zeros_like(x)
            result = disttune.exhaustive_search(
                [8, 3, 256], None, lambda block: (triton.cdiv(250, block),), double, lambda block: (x, y, 250),
                lambda block: {"BLOCK": block}, single_run_timeout_sec=timeout, top_k=1, quiet=True,
            )
            print(result.best.config, [config for config, *_ in result.failures], torch.equal(y, 2 * x))
        """,
    )
    done = run(sys.executable, script, cwd=tmp_path, TRITON_INTERPRET="1")
    assert done.stdout.splitlines() == ["256 [3] True"] * 2
    assert "timeout is off" not in done.stderr
