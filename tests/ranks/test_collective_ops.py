"""`all_reduce` and `row_parallel_linear` on the pool's gloo groups."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.autograd import forward_ad

from disttune import AutoTuner, DistributedError, autotune
from disttune.cache import read_cache
from disttune.comm.mailbox import Mailbox
from disttune.ops import all_reduce, linear, row_parallel_linear
from disttune.ops.collectives import all_reduce_runner, groups, reductions, row_parallel_runner
from disttune.ops.collectives.all_reduce_runner import AllReduceRunner
from disttune.ops.collectives.reductions import GATHER, SCATTER, SHARED, Chunked
from disttune.ops.collectives.row_parallel_runner import Overlapped, RowParallelRunner, Whole
from disttune.ops.linear_runner import LinearRunner
from disttune.selection import joining, tune_call
from tests.ranks import scripted
from tests.ranks.collective_checks import (
    LAYER_TACTICS,
    REDUCTIONS,
    check_close,
    check_layer,
    check_reduction,
    numbers,
    shards,
)
from tests.ranks.scripted import error_of

REDUCE, LAYER, LINEAR = "disttune::all_reduce", "disttune::row_parallel_linear", "disttune::linear"

once = pytest.mark.parametrize("ranks", ["gloo"], ids=["TorchDist"], indirect=True)


def group_of(members):
    from tests.ranks import worker

    return worker._groups["gloo", members]


@contextlib.contextmanager
def favouring(reduction=GATHER, layer_tactic=Whole(GATHER)):  # noqa: B008
    """The real tactics, on the scripted clock. Yields the tactics that were launched."""
    launched = []

    def timed(kind, best):
        real = kind.forward

        def forward(self, inputs, *, tactic=-1, do_preparation=False, **kwargs):
            scripted._clock.ns += 10**6 * (1 if tactic == best else 10)
            launched.append(tactic)
            return real(self, inputs, tactic=tactic, do_preparation=do_preparation, **kwargs)

        return mock.patch.object(kind, "forward", forward)

    with (
        timed(AllReduceRunner, reduction),
        timed(RowParallelRunner, layer_tactic),
        mock.patch.object(LinearRunner, "get_valid_tactics", lambda *_, **__: [-1]),
    ):
        yield launched


def forget_groups():
    """As after a restart, the groups' members have never met."""
    for table in (groups._peers, all_reduce_runner.RUNNERS._by_group, row_parallel_runner.RUNNERS._by_group):
        table.clear()


def counts(op):
    stats = AutoTuner.get().stats.of(op)
    return stats.hits, stats.misses, stats.samples > 0


@once
def test_every_reduction_gives_all_ranks_the_same_right_bits(ranks):
    def body(job):
        three = dist.new_group([0, 1, 2])
        results = {}
        for size, group in ((2, group_of((0, 1) if job.rank < 2 else (2, 3))), (3, three)):
            if job.rank < 3 or size == 2:
                results[size] = [check_reduction(tactic, group, "cpu") for tactic in REDUCTIONS]
        if job.rank < 3:
            # As NCCL does it.
            x = numbers((7,), torch.int32, job.rank)
            total = reductions.reduced(SCATTER, x, three, "nccl", in_place=False)
            assert torch.equal(total, sum(numbers((7,), torch.int32, rank) for rank in range(3)))
            dist.destroy_process_group(three)
        return results

    results = ranks.run(body)
    assert results[0] == results[1] == results[2]
    assert results[3][2] == results[0][2]


@once
def test_every_layer_tactic_gives_all_ranks_the_same_right_bits(ranks):
    results = ranks.run(lambda job: [check_layer(tactic, None, "cpu") for tactic in LAYER_TACTICS])
    assert results == [results[0]] * 4


