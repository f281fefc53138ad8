"""The members of a collective op run one tactic, whatever each of them finds for its own call."""

from unittest import mock

import pytest
import torch

from disttune import AutoTuner, autotune, tunable
from disttune.cache import Pin, save_entries
from disttune.comm.mailbox import Mailbox
from disttune.ops import row_parallel_linear
from disttune.ops.collectives.reductions import GATHER
from disttune.ops.collectives.row_parallel_runner import Whole
from disttune.serving import environment
from disttune.serving.lookup import CacheMissError
from disttune.spec.values import MAX_VALUES
from tests.ranks import test_collective_ops as ready_made
from tests.ranks.collective_checks import check_close, shards
from tests.ranks.scripted import ROWS, Op, all_reducing, error_of, favouring, spend


class BySize(Op):
    """Tactic 1 wins up to four rows, and tactic 2 above."""

    refuses = False

    def __init__(self, **config):
        super().__init__({}, collective=True, dynamic_tensor_specs=ROWS, **config)

    def get_valid_tactics(self, inputs, profile):
        self.costs = favouring(1 if len(inputs[0]) <= 4 else 2)
        return list(self.costs)

    def is_valid(self, tactic, shapes):
        return not (self.refuses and shapes[0][0] == 3)


def silence():
    return mock.patch.object(Mailbox, "_send", side_effect=AssertionError("serving sent a message"))


@pytest.mark.parametrize("loaded", [False, True], ids=["tuned", "loaded"])
def test_any_difference_on_one_rank_gives_all_the_default_for_that_call(ranks, tmp_path, loaded):
    def body(job):
        tuner, op, is_odd = job.start(), BySize(), job.rank == 2
        with autotune(cache_path=tmp_path / "cache.json"):
            op.pick()
        if loaded:
            tuner = job.start()
            with autotune(False, tmp_path / "cache.json"):
                pass
        op.refuses = is_odd
        picks = {}
        for _ in range(2):  # the second time, each rank remembers its own lookups
            picks["alike"] = op.pick(4), op.pick(8)
            picks["other buckets with one pick"] = op.pick(2 if is_odd else 4)
            picks["another pick"] = op.pick(8 if is_odd else 4)
            picks["a miss"] = op.pick(4, 3 if is_odd else 2)
            picks["refused"] = op.pick(3)
        if is_odd:
            tuner.clear_cache()
        picks["cleared"] = op.pick(4)
        return picks, op.stats.misses

    defaults = dict.fromkeys(["another pick", "a miss", "refused"], -1)
    assert ranks.run(body) == [({"alike": (1, 2), "other buckets with one pick": 1, "cleared": 1, **defaults}, 6)] * 4


@pytest.mark.parametrize(("collective", "strategy"), [(True, None), (False, "merge"), (False, "broadcast")])
def test_a_rank_whose_call_has_no_key_keeps_no_other_waiting(ranks, collective, strategy):
    def body(job):
        job.start()
        ran = []

        @tunable(tactics=["plain", "fast"], name="op", collective=collective)
        def double(x, history, *, tactic):
            spend(2 if tactic == "plain" else 0.2)
            ran.append(tactic)
            return 2 * x

        picks = []
        with autotune(strategy=strategy):
            for history in ([0] * (MAX_VALUES + 1) if job.rank == 2 else [], []):
                job.all_reduce(double(torch.ones(4), history))
                picks.append(ran[-1])
        return picks

    assert ranks.run(body) == [["plain", "fast"]] * 4


def test_a_member_that_needs_gradients_gives_all_the_default(ranks):
    def body(job):
        job.start()
        ran = []

        @tunable(tactics=["plain", "fast"], name="op", collective=True)
        def double(x, *, tactic):
            spend(2 if tactic == "plain" else 0.2)
            ran.append(tactic)
            return 2 * x

        with autotune():
            double(torch.ones(4))
            alike = ran[-1]
            double(torch.ones(4, requires_grad=job.rank == 2))
        return alike, ran[-1]

    assert ranks.run(body) == [("fast", "plain")] * 4


