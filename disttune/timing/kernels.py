"""Building and launching the kernels of `csrc/timing.cu`."""

import functools
from ctypes import addressof, byref, c_uint64, c_void_p

import torch

from disttune.sources import source_path
from disttune.timing import driver
from disttune.timing.messages import brief, warn_once

_ONE_THREAD = 1, 1
_FLUSH_THREADS = 512
_FLUSH_BLOCKS_PER_SM = 4
_FLUSH_WORD_BYTES = 16


class Kernels:
    """The kernels, built for one device. Streams are raw handles, and that device must be the current one."""

    def __init__(self, index: int) -> None:
        properties = torch.cuda.get_device_properties(index)
        cubin = driver.build_cubin(source_path("timing.cu").read_text(), f"sm_{properties.major}{properties.minor}")
        self._context = driver.context_of(index)
        driver.call("cuCtxSetCurrent", self._context)
        driver.call("cuModuleLoadData", byref(module := c_void_p()), cubin)
        self._delay, self._gate, self._flush = c_void_p(), c_void_p(), c_void_p()
        for kernel, name in ((self._delay, b"delay"), (self._gate, b"gate"), (self._flush, b"flush")):
            driver.call("cuModuleGetFunction", byref(kernel), module, b"disttune_" + name)
        self._whole_device = properties.multi_processor_count * _FLUSH_BLOCKS_PER_SM, _FLUSH_THREADS

        # CUDA loads a kernel at its first launch, and may wait for the device to do so: not behind a closed gate.
        stream = torch.cuda.current_stream(index).cuda_stream
        self.delay(stream, 0)
        self._launch(stream, self._whole_device, self._flush, 0, 0)

    def delay(self, stream: int, duration_ns: int) -> None:
        self._launch(stream, _ONE_THREAD, self._delay, duration_ns)

    def gate(self, stream: int, signals_address: int, ticket: int, limit_ns: int) -> None:
        self._launch(stream, _ONE_THREAD, self._gate, signals_address, ticket, limit_ns)

    def flush(self, stream: int, buffer: torch.Tensor) -> None:
        self._launch(stream, self._whole_device, self._flush, buffer.data_ptr(), buffer.nbytes // _FLUSH_WORD_BYTES)

    def _launch(self, stream: int, shape: tuple[int, int], kernel: c_void_p, *args: int) -> None:
        (blocks, threads), values = shape, [c_uint64(value) for value in args]
        addresses = (c_void_p * len(values))(*map(addressof, values))
        driver.call("cuCtxSetCurrent", self._context)  # a thread that has made no CUDA call yet has no context
        driver.call("cuLaunchKernel", kernel, blocks, 1, 1, threads, 1, 1, 0, c_void_p(stream), addresses, None)


@functools.cache
def load_kernels(index: int) -> Kernels | None:
    """Build the kernels for a device, once. Without NVRTC it warns, and returns None."""
    try:
        with torch.cuda.device(index):
            return Kernels(index)
    except Exception as error:
        warn_once(
            "Could not build the timing kernels with NVRTC (%s). Fixed delays and torch's own kernels are used "
            "instead, which is slower and less exact.",
            brief(error),
        )
        return None
