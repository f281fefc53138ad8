"""One of FlashInfer's own ops. It needs the whole package, and a compiler or cuDNN for its kernels."""

import importlib.util

import pytest
import torch

import disttune
from disttune.cache import read_cache
from tests.integrations.flashinfer_takeover import package

package.require()


def quantized(tensor):
    scale = tensor.abs().amax().float() / torch.finfo(torch.float8_e4m3fn).max
    return (tensor / scale).to(torch.float8_e4m3fn), scale


@pytest.mark.gpu
@pytest.mark.timeout(900)  # the first call compiles FlashInfer's module
def test_bmm_fp8_is_tuned_checked_and_served(fresh_tuner, taken_over, path, monkeypatch):
    import flashinfer
    from flashinfer.autotuner import AutoTuner
    from torch.utils.cpp_extension import CUDA_HOME

    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs a GPU with FP8")
    if importlib.util.find_spec("flashinfer_jit_cache") is None and CUDA_HOME is None:
        pytest.skip("needs nvcc, or flashinfer-jit-cache")
    own_timings = []
    monkeypatch.setattr(AutoTuner, "_profile_single_kernel", lambda *args, **kwargs: own_timings.append(args))
    weight, weight_scale = quantized(torch.randn(1, 1024, 2048, device="cuda"))

    def multiply(rows):
        x, scale = quantized(torch.randn(1, rows, 2048, device="cuda"))
        actual = flashinfer.bmm_fp8(x, weight.mT, scale, weight_scale, torch.bfloat16, backend="cublas")
        expected = (x.float() * scale) @ (weight.float() * weight_scale).mT
        torch.testing.assert_close(actual.float(), expected, rtol=0.02, atol=0.02 * float(expected.std()))

    with disttune.autotune(cache_path=path), flashinfer.autotune(tuning_buckets=(16, 64)):
        multiply(64)
    entries = list(read_cache(path))
    assert len(entries) == 2 and all(entry.key.op.startswith("flashinfer:") for entry in entries)
    assert not any(entry.evidence.kept_default for entry in entries), "its workspace or scales stopped the check"

    monkeypatch.setattr(disttune.AutoTuner, "_instance", None)
    monkeypatch.setattr(AutoTuner, "_instance", None)
    with disttune.autotune(False, cache_path=path, strict=True):
        multiply(64)
        multiply(16)
    stats = disttune.AutoTuner.get().stats[entries[0].key.op]
    assert (stats.hits, stats.samples, own_timings) == (2, 0, [])
