"""A product's pick serves fewer rows than it was raced at, and must not lose there."""

import itertools

import pytest
import torch
import torch.nn.functional as F

import disttune
from disttune.cli import main
from disttune.measure.budget import Deadline
from disttune.ops import bmm_fp8, linear
from disttune.ops.fp8_runner import Fp8Runner
from disttune.ops.linear_runner import LinearRunner
from tests.ops.reference import assert_is_bmm, fp8_operands, operands
from tests.tuner.scripted import Clock


def torchs(rows):
    return 200 * rows


def padded(rows):
    """The fastest at a power of two, and 10% slower than torch otherwise."""
    return torchs(rows) * (0.5 if rows.bit_count() == 1 else 1.1)


def steady(rows):
    return torchs(rows) * 0.7


@pytest.fixture
def tune(tuner, monkeypatch):
    """Tunes `linear` up to 8 rows, where `costs` give each tactic's µs by the rows. Returns the entries by bucket."""
    Clock.install(monkeypatch.setattr)

    def tune(costs, **options):
        costs = {-1: torchs, **costs}

        def staged(self, inputs, tactic):
            return lambda: Clock.spend(costs[tactic](len(inputs[0]))) or F.linear(*inputs)

        monkeypatch.setattr(LinearRunner, "get_valid_tactics", lambda *args: list(costs))
        monkeypatch.setattr(LinearRunner, "as_served", staged)
        with disttune.autotune(**options):
            linear(*operands(8, 8, 8))
        return {entry.key.shapes[0][0]: entry for entry in tuner.state.table.in_use()}

    return tune


def test_a_leader_that_loses_there_gives_way_to_the_next_and_is_no_failure(tuner, tune):
    entries = tune({"native": padded, "onednn": steady})
    assert [entries[rows].tactic for rows in (1, 2, 4, 8)] == ["native", "native", "onednn", "onednn"]
    assert (entries[8].complete, entries[8].evidence.failures) == (True, [])
    assert tuner.stats["disttune::linear"].failures == 0


@pytest.mark.parametrize(("share", "pick"), [(1.03, -1), (1.01, "native")])
def test_a_tie_there_will_do(tune, share, pick):
    assert tune({"native": lambda rows: torchs(rows) * (share if rows == 5 else 0.5)})[8].tactic == pick


@pytest.mark.parametrize(("buckets", "counts"), [([2, 8], {2, 5, 8}), ([6, 8], {4, 6, 7, 8}), ([7, 8], {4, 7, 8})])
def test_a_named_bucket_is_checked_above_its_half_and_the_bucket_before(tune, buckets, counts, monkeypatch):
    timed, at_size = set(buckets), LinearRunner.at_size
    monkeypatch.setattr(LinearRunner, "at_size", lambda *args: timed.add(args[-1]) or at_size(*args))
    entries = tune({"native": steady}, tuning_buckets=buckets)
    assert timed == counts
    assert entries[8].tactic == "native"


def test_the_file_and_the_commands_say_what_was_set_aside(tune, tmp_path, capsys):
    path, page = tmp_path / "cache.json", tmp_path / "report.html"
    (item,) = tune({"native": padded}, cache_path=path)[8].evidence.set_aside
    assert (item.tactic, item.time_us) == ("native", padded(8))
    assert main(["show", str(path)]) == main(["report", str(path), "-o", str(page)]) == 0
    assert capsys.readouterr().out.count("1 set aside") == 2
    assert "led here, but lost to the default on fewer rows" in page.read_text(encoding="utf-8")


def test_a_slow_first_launch_there_costs_no_pick(tune):
    launches = itertools.count()
    assert tune({"native": lambda rows: 10**6 if rows == 5 and not next(launches) else steady(rows)})[8].tactic != -1


def test_a_leader_that_raises_there_is_a_failure(tune):
    entry = tune({"native": lambda rows: steady(rows) // (rows != 5)})[8]
    assert entry.tactic == -1
    assert [(item.tactic, item.kind) for item in entry.evidence.failures] == [("native", "ZeroDivisionError")]


def test_without_memory_to_cut_the_inputs_the_lead_is_trusted(tune, monkeypatch):
    def at_size(*args):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(LinearRunner, "at_size", at_size)
    entry = tune({"native": steady})[8]
    assert (entry.tactic, entry.evidence.failures) == ("native", [])


def test_a_check_that_the_budget_ends_is_left_for_the_next_run(tune, monkeypatch):
    timed = []
    monkeypatch.setattr(Deadline, "passed", lambda self: 5 in timed)
    entry = tune({"native": lambda rows: timed.append(rows) or padded(rows)}, budget_s=1000)[8]
    assert (entry.tactic, entry.complete, timed.count(5)) == ("native", False, 1)


def test_bmm_fp8_is_checked_too(tuner, monkeypatch):
    forward, costs = Fp8Runner.forward, {-1: torchs, "shift": padded, "native": steady}

    def staged(self, inputs, *, tactic=-1):
        Clock.spend(costs[tactic](inputs[0].shape[1]))
        forward(self, inputs, tactic=tactic)

    Clock.install(monkeypatch.setattr)
    monkeypatch.setattr(Fp8Runner, "get_valid_tactics", lambda *args: list(costs))
    monkeypatch.setattr(Fp8Runner, "forward", staged)
    inputs = fp8_operands(2, 4, 8, 8)
    with disttune.autotune():
        assert_is_bmm(bmm_fp8(*inputs, torch.float32), inputs, torch.float32)
    picks = {entry.key.shapes[0][1]: entry.tactic for entry in tuner.state.table.in_use()}
    assert picks == {1: "shift", 2: "shift", 4: "native"}
