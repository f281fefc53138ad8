"""The lead that the ready-made ops ask of a tactic before it replaces torch's call."""

import pytest

from disttune.ops.fp8_runner import Fp8Runner
from disttune.ops.linear_runner import LinearRunner


def shares(runner, device):
    return [runner.min_gain((rows,), device).share for rows in (1, 32, 64, 128)]


@pytest.mark.parametrize("runner", [LinearRunner(), Fp8Runner()], ids=["linear", "bmm_fp8"])
def test_on_the_cpu_more_rows_need_a_larger_lead(runner):
    assert shares(runner, "cpu") == [0.03, 0.03, 0.03, 0.2]


def test_on_a_gpu_more_rows_need_a_larger_lead_and_so_does_fp8():
    # On an H200, an fp8 tile that leads by 4% at 64 rows of a 28672 x 4096 weight loses 5% at 33.
    assert shares(LinearRunner(), "cuda") == [0.03, 0.03, 0.1, 0.1]
    # At 8 rows of that weight, cuBLAS reads 30.6 to 33.6 µs from race to race, and the best tile about 32.
    assert shares(Fp8Runner(), "cuda") == [0.06, 0.06, 0.1, 0.1]
