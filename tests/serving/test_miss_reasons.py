"""Why a call missed, as `strict` and `disttune run` tell it."""

import dataclasses

import pytest
import torch

from disttune import AutoTuner, autotune, tunable
from disttune.cache import CacheError, read_cache, save_entries
from disttune.cli.job.misses import account_of, list_misses, misses_in
from disttune.serving import miss_log
from disttune.serving.miss_reasons import MissExplainer
from disttune.session.settings import Settings
from tests.tuner.scripted import FAST, SLOW, Clock, Scripted, by_rows, pick, restart, rows, tune

pytestmark = pytest.mark.usefixtures("scripted")
CONFIG = by_rows((2, 8))


def reason_for(call, path=None):
    with pytest.raises(RuntimeError, match="no tuned tactic") as raised, autotune(False, path, strict=True):
        call()
    return str(raised.value).partition(": ")[2]


def test_a_call_that_differs_from_what_was_tuned():
    tune(Scripted(), [rows(8)], CONFIG, fuse=True)
    newer = Scripted()
    newer.version = 2

    def reason(x, runner=None, **kwargs):
        return reason_for(lambda: pick(runner or Scripted(), [x], CONFIG, **{"fuse": True} | kwargs))

    assert reason(rows(8), op="new") == "never tuned: the cache has no entry for this op"
    assert reason(rows(9)) == "never tuned at this size: the largest bucket is 8x4"
    assert reason(rows(1)) == "never tuned at this size: the nearest bucket is 2x4"
    assert reason(torch.ones(8)) == "never tuned for inputs with these numbers of dimensions"
    assert reason(rows(8).half()) == "another dtype: tuned for (float32), not (float16)"
    assert reason(rows(9).half()) == f"{reason(rows(8).half())}; {reason(rows(9))}"
    assert reason(rows(4, 8).T) == "other strides: tuned for (float32), not (float32 transposed)"
    assert reason(rows(8), fuse=False) == "other flags: tuned for (fuse=True), not (fuse=False)"
    assert reason(rows(8), newer) == "changed candidates: the version of a runner has changed since it was tuned"
    assert reason(rows(8), Scripted(name=1)) == "changed candidates: tuned for Scripted('scripted'), not Scripted(1)"


ELSEWHERE = {
    r"another device: tuned for cuda: \x1b\n, not cpu": lambda e: {"environment": ("cuda: \x1b\n", "torch 1")},
    "another library version: tuned for torch 1, not": lambda e: {"environment": (e.environment.device, "torch 1")},
    "another group size: tuned for 8, not 1": lambda e: {"group_size": 8},
    "never tuned for this rank: only rank 3 tuned it": lambda e: {"rank": 3},
}


@pytest.mark.parametrize("start", ELSEWHERE)
def test_a_file_that_was_tuned_elsewhere(path, start):
    config = by_rows((4,), collective=True)
    tune(Scripted(), config=config, path=path)
    (entry,) = read_cache(path)
    moved = entry._replace(**ELSEWHERE[start](entry))
    path.unlink()
    save_entries(path, [moved._replace(environment=entry.environment._make(moved.environment))])
    restart()
    assert reason_for(lambda: pick(Scripted(), config=config), path).startswith(start)


def function(tactics, name="f"):
    @tunable(tactics, name=name)
    def f(x, *, tactic):
        Clock.spend(FAST if tactic == "fast" else SLOW)
        return x + 1

    return lambda: f(rows(2))


def test_an_edited_list_of_tactics_is_changed_candidates():
    def tile(module):
        made = dataclasses.make_dataclass("Tile", ["size"], frozen=True)
        made.__module__ = module
        return made(1)

    with autotune():
        function(["plain", "fast", tile("__main__")])()
        function(lambda x: ["plain", "fast"], "g")()
    with autotune(False, strict=True):
        function(["plain", tile("imported"), "fast"])()
        function(lambda x: ["plain", "fast", "new"], "g")()  # the list for a bucket isn't known while serving
    for edited in ["plain", "fast"], ["plain", "fast", tile("__main__"), "new"], ["fast", "plain", tile("__main__")]:
        assert reason_for(function(edited)).startswith("changed candidates: ")
    assert reason_for(function(lambda x: ["plain"], "g")).startswith("changed candidates: its pick was 'fast', but")


def test_the_list_counts_by_bucket_in_bounded_memory_and_finds_reasons_only_at_the_end(monkeypatch, capsys):
    monkeypatch.setattr(miss_log, "MAX_COUNTS_OF_OP", 2)
    tuner = AutoTuner.get()
    tune(Scripted(), [rows(8)], CONFIG)
    tuner.state.misses = log = miss_log.MissLog(warns=False)
    with monkeypatch.context() as serving:
        serving.delattr(MissExplainer, "explain")
        for size in (9, 12, 9, 8, 20, 40, 80, 16):
            pick(Scripted(), [rows(size)], CONFIG)
        pick(Scripted(), op="new\n")
    assert len(log.counts()) == 4
    list_misses(tuner.state.comm.mailbox, account_of(misses_in(log, tuner.state.explainer), has_failed=False), "job.py")
    assert capsys.readouterr().err.splitlines() == [
        "disttune: job.py had 8 misses:",
        r"  new\n 4x4 float32, 1 call: never tuned: the cache has no entry for this op",
        "  op 9x4 to 16x4 float32, 4 calls: never tuned at this size: the largest bucket is 8x4",
        "  op 20x4 float32, 1 call: never tuned at this size: the largest bucket is 8x4",
        "  and 2 calls with other shapes or flags",
    ]


@pytest.mark.parametrize(("text", "cause"), [("", "is empty"), ('{"kind": "disttune-cache", "f', "cut short")])
def test_the_way_that_run_loads_refuses_a_damaged_file(path, text, cause):
    path.write_text(text)
    with pytest.raises(CacheError, match=cause), AutoTuner.get().scopes.open(Settings(False), path, must_be_sound=True):
        pytest.fail("the script would have started")
