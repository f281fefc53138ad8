"""The tuner on a CUDA device. A delay kernel decides the winners, by a wide gap."""

import json

import pytest
import torch

from disttune import Space, TuningConfig, autotune, delay_kernel
from tests.tuner.scripted import (
    Scripted,
    by_rows,
    entries,
    evidence,
    failures,
    pick,
    restart,
    rows,
    run_python,
    stats,
    tune,
    warnings_in,
)
from tests.verify import rivals

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("fresh_tuner")]

MIB = 1 << 20


def delayed(body=lambda inputs, tactic: inputs[0] + 1, **delays_us):
    """The fallback, and tactics that are faster than it on the device."""
    delays_us = {-1: 5000} | (delays_us or {"fast": 20})

    def run(inputs, tactic):
        delay_kernel(delays_us[tactic])
        return body(inputs, tactic)

    return Scripted(delays_us, run)


def duel(reference, rival, inputs, **fields):
    runner = delayed(lambda inputs, tactic: (reference if tactic == -1 else rival)(*inputs))
    return tune(runner, inputs, TuningConfig(**fields))


def on_gpu(count, width=4):
    return rows(count, width, device="cuda")


@pytest.mark.parametrize("graph", [False, True])
@pytest.mark.parametrize("cold", [False, True])
def test_an_in_place_op_is_tuned_and_the_entry_says_how(graph, cold):
    x, config = on_gpu(4), TuningConfig(use_cuda_graph=graph, use_cold_l2_cache=cold)
    assert tune(delayed(lambda inputs, tactic: inputs[0].add_(1)), [x], config) == "fast"
    assert torch.equal(x, on_gpu(4)) and evidence().verified
    assert (evidence().timer.name, evidence().timer.cold_l2) == ("cuda_graph" if graph else "cuda_event", cold)
    assert torch.cuda.get_device_name() in entries()[0].environment.device
    assert pick(delayed(), [x.cpu()], config) == -1


def test_a_ruined_context_stops_the_tuning_names_the_tactic_and_suggests_isolation(path):
    source = """
        def body(inputs, tactic):
            if tactic == "ruinous":
                torch._assert_async(torch.zeros((), device="cuda"))
            return inputs[0] + 1

        runner, x = Scripted({"earlier": 0, "ruinous": 0, "later": 0}, body), rows(4, device="cuda")
        try:
            with autotune(cache_path=sys.argv[1]):
                pick(Scripted(), [x], op="finished")
                pick(runner, [x])
        except Exception as error:
            print("result:", json.dumps([str(error), runner.launches, stats().failures]), flush=True)
        os._exit(0)
    """
    child = run_python(source, path)
    assert "result:" in child.stdout, child.stdout + child.stderr
    message, launches, failure_count = json.loads(child.stdout.partition("result:")[2].splitlines()[0])
    assert "'ruinous'" in message and "--isolate" in message and "'later'" not in message
    assert "later" not in launches and failure_count == 0
    assert [entry["op"] for entry in json.loads(path.read_text())["entries"]] == ["finished"]


def test_with_one_uncapturable_candidate_all_are_compared_without_graphs():
    def body(inputs, tactic):
        return inputs[0] + (0 * inputs[0][0, 0].item() + 1 if tactic == "syncs" else 1)

    runner = delayed(body, middling=3000, syncs=20, later=4000)
    assert tune(runner, [on_gpu(4)], TuningConfig(use_cuda_graph=True)) == "syncs"
    assert evidence().timer.name == "cuda_event" and not failures()
    assert torch.rand(4, device="cuda").shape == (4,) and not torch.cuda.is_current_stream_capturing()


def test_a_miss_during_graph_capture_gives_the_fallback_without_a_sync(caplog):
    x, runner, graph = on_gpu(4), Scripted(), torch.cuda.CUDAGraph()
    runner([x])
    with autotune():
        with torch.cuda.graph(graph):  # a sync would end the capture with an error
            tactic = pick(runner, [x])
            y = runner([x], tactic=tactic)
        assert tactic == -1 and runner.launches == [-1, -1] and not runner.listings
        assert len(warnings_in(caplog)) == 1
        assert pick(delayed(), [x]) == "fast"
    x.fill_(2)
    graph.replay()
    assert torch.equal(y, x + 1)


