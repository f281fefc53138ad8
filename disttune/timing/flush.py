"""Evicting the L2 cache."""

import torch

from disttune.timing.kernels import load_kernels

BENCH_FLUSH_BYTES = 256 << 20


class L2Flush:
    """Reads a buffer, by default of twice the size of L2. Dropping the object frees the buffer."""

    def __init__(self, device: torch.device, nbytes: int | None = None) -> None:
        nbytes = nbytes or 2 * torch.cuda.get_device_properties(device).L2_cache_size
        self._kernels = load_kernels(device.index)
        self._buffer = torch.empty(nbytes // 4, dtype=torch.int32, device=device)
        if self._kernels is None:
            self._buffer.max()  # loads torch's kernel, which could stall a round

    def __call__(self, stream: torch.cuda.Stream) -> None:
        """Queue a flush on `stream`, which must be the current one."""
        if self._kernels is None:
            self._buffer.max()
        else:
            self._kernels.flush(stream.cuda_stream, self._buffer)
