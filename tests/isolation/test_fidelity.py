"""A launch sees in the worker what it would see here. Nothing crashes, so these tests share one worker."""

import contextvars
import os
import subprocess
import threading
import time
import types

import pytest
import torch

from disttune import exhaustive_search
from disttune.isolation import Isolated, backend_flags, stop_idle_worker, transfer, worker
from tests.isolation.kernels import triple
from tests.isolation.processes import is_running, wait_until


def search(kernel, args_fn=lambda _: (), timeout_s=30):
    return exhaustive_search([0], None, None, kernel, args_fn, quiet=True, single_run_timeout_sec=timeout_s)


def in_worker(function, *arguments):
    isolated = Isolated(30, lambda: types.SimpleNamespace(close=lambda: None))
    try:
        return isolated.call(lambda _: function(*arguments))
    finally:
        isolated.close()


def test_the_worker_outlives_the_thread_that_started_it():
    stop_idle_worker()
    pids = []
    thread = threading.Thread(target=lambda: pids.append(in_worker(os.getpid)))
    thread.start()
    thread.join(120)
    wait_until(lambda: not is_running(thread.native_id))
    assert [in_worker(os.getpid)] == pids


def test_torch_ops_and_backends_can_be_referred_to():
    aten, packet, overload, cudnn = torch.ops.aten, torch.ops.aten.mul, torch.ops.aten.neg.default, torch.backends.cudnn

    def kernel(x):
        assert torch.backends.cudnn is cudnn
        return overload(packet(aten.sub(torch.ops.aten.add(x, x), 1), 5)).item()

    assert in_worker(kernel, torch.tensor(2)) == -15
    assert in_worker(lambda: repr(triple)) == repr(triple)


# torch 2.11 keeps the ops of a collected library in torch.ops, where they break later compilations.
LIBRARY = torch.library.Library("only_here", "DEF")


def test_an_op_that_only_this_process_has_runs_here_with_a_warning(caplog):
    LIBRARY.define("twice(Tensor x) -> Tensor")
    LIBRARY.impl("twice", lambda x: 2 * x, "CPU")

    def kernel(name):
        getattr(torch.ops.only_here, name)(torch.ones(1))

    with pytest.raises(ValueError, match="AttributeError"):
        search(kernel, lambda _: ("misspelt",))
    assert "timeout is off" not in caplog.text
    assert search(kernel, lambda _: ("twice",)).failures == ()
    assert "timeout is off" in caplog.text and "only_here::twice" in caplog.text


@pytest.mark.parametrize(
    "setting",
    [
        "torch.backends.cuda.matmul.allow_tf32 = True",
        "torch.set_float32_matmul_precision('medium')",
        "torch.backends.cuda.matmul.fp32_precision = 'tf32'",
        "torch.backends.fp32_precision = 'tf32'",
        "torch.backends.cudnn.allow_tf32 = False",
        "torch.backends.cudnn.conv.fp32_precision = 'ieee'",
        "torch.backends.mkldnn.matmul.fp32_precision = 'bf16'",
        "torch.backends.cudnn.benchmark = True",
        "pass",
    ],
)
def test_either_way_of_setting_the_precision_reads_the_same_in_the_worker(setting):
    def read():
        import torch

        names = ["cuda.matmul.allow_tf32", "cudnn.allow_tf32", "cudnn.benchmark", "fp32_precision"]
        names += [f"{name}.fp32_precision" for name in ("cuda.matmul", "cudnn.conv", "cudnn.rnn", "mkldnn.matmul")]
        values = {}
        for name in ["get_float32_matmul_precision()", *(f"backends.{name}" for name in names)]:
            try:
                values[name] = eval(f"torch.{name}", {"torch": torch})
            except RuntimeError:  # torch refuses the older API once the newer one contradicts it
                values[name] = "refused"
        return values

    before, saved = read(), backend_flags.read()
    try:
        exec(setting)
        assert in_worker(read) == read()
    finally:
        backend_flags.apply(saved)
    assert read() == before


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_autograd_sees_the_same_tensors_and_mode(mode):
    class Weight(torch.nn.Parameter):
        pass

    def describe(tensors):
        facts = [(type(t).__name__, t.requires_grad, t.is_leaf, t.is_inference(), t.tolist()) for t in tensors]
        return facts, torch.is_grad_enabled(), torch.is_inference_mode_enabled()

    leaf = torch.ones(2, requires_grad=True)
    tensors = [leaf, leaf * 2, leaf[:1].expand(3), torch.nn.Parameter(torch.ones(1)), Weight(torch.ones(1), False)]
    with torch.inference_mode():
        tensors += [torch.ones(1), torch.nn.Parameter(torch.ones(1))]
    with mode():
        assert in_worker(describe, tensors) == describe(tensors)


