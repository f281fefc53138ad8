"""How picks are served, and how FlashInfer's own lookups and files get them."""

import json

import pytest
import torch

import disttune
from disttune.integrations.flashinfer import uninstall
from disttune.serving.lookup import CacheMissError
from tests.integrations.flashinfer_takeover import no_cuda
from tests.integrations.flashinfer_takeover.ops import (
    CONFIG,
    Double,
    TimingOnly,
    arguments,
    choose,
    fi,
    on_cpu,  # noqa: F401
    restart,
    samples,
    search,
    tuning,
)


def test_a_pick_is_validated_at_each_hit_and_the_blocklist_holds(tmp_path):
    class Choosy(Double):
        def validate_tactic(self, inputs, tactic):
            return bool(inputs[0][0, 0] != 42)

    with tuning():
        assert choose(Choosy()) == 2
    assert choose(Choosy(), [torch.full((8, 16), 42.0), torch.zeros(8, 16)]) == -1
    assert choose(Choosy()) == 2
    blocklist = fi.AutoTuner.get()._blocklist
    blocklist.save(str(tmp_path / "blocked.json"), {"op::Choosy": [2]})
    blocklist.load(str(tmp_path / "blocked.json"))
    assert choose(Choosy()) == -1


def test_a_bindings_arrays_are_served_as_tuples(path, caplog):
    class Array:
        def __init__(self, *items):
            self.items = items

        def __iter__(self):
            return iter(self.items)

    class Compound(Double):
        def get_valid_tactics(self, inputs, profile):
            return [Array(64, 1), Array(64, 2), object()]

        def forward(self, inputs, tactic=-1):
            super().forward(inputs, tactic if tactic == -1 else tactic[1])

    with tuning(path):
        assert choose(Compound()) == (64, 2)
    assert "has tactics that can't be stored" in caplog.text


def test_ops_that_look_before_they_choose_see_loaded_picks(path):
    class Optional(Double):
        def forward(self, inputs, tactic=-1):
            super().forward(inputs, tactic)
            return inputs[1]

    with tuning(path):
        fi.AutoTuner.get().choose_one("op", [Double(None), Optional()], CONFIG, arguments())
    restart()
    tuner = fi.AutoTuner.get()
    assert not tuner._has_tune_data("op") and not tuner.may_select_runner_class("Optional")
    with disttune.autotune(False, cache_path=path):
        assert tuner._has_tune_data("op") and tuner.may_select_runner_class("Optional")
        assert search([Double(None), Optional()], arguments(3)) == (True, 1, 2)
        assert search([Double(None), TimingOnly(), Optional()], arguments(3)) == (True, 2, 2)
        assert search([Double(None)], arguments(3)) == (False, 0, -1)


def test_picks_enter_flashinfers_own_cache_and_file(tmp_path):
    own_file = tmp_path / "flashinfer.json"
    with disttune.autotune(), fi.autotune(cache=str(own_file)):
        choose(Double())
    assert sum("'op', 'Double'" in key for key in json.loads(own_file.read_text())) == 2
    uninstall()
    with fi.autotune():
        assert choose(Double()) == 2
    assert not no_cuda.own_timings


def test_autotune_v2_gets_our_picks(tmp_path):
    import flashinfer

    with disttune.autotune(), flashinfer.autotune_v2(cache_root=str(tmp_path)):
        assert choose(Double()) == 2
    assert choose(Double()) == 2 and not no_cuda.own_timings


def test_a_ranking_is_stored_and_may_be_short(path):
    for is_restart in (False, True):
        restart()
        with tuning(path):
            rank = fi.AutoTuner.get().rank_tactics
            assert rank("op", [Double()], CONFIG, arguments(), k=2) == [2, 0]
            assert rank("op", [Double()], CONFIG, arguments(), k=9) == [2, 0, 1, 3]
        assert (samples() == 0) == is_restart and not no_cuda.own_timings


def test_only_calls_in_flashinfers_tuning_mode_are_tuned(path, caplog):
    with disttune.autotune(cache_path=path):
        assert choose(Double()) == choose(Double()) == -1
        with fi.autotune(skip_ops="op"):
            assert choose(Double()) == -1
    assert caplog.text.count("outside flashinfer.autotune()") == 1
    assert not disttune.AutoTuner.get().stats and not no_cuda.own_timings


def test_a_spent_budget_gives_the_default_and_a_hit():
    """MLA's wrapper raises if `search_cache` misses after `choose_one`."""
    with tuning(budget_s=0):
        assert choose(Double()) == -1
        assert search([Double()], arguments()) == (True, 0, -1)
    assert not no_cuda.own_timings and not fi.AutoTuner.get().profiling_cache


def test_strict_serving_raises_at_a_miss():
    with disttune.autotune(False, strict=True), pytest.raises(CacheMissError, match="flashinfer:op"):
        choose(Double())


def test_a_protocol_keeps_its_own_loop_and_its_calls_are_ours():
    class Protocol:
        def run(self, context):
            return fi.TuningResult((context.tuning_enabled, choose(Double())))

    with tuning():
        assert fi.AutoTuner.get().choose_with_protocol("layer", Protocol()) == (True, 2)
    assert not no_cuda.own_timings
