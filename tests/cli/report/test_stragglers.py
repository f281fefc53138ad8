"""A slow rank is named, and noise isn't."""

import random
import statistics

import pytest

from disttune import autotune
from disttune.cache import read_cache
from disttune.cli.report.comparisons import compare_ranks
from disttune.cli.report.stragglers import judge_ranks
from tests.cli.report.samples import Page, finalist, results_of, tuned, with_ranks

EVEN = (1, 1, 1, 1)


def devices(entries):
    return judge_ranks(compare_ranks(results_of(entries)).values())


def stragglers(entries):
    return [straggler for device in devices(entries) for straggler in device.stragglers]


def slow_ranks(entries):
    return sorted(straggler.rank for straggler in stragglers(entries))


@pytest.mark.parametrize("strategy", ["parallel", "merge", "independent", "broadcast"])
def test_the_slow_rank_of_a_real_job_is_named(ranks, tmp_path, strategy):
    def body(job):
        from tests.ranks.scripted import ROWS, Op

        job.start()
        costs = {tactic: ms * (1.5 if job.rank == 2 else 1) for tactic, ms in {-1: 8, 0: 2, 1: 3, 2: 5}.items()}
        with autotune(cache_path=tmp_path / "cache.json", strategy=strategy):
            Op(costs, dynamic_tensor_specs=ROWS).pick(8)

    ranks.run(body)
    page = Page.of(read_cache(tmp_path / "cache.json"))
    assert "4.00\u00d7" in page.text("gain")
    if strategy == "broadcast":
        assert "Nothing to compare" in page.text("ranks")
    else:
        assert "Rank 2 is slow. It took 1.50\u00d7 as long as the typical rank in 3 of 3 buckets." in page.text("ranks")
        assert page.data["ops"][0]["stragglers"] == [2]


@pytest.mark.parametrize(
    ("slowness", "expected"),
    [((1, 1.2), [1]), ((1.5, 1, 1, 1.3), [0, 3]), ((1, 1, 1.05, 1), []), ((0.5, 1, 1, 1), []), ((2,), [])],
)
def test_which_ranks_count_as_slow(slowness, expected):
    assert slow_ranks(with_ranks(size, slowness) for size in (1, 2, 4)) == expected


@pytest.mark.parametrize("doubt", [{"margin": 0.3}, {"samples": 2}, {"parts": 2}, {"group_size": 4}])
def test_no_verdict_from_wide_margins_few_samples_uneven_shards_or_collectives(doubt):
    assert slow_ranks(with_ranks(size, (1, 1.5, 1, 1), **doubt) for size in (1, 2, 4, 8)) == []


def test_one_disturbed_bucket_or_one_finalist_makes_no_straggler():
    assert slow_ranks([with_ranks(1, (1, 3, 1, 1)), with_ranks(2, EVEN), with_ranks(4, EVEN)]) == []
    finalists = [finalist("a", 10), finalist("b", 11, (1, 3, 1, 1)), finalist(-1, 20)]
    assert slow_ranks(tuned(size, finalists=finalists) for size in (1, 2, 4)) == []


def test_a_verdict_from_one_bucket_says_that_it_is_weak():
    text = Page.of([with_ranks(1, (1, 3, 1, 1))]).text("ranks")
    assert "Rank 1 is slow" in text and "in 1 of 1 bucket. So few can't tell" in text


def test_a_rank_that_is_slow_only_in_large_buckets_or_in_one_op_is_named():
    (large,) = stragglers(with_ranks(size, (1, 1, 1, 1.4) if size > 14 else EVEN) for size in range(1, 21))
    assert (large.rank, large.slow_buckets, large.buckets, large.ops) == (3, 6, 20, ())
    entries = [with_ranks(size, EVEN, f"op{op}") for size in range(6) for op in range(9)]
    (one,) = stragglers(entries + [with_ranks(size, (1.4, 1, 1, 1), "attention") for size in range(6)])
    assert (one.rank, one.slow_buckets, one.buckets, one.ops) == (0, 6, 6, ("attention",))
    assert one.ratio == pytest.approx(1.4)


def test_ranks_are_compared_only_on_one_kind_of_device():
    old = tuned().environment._replace(device="cuda: A100")
    own = [tuned(1, finalists=[finalist("a", 10, (1,))], rank=rank) for rank in (0, 1)]
    assert slow_ranks([*own, tuned(1, finalists=[finalist("a", 30, (1,))], rank=2, environment=old)]) == []
    merged = [with_ranks(size, EVEN) for size in range(20)] + [with_ranks(1, (1, 2, 1, 1), environment=old)]
    assert "Rank 1 is slow on cuda: A100" in Page.of(merged).text("ranks")


def test_ranks_with_different_picks_are_compared_on_the_same_candidates():
    def own(size, rank):
        special = [finalist("special", 5, (1,))] if rank < 2 else []
        return tuned(size, finalists=[*special, finalist(-1, 10, (1,))], rank=rank)

    (device,) = devices(own(size, rank) for size in (1, 2, 4) for rank in range(3))
    assert (device.buckets, [summary.ratio for summary in device.summaries], device.stragglers) == (3, [1, 1, 1], [])


def noisy_job(rng, slowness):
    """Samples that vary by 8%, and a one-in-ten chance that a rank is held up for a whole bucket."""

    def noisy(tactic, held_up):
        samples = [[10 * factor * rng.lognormvariate(0, 0.08) for _ in range(3)] for factor in held_up]
        return finalist(tactic, 1, [statistics.median(own) for own in samples], margin=0.03, samples=3)

    for size in range(12):
        held_up = [factor * (1.5 if rng.random() < 0.1 else 1) for factor in slowness]
        yield tuned(size, f"op{size % 3}", [noisy(tactic, held_up) for tactic in ("a", "b", -1)])


def test_in_heavy_noise_false_alarms_are_rare_and_a_straggler_is_still_found():
    rng = random.Random(0)
    assert sum(bool(slow_ranks(noisy_job(rng, EVEN))) for _ in range(100)) <= 2
    assert sum(slow_ranks(noisy_job(rng, (1, 1, 1.3, 1))) == [2] for _ in range(40)) >= 38