def test_a_reused_worker_follows_the_environment_the_folder_and_the_import_path(tmp_path, monkeypatch):
    monkeypatch.setenv("OLD_SETTING", "1")
    pid = in_worker(os.getpid)
    monkeypatch.delenv("OLD_SETTING")
    monkeypatch.setenv("NEW_SETTING", "2")
    monkeypatch.setenv("PMI_RANK", "0")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "written_late.py").write_text("import os\nSETTING = os.environ['NEW_SETTING']")
    monkeypatch.syspath_prepend(tmp_path)

    def look():
        return os.getpid(), os.getcwd(), os.environ.get("OLD_SETTING"), os.environ.get("PMI_RANK")

    assert in_worker(look) == (pid, str(tmp_path), None, None)
    assert in_worker(lambda: __import__("written_late").SETTING) == "2"


@pytest.mark.parametrize("also_an_argument", [False, True])
def test_a_captured_tensor_is_current_at_every_launch(also_an_argument):
    state, launches = torch.zeros(2), []

    def args_fn(_):
        launches.append(None)
        state[0] = len(launches)
        return len(launches), state if also_an_argument else None

    def kernel(number, _):
        assert state[0] == number
        state[1] += 1

    assert search(kernel, args_fn).failures == ()
    assert state.tolist() == [len(launches)] * 2


@pytest.mark.parametrize(
    "compiler", ["nvcc", "triton/compiler/compiler.py", "cuda/tile/_compile.py", "tilelang/engine/lower.py"]
)
def test_time_inside_a_compiler_does_not_count(tmp_path, monkeypatch, compiler):
    """The compiler runs until three seconds have passed, on a clock that moves only while the parent sees it."""
    started, may_end, script = tmp_path / "started", tmp_path / "may_end", tmp_path / compiler.replace("/", "_")
    script.write_text(f"#!/bin/sh\ntouch '{started}'\nuntil [ -e '{may_end}' ]; do sleep 0.01; done\n")
    script.chmod(0o755)
    state = types.SimpleNamespace(now=0, worker=None)
    request = worker.Worker.request

    def note_worker(self, *arguments):
        state.worker = self
        return request(self, *arguments)

    def monotonic():
        if state.now == 3:
            may_end.touch()
        elif started.exists():
            state.now += state.worker._compiling or worker.session_is_compiling(state.worker._process.pid)
        return state.now

    def kernel():
        if not may_end.exists():
            code = compile("run([script], check=True, timeout=60)", f"/site/{compiler}", "exec")
            exec(code, {"run": subprocess.run, "script": script})

    monkeypatch.setattr(worker, "FIRST_CALL_ALLOWANCE_S", 0)
    monkeypatch.setattr(worker.Worker, "request", note_worker)
    monkeypatch.setattr(worker, "time", types.SimpleNamespace(monotonic=monotonic, sleep=time.sleep))
    assert search(kernel, timeout_s=0.7).failures == ()
    assert state.now == 3


def test_a_gluon_kernel_and_a_constexpr_function_compile_in_the_worker():
    triton = pytest.importorskip("triton")
    from triton.experimental import gluon
    from triton.experimental.gluon import language as gl

    @triton.constexpr_function
    def twice(n):
        return 2 * n

    @gluon.jit
    def fill(X, N: gl.constexpr):
        gl.store(X, twice(N))

    def build(kernel, imported):
        from triton.backends.compiler import GPUTarget
        from triton.experimental.gluon._runtime import GluonASTSource

        source = GluonASTSource(kernel, {"X": "*i32", "N": "constexpr"}, {"N": 21})
        code = triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["ttgir"]
        return kernel.is_gluon(), "constant 42" in code, imported(8)

    assert in_worker(build, fill, triton.language.standard._log2) == (True, True, 3)


def test_the_current_stream_arrives_as_the_current_one_and_another_as_another(monkeypatch):
    class Stream:
        def __init__(self, device=0, priority=0):
            self.device, self.priority, self.cuda_stream = device, priority, id(self)

    ours, theirs, side = Stream(), Stream(), Stream(priority=-1)
    monkeypatch.setattr(torch.cuda, "Stream", Stream)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: ours)
    packed = transfer.Transfer().pack((ours, side))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: theirs)
    (current, other), (_, again) = (transfer.unpack(packed, {}, {}) for _ in range(2))
    assert current is theirs
    assert other is again and other.priority == -1 and other.cuda_stream not in (side.cuda_stream, theirs.cuda_stream)


def test_triton_has_an_allocator_while_the_caller_has_one_even_if_that_cannot_be_sent():
    triton = pytest.importorskip("triton")

    def allocate():
        from triton.runtime._allocation import _allocator

        return _allocator.get()(16, 8, None).nbytes

    def with_allocator():
        sizes = (size for size in ())  # a generator can't be pickled
        triton.set_allocator(lambda size, alignment, stream: next(sizes))
        return in_worker(allocate)

    assert contextvars.Context().run(with_allocator) == 16
    with pytest.raises(RuntimeError, match="no allocator was set"):
        contextvars.Context().run(in_worker, allocate)
