"""A collective op's call that is like an earlier hit skips the lookup, and no other call does."""

import contextlib
import gc
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

from disttune import AutoTuner, autotune
from disttune.ops import all_reduce, row_parallel_linear
from disttune.ops.collectives import all_reduce_runner, fronts, row_parallel_runner
from disttune.ops.collectives.reductions import SHARED
from disttune.ops.collectives.row_parallel_runner import Whole
from disttune.ops.shortcut import Shortcut
from tests.ranks.collective_checks import numbers
from tests.ranks.scripted import error_of
from tests.ranks.test_collective_ops import LAYER, REDUCE, counts, favouring, group_of, once

pytestmark = once


def listing_only(kind, pick):
    """Its other tactics would only lose, and racing them would take most of a test's time."""
    listed = kind.get_valid_tactics

    def narrowed(*args, **kwargs):
        return [tactic for tactic in listed(*args, **kwargs) if tactic in (-1, pick)]

    return mock.patch.object(kind, "get_valid_tactics", narrowed)


def tune(picks, x, weight, group=None):
    with (
        favouring(*picks),
        listing_only(all_reduce_runner.AllReduceRunner, picks[0]),
        listing_only(row_parallel_runner.RowParallelRunner, picks[1]),
        autotune(),
    ):
        all_reduce(x, group), row_parallel_linear(x, weight, None, group)


def repeat(x, weight, bias=None, group=None):
    for _ in range(3):
        results = all_reduce(x, group), row_parallel_linear(x, weight, bias, group)
    return results


@contextlib.contextmanager
def without_lookup():
    with mock.patch.object(all_reduce_runner, "SITE", None), mock.patch.object(row_parallel_runner, "SITE", None):
        yield


@contextlib.contextmanager
def without_compiler():
    fresh = {
        "_ALL_REDUCE": Shortcut(REDUCE, fronts._look_up_and_reduce),
        "_ROW_PARALLEL": Shortcut(LAYER, fronts._look_up_and_multiply),
    }
    with mock.patch.dict("os.environ", CXX="false"), mock.patch.multiple(fronts, **fresh):
        yield
    assert all(shortcut.has_failed for shortcut in fresh.values())


@pytest.mark.parametrize("is_compiled", [True, False], ids=["compiled", "without a compiler"])
@pytest.mark.parametrize("picks", [(-1, -1), (SHARED, Whole(SHARED))], ids=["torch's", "shared"])
def test_each_layout_gets_its_own_result(ranks, picks, is_compiled):
    def body(job):
        job.start()

        def calls_of(rank):
            x, weight = numbers((6, 4), torch.float64, rank), numbers((5, 4), torch.float64, rank + 9)
            layouts = x, x[0], x.view(2, 3, 4), x.view(3, 2, 4).transpose(0, 1), x.T.contiguous().T, x[::2]
            return [(rows, weight) for rows in layouts]

        # Ranks may differ in their strides, so some take another path to the same collective.
        own = [(x.contiguous() if job.rank == 1 else x, weight) for x, weight in calls_of(job.rank)]
        by_call = list(zip(*map(calls_of, range(job.size)), strict=True))
        with contextlib.nullcontext() if is_compiled else without_compiler():
            for x, weight in own:
                tune(picks, x, weight)
            for bias in (None, numbers((5,), torch.float64, 3)):
                for x, weight in own:
                    repeat(x, weight, bias)
                for (x, weight), shards in zip(own, by_call, strict=True):
                    hits = counts(REDUCE)[0], counts(LAYER)[0]
                    with without_lookup() if is_compiled else contextlib.nullcontext():
                        total, y = repeat(x, weight, bias)
                    assert (counts(REDUCE)[0] - hits[0], counts(LAYER)[0] - hits[1]) == (3, 3)
                    assert total.is_contiguous() and y.is_contiguous()
                    torch.testing.assert_close(total, sum(x for x, _ in shards))
                    torch.testing.assert_close(y, sum(F.linear(*s) for s in shards) + (0 if bias is None else bias))

    ranks.run(body)


