"""From a launcher's environment to a communicator."""

import os
import socket
import sys

from disttune.comm.communicator import Communicator, check_seconds
from disttune.comm.errors import DistributedError
from disttune.comm.gpus import LocalRank
from disttune.comm.launcher import LOOPBACK, Launch, detect_launch, free_port, store_address
from disttune.comm.mapping import Mapping, check_count
from disttune.comm.mpi import MPIDist, load_mpi
from disttune.comm.torch_dist import TorchDist, meet_at_store

BACKENDS = ("mpi", "gloo", "nccl")


def connect(
    backend: str | None, tp_size: int | None, pp_size: int, timeout_s: float, grace_s: float | None
) -> Communicator:
    """Join the other ranks. This doesn't start CUDA."""
    import torch

    if backend is not None and backend not in BACKENDS:
        raise ValueError(f"unknown backend {backend!r}: use one of {', '.join(BACKENDS)}")
    if backend == "nccl" and not torch.cuda.device_count():
        raise DistributedError("the nccl back end needs a CUDA device: use gloo or mpi on the CPU")
    check_count(pp_size, "pp_size")
    check_seconds(timeout_s, "timeout_s")

    def mapping(rank: int, size: int) -> Mapping:
        return Mapping(size, rank, max(size // pp_size, 1) if tp_size is None else tp_size, pp_size)

    launch, dist = detect_launch(), torch.distributed
    comm: Communicator
    if backend != "mpi" and dist.is_available() and dist.is_initialized():
        comm = TorchDist(mapping(dist.get_rank(), dist.get_world_size()), timeout_s=timeout_s, grace_s=grace_s)
    elif backend == "mpi" or (backend is None and _runs_under_mpi(launch)):
        comm = MPIDist(mapping(*_mpi_rank_and_size(launch)), timeout_s=timeout_s, grace_s=grace_s)
    elif launch.world_size == 1:
        comm = Communicator(None, mapping(0, 1), timeout_s, grace_s)
    else:
        groups = mapping(launch.rank, launch.world_size)
        comm = meet_at_store(*find_store(launch, timeout_s), groups, timeout_s, grace_s)
    return comm


def torchrun_variables(comm: Communicator) -> dict[str, str]:
    """What torchrun would have set for this rank. Collective."""
    # The tuner's store outlives the program's groups, so a second group would find the first one's keys in it.
    host, port = comm.broadcast(_offer_store(comm, is_taken=not isinstance(comm, MPIDist)) if comm.rank == 0 else None)
    local = LocalRank.of(comm)
    values = {
        "RANK": comm.rank,
        "WORLD_SIZE": comm.world_size,
        "LOCAL_RANK": local.index,
        "LOCAL_WORLD_SIZE": local.count,
        "MASTER_ADDR": host,
        "MASTER_PORT": port,
    }
    return {name: str(value) for name, value in values.items()}


def _offer_store(comm: Communicator, *, is_taken: bool = False) -> tuple[str, int]:
    own = LOOPBACK if len(set(comm.hosts)) == 1 else socket.gethostname()
    host, port = store_address(detect_launch()) or (os.environ.get("MASTER_ADDR") or own, 0)
    return host, free_port() if is_taken or not port else port


def find_store(launch: Launch, timeout_s: float) -> tuple[str, int]:
    if address := store_address(launch):
        return address
    if not launch.is_mpi:
        raise DistributedError(f"{launch.world_size} ranks have nowhere to meet: set MASTER_ADDR and MASTER_PORT")
    rank, size = _mpi_rank_and_size(launch)
    world = MPIDist(Mapping(size, rank), timeout_s=timeout_s)
    host, port = world.broadcast(_offer_store(world) if rank == 0 else None)
    return host, port


def _runs_under_mpi(launch: Launch) -> bool:
    if launch.is_mpi:
        return launch.world_size > 1
    # Under srun, a program that has started MPI itself can be joined through it.
    mpi = sys.modules.get("mpi4py.MPI")
    return mpi is not None and mpi.Is_initialized() and not mpi.Is_finalized() and mpi.COMM_WORLD.Get_size() > 1


def _mpi_rank_and_size(launch: Launch) -> tuple[int, int]:
    mpi = load_mpi()
    rank, size = mpi.COMM_WORLD.Get_rank(), mpi.COMM_WORLD.Get_size()
    if size == 1 and launch.world_size > 1:
        advice = "use the mpirun that belongs to that library" if launch.is_mpi else "use the gloo or nccl back end"
        raise DistributedError(
            f"{launch.launcher} started {launch.world_size} ranks, but the MPI library ({mpi.get_vendor()[0]}) "
            f"sees only this one: {advice}"
        )
    return rank, size
