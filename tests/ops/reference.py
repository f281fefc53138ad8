"""Operands for the products, and the checks that a result is right."""

import pytest
import torch
import torch.nn.functional as F

# Results have a spread of about 1. These allow a few roundings, and are far below what a lost term or TF32 costs.
TOLERANCE = {torch.float64: 1e-12, torch.float32: 3e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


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


def fp8_operands(batch, m, n, k, device="cpu"):
    """The arguments of `bmm_fp8`, over the whole range of e4m3, with scales that give results a spread of about 1."""
    generator = torch.Generator().manual_seed(batch + m + n + k)
    a, b = (100 * torch.randn(shape, generator=generator) for shape in ((batch, m, k), (batch, n, k)))
    a, b = (t.clamp(-448, 448).to(torch.float8_e4m3fn).to(device) for t in (a, b))
    return a, b.mT, torch.tensor(0.02, device=device), torch.tensor(0.005 / max(k, 1) ** 0.5, device=device)


def assert_is_bmm(actual, inputs, dtype, note=""):
    a, b, a_scale, b_scale = (t.double() for t in inputs)
    expected = (a * a_scale) @ (b * b_scale)
    assert (actual.shape, actual.dtype, actual.device) == (expected.shape, dtype, expected.device), note
    error = ((actual.double() - expected).abs() / (1 + expected.abs())).max().item()
    # Within a step, Hopper's tensor cores add fp8 products with about 14 bits.
    assert error <= max(TOLERANCE[dtype], 6e-3 if actual.is_cuda else 0), f"{note}: off by {error}"