def test_every_layout_runs_the_product_that_was_timed(ranks):
    def body(job):
        job.start()
        x, weight = torch.ones(1, 6, 4), torch.ones(5, 4)
        for rows in (x, x[:, -1:], x.transpose(0, 1), x.view(6, 1, 4).transpose(0, 1)):
            tune((-1, -1), rows, weight)
            repeat(rows, weight)
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
                row_parallel_linear(rows, weight)
            assert {event.name for event in profile.events()} & {"aten::mm", "aten::bmm"} == {"aten::mm"}

    ranks.run(body)


def test_a_repeat_rounds_as_the_first_hit_did(ranks):
    def body(job):
        job.start()
        torch.manual_seed(job.rank)
        x, weight, biases = (torch.randn(shape, dtype=torch.bfloat16) for shape in ((2, 8, 64), (48, 64), (48, 2)))
        tune((-1, -1), x, weight)
        for bias in (biases[:, 0], biases[:, 0].contiguous()):
            first = row_parallel_linear(x, weight, bias)
            assert torch.equal(repeat(x, weight, bias)[1], first)

    ranks.run(body)


def test_a_compiled_function_outlasts_a_bad_call(ranks):
    def body(job):
        job.start()
        group = group_of((0, 1))
        x, weight = torch.ones(2, 3), torch.ones(5, 3)
        reduce = torch.compile(lambda x: 2 * all_reduce(x, group), backend="eager")
        layer = torch.compile(lambda x, weight: 2 * row_parallel_linear(x, weight, None, group), backend="eager")
        try:
            assert "needs a tensor for x" in error_of(reduce, None)
            assert "needs shards of the shapes" in error_of(layer, x, weight.T)
            for picks in (None, (-1, -1), (SHARED, Whole(SHARED))):
                if picks:
                    AutoTuner.get().clear_cache()
                    tune(picks, x, weight, group)
                for _ in range(4):
                    assert torch.equal(reduce(x), 4 * x)
                    assert torch.equal(layer(x, weight), torch.full((2, 5), 12.0))
        finally:
            torch.compiler.reset()

    ranks.run(body, 2)


def test_gradients_autocast_and_tracing_still_work_after_hits(ranks):
    def body(job):
        job.start()
        x, weight = torch.ones(2, 3), torch.nn.Parameter(torch.ones(5, 3))
        with torch.no_grad():
            tune((-1, -1), x, weight)
            repeat(x, weight)
            with FlopCounterMode(display=False):
                repeat(x, weight)
            with FakeTensorMode(allow_non_fake_inputs=True):
                hits = counts(REDUCE)[0], counts(LAYER)[0]
                assert all(isinstance(result, FakeTensor) for result in repeat(x, weight))
                assert (counts(REDUCE)[0], counts(LAYER)[0]) == hits
            with torch.autocast("cpu", torch.bfloat16):
                assert row_parallel_linear(x, weight).dtype == torch.bfloat16
            with forward_ad.dual_level():
                dual = forward_ad.make_dual(x, x)
                errors = error_of(all_reduce, dual), error_of(row_parallel_linear, dual, weight)
        assert all("forward-mode" in error for error in errors)
        row_parallel_linear(x, weight).sum().backward()
        assert torch.equal(weight.grad, torch.full((5, 3), 2.0))

    ranks.run(body)


def test_a_hit_neither_keeps_its_group_alive_nor_serves_the_next_one(ranks):
    def body(job):
        job.start_alone()
        x, weight = torch.ones(2, 3), torch.ones(5, 3)
        # The bias is added by a group's first rank, which changes from each group to the next.
        for members in ([0, 1, 2, 3], [1, 2, 3], [2, 3], [0, 1]):
            group = dist.new_group(members)
            if job.rank in members:
                tune((-1, -1), x, weight, group)
                total, y = repeat(x, weight, torch.ones(5), group)
                assert torch.equal(total, len(members) * x)
                assert torch.equal(y, torch.full((2, 5), 3.0 * len(members) + 1))
                with without_lookup():
                    repeat(x, weight, torch.ones(5), group)
            job.barrier()
            if job.rank in members:
                dist.destroy_process_group(group)
                group = weakref.ref(group)
                gc.collect()
                assert group() is None

    ranks.run(body)