@once
def test_a_repeated_hit_keeps_to_its_group_and_follows_the_cache(ranks):
    def body(job):
        job.start()
        pair = group_of((job.rank % 2, job.rank % 2 + 2))
        x, weight, bias = torch.ones(2, 1, 3), torch.ones(5, 3), torch.ones(5)

        def serve(group, size):
            AutoTuner.get().reset_statistics()
            for _ in range(3):
                assert torch.equal(all_reduce(x, group), size * x)
                assert torch.equal(row_parallel_linear(x, weight, bias, group), torch.full((2, 1, 5), 3.0 * size + 1))
            return counts(REDUCE)[0], counts(LAYER)[0]

        with favouring(GATHER, Whole(GATHER)) as launched:
            with autotune():
                serve(None, 4)
            launched.clear()
            assert (serve(None, 4), launched) == ((3, 3), [Whole(GATHER)] * 3)
            assert serve(pair, 2) == (0, 0)
            AutoTuner.get().clear_cache()
            assert serve(None, 4) == (3, 3)  # another member may not have cleared
            with autotune():
                pass
            assert serve(None, 4) == (0, 0)

    ranks.run(body)


@pytest.mark.parametrize(
    ("ranks", "attachment"), [("mpi", "job"), ("gloo", "job"), ("gloo", None)], ids=["MPIDist", "TorchDist", "alone"],
    indirect=["ranks"],
)  # fmt: skip
def test_groups_across_the_tuners_own_tune_apart_and_restart_from_the_file(ranks, tmp_path, attachment):
    def body(job):
        members = (job.rank % 2, job.rank % 2 + 2)
        group, rank, reports = group_of(members), members.index(job.rank), []
        # The second group never runs `linear` in its pick, so under MERGE the first one's must not wait for it.
        best = (GATHER, Whole(GATHER)) if job.rank % 2 == 0 else (-1, -1)
        x, weight, bias, expected = shards(2, (3, 2), 5, rank)
        for tunes in (True, True, False):
            job.start(tp_size=2) if attachment else job.start_alone()
            job.barrier()
            forget_groups()
            with favouring(*best) as launched:
                with autotune(tunes, tmp_path / "cache.json", strategy="merge"):
                    if tunes:
                        all_reduce(torch.zeros(1100), group)
                        row_parallel_linear(x, weight, bias, group)
                timed = counts(REDUCE)[2], counts(LAYER)[2], counts(LINEAR)[2]
                job.barrier()
                AutoTuner.get().reset_statistics()
                launched.clear()
                with mock.patch.object(Mailbox, "_send", side_effect=AssertionError("serving sent a message")):
                    # Fewer rows and elements, in other shapes, and with strides that differ between the ranks.
                    y = row_parallel_linear(x[:1], weight.t().contiguous().t() if rank else weight, bias, group)
                    total = all_reduce(torch.ones(3, 5).t() if rank else torch.ones(5, 3), group)
            check_close(y, expected[:1])
            assert torch.equal(total, torch.full((5, 3), 2.0))
            reports.append((timed[:2], any(timed), counts(REDUCE)[0], counts(LAYER)[0], launched == [best[1]]))
        return reports

    # Ranks that were never joined can't agree on a file without communicating, so they serve the fallback together.
    for rank, reports in enumerate(ranks.run(body)):
        served = (1, 1, True) if attachment else (0, 0, rank % 2 == 1)
        assert reports == [
            ((True, True), True, 1, 1, True),
            ((False, False), False, 1, 1, True),
            ((False, False), False, *served),
        ]
    entries = [entry for entry in read_cache(tmp_path / "cache.json") if entry.key.op == REDUCE]
    assert sorted((entry.key.shapes, str(entry.tactic)) for entry in entries) == [
        (((size,),), tactic) for size in (1024, 2048) for tactic in ("-1", GATHER)
    ]
    assert all("gloo" in entry.key.runners[0] and entry.evidence.verified for entry in entries)


