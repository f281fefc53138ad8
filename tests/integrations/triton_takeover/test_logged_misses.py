"""A Triton kernel's logged misses."""

import pytest

from disttune import AutoTuner, autotune
from disttune.cache.miss_file import read_misses
from disttune.session.missed import TUNED, MissedBuckets
from tests.integrations.triton_takeover import kernels
from tests.integrations.triton_takeover.kernels import DEVICE, added, tuned
from tests.tuner.scripted import restart

pytestmark = [pytest.mark.usefixtures("taken_over"), *([pytest.mark.gpu] if DEVICE == "cuda" else [])]


def launch(*sizes):
    kernel = tuned(kernels.add, restore_value=["Y"])
    assert all(added(kernel, size) for size in sizes)


def test_a_key_is_tuned_if_the_warm_up_launches_it_and_else_has_a_reason(path):
    writer = AutoTuner.get().state.log_misses(str(log := path.with_name("misses.jsonl"))).writer
    launch(256, 256, 256, 100)
    writer.flush()
    misses, outcomes = read_misses(log)[0], {}
    assert [miss.calls for miss in misses] == [3, 1]
    restart()
    AutoTuner.get().state.missed = MissedBuckets(misses, outcomes.update)
    with autotune(cache_path=path):
        launch(256)
    assert outcomes[0][0] == TUNED
    assert outcomes[1][1] == (
        "never tuned for this Triton key: called with (key='n=256 float32*2'), not (key='n=100 float32*2')"
    )
    restart()
    with autotune(False, path, strict=True):
        launch(256)
