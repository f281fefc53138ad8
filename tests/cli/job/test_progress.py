"""What the command shows while it tunes."""

import re
import sys
import threading
import time

import pytest
import torch

import disttune
from disttune.cli.job import progress as display
from disttune.cli.job import tally
from disttune.measure import progress
from disttune.measure.budget import Deadline
from tests.cli.job.test_output import ODD, SHOWN, Terminal, plain_environment  # noqa: F401


@pytest.fixture
def tune(monkeypatch):
    """Tunes an op whose tactics sleep for so many seconds, under a display that is drawn at every chance."""
    monkeypatch.setattr(display, "_DRAW_EVERY_S", 0)
    monkeypatch.setattr(display, "_LINE_EVERY_S", 0)

    def tune(tactics, launch=time.sleep, *, rank=0, name="op", **settings):
        monkeypatch.setattr(progress, "listener", display.Progress(rank))

        @disttune.tunable(tactics=tactics, name=name, dynamic={"x": 0})
        def op(x, *, tactic):
            launch(tactic)
            return x + 1

        with disttune.autotune(**settings):
            op(torch.ones(2))
        return op

    yield tune
    disttune.AutoTuner.get().clear_cache()
    disttune.AutoTuner.get().reset_statistics()


def test_a_log_follows_each_launch_and_sample_and_a_hit_adds_nothing(tune, capsys, monkeypatch):
    op = tune([0.02, 0.001, 0.021], name=ODD)
    log = capsys.readouterr().err
    assert max(map(len, log.splitlines())) <= 100 and "\x1b" not in log
    counts = re.findall(r"([01])/2 buckets, [^;]*; launched (\d)/3, timed (\d)/3", " ".join(log.split()))
    steps = ["00", "10", "20", "30", "31", "32", "33"]
    assert list(dict.fromkeys(map("".join, counts))) == [bucket + step for bucket in "01" for step in steps]
    assert " ".join(log.split()).rpartition("best so far: ")[2].split()[2:4] == ["with", "0.001"]
    assert log.splitlines()[-1].startswith(f"disttune: {SHOWN} ━━━━━━━━━━ 2/2 buckets")
    monkeypatch.setattr(progress, "listener", None)
    op(torch.ones(2))


def test_an_exploration_counts_up_to_its_limit_and_knows_the_budget(tune, capsys):
    tune(disttune.Space({"a": list(range(40)), "b": list(range(40))}), lambda _: None, max_trials=6, budget_s=50)
    log = " ".join(capsys.readouterr().err.split())
    assert "timed 0/6, about 50 s left" in log and "timed 6/6" in log and re.search(r"at size 2: .* with a=\d+ b", log)


def test_the_time_left_comes_from_the_launches_so_far(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(tally, "time", type("Clock", (), {"monotonic": staticmethod(lambda: now[0])}))
    call = tally.Tally("op", compiles=True, has_several_runners=False)
    call.reach(0, 3, Deadline(1000))
    call.counts.expected.update(range(10))
    assert call.left_s() == pytest.approx(1000, abs=50)
    now[0] = 8.0
    for candidate in range(4):
        call.counts.note_launch(candidate)
    assert call.left_s() == 6 * 2  # the later buckets compile nothing


@pytest.mark.parametrize("rank", [0, 3])
def test_only_a_long_launch_is_drawn_from_another_thread_and_it_is_named(tune, monkeypatch, rank):
    said, named = [], threading.Event()

    def say(text):
        said.append((threading.current_thread().name, " ".join(text.split())))
        if "still" in text:
            named.set()

    monkeypatch.setattr(display, "say", say)
    monkeypatch.setattr(display, "_LONG_STEP_S", 0.9)
    monkeypatch.setattr(display, "_LONG_UNSEEN_STEP_S", 0.9)
    tune(["quick", "stuck"], lambda tactic: tactic == "stuck" and named.wait(30), rank=rank)
    others = [text for thread, text in said if thread == "disttune-progress"]
    assert others and all("still launching 'stuck', after" in text for text in others)
    assert rank == 0 or (len(said) == 1 and others[0].startswith("rank 3 tunes op, and is still"))


def test_on_a_terminal_it_is_redrawn_and_gives_the_cursor_back(tune, monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    tune([0, 0.001], name=ODD)
    drawn = terminal.getvalue()
    assert "timed 1/2" in drawn and "\x1b[1A" in drawn
    assert SHOWN in drawn and "\x1b[2J" not in drawn
    assert drawn.count("\x1b[?25l") == drawn.count("\x1b[?25h")
    assert sys.stderr is terminal
