"""Triton's compilations on idle cores. A stand-in driver lets real kernels compile for a GPU that isn't there."""

import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from disttune.timing import compiling
from disttune.timing.compiling import compiling_in_place, first_launches
from disttune.timing.cores import compile_threads, cores_of_rank

triton = pytest.importorskip("triton")


@pytest.fixture
def kernel(monkeypatch):
    """`kernel.launch(n)` goes through Triton's own JIT. `kernel.threads` says where each `n` was compiled."""
    import triton.language as tl
    from triton.backends.compiler import GPUTarget
    from triton.runtime import jit

    target = GPUTarget("cuda", 90, 32)
    device = SimpleNamespace(
        get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target
    )
    monkeypatch.setattr(jit, "driver", SimpleNamespace(active=device))
    monkeypatch.setattr(compiling, "compile_threads", lambda: 4)
    state = SimpleNamespace(threads={}, meeting=None, finished=[])

    def compile_kernel(source, **_):
        (n,) = source.constants.values()
        assert n not in state.threads, "compiled twice"
        state.threads[n] = threading.current_thread().name
        if state.meeting and threading.current_thread() is not threading.main_thread():
            state.meeting.wait(30)
        source.fn.parse()
        if n == 13:
            raise ValueError("unlucky")
        state.finished.append(n)
        return f"binary {n}"

    monkeypatch.setattr(triton.compiler, "compile", compile_kernel)

    def function(n: tl.constexpr):
        pass

    jitted = jit.JITFunction(function)

    def launch(n):
        try:
            return jitted.warmup(n, grid=(1,))
        except Exception as error:
            return error

    state.launch = launch
    return state


def test_all_but_the_first_compile_at_the_same_time(kernel):
    kernel.meeting = threading.Barrier(4)
    assert first_launches(range(5), kernel.launch) == {n: f"binary {n}" for n in range(5)}
    assert [n for n, thread in kernel.threads.items() if thread == "MainThread"] == [0]
    assert kernel.launch(3) == "binary 3"


def test_an_iterator_is_asked_only_while_a_thread_is_free(kernel):
    kernel.meeting, unfinished = threading.Barrier(4), []

    def items():
        for n in range(9):
            unfinished.append(n - len(kernel.finished))
            yield n

    assert first_launches(items(), kernel.launch) == {n: f"binary {n}" for n in range(9)}
    assert max(unfinished) == 3


def test_a_failed_compilation_is_that_launch_s_own_error(kernel):
    results = first_launches([1, 13, 2], kernel.launch)
    assert (str(results[13]), results[2]) == ("unlucky", "binary 2")


def test_threads_that_parse_during_garbage_collections_all_succeed(kernel, request):
    thresholds, kernel.meeting = gc.get_threshold(), threading.Barrier(4)
    gc.callbacks.append(let_others_run := lambda *_: time.sleep(0.001))
    request.addfinalizer(lambda: (gc.set_threshold(*thresholds), gc.callbacks.remove(let_others_run)))

    def launch(n):
        gc.set_threshold(*((3, 10**6, 10**6) if n else thresholds))
        return kernel.launch(n)

    assert first_launches(range(5), launch) == {n: f"binary {n}" for n in range(5)}


def test_a_launch_of_many_kernels_finishes(kernel):
    results = first_launches([100, 200], lambda base: [kernel.launch(base + n) for n in range(8)])
    assert results[200] == [f"binary {200 + n}" for n in range(8)]


def test_each_family_sets_up_undisturbed(kernel):
    first_launches(range(6), kernel.launch, family=lambda n: n // 3)
    assert sorted(n for n, thread in kernel.threads.items() if thread == "MainThread") == [0, 3]


def test_launches_that_keep_memory_are_not_abandoned(kernel, monkeypatch):
    buffers = {}
    monkeypatch.setattr(compiling, "_allocated_bytes", lambda: len(buffers))

    def launch(n):
        if n not in buffers:
            buffers[n] = "empty"
            buffers[n] = kernel.launch(n)
        return buffers[n]

    assert first_launches(range(4), launch) == {n: f"binary {n}" for n in range(4)}


def test_an_inner_op_is_not_abandoned(kernel):
    def launch(n):
        kernel.launch(n)
        with compiling_in_place():
            return kernel.launch(100 + n)

    first_launches(range(3), launch)
    assert {kernel.threads[100 + n] for n in range(3)} == {"MainThread"}


def test_a_tactic_with_its_own_pool_still_runs(kernel):
    def launch(n):
        try:
            with ThreadPoolExecutor(1) as pool, triton.AsyncCompileMode(pool):
                kernel.launch(n)
        except RuntimeError as error:
            return error
        return kernel.launch(n)

    assert first_launches([1, 2], launch) == {1: "binary 1", 2: "binary 2"}


def test_it_stops_when_told_but_not_before_one_result(kernel):
    assert first_launches(range(9), kernel.launch, should_stop=lambda: True) == {0: "binary 0"}


@pytest.mark.parametrize(("ranks", "allowed", "share"), [("1", 16, 16), ("8", 16, 6), ("2", 1, 1), ("64", 16, 1)])
def test_ranks_share_the_cores(monkeypatch, ranks, allowed, share):
    monkeypatch.delenv("SLURM_CPUS_ON_NODE", raising=False)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", ranks)
    monkeypatch.setattr("os.cpu_count", lambda: 16)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(allowed)))
    assert compile_threads() == share


@pytest.mark.parametrize(("allowed", "threads"), [(16, 12), (4, 4)], ids=["unbound", "bound"])
def test_ranks_divide_the_cores_that_slurm_granted(monkeypatch, allowed, threads):
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "16")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    monkeypatch.setattr("os.cpu_count", lambda: 128)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(allowed)))
    assert (cores_of_rank(), compile_threads()) == (4, threads)
