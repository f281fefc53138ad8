"""The gain, the time spent, and how buckets fall into plots."""

import itertools

import pytest

from disttune.cache import Pin
from disttune.cli.report.families import families_of
from disttune.cli.report.results import read_result
from disttune.cli.report.text import elapsed
from disttune.cli.report.totals import totals_of
from tests.cli.report.samples import Page, failure, finalist, results_of, tuned


def gaining(gain, size, **changes):
    return tuned(size, finalists=[finalist("fast", 10), finalist(-1, 10 * gain)], **changes)


def pin(tactic, op="linear", bucket=None, **changes):
    return Pin(op, bucket, None, None, tactic, (), 1)._replace(**changes)


def families(all_shapes, **changes):
    found = families_of(results_of(tuned(shapes=shapes, **changes) for shapes in all_shapes))
    assert sum(len(family.results) for family in found) == len(all_shapes)
    return {family.shapes.replace("\u00d7", "x"): family.sizes for family in found}


def test_the_gain_is_a_geometric_mean_that_says_what_it_covers():
    kept, triton = tuned(4, finalists=[finalist(-1, 10)]), tuned(8, finalists=[finalist("a", 1), finalist("b", 9)])
    text = Page.of([gaining(2, 1), gaining(32, 2), kept, triton]).text("gain")
    assert "4.00\u00d7 Geometric mean of 3 buckets, leaving out 1 with no time for a default." in text
    assert "The best is 32.00\u00d7, and the default won 1." in text
    assert "Unknown" in Page.of([triton]).text("gain")


def test_entries_that_were_tuned_together_count_once():
    together = [gaining(4, size, tuning_id="one", parts=3, failures=[failure(1, "no")]) for size in (1, 2, 3)]
    totals = totals_of(results_of([*together, gaining(1, 4)]))
    assert (totals.entries, totals.buckets, totals.tuning_s, totals.failed) == (4, 2, 2.0, 1)
    assert totals.gain == pytest.approx(2)


def test_ranks_that_search_side_by_side_are_told_apart_from_the_sum():
    entries = [tuned(1, tuning_s=2), *(tuned(2, rank=rank, tuning_s=3 + rank) for rank in (0, 1))]
    text = Page.of([*entries, tuned(4, tuning_s=None)]).text("time")
    assert "9.0 s Summed over 3 searches, compiling included; 1 more recorded no time." in text
    assert "the busiest spent 6.0 s" in text


def test_long_times_are_in_minutes_and_hours():
    times = [elapsed(seconds) for seconds in (0.123, 59.9, 59.97, 3599.6, 5000)]
    assert times == ["0.12 s", "59.9 s", "1 min 0 s", "1 h 0 min", "1 h 23 min"]


def test_a_pin_is_the_pick_and_has_a_gain_only_if_it_was_timed():
    entry = tuned()
    entry.evidence.data["default_tactic"] = "plain"
    close, default, untimed = (read_result(entry.under(pin(tactic))) for tactic in ("close", "plain", "new"))
    assert [f.name for f in close.finalists][:2] == ["'close'", "'fast'"]
    assert (close.gain, len(close.finalists)) == (20 / 16, 3)
    assert (default.pick.is_default, default.gain, len(default.finalists)) == (True, 1, 3)
    assert default.pick.name == "'plain' (default)"
    assert (untimed.pick.name, untimed.pick.time_us, untimed.gain, len(untimed.finalists)) == ("'new'", None, None, 4)


def test_pins_are_listed_even_where_nothing_was_tuned():
    entries = [tuned(1), tuned(2)]
    pins = [pin("close", bucket=entries[0].key.bucket), pin(7, "untuned"), pin(1, "unpinned", active=False)]
    page = Page.of(entries, pins)
    assert "2 pins, over 1 tuned bucket" in page.text("pins")
    assert "linear 1x4096, 4096x4096 float16 any 'close' untuned every bucket any 7" in page.text("pins")
    assert page.data["ops"][0]["gain"] == round((2 * 20 / 16) ** 0.5, 2)


def test_each_weight_is_a_family_even_with_more_weights_than_buckets():
    widths = (512, 1024, 2048, 4096)
    found = families([((width, 64), (rows, 64)) for width in widths for rows in (2, 1)])
    assert found == {f"{width}x64, nx64": [1, 2] for width in widths}


def test_linked_derived_and_constrained_dimensions_stay_in_one_family():
    assert families([((n, 8), (8, n), (n + 1,), (-1, 8), ()) for n in (1, 2, 4)]) == {"nx8, 8xn, *, *x8": [1, 2, 4]}


def test_of_two_dynamic_dimensions_the_longer_is_the_axis():
    found = families([((batch, length),) for batch, length in itertools.product((1, 2), (1, 2, 4, 8))])
    assert found == {"1xn": [1, 2, 4, 8], "2xn": [1, 2, 4, 8]}


def test_one_bucket_or_no_shape_has_no_axis():
    assert families([((16, 64),)]) == {"16x64": []}
    assert families([()]) == {"": []}


def test_dtypes_devices_and_own_picks_are_never_mixed():
    entry = tuned()
    others = [
        entry._replace(key=entry.key._replace(inputs="float32")),
        entry._replace(environment=entry.environment._replace(device="cpu")),
        entry._replace(group_size=2),
        entry._replace(rank=0),
        entry._replace(rank=1),
    ]
    assert sorted(len(family.results) for family in families_of(results_of([entry, *others]))) == [1, 1, 1, 1, 2]


def test_failures_are_grouped_whatever_their_numbers_and_none_is_lost():
    def failures(size):
        short = [failure(tactic, f"needs {size * tactic} bytes at 0x{size:x}f") for tactic in (1, 2)]
        return [*short, failure(3, "another cause"), failure(4, f"off by {size / 7}", "VerificationError")]

    page = Page.of(tuned(size, failures=failures(size)) for size in (1, 2, 4))
    shared, groups = page.data["shared"], page.data["ops"][0]["failures"]
    found = [(shared[kind], rejected, len(cases)) for kind, rejected, cases in groups]
    assert found == [("VerificationError", 1, 3), ("RuntimeError", 0, 6), ("RuntimeError", 0, 3)]
    assert "12 9 failed and 3 wrong" in page.text("failures")
