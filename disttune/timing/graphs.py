"""Capturing launches in CUDA graphs, and recovering when that fails."""

import ctypes
import functools
import warnings
from contextlib import suppress

import torch

from disttune.collector import gc_paused
from disttune.timing.base import Launch

_CAPTURE_MODE_RELAXED = 2


class Graphs(dict[Launch, torch.cuda.CUDAGraph]):
    """A graph for each launch. They share one memory pool, as they never overlap and nobody reads their results."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self._pool: torch.cuda._POOL_HANDLE | None = None

    def capture(self, launch: Launch) -> None:
        """Capture a launch that has run before. If that raises, the stream, allocator and RNG remain usable."""
        if not self:
            self._pool = torch.cuda.graph_pool_handle()  # a pool ends with its last graph
        stream = _capture_stream(self._device)
        graph = torch.cuda.CUDAGraph()
        # torch.cuda.graph() would empty the allocator's cache for every capture, and doesn't clean up after a failure.
        with gc_paused(), torch.cuda.stream(stream):
            # Other threads, such as NCCL's watchdog, must stay free to call CUDA.
            graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")
            try:
                launch()
                is_empty = _end_capture(graph)
            except BaseException:
                _abandon_capture(graph, stream)
                raise
        if is_empty:  # it would take no time, and win
            raise RuntimeError("the launch queued nothing on the current stream")
        self[launch] = graph

    def free(self) -> None:
        """Drop all graphs, and hand their pool back, since ordinary allocations can't use it."""
        self.clear()
        if self._pool is not None:
            self._pool = None
            with suppress(RuntimeError):  # the context may be ruined
                torch.cuda.empty_cache()


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    # The default stream can't be captured. One for good, as cuBLAS keeps a workspace for each stream that it meets.
    return torch.cuda.Stream(device)


def _end_capture(graph: torch.cuda.CUDAGraph) -> bool:
    """End the capture, and return whether the graph is empty."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        graph.capture_end()
    return any("graph is empty" in str(warning.message).lower() for warning in caught)


def _abandon_capture(graph: torch.cuda.CUDAGraph, stream: torch.cuda.Stream) -> None:
    """Take torch out of capture mode.

    torch resets its allocators and generators only when a capture ends well. So the broken capture is swapped for a
    blank one behind its back, and it ends that.
    """
    driver = ctypes.CDLL("libcuda.so.1")
    handle = ctypes.c_void_p(stream.cuda_stream)

    def discard_capture() -> None:
        raw_graph = ctypes.c_void_p()
        if driver.cuStreamEndCapture(handle, ctypes.byref(raw_graph)) == 0 and raw_graph:
            driver.cuGraphDestroy(raw_graph)

    discard_capture()
    driver.cuStreamBeginCapture_v2(handle, _CAPTURE_MODE_RELAXED)
    try:
        _end_capture(graph)
    except RuntimeError:
        discard_capture()
