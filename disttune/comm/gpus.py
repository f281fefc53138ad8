"""Which of its host's GPUs is a rank's own, and noticing ranks that end up on the same one."""

import contextlib
import ctypes
import functools
import math
import os
import re
import socket
import subprocess
import sys
import threading
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from disttune.comm.communicator import Communicator
from disttune.comm.errors import DistributedError
from disttune.comm.launcher import detect_launch
from disttune.log import describe_error, logger

if TYPE_CHECKING:
    import torch

NARROWED = "sees only its own GPU, as cuda:0. For a program that chooses GPUs itself, pass --gpus all"
_SHARED = "%d ranks on %s have %d GPU%s between them, so they share, and take turns to time"
_PILED = (
    "rank {rank} runs an op on {device}, which another rank of the job is using, although {host} has {gpus} GPUs for "
    "{ranks} ranks. Let the program choose its GPU by LOCAL_RANK, also in each thread that is older than its first use "
    "of CUDA. Or pass --gpus own to disttune tune or run, which works unless native code starts CUDA first. "
    "To share a GPU on purpose, list only that one in CUDA_VISIBLE_DEVICES"
)
_NAME_LIMIT_S = 120
_PRINT_NAME = """
import ctypes, sys
cuda, name = ctypes.CDLL("libcuda.so.1"), ctypes.create_string_buffer(256)
count, device = ctypes.c_int(), ctypes.c_int()
if cuda.cuInit(0) == 0 and cuda.cuDeviceGetCount(ctypes.byref(count)) == 0:
    cuda.cuDeviceGet(ctypes.byref(device), int(sys.argv[1]) % count.value)
    cuda.cuDeviceGetName(name, len(name), device)
    print(name.value.decode())
"""


@dataclass
class LocalRank:
    """A rank among those of its host."""

    job: str
    rank: int
    index: int
    count: int
    hidden_gpus: int = 0  # those that the command keeps out of its sight
    checked: set["torch.device"] = field(default_factory=set)
    claims: dict[str, socket.socket] = field(default_factory=dict)  # by UUID

    @classmethod
    def of(cls, comm: Communicator) -> "LocalRank":
        launch, host = detect_launch(), comm.hosts[comm.rank]
        # A launcher knows nothing of the ranks that one of its processes has started.
        index = launch.local_rank if (launch.rank, launch.world_size) == (comm.rank, comm.world_size) else None
        by_host = comm.hosts[: comm.rank].count(host)
        return cls(comm.processes[0], comm.rank, by_host if index is None else index, comm.hosts.count(host))


_local: LocalRank | None = None
_claiming = threading.Lock()


def bind_gpu(comm: Communicator) -> None:
    """Make the rank's GPU current, unless the program has chosen or used one. With one GPU, CUDA isn't started."""
    import torch

    if comm.world_size > 1:
        local = watch_gpus(comm)
        if torch.cuda.device_count() > 1 and torch.cuda.is_available() and not _has_chosen():
            select_gpu(local)


def watch_gpus(comm: Communicator) -> LocalRank:
    """From now on `claim_gpu` checks this rank, and a new thread starts on the GPU of the thread that starts it."""
    global _local
    _local = LocalRank.of(comm)
    _patch_threads()
    return _local


def select_gpu(local: LocalRank) -> None:
    import torch

    if index := local.index % torch.cuda.device_count():
        torch.cuda.set_device(index)


def driver_has_started() -> bool:
    """Whether CUDA has read its variables, as it does in `is_available`. torch doesn't count that as a start."""
    import torch

    with contextlib.suppress(OSError):
        if ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0:  # fails before cuInit
            return True
    return torch.cuda.is_initialized()


def advice_on(error: BaseException) -> str:
    """A line to add, if the error comes of a GPU that was hidden from the program."""
    is_narrowed = _local is not None and _local.hidden_gpus
    is_about_index = re.search("invalid device (ordinal|id)", describe_error(error), re.IGNORECASE)
    return f"\nThis rank {NARROWED}" if is_narrowed and is_about_index else ""


def own_gpu_name() -> str:
    """Empty without a GPU. For use before CUDA has started, which a child process does in this one's place."""
    import torch

    if not torch.backends.cuda.is_built():
        return ""
    return _gpu_name(_local.index if _local else 0, os.environ.get("CUDA_VISIBLE_DEVICES"))


@functools.cache
def _gpu_name(index: int, visible: str | None) -> str:
    command = [sys.executable, "-I", "-S", "-c", _PRINT_NAME, str(index)]
    return subprocess.run(command, input="", capture_output=True, text=True, timeout=_NAME_LIMIT_S).stdout.strip()


def claim_gpu(device: "torch.device") -> None:
    """For an op's device. Raises if more of the job's ranks use it than have to."""
    local = _local
    if local is not None and device.type == "cuda" and device not in local.checked:
        import torch

        uuid = str(torch.cuda.get_device_properties(device).uuid)
        with _claiming:
            if uuid not in local.claims:
                local.claims[uuid] = _claim(local, uuid, device, torch.cuda.device_count() + local.hidden_gpus)
        local.checked.add(device)


def _claim(local: LocalRank, uuid: str, device: "torch.device", gpus: int) -> socket.socket:
    """The name of an abstract socket is a lock that needs no file and no message, and ends with its process."""
    claim, host = socket.socket(socket.AF_UNIX), socket.gethostname()
    for place in range(math.ceil(local.count / gpus)):
        with contextlib.suppress(OSError):
            claim.bind(f"\0disttune-{local.job}-{uuid}-{place}")
            if place:
                logger.warning(_SHARED, local.count, host, gpus, "s" * (gpus > 1))
            return claim
    claim.close()
    raise DistributedError(_PILED.format(rank=local.rank, device=device, host=host, gpus=gpus, ranks=local.count))


def _has_chosen() -> bool:
    """`set_device(0)` and a first tensor make a context. Asking for a GPU's name or properties doesn't."""
    import torch

    has_context = getattr(torch._C, "_cuda_hasPrimaryContext", lambda _: True)  # only in builds with CUDA
    return torch.cuda.is_initialized() and (torch.cuda.current_device() != 0 or has_context(0))


@functools.cache
def _patch_threads() -> None:
    """CUDA starts every thread on GPU 0."""
    import torch

    start = threading.Thread.start

    @functools.wraps(start)
    def start_on_same_gpu(thread: threading.Thread) -> None:
        if _local is not None and torch.cuda.is_initialized() and (index := torch.cuda.current_device()):
            run = thread.run

            def run_on_gpu() -> None:
                del thread.run
                torch.cuda.set_device(index)
                run()

            thread.run = run_on_gpu  # type: ignore[method-assign]
        start(thread)

    threading.Thread.start = start_on_same_gpu  # type: ignore[method-assign, assignment]


def _forget_in_child() -> None:
    global _local
    _local = None


os.register_at_fork(after_in_child=_forget_in_child)
