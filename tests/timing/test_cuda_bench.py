"""`bench` on a real GPU. The profilers get processes of their own, as they compete for CUPTI."""

import json

import pytest

pytestmark = pytest.mark.gpu

LOCAL = """
    import json, sys, time
    import torch
    from disttune.timing import bench, delay_kernel

    def halves():
        delay_kernel(100)
        time.sleep(0.001)
        delay_kernel(100)

    timer = None if sys.argv[2] == "default" else sys.argv[2]
    result = bench({"whole": lambda: delay_kernel(200), "halves": halves}, timer=timer, cooldown_s=0, rounds=2)
    print(json.dumps({**result, "allocated": torch.cuda.memory_allocated()}))
"""


@pytest.mark.parametrize("timer", ["default", "event", "cudagraph_proton"])
def test_local_timers_read_a_delay_kernel_within_five_percent(run_python, timer):
    result = json.loads(run_python(LOCAL, timer)[0])
    assert result["timer"] == ("proton" if timer == "default" else timer)
    assert result["round_samples"]["whole"] == pytest.approx([200, 200], rel=0.05)
    assert result["impls"]["halves"] == pytest.approx(200, rel=0.1)
    assert result["benchmark_protocol"]["l2_flush_bytes"] == 256 << 20
    assert result["allocated"] == 0


TWO_STREAMS = """
    import json
    import torch
    from disttune.timing import DistributedBenchContext, bench, delay_kernel

    side = torch.cuda.Stream()

    def overlapping():
        delay_kernel(2000)
        delay_kernel(2000, side)

    context = DistributedBenchContext(0, 1, lambda: None, lambda us: us, torch.cuda.Stream())
    funcs = {"single": lambda: delay_kernel(200), "overlapping": overlapping}
    print(json.dumps(bench(funcs, distributed=context, prepare={"single": lambda: delay_kernel(500)}, cooldown_s=0)))
"""


def test_kineto_reads_the_span_and_not_the_sum(run_python):
    result = json.loads(run_python(TWO_STREAMS)[0])
    assert result["timer"] == "kineto"
    assert result["impls"]["single"] == pytest.approx(200, rel=0.05)
    assert 2000 <= result["impls"]["overlapping"] < 2400
    assert result["benchmark_protocol"]["rank_local_scope_stream_counts"] == {
        "single": [{"min": 1, "max": 1}],
        "overlapping": [{"min": 2, "max": 2}],
    }


TWO_RANKS = """
    import datetime, json, sys
    import torch
    import torch.distributed as dist
    from disttune.timing import DistributedBenchContext, bench, delay_kernel

    rank = int(sys.argv[1])
    timeout = datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", init_method=f"file://{sys.argv[2]}", rank=rank, world_size=2, timeout=timeout)

    def max_reduce(us):
        value = torch.tensor(us, dtype=torch.float64)
        dist.all_reduce(value, dist.ReduceOp.MAX)
        return value.item()

    context = DistributedBenchContext(rank, 2, dist.barrier, max_reduce, torch.cuda.current_stream())
    print(json.dumps(bench({"uneven": lambda: delay_kernel(200 + 200 * rank)}, distributed=context, cooldown_s=0)))
    dist.destroy_process_group()
"""


def test_two_ranks_both_report_the_slower_one(run_python, tmp_path):
    outputs = run_python(TWO_RANKS, tmp_path / "store", ranks=2)
    first, second = (json.loads(output.splitlines()[-1])["impls"]["uneven"] for output in outputs)
    assert first == second == pytest.approx(400, rel=0.05)