# How rank 0 makes one call, and what both ranks run in the next.
WAYS = {
    "gradients": (lambda op, x: op(x.requires_grad_()), "fast"),
    "forced": (lambda op, x: op(x, tactic="plain"), "fast"),
    "forced with gradients": (lambda op, x: op(x.requires_grad_(), tactic="plain"), "fast"),
    "forced in a graph": (lambda op, x: torch.compile(op, backend="aot_eager")(x, tactic="plain"), "fast"),
    "compiled": (lambda op, x: torch.compile(op, backend="aot_eager")(x.requires_grad_()), "fast"),
    "whole graph": (lambda op, x: torch.compile(op, backend="eager", fullgraph=True)(x.requires_grad_()), "plain"),
    "transformed": (lambda op, x: torch.vmap(op)(x[None])[0], "plain"),
}


@ready_made.once
@pytest.mark.parametrize("way", WAYS)
def test_a_call_without_a_lookup_never_shifts_the_votes(ranks, way):
    def body(job):
        job.start(grace_s=2 if WAYS[way][1] == "plain" else 60)

        @tunable(tactics=["plain", "fast"], name="op", collective=True, verify=False)
        def which(x, *, tactic):
            if not torch.compiler.is_compiling():
                spend(2 if tactic == "plain" else 0.2)
            return x + (tactic == "fast")

        with autotune():
            which(torch.zeros(1))
        try:
            first = WAYS[way][0](which, torch.zeros(1)) if job.rank == 0 else which(torch.zeros(1))
        finally:
            torch.compiler.reset()
        return [["plain", "fast"][int(y.detach())] for y in (first, which(torch.zeros(1)))]

    assert ranks.run(body, 2) == [["plain", WAYS[way][1]]] * 2


@pytest.mark.parametrize("attached", [True, False])
def test_cleared_picks_of_a_group_last_until_all_its_members_have_cleared_and_tune(ranks, attached):
    def body(job):
        (job.start if attached else job.start_alone)()
        op = Op(favouring(1), collective=True, uniform=True, comm=None if attached else job.connect())
        picks = []
        for clears in (False, job.rank == 0, True):
            if clears:
                AutoTuner.get().clear_cache()
            picks.append(op.pick())
            op.costs = favouring(2 if len(picks) > 3 else 1)
            with autotune():
                picks.append(op.pick())
        return picks

    assert ranks.run(body, 2) == [[-1, 1, 1, 1, 1, 2]] * 2


def test_a_pin_of_one_members_bucket_gives_all_the_default(ranks, tmp_path):
    def body(job):
        path, op = tmp_path / "cache.json", BySize()
        job.start()
        with autotune(cache_path=path):
            op.pick()
        if job.rank == 0:
            key = next(entry.key for entry in op.entries() if entry.key.shapes == ((2, 2),))
            save_entries(path, [], pins=[Pin("op", key.bucket, None, None, 3, (), 1)])
        job.start()
        with autotune(False, path):
            if job.rank == 0:
                AutoTuner.get().clear_cache()
            return op.pick(2), op.pick(2 + 2 * job.rank), len(job.said("rank 0: tactic 3"))

    assert ranks.run(body, 2) == [(3, -1, 1)] * 2


def test_a_pin_for_one_members_device_doesnt_part_a_uniform_op(ranks, tmp_path):
    def body(job):
        path, op = tmp_path / "cache.json", BySize(uniform=True)
        environment.environment_of.cache_clear()
        try:
            with mock.patch.object(environment, "_cpu_model", lambda: f"model {job.rank}"):
                job.start()
                with autotune(cache_path=path):
                    op.pick()
                if job.rank == 0:
                    save_entries(path, [], pins=[Pin("op", None, "cpu: model 0", None, 3, (), 1)])
                job.start()
                with autotune(False, path):
                    return op.pick()
        finally:
            environment.environment_of.cache_clear()

    assert ranks.run(body, 2) == [1, 1]


