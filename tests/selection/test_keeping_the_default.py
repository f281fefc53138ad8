"""By how much a rival must win before the default gives way."""

import itertools
import random

import pytest

from disttune.measure.budget import Deadline
from disttune.ops.ready_made import ReadyMadeRunner
from disttune.selection.acceptance import Acceptance
from disttune.selection.group_race import GroupRace
from tests.tuner.scripted import SLOW, Clock, Scripted, entries, evidence, stats, tune

pytestmark = pytest.mark.usefixtures("scripted")


class Own(Scripted, ReadyMadeRunner):
    pass


def test_the_fallback_competes_only_when_listed():
    runner = Scripted({"only": 10 * SLOW})
    assert tune(runner) == "only"
    assert evidence().default_us is None


@pytest.mark.parametrize(("rival_us", "winner"), [(1000, -1), (995, -1), (800, "rival")])
def test_the_fallback_keeps_its_place_unless_clearly_beaten(rival_us, winner):
    assert tune(Scripted({"rival": rival_us, -1: 1000})) == winner
    assert stats().hits == 1


@pytest.mark.parametrize(
    ("default_us", "rival_us", "winner"), [(1000, 978, -1), (1000, 960, "rival"), (20, 19.2, -1), (20, 18, "rival")]
)
def test_a_ready_made_ops_default_gives_way_only_by_a_margin(default_us, rival_us, winner):
    assert tune(Own({"rival": rival_us, -1: default_us})) == winner
    assert tune(Scripted({"rival": rival_us, -1: default_us})) == "rival"


def test_a_ready_made_ops_lead_must_pass_the_margin_with_the_error_taken_off():
    def jittery(kind):
        runner, shifts = kind({"rival": 940, -1: 980}), itertools.cycle([0, 10, 20, 30, 40, 15, 25])
        runner.body = lambda inputs, tactic: Clock.spend(next(shifts)) or inputs[0] + 1
        return runner

    assert (tune(jittery(Own)), tune(jittery(Scripted))) == (-1, "rival")


@pytest.mark.parametrize(("rival_us", "winner"), [(94, "rival"), (97, -1)])
def test_a_short_call_is_sampled_until_its_lead_is_on_one_side_of_the_margin(rival_us, winner):
    runner, shifts = Own({"rival": rival_us, -1: 100}), itertools.cycle([0, 1.5, 3, 4.5, 6, 2.25, 3.75])
    runner.body = lambda inputs, tactic: Clock.spend(next(shifts)) or inputs[0] + 1
    assert tune(runner) == winner


@pytest.mark.parametrize("slow_launches", [30, 60])
def test_a_tie_is_no_lead_because_the_default_starts_in_a_slow_mode(slow_launches):
    runner, extra_us = Own({"rival": 100, -1: 100}), itertools.chain([7] * slow_launches, itertools.repeat(0))
    runner.body = lambda inputs, tactic: Clock.spend(next(extra_us) if tactic == -1 else 0) or inputs[0] + 1
    assert tune(runner) == -1


@pytest.mark.parametrize(("rival_us", "is_confirmed"), [(93, True), (85, False)])
def test_only_a_modest_lead_is_confirmed_by_more_samples(rival_us, is_confirmed):
    assert tune(Own({"rival": rival_us, -1: 100})) == "rival"
    assert (evidence().samples > 168) == is_confirmed


@pytest.mark.parametrize("seed", range(12))
def test_tied_rivals_at_the_margin_end_in_a_pick(seed):
    noise = random.Random(seed)
    runner = Own({"a": 96.5, "b": 96.5, "c": 97, -1: 100})
    runner.body = lambda inputs, tactic: Clock.spend(noise.uniform(0, 2 + seed)) or inputs[0] + 1
    assert tune(runner) in ("a", "b", "c", -1)
    assert (stats().tuned, stats().failures) == (1, 0)


def at_the_margin():
    runner, shifts = Own({"rival": 97, -1: 100}), itertools.cycle([0, 1, 2, 3, 4, 5, 6])
    runner.body = lambda inputs, tactic: Clock.spend(next(shifts)) or inputs[0] + 1
    return runner


def test_deciding_again_takes_no_more_samples_at_the_margin(monkeypatch):
    runner, decide, launches = at_the_margin(), Acceptance.decide, []

    def twice(acceptance):  # as PARALLEL does
        for _ in range(2):
            winner = decide(acceptance)
            launches.append(len(runner.launches))
        return winner

    monkeypatch.setattr(Acceptance, "decide", twice)
    assert tune(runner) == -1
    assert launches[0] == launches[1] > 2 * 168


def test_a_lead_left_in_doubt_for_lack_of_time_is_stored_as_unfinished(monkeypatch):
    runner = at_the_margin()
    monkeypatch.setattr(Deadline, "passed", lambda self: len(runner.launches) > 60)
    assert tune(runner) == -1
    assert len(runner.launches) < 2 * 168
    assert not entries()[0].complete


@pytest.mark.parametrize("allowed", [30, 101, 200])
def test_confirming_a_lead_stops_within_a_turn_of_the_budgets_end(monkeypatch, allowed):
    sample, taken = GroupRace._sample, []
    monkeypatch.setattr(GroupRace, "_sample", lambda race, batch: taken.extend(batch) or sample(race, batch))
    monkeypatch.setattr(Deadline, "left_s", property(lambda self: 1e3 * (allowed - len(taken))))
    assert tune(Own({"rival": 93, -1: 100})) == "rival"
    assert allowed <= len(taken) < allowed + 4
    assert not entries()[0].complete