@once
def test_groups_that_share_a_rank_keep_their_own_picks(ranks):
    def body(job):
        job.start()
        across, within = (job.rank % 2, job.rank % 2 + 2), (job.rank // 2 * 2, job.rank // 2 * 2 + 1)
        with autotune():
            for members in (within, across):
                with favouring(GATHER if 0 in members else -1):
                    all_reduce(torch.ones(4), group_of(members))
        with mock.patch.object(reductions, "reduced", wraps=reductions.reduced) as reduced:
            totals = [all_reduce(torch.ones(4), group_of(members)).tolist() for members in (within, across)]
        return totals, [call.args[0] for call in reduced.call_args_list]

    totals = [[2.0] * 4] * 2
    assert ranks.run(body) == [(totals, picks) for picks in ([GATHER] * 2, [GATHER, -1], [-1, GATHER], [-1, -1])]


@once
def test_tuning_buckets_count_rows_and_leave_element_counts_alone(ranks):
    def body(job):
        tuner, group = job.start(), group_of((0, 1))
        x, weight, bias, expected = shards(2, (4, 4), 5, job.rank)
        with favouring(), torch.inference_mode():
            with autotune(strategy="parallel", tuning_buckets=(3, 6)):
                row_parallel_linear(x, weight, bias, group)
                all_reduce(torch.ones(40), group)
            check_close(row_parallel_linear(x, weight, bias, group), expected)
            all_reduce(torch.ones(10, 10), group)
        entries = {op: tuner.profiling_cache.get_specific_custom_op(op).values() for op in (LAYER, LINEAR, REDUCE)}
        sizes = [sorted(entry.key.shapes[0][0] for entry in found) for found in entries.values()]
        return sizes, [counts(op)[1] for op in entries], [entry.evidence.ranks for entry in entries[LINEAR]]

    assert ranks.run(body, 2) == [([[3, 6], [3, 6], [1024]], [0, 0, 0], [[0, 1]] * 2)] * 2


@once
def test_all_reduce_finishes_the_buckets_that_an_inner_block_had_no_time_for(ranks):
    def body(job):
        tuner, group, x = job.start(), group_of((0, 1)), torch.ones(2000)

        def out_of_time_after_the_largest(participant, picks):
            plan = joining.join(participant, picks)
            return plan if participant.call.shapes == ((2048,),) else plan and plan._replace(budget_s=0)

        def sizes():
            entries = tuner.profiling_cache.get_specific_custom_op(REDUCE).values()
            return sorted(entry.key.shapes[0][0] for entry in entries)

        with favouring(), autotune():
            with autotune(), mock.patch.object(tune_call, "join", out_of_time_after_the_largest):
                all_reduce(x, group)
            cut_short = sizes()
            all_reduce(x, group)
            finished = sizes()
            with autotune() if job.rank else contextlib.nullcontext():
                all_reduce(x, group)
            with mock.patch.object(joining, "_with_all", wraps=joining._with_all) as meetings:
                all_reduce(x, group)
            tuner.clear_cache()
            all_reduce(x, group)
        return cut_short, finished, meetings.call_count, sizes()

    assert ranks.run(body, 2) == [([2048], [1024, 2048], 1, [1024, 2048])] * 2


@once
def test_ranks_that_dont_fit_together_are_told_before_any_launch(ranks):
    def body(job):
        group = group_of((0, 1))

        def tune(*calls):
            job.start()
            forget_groups()
            with favouring(), autotune():
                for function, *arguments in calls:
                    function(*arguments, group=group)

        def layer(rows, width):
            return row_parallel_linear, torch.ones(rows, width), torch.ones(5, width)

        return (
            error_of(tune, (all_reduce, torch.ones(3 + job.rank))),
            error_of(tune, layer(1 + job.rank, 3)),
            error_of(row_parallel_linear, torch.ones(1, 3), torch.ones(5, 3), torch.ones(4), group),
            error_of(row_parallel_linear, torch.ones(1, 3), torch.ones(5, 2), None, group),
            error_of(row_parallel_linear, torch.ones(1, 3), torch.ones(5, 3).half(), None, group),
            error_of(all_reduce, torch.ones(1), group_of((2, 3))),
        )

    causes = (
        "rank 0: 3 elements of torch.float32; rank 1: 4 elements",
        "rank 0: 1 x 5 of torch.float32; rank 1: 2 x 5",
        "the whole bias, of shape [5]",
        "not [1, 3] and [5, 2]",
        "weight as torch.float16",
        "a torch.distributed group that this rank belongs to",
    )
    for errors in ranks.run(body, 2):
        for error, cause in zip(errors, causes, strict=True):
            assert cause in error


@once
def test_gradients_autocast_and_compiled_graphs(ranks):
    def body(job):
        job.start()
        group = group_of((0, 1))
        *operands, expected = shards(2, (3, 3), 5, job.rank)
        x, weight, bias = (operand.requires_grad_() for operand in operands)

        def model(x, weight, bias, uses_all):
            unused = all_reduce(x, group)
            y = row_parallel_linear(x[None], weight, bias, group)[0].mul_(2)
            return y, all_reduce(x * 3, group).add_(1), unused if uses_all else None

        # The eager rank would wait for ever if the graph lost the call whose result it doesn't use.
        compiled = torch.compile(model, backend="aot_eager", fullgraph=True) if job.rank else model
        with favouring() as launched, autotune():
            for function in (model, compiled):
                y, total, _ = function(x, weight, bias, job.rank == 0)
                assert launched[-1] == Whole(GATHER)
                check_close(y, 2 * expected)
                check_close(total, 3 * sum(shards(2, (3, 3), 5, rank)[0] for rank in (0, 1)) + 1)
                local = 2 * F.linear(x, weight, bias).sum() + 3 * x.sum()
                gradients = (torch.autograd.grad(loss, operands) for loss in (y.sum() + total.sum(), local))
                for pair in zip(*gradients, strict=True):
                    check_close(*pair)
        with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
            all_reduce(forward_ad.make_dual(torch.ones(1), torch.ones(1)), group)
        with torch.autocast("cpu", torch.bfloat16):
            return row_parallel_linear(x, weight, bias, group).dtype

    assert ranks.run(body, 2) == [torch.bfloat16] * 2


def test_one_process_needs_no_group_but_a_job_of_several_does(monkeypatch):
    x, weight, bias, expected = shards(2, (3,), 5, 0)
    total = all_reduce(x)
    assert torch.equal(total, x)
    assert total.data_ptr() != x.data_ptr()
    check_close(row_parallel_linear(x, weight, bias), expected)

    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    for call in (lambda: all_reduce(x), lambda: row_parallel_linear(x, weight)):
        with pytest.raises(DistributedError, match=r"job of 2 ranks: call torch\.distributed\.init_process_group"):
            call()


def test_only_tactics_that_can_win_are_listed():
    def listed(kind, backend, size, *shapes):
        runner = object.__new__(kind)
        runner.backend, runner.size = backend, size
        return runner.get_valid_tactics([torch.empty(shape, device="meta") for shape in shapes], None)

    assert listed(AllReduceRunner, "gloo", 8, (1024,)) == [-1, GATHER, SHARED]
    assert listed(AllReduceRunner, "gloo", 8, (1 << 20,)) == [-1, SCATTER, SHARED, Chunked(2), Chunked(4)]
    assert listed(AllReduceRunner, "nccl", 2, (1 << 20,)) == [-1, GATHER, SCATTER]
    assert listed(AllReduceRunner, "mpi", 2, (1024,)) == [-1]
    assert listed(RowParallelRunner, "nccl", 8, (1, 512), (4096, 512)) == [-1, Whole(-1), Whole(GATHER)]
    overlapped = listed(RowParallelRunner, "nccl", 8, (256, 512), (4096, 512))[-2:]
    assert overlapped == [Overlapped("rows", 2), Overlapped("columns", 4)]


@once
@pytest.mark.parametrize("captured_in", ["a miss", "tuning", "a hit"])
def test_a_replay_takes_a_layer_as_one_call_whatever_its_tactic(ranks, captured_in):
    def body(job):
        job.start()
        tuner, x, weight = AutoTuner.get(), torch.ones(1, 3), torch.ones(5, 3)

        def model():
            # The layer's own product has the shapes of the call after it.
            assert torch.equal(row_parallel_linear(x, weight) + linear(x, weight), torch.full((1, 5), 15.0))

        with favouring() as launched:
            if captured_in == "a hit":
                with autotune():
                    model()
            with autotune(captured_in == "tuning", strategy="parallel"), tuner.capture() as combinations:
                model()
            launched.clear()
            for item in combinations:
                assert [type(runner) for runner, _ in item] == [RowParallelRunner, LinearRunner]
                with tuner.replay(item):
                    model()
        assert launched == [-1, Whole(-1), Whole(GATHER), Whole(SHARED)]

    ranks.run(body)
