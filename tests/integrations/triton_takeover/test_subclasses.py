"""Subclasses of Triton's tuner as libraries write them, and the knobs through which programs watch it."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import triton
from triton.runtime.autotuner import Autotuner

from disttune import AutoTuner, autotune
from disttune.integrations.triton import install, uninstall
from tests.integrations.triton_takeover import kernels
from tests.integrations.triton_takeover.kernels import DEVICE, SIZE, added, blocks, steady_bench, tuned
from tests.isolation.test_fidelity import in_worker
from tests.tuner.scripted import restart

pytestmark = [pytest.mark.usefixtures("taken_over"), *([pytest.mark.gpu] if DEVICE == "cuda" else [])]


class Prunes(Autotuner):
    def prune_configs(self, kwargs):
        return [config for config in super().prune_configs(kwargs) if config.kwargs["BLOCK"] <= self.nargs["n"]]


class TakesNotes(Prunes):
    def prune_configs(self, kwargs):
        self.left = super().prune_configs(kwargs)
        return self.left

    def run(self, *args, **kwargs):
        result = super().run(*args, **kwargs)
        assert self.best_config in self.left
        return result


class OwnHooks(Prunes):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.pre_hook = lambda named, reset_only=False: setattr(self, "kept", self.nargs["Y"].clone())
        self.post_hook = lambda named, exception: self.nargs["Y"].copy_(self.kept)


class Forwards(Prunes):
    def __getattr__(self, name):
        return getattr(self.fn, name)


def adding(kind):
    return kind(kernels.add, kernels.add.arg_names, blocks(), ["n"], None, ["Y"], do_bench=steady_bench)


@pytest.mark.parametrize("kind", [Prunes, TakesNotes, OwnHooks, Forwards])
@pytest.mark.parametrize(("size", "block"), [(128, 128), (64, 64)], ids=["two left", "one left"])
def test_a_subclass_is_tuned_and_served(kind, size, block, path):
    for tunes in (True, False):
        restart()
        with autotune(tunes, path, strict=True):
            kernel = adding(kind)
            assert added(kernel, size) and added(kernel, size)
        assert kernel.best_config.kwargs["BLOCK"] == block and kernel.nargs is None


def test_a_subclass_that_forwards_attributes_can_be_sent_to_the_worker():
    assert in_worker(lambda kernel: (type(kernel).__name__, kernel.keys), adding(Forwards)) == ("Forwards", ["n"])


def test_threads_prune_by_their_own_arguments():
    first_prunes, second_prunes, seen = threading.Event(), threading.Event(), []

    class Slow(Autotuner):
        def prune_configs(self, kwargs):
            (second_prunes if first_prunes.is_set() else first_prunes).set()
            second_prunes.wait(0.2)  # in vain, unless the other thread gets in too
            seen.append(self.nargs["n"])
            return self.configs[:1]

    kernel = adding(Slow)
    kernel.fn = type("NoLaunch", (), {"run": lambda *_, **__: None})()  # the interpreter is for one thread
    kernel.fn.fn = kernels.add
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda size: added(kernel, size), (64, 128)))
    assert sorted(seen) == [64, 128]


def test_the_print_knob_reports_a_tuning_as_triton_does_and_no_loaded_pick(path, capsys):
    def report_of(block):
        with block, triton.knobs.autotuning.scope():
            triton.knobs.autotuning.print = True
            kernel = tuned(kernels.add, blocks(best=64), restore_value=["Y"])
            assert added(kernel) and added(kernel)
        return re.sub(r"Autotuning kernel.*\n|[\d.]+s,", "", capsys.readouterr().out)

    uninstall()
    expected = report_of(autotune(False))
    install()
    assert report_of(autotune(True, path)) == expected and "function add" in expected
    for tunes in (True, False):
        restart()
        assert report_of(autotune(tunes, path)) == ""


@pytest.mark.skipif(not hasattr(triton.knobs.autotuning, "listener"), reason="this Triton's tuner has no listener")
def test_the_listener_hears_once_of_each_new_key(path, monkeypatch):
    heard = []
    monkeypatch.setattr(triton.knobs.autotuning, "listener", lambda **news: heard.append(news))
    for tunes in (True, False):
        restart()
        with autotune(tunes, path):
            kernel = tuned(kernels.add)
            assert added(kernel) and added(kernel)
            AutoTuner.get().state.table.invalidate()
            assert added(kernel)
        news = heard.pop()
        assert (news["fn"], news["key"][0], news["best_config"]) == (kernels.add, SIZE, kernel.best_config)
        assert (news["cache_hit"], news["duration"] is None, heard) == (not tunes, not tunes, [])
        assert kernel.best_config in news["configs_timings"]
