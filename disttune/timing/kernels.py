"""Building and launching the kernels of `csrc/timing.cu`."""

import functools
import importlib
from types import ModuleType
from typing import Any

import torch

from disttune.sources import source_path
from disttune.timing.messages import brief, warn_once

_FLUSH_THREADS = 512
_FLUSH_BLOCKS_PER_SM = 4
_FLUSH_WORD_BYTES = 16


def _import_cuda_core() -> ModuleType:
    core = importlib.import_module("cuda.core")
    return core if hasattr(core, "Program") else importlib.import_module("cuda.core.experimental")


class Kernels:
    """The kernels, built for one device. Streams are raw handles, and that device must be the current one."""

    def __init__(self, index: int) -> None:
        self._core = core = _import_cuda_core()
        self._device = core.Device(index)
        self._device.set_current()
        properties = torch.cuda.get_device_properties(index)
        options = core.ProgramOptions(arch=f"sm_{properties.major}{properties.minor}")
        source = source_path("timing.cu").read_text()
        self._module = core.Program(source, code_type="c++", options=options).compile("cubin")
        self._delay, self._gate, self._flush = (
            self._module.get_kernel(f"disttune_{name}") for name in ("delay", "gate", "flush")
        )
        self._one_thread = core.LaunchConfig(grid=1, block=1)
        blocks = properties.multi_processor_count * _FLUSH_BLOCKS_PER_SM
        self._whole_device = core.LaunchConfig(grid=blocks, block=_FLUSH_THREADS)
        self._wrap_stream = functools.lru_cache(maxsize=64)(core.Stream.from_handle)

        # CUDA loads a kernel at its first launch, and may wait for the device to do so: not behind a closed gate.
        stream = torch.cuda.current_stream(index).cuda_stream
        self.delay(stream, 0)
        self._launch(stream, self._whole_device, self._flush, 0, 0)

    def delay(self, stream: int, duration_ns: int) -> None:
        self._launch(stream, self._one_thread, self._delay, duration_ns)

    def gate(self, stream: int, signals_address: int, ticket: int, limit_ns: int) -> None:
        self._launch(stream, self._one_thread, self._gate, signals_address, ticket, limit_ns)

    def flush(self, stream: int, buffer: torch.Tensor) -> None:
        self._launch(stream, self._whole_device, self._flush, buffer.data_ptr(), buffer.nbytes // _FLUSH_WORD_BYTES)

    def _launch(self, stream: int, config: Any, kernel: Any, *args: int) -> None:
        self._device.set_current()  # a thread that has made no CUDA call yet has no context
        self._core.launch(self._wrap_stream(stream), config, kernel, *args)


@functools.cache
def load_kernels(index: int) -> Kernels | None:
    """Build the kernels for a device, once. Without NVRTC it warns, and returns None."""
    try:
        with torch.cuda.device(index):
            return Kernels(index)
    except Exception as error:
        warn_once(
            "Could not build the timing kernels with NVRTC (%s). Fixed delays and torch's own kernels are used "
            "instead, which is slower and less exact. Installing cuda-core fixes this.",
            brief(error),
        )
        return None
