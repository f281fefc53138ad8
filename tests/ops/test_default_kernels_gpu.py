"""Where no tile wins, an op gives the GPU exactly the work that torch's call does, so a graph loses nothing by it."""

import pytest
import torch
import torch.nn.functional as F
from torch.profiler import DeviceType, ProfilerActivity, profile

import disttune
from disttune.ops import bmm_fp8, linear, tiles

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("m", [2, 256])]

N, K = 3584, 4096


@pytest.fixture(autouse=True)
def no_tiles(monkeypatch, tuner):
    monkeypatch.setattr(tiles, "tactics", lambda *_, **__: [])


def gpu_work(call):
    call()
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as trace:
        call()
        torch.cuda.synchronize()
    return [event.name for event in trace.events() if event.device_type == DeviceType.CUDA]


def assert_same_work(ours, torchs):
    expected = gpu_work(torchs)
    assert expected
    assert gpu_work(ours) == expected, "on a miss"
    with disttune.autotune():
        ours()
    with disttune.autotune(False, strict=True):
        assert gpu_work(ours) == expected, "on a hit"


def test_linear_launches_torchs_kernels_and_no_others(m):
    x, weight = (torch.randn(rows, K, device="cuda", dtype=torch.bfloat16) for rows in (m, N))
    assert_same_work(lambda: linear(x, weight), lambda: F.linear(x, weight))


def test_bmm_fp8_launches_torchs_kernels_and_no_others(m):
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no fp8")
    a, weight = (torch.randn(1, rows, K, device="cuda").to(torch.float8_e4m3fn) for rows in (m, N))
    b, scale = weight.mT, torch.tensor(0.1, device="cuda")
    assert_same_work(
        lambda: bmm_fp8(a, b, scale, scale, torch.bfloat16),
        lambda: torch._scaled_mm(a[0], b[0], scale, scale, out_dtype=torch.bfloat16),
    )
