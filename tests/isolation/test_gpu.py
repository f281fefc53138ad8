"""The worker and `exhaustive_search` on a GPU."""

import gc
import sys

import pytest
import torch

from disttune import AutoTuner, LaunchTimeoutError, TuningConfig, autotune, exhaustive_search
from tests.isolation.processes import run, write_script

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def kernels():
    pytest.importorskip("triton")
    from tests.isolation import gpu_kernels

    return gpu_kernels


@pytest.fixture(autouse=True)
def isolation_holds(caplog):
    yield
    assert not [record for record in caplog.get_records("call") if "timeout is off" in record.getMessage()]


@pytest.mark.parametrize("timeout_s", [None, 20])
def test_an_in_place_triton_kernel_gets_fresh_arguments_on_a_side_stream(kernels, timeout_s):
    x, made = torch.zeros(1 << 22, device="cuda"), []

    def args_fn(block):
        made.append(x.clone())
        return made[-1], x.numel()

    result = exhaustive_search(
        [16, 3, 2048],
        torch.cuda.Stream(),
        lambda block: (-(-x.numel() // block),),
        kernels.add_one,
        args_fn,
        lambda block: {"BLOCK": block, "BAD": False},
        single_run_timeout_sec=timeout_s,
    )
    torch.cuda.synchronize()
    assert (result.best.config, [config for config, *_ in result.failures]) == (2048, [3])
    assert sum(bool((tensor == 1).all()) for tensor in made) == len(made) - 1  # 3 doesn't compile
    assert not x.any()


def test_a_kernel_from_the_main_script_goes_through_the_worker(kernels, tmp_path):
    script = write_script(
        tmp_path,
        """
        import torch, triton, triton.language as tl, disttune

        @triton.jit
        def twice(x):
            return x * 2

        @triton.jit
        def double(X, Y, BLOCK: tl.constexpr):
            tl.store(Y + tl.arange(0, BLOCK), twice(tl.load(X + tl.arange(0, BLOCK))))

        x, y = torch.ones(64, device="cuda"), torch.zeros(64, device="cuda")
        disttune.exhaustive_search([64], None, lambda _: (1,), double, lambda n: (x, y, n), single_run_timeout_sec=5)
        print(y.sum().item())
        """,
    )
    done = run(sys.executable, script, cwd=tmp_path)
    assert done.stdout.splitlines()[-1] == "128.0" and done.stderr == ""


def test_a_list_of_tensors_goes_through_the_worker(kernels):
    parts, out = [torch.full((64,), float(n), device="cuda") for n in (1, 2, 4)], torch.zeros(64, device="cuda")
    result = exhaustive_search([0], None, None, kernels.add_all, lambda _: (parts, out), single_run_timeout_sec=20)
    assert result.failures == () and (out == 7).all()


def test_streams_go_through_the_worker():
    stream, side, out = torch.cuda.Stream(), torch.cuda.Stream(), torch.zeros(64, device="cuda")

    def kernel(stream, side, out):
        assert stream.cuda_stream == torch.cuda.current_stream().cuda_stream != side.cuda_stream
        out.fill_(1)

    result = exhaustive_search([0], stream, None, kernel, lambda _: (stream, side, out), single_run_timeout_sec=20)
    assert result.failures == () and out.all()


def test_a_scalar_only_kernel_goes_through_the_worker(kernels):
    stream = torch.cuda.current_stream()
    result = exhaustive_search(
        [1, 1 << 22], stream, lambda n: (n,), kernels.nothing, lambda n: (n, 16), single_run_timeout_sec=20
    )
    assert (result.best.config, result.failures) == (1, ())


def test_a_search_survives_a_spinning_kernel_and_a_device_side_assertion(kernels):
    x = torch.zeros(4096, device="cuda")
    space = ["slow", "spins", "asserts", "fast"]
    result = exhaustive_search(
        space, None, None, kernels.launch, lambda how: (how, x.clone()), single_run_timeout_sec=2
    )
    spin, assertion = result.failures
    assert spin[:2] == ("spins", LaunchTimeoutError) and spin[2].endswith("exceeded timeout of 2 s")
    assert assertion[0] == "asserts" and "device-side assert" in assertion[2]
    assert result.best.config == "fast"
    kernels.launch(result.best.config, x)
    assert (x == 1).all()


def test_the_tuner_survives_them_too_and_leaves_the_tensor_and_the_memory_as_they_were(kernels):
    tuner, runner = AutoTuner(), kernels.AddOne()
    gc.collect()
    torch.cuda.ipc_collect()
    allocated = torch.cuda.memory_allocated()
    x = torch.arange(1 << 20, device="cuda", dtype=torch.float32) % 8  # small, so that one too many is wrong
    with autotune():
        _, tactic = tuner.choose_one("add_one", [runner], TuningConfig(timeout_s=2, use_cuda_graph=True), [x])
    (entry,) = tuner.profiling_cache.get_specific_custom_op("add_one").values()
    assert tactic == "fast" and entry.evidence.verified and entry.evidence.timer.name == "cuda_graph"
    assert {failure.tactic: failure.kind for failure in entry.evidence.failures} == {
        "spins": "LaunchTimeoutError",
        "asserts": "WorkerCrashError",
        "wrong": "VerificationError",
    }
    runner([x], tactic=tactic)
    assert torch.equal(x, torch.arange(1 << 20, device="cuda", dtype=torch.float32) % 8 + 1)
    del x
    torch.cuda.ipc_collect()
    assert torch.cuda.memory_allocated() == allocated


def test_an_autotuned_kernel_that_needs_tritons_allocator_is_tuned_in_the_worker(kernels, tmp_path):
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("tensor descriptors take scratch memory only from Hopper on")
    script = write_script(
        tmp_path,
        """
        import torch, triton, triton.language as tl, disttune

        @triton.autotune([triton.Config({"ROWS": rows}) for rows in (32, 64)], key=["n"])
        @triton.jit
        def double(X, Y, n, ROWS: tl.constexpr):
            source = tl.make_tensor_descriptor(X, [n, 64], [64, 1], [ROWS, 64])
            target = tl.make_tensor_descriptor(Y, [n, 64], [64, 1], [ROWS, 64])
            row = tl.program_id(0) * ROWS
            target.store([row, 0], source.load([row, 0]) * 2)

        triton.set_allocator(lambda size, alignment, stream: torch.empty(size, dtype=torch.int8, device="cuda"))
        x, y = torch.ones(1024, 64, device="cuda"), torch.zeros(1024, 64, device="cuda")
        double[lambda meta: (1024 // meta["ROWS"],)](x, y, 1024)
        print(disttune.AutoTuner.get().stats["triton::job.double"].tuned, y.mean().item())
        """,
    )
    done = run(sys.executable, "-m", "disttune.tune", "--quiet", "--isolate", 20, script, cwd=tmp_path)
    assert done.stdout.splitlines()[-1] == "1 2.0" and "disttune" not in done.stderr, done.stderr
