"""What is left to FlashInfer's own tuner."""

import pytest
import torch

import disttune
from disttune.cache import read_cache
from tests.cli.files.caches import succeed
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
    search,
    tuning,
)
from tests.tuner.scripted import FAST


def test_an_op_that_cant_be_checked_is_left_to_flashinfers_tuner(path, caplog):
    with tuning(path):
        assert choose(TimingOnly()) == choose(TimingOnly()) == 2
    assert choose(TimingOnly()) == 2 and len(no_cuda.own_timings) == 8
    assert caplog.text.count("'flashinfer:op'") == 1 and "left to FlashInfer's tuner where" in caplog.text
    restart()
    with disttune.autotune(False, cache_path=path, strict=True):
        assert choose(TimingOnly()) == -1
        with fi.autotune():
            assert choose(TimingOnly()) == 2
        assert choose(TimingOnly()) == 2 and search([TimingOnly()], arguments()) == (True, 0, 2)
    restart()
    succeed("pin", path, "flashinfer:op", "default")
    with disttune.autotune(False, cache_path=path), fi.autotune():
        assert choose(TimingOnly()) == -1


def test_a_bucket_with_a_wrong_tactic_isnt_left_to_it(path):
    class Partly(Double):
        def cost(self, tactic):
            return 2 * FAST if tactic == 1 else super().cost(tactic)

        def forward(self, inputs, tactic=-1):
            super().forward(inputs, tactic)
            inputs[1].add_(tactic == 2)
            if tactic == 1 and len(inputs[0]) % 2:  # a size that only the check tries
                raise torch.OutOfMemoryError

    with tuning(path):
        assert choose(Partly()) == -1
    assert all(entry.evidence.kept_default for entry in read_cache(path)) and not no_cuda.own_timings


def test_a_ranking_that_cant_be_checked_is_left_too():
    with tuning():
        assert fi.AutoTuner.get().rank_tactics("op", [TimingOnly()], CONFIG, arguments(), k=2) == [2, 0]


@pytest.mark.parametrize("reason", ["skipped", "collective", "serving"])
def test_what_is_left_to_flashinfers_tuner(path, reason):
    module = "flashinfer.comm.pcie_ipc_tuning" if reason == "collective" else __name__
    runner = type("Runner", (Double,), {"__module__": module})()
    with tuning(path, tune_mode=reason != "serving", skip_ops=["flashinfer:op"] * (reason == "skipped")):
        assert choose(runner) == 2
    assert choose(runner) == 2 and len(no_cuda.own_timings) == 8
    assert not path.exists() or not list(read_cache(path))