def test_a_file_with_other_buckets_that_one_rank_loads_doesnt_part_a_uniform_op(ranks, tmp_path):
    def body(job):
        op = BySize(uniform=True)
        for name, buckets in (("old.json", None), ("new.json", [6])):
            job.start()
            with autotune(cache_path=tmp_path / name, tuning_buckets=buckets):
                op.pick()
        tuner = job.start()
        with autotune(False, tmp_path / "old.json"):
            pass
        if job.rank == 1:
            tuner.profiling_cache.load_cache(tmp_path / "new.json")
        return op.pick()

    assert ranks.run(body, 2) == [1, 1]


def test_strict_serving_raises_on_every_member(ranks):
    def body(job):
        job.start()
        op = BySize()
        with autotune():
            op.pick()
        with autotune(False, strict=True), pytest.raises(CacheMissError, match="different picks"):
            op.pick(4 + 4 * job.rank)

    ranks.run(body, 2)


def test_a_member_that_doesnt_come_costs_one_grace_period_and_the_picks(ranks):
    def body(job):
        job.start(grace_s=1)
        op = BySize()
        with autotune():
            op.pick()
        if job.rank == 1:
            job.barrier()
        first = op.pick()
        if job.rank == 0:
            job.barrier()
        with silence():
            return first, op.pick(), len(job.said("rank 1 didn't come"))

    assert ranks.run(body, 2) == [(-1, -1, 1)] * 2


def test_nothing_is_sent_for_a_uniform_op_or_one_without_a_pick(ranks):
    def body(job):
        job.start()
        uniform, untuned = BySize(uniform=True), BySize(name="untuned")
        keeps_default = all_reducing(job, {-1: 1, 0: 10})
        with autotune():
            uniform.pick(), keeps_default.pick()
        with silence():
            return uniform.pick(), untuned.pick(), keeps_default.pick()

    assert ranks.run(body) == [(1, -1, -1)] * 4


def test_a_graph_capture_gets_the_default_unless_the_op_is_uniform(ranks):
    def body(job):
        job.start()
        ops = BySize(), BySize(name="uniform", uniform=True)
        with autotune():
            [op.pick() for op in ops]
        with (
            mock.patch.multiple(torch.cuda, is_initialized=lambda: True, is_current_stream_capturing=lambda: True),
            silence(),
        ):
            return [op.pick() for op in ops]

    assert ranks.run(body, 2) == [[-1, 1]] * 2


def test_tuning_tells_of_a_uniform_op_that_isnt(ranks):
    def body(job):
        job.start()

        def tune():
            with autotune():
                BySize(uniform=True).pick(4 + 4 * job.rank)

        return error_of(tune)

    assert all("has uniform=True" in error and "rank 1: bucket (8,)" in error for error in ranks.run(body, 2))


@ready_made.once
@pytest.mark.parametrize("strategy", [None, "merge", "parallel"])
def test_a_layer_has_one_pick_for_any_split_and_tunes_the_product_of_each(ranks, strategy):
    def body(job):
        tuner, group = job.start(grace_s=2), ready_made.group_of((0, 1))

        def layer(widths):
            x, weight, bias, expected = shards(2, widths, 5, job.rank)
            x = x.as_strided(x.shape, (1, 2)) if x.shape[1] == 1 else x
            check_close(row_parallel_linear(x, weight, bias, group), expected)

        with ready_made.favouring() as launched:
            with autotune(strategy=strategy):
                layer((3, 3)), layer((3, 2))
            launched.clear()
            with silence():
                for widths in ((3, 3), (3, 2), (3, 7), (1, 3), (3, 0)):
                    layer(widths)
        products = tuner.profiling_cache.get_specific_custom_op(ready_made.LINEAR)
        return launched, {key.shapes[0][1] for key in products} >= {3, 3 - job.rank}

    assert ranks.run(body, 2) == [([Whole(GATHER)] * 5, True)] * 2