@pytest.mark.usefixtures("no_collector")
@pytest.mark.parametrize("graph", [False, True])
def test_all_memory_is_freed_and_the_peak_is_one_buckets(graph):
    def body(inputs, tactic):
        result = inputs[0] + (2 if tactic == "wrong" else 1)
        if tactic == "raises":
            raise RuntimeError("no")
        return result

    def peak_of(op, buckets):
        config = by_rows(buckets, lambda size: 64, use_cuda_graph=graph, use_cold_l2_cache=True)
        torch.cuda.reset_peak_memory_stats()
        assert tune(delayed(body, wrong=20, raises=20, fast=2000), [x], config, op) == "fast"
        return torch.cuda.max_memory_allocated()

    x = on_gpu(3, MIB // 4)  # a row is 1 MiB
    peak_of("what stays for the process, such as the gate's flags", (64,))
    before = torch.cuda.memory_allocated()
    one = peak_of("one", (64,))
    assert torch.cuda.memory_allocated() == before
    assert peak_of("many", range(57, 65)) < one + 57 * MIB  # less than any other bucket's input
    assert torch.cuda.memory_allocated() == before


@pytest.mark.parametrize("graph", [False, True])
def test_the_cuda_random_state_is_the_same_with_a_cold_a_warm_and_no_cache(path, graph):
    def program(tunes):
        restart()
        torch.cuda.manual_seed(1)
        noise = [(0, lambda shape, dtype, device: torch.randn(shape, dtype=dtype, device=device))]
        config = by_rows((2,), tensor_initializers=noise, use_cuda_graph=graph)
        with autotune(tunes, path if tunes else None):
            pick(delayed(lambda inputs, tactic: torch.rand_like(inputs[0])), [on_gpu(4)], config)
        return torch.rand(8, device="cuda").tolist()

    assert program(True) == program(True) == program(False)


def test_an_op_in_a_backward_pass_is_tuned_on_autograds_thread():
    x, picks = on_gpu(4).requires_grad_(), []
    x.register_hook(lambda grad: picks.append(pick(delayed(), [grad])))
    with autotune():
        (x * 2).sum().backward()
    assert picks == ["fast"] and stats().tuned == 1


@pytest.mark.parametrize(("name", "dtype"), rivals.HONEST_CASES, ids=str)
def test_honest_rounding_is_accepted(name, dtype):
    make, reference, rival = rivals.HONEST[name]
    assert duel(reference, rival, [x.to(dtype).cuda() for x in make()]) == "fast", evidence().failures
    assert evidence().verified


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_cublas_and_split_k_agree_at_full_size(dtype):
    inputs = [x.to(dtype).cuda() for x in rivals.operands(16, 8192, 4096)]
    assert duel(torch.matmul, rivals.split_k, inputs) == "fast", evidence().failures
    assert evidence().verified


def test_an_fp8_product_with_fast_accumulation_is_accepted():
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs fp8 tensor cores")
    x, w = (torch.randn(count, 4096, device="cuda").to(torch.float8_e4m3fn) for count in (64, 1024))
    one = torch.ones((), device="cuda")

    def scaled(fast):
        return lambda x, w: torch._scaled_mm(x, w.T, one, one, out_dtype=torch.bfloat16, use_fast_accum=fast)

    assert duel(scaled(False), scaled(True), [x, w]) == "fast", evidence().failures
    assert evidence().verified


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn], ids=str)
@pytest.mark.parametrize("name", rivals.BROKEN)
def test_a_broken_product_is_rejected(name, dtype):
    inputs = [x.to(dtype).cuda() for x in rivals.operands(inner=1024)]
    assert duel(rivals.product, rivals.BROKEN[name], inputs) == -1
    assert failures() == {"fast": "VerificationError"}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn], ids=str)
def test_a_missing_write_is_caught_where_the_buffer_held_the_right_values(dtype):
    x = torch.randn(64, 64, device="cuda").to(dtype)
    out = x.clone()
    assert duel(lambda x, out: out.copy_(x), lambda x, out: (out[1:].copy_(x[1:]), out)[1], [x, out], mutates=[1]) == -1
    assert failures() == {"fast": "VerificationError"} and torch.equal(out.float(), x.float())


# torch 2.11 keeps the ops of a collected library in torch.ops, where they break later compilations.
LIBRARY = torch.library.Library("disttune_recycling", "DEF")


def test_a_missing_write_is_caught_in_memory_that_a_custom_op_recycles():
    def bump(x, count):
        out = torch.empty_like(x)
        torch.add(x[:count], 1, out=out[:count])
        return out

    LIBRARY.define("bump(Tensor x, int count) -> Tensor")
    LIBRARY.impl("bump", bump, "CUDA")
    op = torch.ops.disttune_recycling.bump
    assert duel(lambda x: op(x, 64), lambda x: op(x, 63), [torch.randn(64, 1024, device="cuda")]) == -1
    assert failures() == {"fast": "VerificationError"}


def test_a_space_is_searched_in_all_buckets_and_leaves_no_memory_behind():
    def run(inputs, tactic):
        delay_kernel(1000 if tactic == -1 else 50 + 100 * abs(tactic["a"] - len(inputs[0])))
        return inputs[0] + 1

    runner, x = Scripted(body=run), rows(4, device="cuda")
    runner.get_valid_tactics = lambda inputs, profile: [-1, Space({"a": range(1, 7), "b": range(40)})]
    runner.forward = lambda inputs, *, tactic=-1: run(inputs, tactic)
    tune(delayed(), [x], op="first")  # so that the timer has its lasting buffers
    before = torch.cuda.memory_allocated()
    with autotune(max_trials=60):
        pick(runner, [x], by_rows((2, 4)))
    assert torch.cuda.memory_allocated() <= before
    assert sorted((e.key.shapes[0][0], e.tactic["dict"]["a"]) for e in entries()) == [(2, 2), (4, 4)]
    assert all(entry.complete and entry.evidence.verified and entry.evidence.tried == 60 for entry in entries())
