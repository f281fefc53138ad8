"""Whatever goes wrong, and whenever: agreement or an error on every rank, and never a hang or a split pick."""

import dataclasses
import os
from collections import Counter

import pytest

from disttune import DistributedError
from disttune.cache import read_cache
from tests.comm.schedules import FAULTS, Injected, Schedule
from tests.comm.simulation import TIMEOUT_S, Killed

SCHEDULES = int(os.environ.get("SCHEDULES", "540"))


def check_picks(schedule):
    for (_, name), pick in schedule.picks.items():
        assert pick.has_run, schedule
        for mate in pick.group:
            theirs = schedule.picks.get((mate, name))
            assert theirs == pick or (theirs is None and schedule.outcomes[mate] is not None), schedule
    for (rank, name), (tactic, is_broken) in schedule.served.items():
        assert not is_broken, schedule
        for mate in range(rank - rank % schedule.tp_size, rank):
            assert schedule.served.get((mate, name), (tactic,))[0] == tactic, schedule
            # Even in the block, unless a rank had reason to refuse the others' pick, or couldn't reach them.
            if schedule.fault not in ("failing tactic", "stall", "death") and (mate, name) in schedule.picks:
                assert schedule.picks[mate, name].tuning_id == schedule.picks[rank, name].tuning_id, schedule


def check_endings(schedule):
    for rank, outcome in enumerate(schedule.outcomes):
        injected = (Injected, Killed) if rank == schedule.victim else ()
        assert outcome is None or isinstance(outcome, (DistributedError, *injected)), schedule
    failed = [outcome is not None for outcome in schedule.outcomes]
    others = [outcome for rank, outcome in enumerate(schedule.outcomes) if rank != schedule.victim]
    if is_fatal(schedule):
        assert all(failed), schedule
        assert all(f"rank {schedule.victim}" in str(outcome) for outcome in others), schedule
    elif is_harmless(schedule):
        assert not any(failed), schedule
    elif schedule.struck == "leaving":
        # No protocol makes the very last message reach all ranks or none. By then every rank must have its picks.
        assert all(others) or len(schedule.picks) == schedule.size * len(schedule.strategies), schedule
    else:
        assert all(failed) or not any(failed), schedule


def check_rerun(schedule, path):
    """Whatever the fault left in the file, a run without one ends with one pick for each group."""
    rerun = dataclasses.replace(schedule, fault="none", picks={}, served={}).run(path)
    assert not any(rerun.outcomes), rerun
    for (rank, name), pick in rerun.picks.items():
        first = rerun.picks[rank - rank % rerun.tp_size, name]
        assert (pick.tactic, pick.launches) == (first.tactic, first.launches) and pick.has_run, rerun


def is_fatal(schedule):
    if schedule.fault in ("absence", "other op"):
        return schedule.strategies[schedule.step] != "parallel"
    return schedule.struck == "a collective" or (
        schedule.fault in ("exception", "death") and schedule.struck not in (None, "leaving")
    )


def is_harmless(schedule):
    if schedule.fault in ("exception", "death", "stall") and schedule.struck:
        return schedule.fault == "stall" and schedule.seconds < TIMEOUT_S / 2
    return True


@pytest.mark.parametrize("fault", FAULTS)
def test_every_schedule_ends_in_agreement_or_an_error_on_every_rank(fault, tmp_path):
    struck, groups, used = Counter(), Counter(), set()
    for seed in range(FAULTS.index(fault), SCHEDULES, len(FAULTS)):
        path = tmp_path / f"{seed}.json" if seed % 5 == 0 else None
        schedule = Schedule.from_seed(seed).run(path)
        check_endings(schedule)
        check_picks(schedule)
        if path:
            # Only a pick that passed on one rank and was refused by another leaves its group with no entry.
            withdrawn = {name for (_, name), (tactic, _) in schedule.served.items() if tactic is None}
            assert not withdrawn or "_withdraw" in schedule.used, schedule
            saved = {entry.key.op for entry in read_cache(path)}
            assert saved | withdrawn >= {name for _, name in schedule.picks}, schedule
            check_rerun(schedule, path)
        struck[schedule.struck] += 1
        used |= schedule.used
        if fault == "grace":
            groups[schedule.victim in schedule.picks[schedule.victim, f"op{schedule.step}"].group] += 1
    assert struck[None] < struck.total() / 2
    if fault in ("exception", "death", "stall"):
        assert struck.keys() >= {"tuning", "leaving"}
    assert used >= {"_answer", "taking over"}, "the queue and latecomers must meet every kind of fault"
    if fault == "failing tactic":
        assert "_withdraw" in used
    if fault == "grace":
        assert min(groups[True], groups[False]) >= 5, "the late rank must fall on both sides of the deadline"


@pytest.mark.parametrize("fault", FAULTS[:-1])
def test_an_exploration_ends_in_agreement_or_an_error_too(fault):
    struck = set()
    for seed in range(FAULTS.index(fault), SCHEDULES // 6, len(FAULTS)):
        schedule = Schedule.from_seed(seed)
        schedule.limits = {"max_trials": 5} if seed % 2 else {"budget_s": 50 * TIMEOUT_S}
        check_endings(schedule.run())
        check_picks(schedule)
        struck.add(schedule.struck)
    assert struck - {None}


def test_the_schedules_reach_64_ranks():
    assert max(Schedule.from_seed(seed).size for seed in range(SCHEDULES)) == 64
