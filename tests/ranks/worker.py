"""The job that a test's function sees on each rank of the `ranks` fixture."""

import atexit
import datetime
import itertools
import logging
import socket
import time
from unittest import mock

import torch
import torch.distributed as dist
from mpi4py import MPI

from disttune import AutoTuner, Mapping, MPIDist, TorchDist
from disttune.comm import mailbox
from tests.ranks.scripted import scripted_timer

WORKERS = 4
_TIMEOUT = datetime.timedelta(seconds=60)
_EVERYONE = tuple(range(WORKERS))
_groups = {}
_generations = itertools.count()
_store = None


class Job:
    """The first `size` workers, with what an engine would have: groups of its own, and traffic on them."""

    def __init__(self, backend, size):
        self.backend, self.rank, self.size = backend, MPI.COMM_WORLD.Get_rank(), size
        self.members = tuple(range(size))
        self.warnings = []

    def group(self, members=None):
        return _groups[self.backend, members or self.members]

    def connect(self, members=None, *, mapping=None, timeout_s=30, grace_s=20):
        """A communicator. By default its limits are too long for a loaded machine to reach."""
        members = members or self.members
        self.barrier(members)  # so that a short timeout isn't spent on getting here
        kind = MPIDist if self.backend == "mpi" else TorchDist
        mapping = mapping or Mapping(len(members), members.index(self.rank), tp_size=len(members))
        group = None if members == _EVERYONE else self.group(members)
        return kind(mapping, group, timeout_s=timeout_s, grace_s=grace_s)

    def start(self, *, tp_size=None, pp_size=1, **limits):
        """Give the process a new tuner, as a restart would, and attach it to the job."""
        mapping = Mapping(self.size, self.rank, tp_size or self.size // pp_size, pp_size)
        self.comm = self.connect(mapping=mapping, **limits)
        tuner = self.start_alone()
        tuner.setup_distributed_state(mapping, self.comm)
        return tuner

    def start_alone(self):
        self.warnings.clear()
        AutoTuner._instance = None
        return AutoTuner.get()

    def barrier(self, members=None):
        """Apart from both disttune's traffic and the model's."""
        finish(_groups["tests", members or self.members].Ibarrier())

    def all_reduce(self, tensor, members=None):
        """The model's own traffic."""
        if self.backend == "mpi":
            finish(self.group(members).Iallreduce(MPI.IN_PLACE, tensor.numpy()))
        else:
            dist.all_reduce(tensor, group=self.group(members))
        return tensor

    def said(self, text):
        return [warning for warning in self.warnings if text in warning]

    def join_gloo(self, init_method=None):
        _join_gloo(init_method)


class _Recorder(logging.Handler):
    def __init__(self, messages):
        super().__init__(logging.WARNING)
        self._messages = messages

    def emit(self, record):
        self._messages.append(record.getMessage())


def finish(request):
    """A blocking call would spin."""
    started = time.monotonic()
    while not request.Test():
        time.sleep(min(max((time.monotonic() - started) / 16, 0.0003), 0.005))


def _set_up():
    global _store
    torch.set_num_threads(1)
    mailbox._SHORTEST_NAP_S *= 20  # there are more ranks than cores, so one that polls holds up one that works
    world = MPI.COMM_WORLD
    listener = socket.create_server(("127.0.0.1", 0)) if world.Get_rank() == 0 else None
    port = world.bcast(listener and listener.getsockname()[1])
    descriptor = listener and listener.detach()
    _store = dist.TCPStore("127.0.0.1", port, None, bool(listener), _TIMEOUT, False, master_listen_fd=descriptor)
    for members in _memberships():
        if world.Get_rank() in members:
            own = world.Create_group(world.Get_group().Incl(members))
            _groups["tests", members] = own
            _groups["mpi", members] = world if members == _EVERYONE else own.Dup()
    _join_gloo(None)
    atexit.register(dist.destroy_process_group)


def run(body, backend, size):
    if not _groups:
        _set_up()
    job = Job(backend, size)
    if job.rank >= size:
        return None
    recorder, logger = _Recorder(job.warnings), logging.getLogger("disttune")
    logger.addHandler(recorder)
    try:
        with scripted_timer(), mock.patch.object(AutoTuner, "_instance", None):
            return body(job)
    finally:
        logger.removeHandler(recorder)


def _memberships():
    return [_EVERYONE, (0,), (0, 1), (2, 3), (0, 2), (1, 3)]


def _join_gloo(init_method):
    if dist.is_initialized():
        dist.destroy_process_group()
    store = None if init_method else dist.PrefixStore(str(next(_generations)), _store)
    rank = MPI.COMM_WORLD.Get_rank()
    dist.init_process_group("gloo", init_method, _TIMEOUT, WORKERS, rank, store)
    for members in _memberships():
        group = dist.group.WORLD if members == _EVERYONE else dist.new_group(list(members), _TIMEOUT)
        _groups["gloo", members] = group
