"""Ranks tune logged misses together."""

import pytest
import torch

from disttune import DynamicTensorSpec, autotune, next_positive_power_of_2
from disttune.cache.miss_file import LoggedMiss, read_misses, summed
from disttune.ops import all_reduce, row_parallel_linear
from disttune.serving.call import Call
from disttune.session.missed import MissedBuckets
from tests.ranks.scripted import Op, all_reducing
from tests.ranks.test_collective_ops import LAYER, REDUCE, favouring, forget_groups, group_of, once

ROWS = (DynamicTensorSpec(0, 0, (2,), next_positive_power_of_2),)
COSTS = {-1: 5, "a": 1, "b": 3}


def logged(op, rows, columns, calls, group_size=None):
    call = Call(op.name, [op], op.config, [torch.ones(rows, columns)], {})
    return LoggedMiss(
        call.key(call.space(), call.space().current), call.environment, group_size, call.shapes, "", "", calls
    )


def tune(tuner, op, misses, columns=2):
    tuner.state.missed = MissedBuckets(summed(misses), lambda outcomes: None)
    with autotune():
        op.pick(2, columns)
        op.pick(2, columns)
    own = sorted((e for e in op.entries() if e.key.shapes[0][1] == columns), key=lambda entry: entry.tuned_at_us)
    return [(entry.key.shapes[0][0], entry.tactic, entry.tuning_id) for entry in own]


@pytest.mark.parametrize("strategy", ["parallel", "merge", "broadcast", "collective"])
def test_all_ranks_share_each_bucket_in_the_order_of_the_log(ranks, strategy):
    def body(job):
        tuner, size = job.start(), 2 if strategy == "collective" else None
        if size:
            op = all_reducing(job, COSTS, dynamic_tensor_specs=ROWS)
        else:
            op = Op(COSTS, dynamic_tensor_specs=ROWS, distributed_tuning_strategy=strategy)
        return tune(tuner, op, [logged(op, 9, 2, 1, size), logged(op, 100, 2, 7, size)])

    first, second = ranks.run(body, 2)
    assert first == second and [found[:2] for found in first] == [(128, "a"), (16, "a"), (2, "a")]


def test_ranks_with_unequal_shards_agree_on_one_list(ranks):
    def body(job):
        tuner, op = job.start(), Op(COSTS, dynamic_tensor_specs=ROWS, distributed_tuning_strategy="merge")
        return tune(tuner, op, [logged(op, 9, 2, 1), logged(op, 100, 3, 7), logged(op, 30, 3, 2)], 2 + job.rank)

    first, second = ranks.run(body, 2)
    assert first == second and [rows for rows, *_ in first] == [128, 32, 16, 2]


@once
def test_the_ready_made_collectives_are_served_after_their_misses_are_tuned(ranks, tmp_path):
    def body(job):
        def step(*sizes):
            for rows in sizes:
                x, weight = torch.ones(rows, 4 + job.rank), torch.ones(100, 4 + job.rank)
                y = all_reduce(row_parallel_linear(x, weight, group=group_of((0, 1))), group_of((0, 1)))
                assert torch.equal(y, torch.full((rows, 100), 18.0))

        forget_groups()
        writer = job.start().state.log_misses(str(log := tmp_path / "misses.jsonl")).writer
        with favouring():
            step(100, 100, 30)
            writer.flush()
            job.barrier()
            tuner = job.start()
            tuner.state.missed = MissedBuckets(read_misses(log)[0], lambda outcomes: None)
            with autotune():
                step(1)
            with autotune(False, strict=True):
                step(100, 30)
        entries = sorted(tuner.state.table.all(), key=lambda entry: entry.tuned_at_us)
        return [[entry.key.shapes[0][0] for entry in entries if entry.key.op == op] for op in (LAYER, REDUCE)]

    assert ranks.run(body, 2) == [[[128, 32, 1], [16384, 4096, 1024]]] * 2
