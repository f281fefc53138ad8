"""The lead that the products ask of a tactic, which is timed at its bucket's most rows and serves half as many."""

from types import SimpleNamespace

import pytest
import torch

from disttune.ops.fp8_runner import Fp8Runner
from disttune.ops.linear_runner import LinearRunner
from disttune.tuner.contest import Contest


@pytest.mark.parametrize("runner", [LinearRunner(), Fp8Runner()], ids=["linear", "bmm_fp8"])
@pytest.mark.parametrize(("device", "shares"), [("cuda", [0.03, 0.03, 0.1, 0.1]), ("cpu", [0.03, 0.03, 0.03, 0.2])])
def test_more_rows_need_a_larger_lead(runner, device, shares):
    # On an H200, an fp8 tile that leads by 4% at 64 rows of a 28672 x 4096 weight loses 5% at 33.
    bench = SimpleNamespace(strategy=None, call=SimpleNamespace(device=torch.device(device)))
    margin_at = Contest(None, bench, None)._margin
    assert [margin_at(runner, (rows,)).share for rows in (1, 32, 64, 128)] == shares
