"""Operands for `linear`, and the check that a result is right."""

import torch
import torch.nn.functional as F

# Results have a spread of about 1. These allow a few roundings, and are far below what a lost term or TF32 costs.
TOLERANCE = {torch.float64: 1e-12, torch.float32: 3e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


def operands(m, n, k, dtype=torch.float32, device="cpu", bias=True):
    generator = torch.Generator().manual_seed(m + n + k)
    x, weight, offsets = (torch.randn(shape, generator=generator) for shape in ((m, k), (n, k), (n,)))
    return [x.to(device, dtype), (weight / k**0.5).to(device, dtype), offsets.to(device, dtype) if bias else None]


def strided(tensor):
    """The same values at every second place of a buffer, between NaNs that show a stray read."""
    buffer = tensor.new_full((*tensor.shape, 2), float("nan"))
    buffer[..., 1] = tensor
    return buffer[..., 1]


def assert_is_linear(actual, inputs, note=""):
    """Compare with `F.linear` in float64, because cuBLAS itself may round partial sums to 16 bits."""
    expected = F.linear(*(None if t is None else t.double() for t in inputs))
    assert (actual.shape, actual.dtype, actual.device) == (expected.shape, inputs[1].dtype, expected.device), note
    assert actual.is_contiguous(), note
    error = ((actual.double() - expected).abs() / (1 + expected.abs())).max().item()
    assert error <= TOLERANCE[actual.dtype], f"{note}: off by {error}"
