"""The few calls into CUDA's driver and NVRTC. Torch brings both, and their Python bindings are slow to import."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from ctypes import byref, c_char_p, c_size_t, c_void_p
from typing import Any

import torch

_STACK_SIZE = 0  # of CUlimit


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _nvrtc() -> ctypes.CDLL:
    return ctypes.CDLL(f"libnvrtc.so.{str(torch.version.cuda).partition('.')[0]}")


def call(name: str, *arguments: Any) -> None:
    """A function of the driver."""
    if status := getattr(_driver(), name)(*arguments):
        _driver().cuGetErrorString(status, byref(text := c_char_p()))
        raise RuntimeError(f"CUDA error in {name}: {(text.value or b'unknown').decode()}")


@functools.cache
def context_of(index: int) -> c_void_p:
    """The one that torch uses."""
    call("cuDeviceGet", byref(device := ctypes.c_int()), index)
    call("cuDevicePrimaryCtxRetain", byref(context := c_void_p()), device)
    return context


def build_cubin(source: str, architecture: str) -> bytes:
    nvrtc, program, size = _nvrtc(), c_void_p(), c_size_t()
    nvrtc.nvrtcGetErrorString.restype = c_char_p

    def check(status: int) -> None:
        if status:
            raise RuntimeError(f"{nvrtc.nvrtcGetErrorString(status).decode()} for {architecture}")

    check(nvrtc.nvrtcCreateProgram(byref(program), source.encode(), None, 0, None, None))
    try:
        check(nvrtc.nvrtcCompileProgram(program, 1, (c_char_p * 1)(f"--gpu-architecture={architecture}".encode())))
        check(nvrtc.nvrtcGetCUBINSize(program, byref(size)))
        check(nvrtc.nvrtcGetCUBIN(program, cubin := ctypes.create_string_buffer(size.value)))
        return cubin.raw
    finally:
        nvrtc.nvrtcDestroyProgram(byref(program))


@contextlib.contextmanager
def stack_size_kept(device: torch.device) -> Iterator[None]:
    """CUDA keeps the largest stack that a kernel has needed, for every thread: gigabytes, after a loser that spills."""
    before = _stack_size(device)
    yield
    if before and _stack_size(device) > before:
        with torch.cuda.device(device):
            _driver().cuCtxSetLimit(_STACK_SIZE, c_size_t(before))


def _stack_size(device: torch.device) -> int:
    """0 if it can't be read."""
    size = c_size_t()
    if device.type == "cuda" and torch.version.cuda:
        with torch.cuda.device(device):
            _driver().cuCtxGetLimit(byref(size), _STACK_SIZE)
    return size.value
